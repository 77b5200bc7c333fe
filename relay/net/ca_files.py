"""Certificate authorities that are named elsewhere than in a variable that holds a file's path."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

_CERTIFICATE = re.compile(r".*\.(?:pem|crt|\d)")


def files_at(path: str) -> list[str]:
    """The file itself, or the certificates in a folder."""
    if os.path.isdir(path):
        inside = (each.resolve() for each in sorted(Path(path).iterdir()) if _CERTIFICATE.fullmatch(each.name))
        return [str(each) for each in dict.fromkeys(inside) if _holds_a_certificate(each)]
    return [path] if os.path.isfile(path) else []


def keychain_roots() -> str:
    """Return, as PEM, the authorities that macOS trusts. A company's root is often there alone."""
    if sys.platform != "darwin":
        return ""
    import wassima

    return wassima.generate_ca_bundle()


def aws_ca_files(environment: Mapping[str, str]) -> list[str]:
    return _values_of("ca_bundle", environment.get("AWS_CONFIG_FILE") or "~/.aws/config")


def pip_ca_files(environment: Mapping[str, str]) -> list[str]:
    configs = (
        "/etc/pip.conf",
        "~/.pip/pip.conf",
        f"{environment.get('XDG_CONFIG_HOME') or '~/.config'}/pip/pip.conf",
        "~/Library/Application Support/pip/pip.conf",
        f"{environment.get('VIRTUAL_ENV', '')}/pip.conf",
        environment.get("PIP_CONFIG_FILE", ""),
    )
    return [environment.get("PIP_CERT", ""), *(path for config in configs for path in _values_of("cert", config))]


def _values_of(key: str, config: str) -> list[str]:
    """In any section, since the command that picks one has yet to run."""
    try:
        text = Path(os.path.expanduser(config)).read_text(errors="replace")
    except OSError:
        return []
    return [os.path.expanduser(path) for path in re.findall(rf"^{key} *[=:] *(\S.*?)\s*$", text, re.MULTILINE)]


def _holds_a_certificate(path: Path) -> bool:
    try:
        return b"BEGIN CERTIFICATE" in path.read_bytes()
    except OSError:
        return False

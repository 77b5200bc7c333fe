"""Finds Hermes's code from its command, without running it: asking Hermes takes a second, and its hooks do not say.

pip and pipx put a link on PATH, and the code in site-packages. The makers' install script puts a shell wrapper on PATH,
which names a program inside a git checkout. That program may be a wrapper too.
"""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from relay.hooks.common.jsonl import open_regular
from relay.util.jsonio import label, parse_object

_PACKAGE = "hermes_cli"
_MOST_WRAPPERS = 4
_LONGEST_WRAPPER = 16_384
_SHELL = re.compile(r"#!.*\b(?:ba|da|z)?sh\b")
_EXEC = re.compile(r"^\s*exec\s+(.*)", re.MULTILINE)
_VERSION = re.compile(r"""^__version__ = ["']([\w.+-]+)["']""", re.MULTILINE)
_BASE_URL = re.compile(r"""base_url\w*\s*=\s*\(?\s*["'](https://[\w.:-]+)""", re.IGNORECASE)
_NAMING_PROVIDERS = (f"{_PACKAGE}/auth*.py", f"{_PACKAGE}/providers.py", "plugins/model-providers/*/*.py")


class Installation:
    """The Hermes that a command starts."""

    def __init__(self, executable: str) -> None:
        self._root = _code_of(executable)

    def has_middleware(self) -> bool | None:
        """Tell whether this Hermes has middleware. The answer is None if its code cannot be found."""
        return (self._root / _PACKAGE / "middleware.py").exists() if self._root else None

    def has_auxiliary_hooks(self) -> bool:
        """Tell whether this Hermes fires hooks around its side calls."""
        return self._root is not None and (self._root / "agent/auxiliary_hooks.py").exists()

    def version(self) -> str:
        """Read the version from the code, since an editable install's metadata lags behind its checkout."""
        if self._root is None:
            return ""
        if written := _VERSION.search(_text_of(self._root / _PACKAGE / "__init__.py")):
            return written[1]
        stamp = parse_object(_text_of(self._root / "install-stamp.json").lstrip("\ufeff")) or {}
        if stamped := label(stamp.get("baseVersion")):  # the newest source has its version only here
            return stamped
        found = next(_in_environments(self._root, "hermes_agent-*.dist-info"), None)
        return found.name.removeprefix("hermes_agent-").removesuffix(".dist-info") if found else ""

    def provider_urls(self, home: Path) -> list[str]:
        """List the base URLs of this Hermes's built-in providers, and of those that the user has added as plugins."""
        folders = filter(None, (self._root, home))
        files = (file for folder in folders for pattern in _NAMING_PROVIDERS for file in folder.glob(pattern))
        return sorted({url for file in files for url in _BASE_URL.findall(_text_of(file))})


def _code_of(executable: str) -> Path | None:
    """Return the folder that holds Hermes's packages."""
    for program in _programs(Path(shutil.which(executable) or executable)):
        for folder in program.parents[:3]:  # it is in the checkout, or in the bin of an environment there
            if (folder / _PACKAGE).is_dir():
                return folder
            if program.parent.parent == folder and (code := _code_in_environment(folder)):
                return code
    return None


def _code_in_environment(environment: Path) -> Path | None:
    for packages in environment.glob("lib/python*/site-packages"):
        if (packages / _PACKAGE).is_dir():
            return packages
        for origin in packages.glob("hermes_agent-*.dist-info/direct_url.json"):  # an editable install's
            checkout = Path(unquote(label((parse_object(_text_of(origin)) or {}).get("url"))).removeprefix("file://"))
            if checkout.is_absolute() and (checkout / _PACKAGE).is_dir():
                return checkout
    return None


def _in_environments(root: Path, pattern: str) -> Iterator[Path]:
    yield from root.glob(pattern)
    yield from root.glob(f"*venv/lib/python*/site-packages/{pattern}")


def _programs(program: Path, wrappers: int = _MOST_WRAPPERS) -> Iterator[Path]:
    """Yield what a shell wrapper runs before the wrapper itself, since an older Hermes may be installed beside it."""
    text = _text_of(program, _LONGEST_WRAPPER)
    for line in _EXEC.findall(text) if wrappers and _SHELL.match(text) else ():
        for path in _paths_in(line):
            yield from _programs(path, wrappers - 1)
    # An environment's Python is a link that leads out of it.
    yield program if program.name.startswith("python") else Path(os.path.realpath(program))


def _paths_in(line: str) -> list[Path]:
    """Return a command's paths, the last first, since a script tells more than its interpreter."""
    words: list[str] = []
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    with contextlib.suppress(ValueError):  # a quoted script goes on over the next lines
        for word in lexer:
            words.append(os.path.expanduser(os.path.expandvars(word)))
    return [Path(word) for word in reversed(words) if os.path.isabs(word)]


def _text_of(path: Path, most: int = -1) -> str:
    with contextlib.suppress(OSError, ValueError), open_regular(path) as file:
        return file.read(most).decode(errors="replace")
    return ""

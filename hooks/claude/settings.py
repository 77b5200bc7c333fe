"""Finds Claude Code's settings as it does. Checked against Claude Code 2.1.358."""

import contextlib
import functools
import os
import plistlib
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from relay.apis.providers import ANTHROPIC
from relay.hooks.common.arguments import last_value
from relay.hooks.common.conventions import is_on
from relay.net.outbound import PROXY_VARIABLES, ClientCertificate, Network
from relay.util.files import decode_text
from relay.util.git import nearest_repository
from relay.util.jsonio import Json, obj, parse_object

_MANAGED = Path("/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code")
_MANAGED_PLIST = Path("/Library/Managed Preferences/com.anthropic.claudecode.plist")
_LOCAL = ".claude/settings.local.json"
_FETCHED = "remote-settings.json"
_CLOUDS = ("BEDROCK", "MANTLE", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY")
USER_AGENT = "claude-cli/"
_MANAGED_PLANS = ("team", "enterprise", "claude_team", "claude_enterprise")
_KEYS = ("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN")
_FETCH_LASTS_SECONDS = 3600  # Claude Code itself asks again as often.
_FETCH_TIMEOUT_SECONDS = 20


def config_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


class UserFiles:
    """The user's settings and login. One launch parses each file once, since `.claude.json` can be large."""

    def __init__(self) -> None:
        self._read = functools.cache(_read)

    def saved(self, environment: Mapping[str, str], arguments: Sequence[str]) -> list[Json]:
        """Return the saved settings, lowest priority first."""
        here = Path.cwd()
        files = {
            "user": [config_folder(environment) / "settings.json"],
            "project": [here / ".claude/settings.json"],
            "local": [here / _LOCAL, _main_checkout(here) / _LOCAL],
        }
        sources = last_value(arguments, "--setting-sources")
        paths = (path for name, each in files.items() if sources is None or name in sources.split(",") for path in each)
        legacy = {"env": self._state(environment).get("env")}
        return [legacy, *map(self._read, paths)]

    def fetched(self, folder: Path) -> Json:
        """Return the managed settings that Claude Code last fetched."""
        return self._read(folder / _FETCHED)

    def may_be_managed(self, environment: Mapping[str, str]) -> bool:
        """Tell whether the login is that of an organisation which can manage Claude Code from Anthropic's servers."""
        folder = config_folder(environment)
        restrictions = obj(self._read(folder / "policy-limits.json").get("restrictions")).values()
        if self.fetched(folder) or any(obj(each).get("allowed") is False for each in restrictions):
            return True
        return self._plan(environment) in _MANAGED_PLANS

    def hides_its_plan(self, environment: Mapping[str, str]) -> bool:
        """Tell whether only Anthropic knows if the login is managed, as with a key, a token or a Console account."""
        has_account = bool(self._state(environment).get("oauthAccount"))
        return any(map(environment.get, _KEYS)) or (has_account and not self._plan(environment))

    def _plan(self, environment: Mapping[str, str]) -> object:
        login = obj(self._read(config_folder(environment) / ".credentials.json").get("claudeAiOauth"))
        # On macOS the credentials are in the Keychain, and only the account is in a file.
        return login.get("subscriptionType") or obj(self._state(environment).get("oauthAccount")).get(
            "organizationType"
        )

    def _state(self, environment: Mapping[str, str]) -> Json:
        return self._read(Path(environment.get("CLAUDE_CONFIG_DIR") or Path.home()) / ".claude.json")


def variables_near(home: Path, project: Path | None) -> Iterator[dict[str, str]]:
    """Yield the variables of each file that a session of this home and project may have read."""
    paths = [home / "settings.json", home / ".claude.json", home.parent / ".claude.json"]
    if project:
        paths += [project / ".claude/settings.json", project / _LOCAL, _main_checkout(project) / _LOCAL]
    return (variables_in([_read(path)]) for path in paths if os.path.isfile(path))


def managed_settings() -> Iterator[Json]:
    """Yield the managed settings, lowest priority first."""
    yield from map(_read, [_MANAGED / "managed-settings.json", *sorted(_MANAGED.glob("managed-settings.d/[!.]*.json"))])
    with contextlib.suppress(OSError, ValueError):
        yield obj(plistlib.loads(_MANAGED_PLIST.read_bytes()))


def speaks_to_anthropic(environment: Mapping[str, str]) -> bool:
    """Tell whether Claude Code would call Anthropic's own URL. Only then does it fetch managed settings."""
    return has_default_url(environment) and not cloud_variable(environment)


def fetch_managed_settings(command: list[str], environment: Mapping[str, str]) -> bool:
    """Have Claude Code fetch its managed settings, unless it has just done so. Tell whether it has an answer."""
    fetched = config_folder(environment) / _FETCHED
    if fetched.exists() and time.time() - fetched.stat().st_mtime < _FETCH_LASTS_SECONDS:
        return True
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        # Its doctor fetches them and calls no model.
        subprocess.run(
            [*command, "doctor"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_FETCH_TIMEOUT_SECONDS,
        )
    return fetched.exists()


def has_default_url(environment: Mapping[str, str]) -> bool:
    return environment.get(ANTHROPIC.client_variable, "").rstrip("/") in ("", ANTHROPIC.default_url)


def cloud_variable(environment: Mapping[str, str]) -> str:
    """Return the variable that sends Claude Code to a cloud provider, if one does."""
    names = (f"CLAUDE_CODE_USE_{cloud}" for cloud in _CLOUDS)
    return next((name for name in names if is_on(environment, name)), "")


def variables_in(layers: Sequence[Json]) -> dict[str, str]:
    return {name: str(value) for layer in layers for name, value in obj(layer.get("env")).items()}


def network_of(environment: Mapping[str, str]) -> Network:
    """Return the network as Claude Code sees it: with one proxy for every scheme, and no ALL_PROXY."""
    proxy = next(filter(None, map(environment.get, PROXY_VARIABLES[:4])), "")
    seen = {name: value for name, value in environment.items() if name not in PROXY_VARIABLES}
    certificate = None
    if file := environment.get("CLAUDE_CODE_CLIENT_CERT"):
        key, passphrase = (environment.get(f"CLAUDE_CODE_CLIENT_{part}") for part in ("KEY", "KEY_PASSPHRASE"))
        certificate = ClientCertificate(file, key, passphrase)
    return Network(
        seen | {"HTTPS_PROXY": proxy, "HTTP_PROXY": proxy},
        client_certificate=certificate,
        of_tools=Network(environment),
    )


def _main_checkout(folder: Path) -> Path:
    """Return the root of a folder's repository. For a worktree, that is the main checkout."""
    root = Path(nearest_repository(str(folder)) or folder)
    with contextlib.suppress(OSError, ValueError):  # as when .git is a folder
        own = root / (root / ".git").read_text().removeprefix("gitdir:").strip()
        common = (own / (own / "commondir").read_text().strip()).resolve()
        root = common.parent if common.name == ".git" else root
    return folder if root == Path.home() else root


def _read(path: Path) -> Json:
    try:
        return parse_object(decode_text(path.read_bytes())) or {}
    except (OSError, ValueError):
        return {}  # Claude Code skips it too

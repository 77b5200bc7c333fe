"""Finds Claude Code's settings as it does. Checked against Claude Code 2.1.358."""

import contextlib
import functools
import os
import plistlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from relay.apis.providers import ANTHROPIC
from relay.hooks.claude.places import config_folder
from relay.hooks.common.conventions import is_on
from relay.hooks.common.settings import last_value, read_settings, value_at
from relay.masking.known_secrets import credentials_in
from relay.net.guard import Address, own_process_at
from relay.spec.launch import Invocation
from relay.util.git import nearest_repository
from relay.util.jsonio import Json, obj

_MANAGED = Path("/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code")
_MANAGED_PLIST = Path("/Library/Managed Preferences/com.anthropic.claudecode.plist")
_LOCAL = ".claude/settings.local.json"
_FETCHED = "remote-settings.json"
_CLOUDS = ("BEDROCK", "MANTLE", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY")
USER_AGENT = "claude-cli/"
_MANAGED_PLANS = ("team", "enterprise", "claude_team", "claude_enterprise")
_KEYS = ("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN")
_FETCH_LASTS_SECONDS = 3600  # Claude Code itself asks again as often.
_WAIT_SECONDS = 20
_EXECUTABLE = re.compile(r"/claude(\.exe|/versions/[^/]+)?$")  # as the Agent SDK, npm and its own installer name it
_OF_A_LOGIN = ("ANTHROPIC_", "CLAUDE_CODE_OAUTH_", "CLAUDE_CODE_USE_")
_REFUSED = (
    "this request from Claude Code was not sent, since relay's base URL switches off managed settings, and {}. "
    "To keep them, pass --route proxy."
)


class ClaudeSettings:
    """Holds the settings and the login that one launch of Claude Code would read."""

    def __init__(self, exported: Mapping[str, str], arguments: Sequence[str], given: Json) -> None:
        """`given` is what the user passed with `--settings`."""
        self._read = functools.cache(read_settings)  # `.claude.json` can be large
        self._exported = exported
        files = _saved_files(config_folder(exported), Path.cwd())
        sources = last_value(arguments, "--setting-sources")
        paths = [path for name, path in files if sources is None or name in sources.split(",")]
        legacy = {"env": self._state(exported).get("env")}
        self._own = [legacy, *map(self._read, paths), given]
        self.managed = list(_managed_settings())

    @property
    def layers(self) -> list[Json]:
        """List all the settings, lowest priority first."""
        return [*self._own, *self.managed]

    @property
    def environment(self) -> dict[str, str]:
        return {**self._exported, **variables_in(self.layers)}

    def add_fetched(self) -> None:
        """Add the managed settings that Claude Code last fetched."""
        self.managed.append(self._read(config_folder(self._exported) / _FETCHED))

    def may_be_managed(self) -> bool:
        """Tell whether the login is that of an organisation which can manage Claude Code from Anthropic's servers."""
        folder = config_folder(self.environment)
        restrictions = obj(self._read(folder / "policy-limits.json").get("restrictions")).values()
        is_restricted = any(obj(each).get("allowed") is False for each in restrictions)
        return bool(self._read(folder / _FETCHED)) or is_restricted or self._subscription() in _MANAGED_PLANS

    def hides_its_plan(self) -> bool:
        """Tell whether only Anthropic knows if the login is managed, as with a key, a token or a Console account."""
        has_account = bool(self._state(self.environment).get("oauthAccount"))
        return any(map(self.environment.get, _KEYS)) or (has_account and not self._subscription())

    def _subscription(self) -> object:
        credentials = self._read(config_folder(self.environment) / ".credentials.json")
        # On macOS the credentials are in the Keychain, and only the account is in a file.
        of_account = value_at(self._state(self.environment), "oauthAccount", "organizationType")
        return value_at(credentials, "claudeAiOauth", "subscriptionType") or of_account

    def _state(self, environment: Mapping[str, str]) -> Json:
        folder = environment.get("CLAUDE_CONFIG_DIR") or config_folder(environment).parent
        return self._read(Path(folder, ".claude.json"))


def _saved_files(home: Path, project: Path | None) -> Iterator[tuple[str, Path]]:
    """Yield each settings file after its name in --setting-sources, lowest priority first."""
    yield "user", home / "settings.json"
    if project:
        yield "project", project / ".claude/settings.json"
        yield "local", project / _LOCAL
        yield "local", _main_checkout(project) / _LOCAL


@functools.lru_cache(maxsize=64)
def credentials_of(home: Path, project: str) -> list[str]:
    """Return the credentials in each file that a session of this home and project may have read."""
    saved = _saved_files(home, Path(project) if os.path.isdir(project) else None)
    paths = filter(os.path.isfile, [home / ".claude.json", home.parent / ".claude.json", *(path for _, path in saved)])
    return [each for path in paths for each in credentials_in(variables_in([read_settings(path)]))]


def _managed_settings() -> Iterator[Json]:
    """Yield the managed settings, lowest priority first."""
    yield read_settings(_MANAGED / "managed-settings.json")
    yield from map(read_settings, sorted(_MANAGED.glob("managed-settings.d/[!.]*.json")))
    with contextlib.suppress(OSError, ValueError):
        yield obj(plistlib.loads(_MANAGED_PLIST.read_bytes()))


def fetch_managed_settings(command: list[str], environment: Mapping[str, str], cwd: str | None = None) -> bool:
    """Have Claude Code fetch its managed settings, unless it has just done so. Tell whether it has an answer."""
    fetched = config_folder(environment) / _FETCHED
    if fetched.exists() and time.time() - fetched.stat().st_mtime < _FETCH_LASTS_SECONDS:
        return True
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        doctor, quiet = [*command, "doctor"], subprocess.DEVNULL  # It fetches them, and calls no model.
        subprocess.run(doctor, env=environment, cwd=cwd, stdin=quiet, stdout=quiet, stderr=quiet, timeout=_WAIT_SECONDS)
    return fetched.exists()


def goes_to_anthropic(invocation: Invocation, environment: Mapping[str, str]) -> bool:
    """Tell whether relay would send the calls to Anthropic. If not, no key may go there to ask for managed settings."""
    upstream = invocation.chained(ANTHROPIC, environment.get(ANTHROPIC.client_variable)) or ""
    return has_default_url({ANTHROPIC.client_variable: upstream})


def refusal_of_managed(invocation: Invocation, headers: Mapping[str, str], peer: Address, local: Address) -> str:
    """Return why a Claude Code that a program has started may not use relay's URL, or nothing if it may."""
    import psutil

    executable, exported = "claude", invocation.environment
    with contextlib.suppress(psutil.Error):
        if (caller := own_process_at(peer, local)) and _EXECUTABLE.search(caller.exe()):  # else it is a go-between
            executable, exported = caller.exe(), caller.environ()
    settings = ClaudeSettings(exported, ["--setting-sources", "user"], {})  # The project may not be trusted.
    is_managed = settings.may_be_managed()
    key, token = headers.get("x-api-key"), headers.get("authorization", "").removeprefix("Bearer ")
    hides_its_plan = key or (token and settings.hides_its_plan())
    if hides_its_plan and not is_managed and goes_to_anthropic(invocation, invocation.environment):
        variables = {name: value for name, value in settings.environment.items() if not name.startswith(_OF_A_LOGIN)}
        variables |= {"ANTHROPIC_API_KEY": key} if key else {"CLAUDE_CODE_OAUTH_TOKEN": token}
        with tempfile.TemporaryDirectory() as folder:  # The user's own folder may hold the answer for another key.
            variables["CLAUDE_CONFIG_DIR"] = folder
            if not fetch_managed_settings([executable], variables, folder):
                return _REFUSED.format(f"`{executable} doctor` could not tell whether this login has any")
            is_managed = ClaudeSettings(variables, [], {}).may_be_managed()
    return _REFUSED.format("your organisation manages this login") if is_managed else ""


def has_default_url(environment: Mapping[str, str]) -> bool:
    """Tell whether Claude Code has Anthropic's own URL. Only then does it fetch managed settings."""
    return environment.get(ANTHROPIC.client_variable, "").rstrip("/") in ("", ANTHROPIC.default_url)


def cloud_variable(environment: Mapping[str, str]) -> str:
    """Return the variable that sends Claude Code to a cloud provider, if one does."""
    names = (f"CLAUDE_CODE_USE_{cloud}" for cloud in _CLOUDS)
    return next((name for name in names if is_on(environment, name)), "")


def variables_in(layers: Sequence[Json]) -> dict[str, str]:
    return {name: str(value) for layer in layers for name, value in obj(layer.get("env")).items()}


def _main_checkout(folder: Path) -> Path:
    """Return the root of a folder's repository. For a worktree, that is the main checkout."""
    root = Path(nearest_repository(str(folder)) or folder)
    with contextlib.suppress(OSError, ValueError):  # as when .git is a folder
        own = root / (root / ".git").read_text().removeprefix("gitdir:").strip()
        common = (own / (own / "commondir").read_text().strip()).resolve()
        root = common.parent if common.name == ".git" else root
    return folder if root == Path.home() else root

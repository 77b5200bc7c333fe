"""Finds Gemini CLI's settings and `.env` file as it does. Checked against Gemini CLI 0.72.0."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from relay.hooks.common.settings import merged, read_dotenv, read_jsonc, value_at
from relay.util.jsonio import Json

_SYSTEM = Path("/Library/Application Support/GeminiCli" if sys.platform == "darwin" else "/etc/gemini-cli")
_OWN = ".gemini"


class GeminiSettings:
    """Holds what one launch of Gemini CLI would read.

    `dotenvs` are the variables of each file that it may read, and `environment` has those that it surely takes.
    """

    def __init__(self, environment: Mapping[str, str], arguments: Sequence[str]) -> None:
        self.exported = environment
        self._options = [word.partition("=")[0] for word in arguments[: [*arguments, "--"].index("--")]]
        home, here = Path(environment.get("GEMINI_CLI_HOME") or Path.home()), Path.cwd()
        self.folder = home / _OWN

        defaults, system = _system_settings(environment)
        user, project = read_jsonc(self.folder / "settings.json"), read_jsonc(here / _OWN / "settings.json")
        without_project, with_project = merged([defaults, user, system]), merged([defaults, user, project, system])
        is_trusted = self._surely_trusts(here, without_project)
        self._candidates = [with_project] if is_trusted else [without_project, with_project]

        # Gemini CLI reads the first `.env` file that its settings allow, and no other.
        places = (path for each in (here, *here.parents, home) for path in (each / _OWN / ".env", each / ".env"))
        files = list(filter(os.path.exists, places))
        is_filtered = any(self.values("advanced", "ignoreLocalEnv") + self.values("advanced", "excludedEnvVars"))
        self._is_dotenv_sure = is_trusted and not (is_filtered or self.has_option("--ignore-env", "--worktree", "-w"))
        self.dotenvs = {path: read_dotenv(path) for path in (files[:1] if self._is_dotenv_sure else files)}
        taken = self.dotenvs[files[0]] if files and self._is_dotenv_sure else {}
        self.environment = {**taken, **environment}

    def has_option(self, *names: str) -> bool:
        return any(name in self._options for name in names)

    def values(self, *keys: str) -> list[Any]:
        """Return each value that a setting may have, since a folder may become trusted before the first prompt."""
        return [value_at(settings, *keys) for settings in self._candidates]

    def possible(self, *names: str) -> list[str]:
        """List each value that these variables have in the environment, or in a file that Gemini CLI may read."""
        return [values[name] for values in (self.exported, *self.dotenvs.values()) for name in names if name in values]

    def doubt_about(self, names: Iterable[str]) -> str:
        """Explain why we cannot tell what Gemini CLI will take for one of these variables."""
        for name in names:
            for path, values in self.dotenvs.items():
                if name in values and name not in self.exported and not self._is_taken_as_read(path, values[name]):
                    return f"{path} sets {name}, but Gemini CLI may not read that, as in an untrusted folder"
        return ""

    def _is_taken_as_read(self, path: Path, value: str) -> bool:
        """Tell whether Gemini CLI takes a value as we read it. Our parser fills in variables, and its own does not."""
        return self._is_dotenv_sure and value.encode() in path.read_bytes()

    def _surely_trusts(self, here: Path, settings: Json) -> bool:
        forced = self.exported.get("GEMINI_CLI_TRUST_WORKSPACE")
        if forced == "false" or self.exported.get("GEMINI_RESTRICTED_MODE") == "true":
            return False
        if forced == "true" or value_at(settings, "security", "folderTrust", "enabled") is False:
            return True
        if self.exported.get("GEMINI_CLI_IDE_SERVER_PORT"):  # the editor has the say
            return False
        file = Path(self.exported.get("GEMINI_CLI_TRUSTED_FOLDERS_PATH") or self.folder / "trustedFolders.json")
        for rule, level in sorted(read_jsonc(file).items(), key=lambda item: -len(item[0])):
            folder = os.path.realpath(os.path.dirname(rule) if level == "TRUST_PARENT" else rule)
            if here.is_relative_to(folder):
                return level in ("TRUST_FOLDER", "TRUST_PARENT")
        return False


def _system_settings(environment: Mapping[str, str]) -> tuple[Json, Json]:
    """Return the system's defaults, and the system's settings that beat all others."""
    system = Path(environment.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or _SYSTEM / "settings.json")
    defaults = Path(environment.get("GEMINI_CLI_SYSTEM_DEFAULTS_PATH") or system.parent / "system-defaults.json")
    return _read_system(defaults), _read_system(system)


def _read_system(path: Path) -> Json:
    """Read a system file, which Gemini CLI skips unless only root can change it."""
    try:
        states = [each.stat() for each in (path, *path.resolve().parents)]
    except OSError:
        return {}
    return read_jsonc(path) if all(state.st_uid == 0 and not state.st_mode & 0o022 for state in states) else {}

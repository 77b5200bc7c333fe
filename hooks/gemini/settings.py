"""Finds Gemini CLI's settings and `.env` file as it does. Checked against Gemini CLI 0.72.0."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from relay.hooks.common.settings import merged, read_dotenv, read_jsonc, value_at
from relay.util.jsonio import Json

_SYSTEM = Path("/Library/Application Support/GeminiCli" if sys.platform == "darwin" else "/etc/gemini-cli")
_OWN = ".gemini"


class GeminiSettings:
    """Holds what one launch of Gemini CLI would read."""

    def __init__(self, environment: Mapping[str, str], arguments: Sequence[str]) -> None:
        self.exported = environment
        self._options = [word.partition("=")[0] for word in arguments[: [*arguments, "--"].index("--")]]
        self._home = Path(environment.get("GEMINI_CLI_HOME") or Path.home())
        self._here = Path.cwd()
        self.folder = self._home / _OWN

    def has_option(self, *names: str) -> bool:
        return any(name in self._options for name in names)

    def values(self, *keys: str) -> list[Any]:
        """Return each value that a setting may have, since a folder may become trusted before the first prompt."""
        defaults, user, system = self._layers
        project = read_jsonc(self._here / _OWN / "settings.json")
        with_project = value_at(merged([defaults, user, project, system]), *keys)
        return [with_project] if self._is_trusted else [value_at(merged(self._layers), *keys), with_project]

    @cached_property
    def environment(self) -> dict[str, str]:
        """Return the environment, with what Gemini CLI surely takes from a `.env` file."""
        taken = read_dotenv(self._dotenv_files[0]) if self._dotenv_files and self._is_dotenv_sure else {}
        return {**taken, **self.exported}

    @cached_property
    def dotenvs(self) -> dict[Path, dict[str, str]]:
        """Return the variables of each file that Gemini CLI may read."""
        return {path: read_dotenv(path) for path in self._dotenv_files[: 1 if self._is_dotenv_sure else None]}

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

    @cached_property
    def _layers(self) -> tuple[Json, Json, Json]:
        system = Path(self.exported.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or _SYSTEM / "settings.json")
        defaults = Path(self.exported.get("GEMINI_CLI_SYSTEM_DEFAULTS_PATH") or system.parent / "system-defaults.json")
        return _read_system(defaults), read_jsonc(self.folder / "settings.json"), _read_system(system)

    @cached_property
    def _is_trusted(self) -> bool:
        """Tell whether the folder is surely trusted."""
        forced = self.exported.get("GEMINI_CLI_TRUST_WORKSPACE")
        if forced == "false" or self.exported.get("GEMINI_RESTRICTED_MODE") == "true":
            return False
        if forced == "true" or value_at(merged(self._layers), "security", "folderTrust", "enabled") is False:
            return True
        if self.exported.get("GEMINI_CLI_IDE_SERVER_PORT"):  # the editor has the say
            return False
        file = Path(self.exported.get("GEMINI_CLI_TRUSTED_FOLDERS_PATH") or self.folder / "trustedFolders.json")
        for rule, level in sorted(read_jsonc(file).items(), key=lambda item: -len(item[0])):
            folder = os.path.realpath(os.path.dirname(rule) if level == "TRUST_PARENT" else rule)
            if self._here.is_relative_to(folder):
                return level in ("TRUST_FOLDER", "TRUST_PARENT")
        return False

    @cached_property
    def _is_dotenv_sure(self) -> bool:
        is_filtered = any(self.values("advanced", "ignoreLocalEnv") + self.values("advanced", "excludedEnvVars"))
        return self._is_trusted and not is_filtered and not self.has_option("--ignore-env", "--worktree", "-w")

    @cached_property
    def _dotenv_files(self) -> list[Path]:
        """List the `.env` files in order. Gemini CLI reads the first that its settings allow, and no other."""
        folders = (self._here, *self._here.parents, self._home)
        places = (path for folder in folders for path in (folder / _OWN / ".env", folder / ".env"))
        return list(dict.fromkeys(filter(os.path.exists, places)))


def _read_system(path: Path) -> Json:
    """Read a system file, which Gemini CLI skips unless only root can change it."""
    try:
        states = [each.stat() for each in (path, *path.resolve().parents)]
    except OSError:
        return {}
    return read_jsonc(path) if all(state.st_uid == 0 and not state.st_mode & 0o022 for state in states) else {}

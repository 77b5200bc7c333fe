"""Merges the settings. Lowest priority first: system, the nearest project, user, environment, flags."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relay.config import schema, trust
from relay.config.destinations import destinations
from relay.config.files import ConfigFile, dotted
from relay.config.settings import AgentSettings, Limits, Privacy, Settings, Upstream
from relay.errors import RelayError
from relay.jsonio import Json

CONFIG, PLUGINS = "config.toml", "plugins.toml"
PROJECT_FOLDER = ".nemo-relay"
SYSTEM_FOLDER = Path("/etc/nemo-relay")
OVERRIDES = {  # each is also a flag and a NEMO_RELAY_ variable
    "openai_base_url": "upstream",
    "anthropic_base_url": "upstream",
    "max_hook_payload_bytes": "gateway",
    "max_passthrough_body_bytes": "gateway",
}
_PATH_KEYS = ("output_directory", "hooks_path", "ca_file")


def user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "nemo-relay"


def nearest_project() -> Path | None:
    """A folder that holds only exports is no project."""
    cwd = Path.cwd()
    return next((each for each in (cwd, *cwd.parents) if _files_in(each / PROJECT_FOLDER)), None)


def folder_of(scope: str) -> Path:
    if scope == "project":
        return (nearest_project() or Path.cwd()) / PROJECT_FOLDER
    return user_folder() if scope == "user" else SYSTEM_FOLDER


def _files_in(folder: Path) -> list[Path]:
    return [folder / name for name in (CONFIG, PLUGINS) if os.path.lexists(folder / name)]


def project_risks(project: Path) -> list[trust.Risk]:
    files = [ConfigFile(path, is_plugins=path.name == PLUGINS) for path in _files_in(project / PROJECT_FOLDER)]
    return [risk for file in files for risk in trust.risks(file.values, project)]


@dataclass(frozen=True)
class _Source:
    path: Path
    is_plugins: bool
    base: Path  # of its relative paths
    needs_trust: bool = False


def _sources(explicit: Path | None) -> list[_Source]:
    cwd = Path.cwd()
    if explicit:
        explicit = explicit.expanduser().absolute()
        base = explicit.parent.parent if explicit.parent.name == PROJECT_FOLDER else cwd
        paths = dict.fromkeys([explicit, *(path for path in _files_in(explicit.parent) if path.name == PLUGINS)])
        return [_Source(path, path.name == PLUGINS, base) for path in paths]
    project = nearest_project()
    folders = [(SYSTEM_FOLDER, cwd, False), *([(project / PROJECT_FOLDER, project, True)] if project else [])]
    return [
        _Source(path, path.name == PLUGINS, base, needs_trust)
        for folder, base, needs_trust in (*folders, (user_folder(), cwd, False))
        for path in _files_in(folder)
    ]


def load(explicit: Path | None = None, flags: Mapping[str, object] | None = None) -> Settings:
    """With an `explicit` file, only that and the plugins.toml beside it are read."""
    merged: Json = {}
    origins: dict[str, str] = {}
    warnings: list[str] = []
    untrusted: list[trust.Risk] = []
    sources = _sources(explicit)
    for source in sources:
        file = ConfigFile(source.path, is_plugins=source.is_plugins)
        risks = trust.untrusted(source.base, trust.risks(file.values, source.base)) if source.needs_trust else []
        values = trust.without(file.values, risks) if risks else file.values
        warnings += file.warnings
        untrusted += risks
        origins |= {dotted(key): str(source.path) for key, _ in trust.leaves(values)}
        _merge(merged, _with_absolute_paths(values, source.base))
    for name, table in OVERRIDES.items():
        variable, flag = f"NEMO_RELAY_{name.upper()}", f"--{name.replace('_', '-')}"
        for origin, value in ((variable, os.environ.get(variable)), (flag, (flags or {}).get(name))):
            if value not in (None, ""):
                _merge(merged, {table: {name: _checked_override(origin, schema.CONFIG[table][name], value)}})
                origins[f"{table}.{name}"] = origin
    found = list(destinations(merged.get("observability", {}), str(Path.cwd()), os.environ, warnings))
    gateway, masking, agents = (merged.get(name, {}) for name in ("gateway", "masking", "agents"))
    if "claude" in agents:
        agents["claude-code"] = agents.pop("claude")
    return Settings(
        upstream=Upstream(**merged.get("upstream", {})),
        allowed_hosts=tuple(gateway.pop("allowed_hosts", ())),
        limits=Limits(**gateway),
        privacy=Privacy(
            masking.get("enabled", True), tuple(masking.get("patterns", ())), masking.get("metadata_only", False)
        ),
        agents={name: AgentSettings(**values) for name, values in agents.items()},
        prices=merged.get("prices", {}),
        destinations=tuple({destination.key: destination for destination in found}.values()),
        files=tuple(source.path for source in sources),
        origins=origins,
        warnings=tuple(warnings),
        untrusted=tuple(map(str, untrusted)),
    )


def _checked_override(origin: str, rule: schema.Rule, value: object) -> object:
    value = str(value).strip()
    value = int(value) if rule is schema.COUNT and value.isdecimal() else value
    if not rule.accepts(value):
        raise RelayError(f"{origin} must be {rule.wanted.removesuffix(', without quotes')}.")
    return value


def _with_absolute_paths(value: Any, base: Path, key: str = "") -> Any:
    if isinstance(value, dict) and key != "extra":
        return {name: _with_absolute_paths(item, base, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_absolute_paths(item, base) for item in value]
    return os.path.normpath(base / os.path.expanduser(value)) if key in _PATH_KEYS and isinstance(value, str) else value


def _merge(target: Json, source: Json) -> None:
    """Tables merge and lists are replaced, but no file can take away another's masking patterns."""
    for key, value in source.items():
        if isinstance(value, dict):
            _merge(target.setdefault(key, {}), value)
        else:
            target[key] = target.get(key, []) + value if key == "patterns" and isinstance(value, list) else value

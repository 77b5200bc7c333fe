"""Merges the settings. Lowest priority first: system, the nearest project, user, environment, flags."""

import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from relay.config import trust
from relay.config.files import CONFIG, PLUGINS, ConfigFile, Key, dotted, read_text
from relay.config.schema import DOLLARS, LIMIT_RULES, REPEATS
from relay.config.settings import Limits, PriceTable, Privacy, Settings
from relay.model.destination import Destination
from relay.net.outbound import BASE_URL, Upstream
from relay.spec.output import Surroundings
from relay.spec.policy import DAEMON, RUN, policy_of
from relay.spec.registry import Registry
from relay.spec.rules import COUNT, URL, Rule
from relay.util.errors import RelayError
from relay.util.files import data_folder
from relay.util.jsonio import Json

log = logging.getLogger("relay")
PROJECT_FOLDER = ".nemo-relay"
SYSTEM_FOLDER = Path("/etc/nemo-relay")
_POLICY_FLAGS = {f"max_{measure}": rule for measure, rule in LIMIT_RULES.items()} | {"max_repeats": REPEATS}
_SETS_PRICES = re.compile(r"(^|[\r\n])[\s\[\"']*prices\b")
_GATEWAY_OVERRIDES = ("max_hook_payload_bytes", "max_passthrough_body_bytes")


def user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "nemo-relay"


def first_run_mark() -> Path:
    """Return the file that marks the first launch's questions as asked, so that no other project repeats them."""
    return data_folder() / "questions-asked"


def nearest_project(folder: Path | None = None) -> Path | None:
    """Return the nearest folder with a config file, from this one or the current one upward."""
    start = folder or Path.cwd()
    return next((each for each in (start, *start.parents) if _files_in(each / PROJECT_FOLDER)), None)


def folder_of(scope: str) -> Path:
    if scope == "project":
        return (nearest_project() or Path.cwd()) / PROJECT_FOLDER
    return user_folder() if scope == "user" else SYSTEM_FOLDER


def _files_in(folder: Path) -> list[Path]:
    return [folder / name for name in (CONFIG, PLUGINS) if os.path.lexists(folder / name)]


def _read(folder: Path, registry: Registry) -> list[ConfigFile]:
    return [ConfigFile(path, registry) for path in _files_in(folder)]


def project_risks(project: Path, registry: Registry) -> list[trust.Risk]:
    """Return a project's settings that need trust, with those that need it only under a flag's limit."""
    files = _read(project / PROJECT_FOLDER, registry)
    own = _own_policy(_read(SYSTEM_FOLDER, registry) + _read(user_folder(), registry), list(_POLICY_FLAGS))
    return [risk for file in files for risk in trust.risks(file, project, own)]


def load(registry: Registry, explicit: Path | None = None, flags: Mapping[str, object] | None = None) -> Settings:
    """Return the settings in force. With an `explicit` file, read only that and the plugins.toml beside it."""
    flags, base = flags or {}, Path.cwd()
    project = None if explicit else nearest_project()
    system = [] if explicit else _read(SYSTEM_FOLDER, registry)
    of_project = _read(project / PROJECT_FOLDER, registry) if project else []
    if explicit:
        explicit = explicit.expanduser().absolute()
        base = explicit.parent.parent if explicit.parent.name == PROJECT_FOLDER else base
        beside = [path for path in _files_in(explicit.parent) if path.name == PLUGINS and path != explicit]
        user = [ConfigFile(path, registry) for path in (explicit, *beside)]
    else:
        user = _read(user_folder(), registry)
    own = _own_policy(system + user, [name for name in _POLICY_FLAGS if flags.get(name) is not None])
    untrusted = [risk for file in of_project if project for risk in trust.leave_out_untrusted(file, project, own)]
    files = system + of_project + user
    for file in files:
        file.make_paths_absolute(project if project and file in of_project else base)

    layers = [(str(file.path), file.values) for file in files]
    # What is left of a project's policy is tighter than the user's, or trusted, so it is merged later.
    layers += [(str(file.path), {"policy": file.values.pop("policy", {})}) for file in of_project]
    overrides = list(_overrides(registry, flags))
    merged: Json = {}
    origins: dict[str, str] = {}
    for origin, values in layers + overrides:
        origins |= dict.fromkeys(_keys_in(values), origin)
        _merge(merged, values)

    warnings = [warning for file in files for warning in file.warnings]
    adds_markers = _adds_cache_markers(merged.get("adaptive", {}), warnings)
    observability = merged.get("observability", {})
    export_options = {"full_payloads": True} if observability.get("enable_full_payloads") else {}
    found = list(_destinations(observability, export_options, registry, warnings))
    agents, gateway, upstream = (merged.get(name, {}) for name in ("agents", "gateway", "upstream"))
    base_urls = {each.name: upstream[each.key] for each in registry.providers if each.key in upstream}
    overridden = {key for _, values in overrides for key in values.get("upstream", ())}
    named = frozenset(each.name for each in registry.providers if each.key in overridden)
    prices = {project: _merged_prices(files)}

    def project_of(folder: str) -> Path | None:
        return nearest_project(Path(folder)) if os.path.isabs(folder) and not explicit else None

    @cache
    def privacy_for(folder: str) -> Privacy:
        other = project_of(folder)
        return _privacy_in(system + (_files_with_masking(other, registry, own) if other else []) + user)

    @cache
    def prices_for(folder: str) -> PriceTable:
        other = project_of(folder)
        if other not in prices:
            prices[other] = _merged_prices(system + (_files_with_prices(other, registry, own) if other else []) + user)
        return prices[other]

    return Settings(
        upstream=Upstream(base_urls, upstream.get("ca_file"), named=named),
        allowed_hosts=tuple(gateway.pop("allowed_hosts", ())),
        limits=Limits(**gateway),
        privacy=_privacy_in(files),
        privacy_for=privacy_for,
        policy=policy_of(merged.get("policy", {}), is_daemon=False, adds_cache_markers=adds_markers),
        daemon_policy=policy_of(merged.get("policy", {}), is_daemon=True, adds_cache_markers=adds_markers),
        route=merged.get("route", BASE_URL),
        record_hosts=tuple(merged.get("record_hosts", ())),
        follows_logs=merged.get("logs", {}).get("follow", True),
        agents={each.name: each.table_in(agents) for each in registry.agents if {each.command, each.name} & {*agents}},
        prices=prices[project],
        prices_for=prices_for,
        destinations=tuple({destination.key: destination for destination in found}.values()),
        export_options=export_options,
        files=tuple(file.path for file in files),
        origins=origins,
        warnings=tuple(warnings),
        untrusted=tuple(map(str, untrusted)),
    )


def _keys_in(value: object, key: Key = ()) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _keys_in(item, (*key, name))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield from _keys_in(item, (*key, index))
    else:
        yield dotted(key)


def _merged_prices(files: list[ConfigFile]) -> PriceTable:
    merged: Json = {}
    for file in files:
        _merge(merged, file.values.get("prices", {}))
    return {model: rates for model, rates in merged.items() if rates}


def _privacy_in(files: list[ConfigFile]) -> Privacy:
    masking: Json = {}
    for file in files:
        _merge(masking, file.values.get("masking", {}))
    return Privacy(
        masking.get("enabled", True), tuple(masking.get("patterns", ())), masking.get("metadata_only", False)
    )


def _files_with_masking(project: Path, registry: Registry, own: Json) -> list[ConfigFile]:
    files = [ConfigFile(path, registry) for path in _files_in(project / PROJECT_FOLDER) if path.name == PLUGINS]
    for file in files:
        trust.leave_out_untrusted(file, project, own)
    return files


def _files_with_prices(project: Path, registry: Registry, own: Json) -> list[ConfigFile]:
    """Read another project's file for its prices alone. Warn only if some of those are left out."""
    path = project / PROJECT_FOLDER / CONFIG
    try:
        if not os.path.isfile(path) or not _SETS_PRICES.search(text := read_text(path)):
            return []
        file = ConfigFile(path, registry, text)
    except RelayError as error:
        log.warning("the sessions in %s are priced without that project's prices: %s", project, error)
        return []
    if any(risk.key[0] == "prices" for risk in trust.leave_out_untrusted(file, project, own)):
        log.warning("the prices in %s can loosen your cost limit, so they wait for relay trust in that folder.", path)
    return [file]


def _own_policy(files: list[ConfigFile], flagged_limits: list[str]) -> Json:
    """Return the user's own policy, to judge a project's by. A flag beats every file, so its value is left out."""
    own: Json = {"policy": {RUN: dict.fromkeys(flagged_limits, math.inf)} if flagged_limits else {}}
    for file in files:
        _merge(own, {"policy": file.values.get("policy", {})})
    return own


def _adds_cache_markers(adaptive: Json, warnings: list[str]) -> bool:
    if "acg" not in adaptive or not adaptive.get("enabled", True):
        return False
    if (provider := adaptive["acg"].get("provider")) in (None, "openai"):
        warnings.append('the cache governor has an effect only with acg.provider = "anthropic".')
    return bool(provider == "anthropic")


def _overrides(registry: Registry, flags: Mapping[str, object]) -> Iterator[tuple[str, Json]]:
    """Yield each flag and NEMO_RELAY_ variable that is given, with its settings."""
    keys = [("upstream", provider.key, URL) for provider in registry.providers]
    keys += [("gateway", name, COUNT) for name in _GATEWAY_OVERRIDES]
    for table, name, rule in keys:
        variable = f"NEMO_RELAY_{name.upper()}"
        for origin, value in ((variable, os.environ.get(variable)), (_flag(name), flags.get(name))):
            if value not in (None, ""):
                yield origin, {table: {name: _checked_override(origin, rule, str(value))}}
    for name, rule in _POLICY_FLAGS.items():
        if flags.get(name) is not None:
            given = {name: _checked_override(_flag(name), rule, str(flags[name]))}
            yield _flag(name), {"policy": given if rule is REPEATS else {RUN: given, DAEMON: given}}


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _checked_override(origin: str, rule: Rule, text: str) -> object:
    value: object = (text := text.strip())
    if rule is DOLLARS and re.fullmatch(r"\$?(\d+\.?\d*|\.\d+)", text):
        value = float(text.removeprefix("$"))
    elif rule in (COUNT, REPEATS) and re.fullmatch(r"\d{1,18}|\d{1,3}([,_]\d{3}){1,5}", text):
        value = int(text.replace(",", ""))
    if not rule.accepts(value):
        raise RelayError(f"{origin} must be {rule.wanted.removesuffix(', without quotes')}.")
    return value


def _destinations(config: Json, options: Json, registry: Registry, warnings: list[str]) -> Iterator[Destination]:
    if not config.get("enabled", True):
        return
    around = Surroundings(str(Path.cwd()), options, os.environ, warnings)
    for spec in registry.formats.values():
        sections = {name: config[name] for name in spec.sections if config.get(name)}
        for name, section in sections.items():
            if "enabled" not in section:
                warnings.append(f"{name} has settings, but stays off until it has enabled = true.")
        if switched_on := {name: section for name, section in sections.items() if section.get("enabled")}:
            yield from spec.destinations(switched_on, around)


def _merge(target: Json, source: Json) -> None:
    """Merge tables and replace lists, except that no file can take away another's masking patterns or tool rules."""
    for key, value in source.items():
        if isinstance(value, dict):
            _merge(target.setdefault(key, {}), value)
        else:
            adds_up = key in ("patterns", "deny") and isinstance(value, list)
            target[key] = target.get(key, []) + value if adds_up else value

"""Changes a Hermes home: for as long as a run needs it, or for good, so that plain `hermes` reports to a daemon."""

import contextlib
import hashlib
import json
import operator
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from relay import __version__
from relay.config.settings import DEFAULT_BIND
from relay.hooks.common.settings import value_at
from relay.hooks.hermes import yaml_edit
from relay.hooks.hermes.home import HermesConfig, find_home, is_forwarder
from relay.hooks.hermes.plugin import EVENTS
from relay.hooks.hermes.yaml_edit import Additions, Location, TextEdit, YamlError
from relay.spec.agent import Change, SetUp
from relay.util.errors import RelayError
from relay.util.files import make_folder, write_atomically
from relay.util.jsonio import Json, obj, parse_object, string
from relay.util.locks import is_held, is_held_in_locked_folder, locked_file, locked_folder

DAEMON_URL = f"http://{DEFAULT_BIND}"
_PLUGIN = "relay"
ENABLED = ("plugins", "enabled")
_DISABLED = ("plugins", "disabled")
_HOOK_LISTS = [("hooks", event) for event in EVENTS]

_Removals = Mapping[Location, Callable[[Any], bool]]  # which items go from the list at each location
_Steps = Mapping[str, Callable[[], object]]  # by their descriptions


def _note_path(config: Path) -> Path:
    real = config.resolve()
    return real.with_name(f".{real.name}.relay-run")


def _locks_of(note: Path) -> list[Path]:
    return [each for each in note.parent.iterdir() if each.name.startswith(f"{note.name}-")]


def has_leftovers(config: Path) -> bool:
    note = _note_path(config)
    return note.exists() and not any(map(is_held, _locks_of(note)))


def _clear_leftovers(config: Path) -> None:
    if _note_path(config).exists():
        with locked_folder(_note_path(config).parent):
            _undo_unless_held(config)


@contextlib.contextmanager
def leased(config: Path, wanted: Callable[[HermesConfig], Additions], folder: Path | None = None) -> Iterator[None]:
    """Add entries to a config for as long as any run needs them. A `folder` holds the plugin for as long.

    A note beside the config lists what was added and how to take it back. Each run locks a file of its own beside the
    note, and the last one out undoes everything. A note with no such lock was left by a killed run, and the next run
    undoes it. The note never copies the config, which may hold keys.
    """
    note = _note_path(config)
    make_folder(note.parent)
    try:
        with contextlib.ExitStack() as held:
            with locked_folder(note.parent):
                _undo_unless_held(config)
                note.touch(0o600)
                held.enter_context(locked_file(note.with_name(f"{note.name}-{os.urandom(4).hex()}")))
                _add(HermesConfig(config), note, wanted, folder)
            if folder:
                _write_plugin(folder)
            yield
    finally:
        _clear_leftovers(config)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _add(config: HermesConfig, note: Path, wanted: Callable[[HermesConfig], Additions], folder: Path | None) -> None:
    additions = wanted(config)
    with _blaming(config):
        edits = yaml_edit.add(config.text, additions)
    text = yaml_edit.apply(config.text, edits)
    fresh = {"existed": config.path.exists(), "digest": _digest(config.text), "edits": [], "added": [], "created": []}
    state: Json = parse_object(note.read_bytes()) or fresh | {"folders": []}
    is_untouched = state["digest"] == _digest(config.text)
    state["digest"] = _digest(text) if is_untouched else ""
    state["edits"] += edits
    state["added"] += additions.items()
    locations = {location[:depth] for location in additions for depth in range(1, len(location) + 1)}
    state["created"] += [each for each in locations if each[-1] not in (value_at(config.data, *each[:-1]) or {})]
    state["folders"] += [str(folder)] if folder else []
    write_atomically(note, [json.dumps(state).encode()])  # first, so that no crash leaves entries that it lacks
    if edits:
        config.save(text)


def _undo_unless_held(path: Path) -> None:
    note = _note_path(path)
    if not note.exists() or any(map(is_held_in_locked_folder, _locks_of(note))):
        return
    if state := parse_object(note.read_bytes()):
        if state["added"] and path.exists():
            config = HermesConfig(path)
            config.save(text := _without_ours(config, state))
            if not (text or state["existed"]):
                path.resolve().unlink()
        for folder in map(Path, state["folders"]):
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.parent.rmdir()
    for each in (*_locks_of(note), note):
        each.unlink()


def _without_ours(config: HermesConfig, state: Json) -> str:
    text = config.text
    if _digest(text) == state["digest"]:
        return yaml_edit.undo(text, [TextEdit(*edit) for edit in state["edits"]])
    with _blaming(config):
        for location, item in state["added"]:
            is_ours = partial(operator.eq, item)
            text = yaml_edit.remove(text, tuple(location), is_ours, lambda each: list(each) in state["created"])
    return text


@contextlib.contextmanager
def _blaming(config: HermesConfig) -> Iterator[None]:
    """Name the config in the error of an edit that cannot be made."""
    try:
        yield
    except YamlError as error:
        raise config.error(error) from None


def _plugin_files(name: str) -> dict[str, bytes]:
    manifest = f'name: {name}\nversion: "{__version__}"\ndescription: Forwards lifecycle hooks to a relay gateway.\n'
    return {"plugin.yaml": manifest.encode(), "__init__.py": Path(__file__).with_name("plugin.py").read_bytes()}


def _write_plugin(folder: Path) -> None:
    make_folder(folder)
    for name, content in _plugin_files(folder.name).items():
        write_atomically(folder / name, [content])


def has_plugin(config: HermesConfig) -> bool:
    is_on = _PLUGIN in config.items_at(ENABLED) and _PLUGIN not in config.items_at(_DISABLED)
    return is_on and (_plugin_folder(config) / "__init__.py").exists()


def is_plugin_current(config: HermesConfig) -> bool:
    folder, files = _plugin_folder(config), _plugin_files(_PLUGIN).items()
    return all((folder / name).exists() and (folder / name).read_bytes() == content for name, content in files)


def _plugin_folder(config: HermesConfig) -> Path:
    return config.home / "plugins" / _PLUGIN


def _is_our_plugin(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return b"to a relay gateway" in (folder / "plugin.yaml").read_bytes()
    return False


def _change(config: HermesConfig, removals: _Removals, additions: Additions, steps: _Steps) -> Change:
    """Plan a lasting edit to the config, and the steps that go with it."""
    text = config.text
    with _blaming(config):
        for location, is_ours in removals.items():
            if any(map(is_ours, config.items_at(location))):
                text = yaml_edit.remove(text, location, is_ours, lambda _: True)
        text = yaml_edit.apply(text, yaml_edit.add(text, additions))

    def apply() -> None:
        make_folder(config.home)
        with locked_folder(config.path.resolve().parent):
            if HermesConfig(config.path).raw != config.raw:
                raise config.error("it changed while relay was asking")
            for step in steps.values():
                step()
            if text != config.text and not config.save(text) and not config.path.is_symlink():
                config.path.unlink()

    return Change(config.path, config.text, text, list(steps), apply)


def _install_plugin(config: HermesConfig) -> Change:
    folder = _plugin_folder(config)
    if (folder / "plugin.yaml").exists() and not _is_our_plugin(folder):
        raise config.error(f"{folder} holds someone else's plugin")
    additions: Additions = {} if _PLUGIN in config.items_at(ENABLED) else {ENABLED: _PLUGIN}
    steps = {} if is_plugin_current(config) else {f"write the plugin to {folder}": lambda: _write_plugin(folder)}
    return _change(config, {_DISABLED: lambda name: name == _PLUGIN}, additions, steps)


def _uninstall_plugin(config: HermesConfig) -> Change:
    folder = _plugin_folder(config)
    if folder.exists() and not _is_our_plugin(folder):
        return _change(config, {}, {}, {})
    steps = {f"delete {folder}": lambda: shutil.rmtree(folder)} if folder.exists() else {}
    return _change(config, {ENABLED: lambda name: name == _PLUGIN}, {}, steps)


def _is_lasting(entry: Any) -> bool:
    """Tell a lasting entry of ours from a single run's, which names no gateway, and from anyone else's."""
    command = string(obj(entry).get("command"))
    return is_forwarder(command) and "--gateway-url" in command


def _install_hooks(config: HermesConfig, command: str) -> Change:
    """Add lasting hooks, and replace the entries of a relay that lived elsewhere."""

    def is_outdated(entry: Any) -> bool:
        return _is_lasting(entry) and entry["command"] != command

    hooks, allowlist = [(event, command) for event in EVENTS], config.allowlist
    missing: Additions = {("hooks", hook[0]): {"command": command} for hook in hooks if hook not in config.hooks()}
    steps = {f"approve those hooks, and no others, in {allowlist.path}": lambda: allowlist.approve(hooks)}
    return _change(config, dict.fromkeys(_HOOK_LISTS, is_outdated), missing, steps if allowlist.lacking(hooks) else {})


def _uninstall_hooks(config: HermesConfig) -> Change:
    has_any = any(_is_lasting(entry) for location in _HOOK_LISTS for entry in config.items_at(location))
    steps = {f"withdraw their approval in {config.allowlist.path}": lambda: config.allowlist.revoke(_is_lasting)}
    return _change(config, dict.fromkeys(_HOOK_LISTS, _is_lasting), {}, steps if has_any else {})


def _active_config() -> HermesConfig:
    path = find_home(os.environ) / "config.yaml"
    _clear_leftovers(path)
    return HermesConfig(path)


def set_up(relay: list[str]) -> SetUp:
    config = _active_config()
    command = shlex.join([*relay, "hook-forward", "hermes", "--gateway-url", DAEMON_URL])
    return SetUp({"hooks_path": str(config.path)}, [_install_hooks(config, command)])


def reset(tables: Sequence[tuple[Path, Json]]) -> list[Change]:
    paths = [_active_config().path]
    paths += [base / Path(table["hooks_path"]).expanduser() for base, table in tables if "hooks_path" in table]
    distinct = {path.resolve(): path for path in paths}
    return [_uninstall_hooks(HermesConfig(path)) for path in distinct.values()]


def plugin_change(profile: str | None, *, is_wanted: bool) -> Change:
    home = find_home(os.environ, ["-p", profile] if profile else [])
    if profile and not home.exists():
        raise RelayError(f"Hermes has no profile {profile}. List them with: hermes profile list")
    config = HermesConfig(home / "config.yaml")
    return _install_plugin(config) if is_wanted else _uninstall_plugin(config)

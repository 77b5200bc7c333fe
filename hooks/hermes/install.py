"""Changes a Hermes home: for as long as a run needs it, or for good, so that plain `hermes` reports to a daemon."""

import contextlib
import functools
import hashlib
import json
import operator
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relay import __version__
from relay.hooks.forward import DEFAULT_URL
from relay.hooks.hermes import yaml_edit
from relay.hooks.hermes.home import Allowlist, HermesConfig, find_home, forwarder_program
from relay.hooks.hermes.plugin import EVENTS
from relay.hooks.hermes.yaml_edit import Additions, TextEdit
from relay.spec.agent import SetUp
from relay.util.errors import RelayError
from relay.util.files import make_folder, write_atomically
from relay.util.jsonio import Json, obj, parse_object
from relay.util.locks import is_held, is_held_in_locked_folder, locked_file, locked_folder

_PLUGIN = "relay"
ENABLED = ("plugins", "enabled")
_DISABLED = ("plugins", "disabled")


def _note_path(config: Path) -> Path:
    real = config.resolve()
    return real.with_name(f".{real.name}.relay-run")


def _files_of(note: Path) -> list[Path]:
    """Return each run's lock, and then the note, which is what an earlier release locks."""
    return [*(each for each in note.parent.iterdir() if each.name.startswith(f"{note.name}-")), note]


def has_leftovers(config: Path) -> bool:
    return _note_path(config).exists() and not any(map(is_held, _files_of(_note_path(config))))


def _clear_leftovers(config: Path) -> None:
    if _note_path(config).exists():
        with locked_folder(_note_path(config).parent):
            _undo_unless_held(config)


@contextlib.contextmanager
def leased(config: Path, wanted: Callable[[HermesConfig], Additions], folder: Path | None = None) -> Iterator[None]:
    """Add entries to a config for as long as any run needs them. `folder` is one of ours that must last as long.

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
            yield
    finally:
        _clear_leftovers(config)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _add(config: HermesConfig, note: Path, wanted: Callable[[HermesConfig], Additions], folder: Path | None) -> None:
    additions = wanted(config)
    edits = config.additions(additions)
    text = yaml_edit.apply(config.text, edits)
    fresh = {"existed": config.path.exists(), "digest": _digest(config.text), "edits": [], "added": [], "created": []}
    state: Json = parse_object(note.read_bytes()) or fresh | {"folders": []}
    is_untouched = state["digest"] == _digest(config.text)
    state["digest"] = _digest(text) if is_untouched else ""
    state["edits"] += edits
    state["added"] += additions.items()
    locations = {location[:depth] for location in additions for depth in range(1, len(location) + 1)}
    state["created"] += [each for each in locations if each[-1] not in (yaml_edit.at(config.data, each[:-1]) or {})]
    state["folders"] += [str(folder)] if folder else []
    write_atomically(note, [json.dumps(state).encode()])  # first, so that no crash leaves entries that it lacks
    if edits:
        config.save(text)


def _undo_unless_held(path: Path) -> None:
    note = _note_path(path)
    if not note.exists() or any(map(is_held_in_locked_folder, _files_of(note))):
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
    for each in _files_of(note):
        each.unlink()


def _without_ours(config: HermesConfig, state: Json) -> str:
    text = config.text
    if _digest(text) == state["digest"]:
        return yaml_edit.undo(text, [TextEdit(*edit) for edit in state["edits"]])
    try:
        for location, item in state["added"]:
            is_ours = functools.partial(operator.eq, item)
            text = yaml_edit.remove(text, tuple(location), is_ours, lambda each: list(each) in state["created"])
    except yaml_edit.YamlError as error:
        raise config.error(error) from None
    return text


@dataclass
class ConfigChange:
    """An edit to Hermes's config. Nothing is done until `apply`."""

    config: HermesConfig
    text: str
    steps: dict[str, Callable[[], object]] = field(default_factory=dict)  # by their descriptions

    @property
    def path(self) -> Path:
        return self.config.path

    @property
    def before(self) -> str:
        return self.config.text

    def apply(self) -> None:
        path = self.path
        make_folder(path.parent)
        with locked_folder(path.resolve().parent):
            if HermesConfig(path).raw != self.config.raw:
                raise self.config.error(ValueError("it changed while relay was asking"))
            for step in self.steps.values():
                step()
            if self.text != self.config.text and not self.config.save(self.text) and not path.is_symlink():
                path.unlink()


def _plugin_files(name: str) -> dict[str, bytes]:
    manifest = f'name: {name}\nversion: "{__version__}"\ndescription: Forwards lifecycle hooks to a relay gateway.\n'
    return {"plugin.yaml": manifest.encode(), "__init__.py": Path(__file__).with_name("plugin.py").read_bytes()}


def write_plugin(folder: Path) -> None:
    make_folder(folder)
    for name, content in _plugin_files(folder.name).items():
        write_atomically(folder / name, [content])


def has_plugin(config: HermesConfig) -> bool:
    is_on = _PLUGIN in yaml_edit.items_at(config.data, ENABLED) and _PLUGIN not in yaml_edit.items_at(
        config.data, _DISABLED
    )
    return is_on and (_plugin_folder(config) / "__init__.py").exists()


def is_plugin_current(config: HermesConfig) -> bool:
    folder, files = _plugin_folder(config), _plugin_files(_PLUGIN).items()
    return all((folder / name).exists() and (folder / name).read_bytes() == content for name, content in files)


def _plugin_folder(config: HermesConfig) -> Path:
    return config.path.parent / "plugins" / _PLUGIN


def _is_our_plugin(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return b"to a relay gateway" in (folder / "plugin.yaml").read_bytes()
    return False


def _edited(
    config: HermesConfig, removals: dict[yaml_edit.Location, Callable[[Any], bool]], additions: yaml_edit.Additions
) -> str:
    text = config.text
    try:
        for location, is_ours in removals.items():
            if any(map(is_ours, yaml_edit.items_at(config.data, location))):
                text = yaml_edit.remove(text, location, is_ours, lambda _: True)
        return yaml_edit.apply(text, yaml_edit.add(text, additions)) if additions else text
    except yaml_edit.YamlError as error:
        raise config.error(error) from None


def _install_plugin(config: HermesConfig) -> ConfigChange:
    folder = _plugin_folder(config)
    if (folder / "plugin.yaml").exists() and not _is_our_plugin(folder):
        raise config.error(ValueError(f"{folder} holds someone else's plugin"))
    additions: yaml_edit.Additions = {} if _PLUGIN in yaml_edit.items_at(config.data, ENABLED) else {ENABLED: _PLUGIN}
    change = ConfigChange(config, _edited(config, {_DISABLED: lambda name: name == _PLUGIN}, additions))
    if not is_plugin_current(config):
        change.steps[f"write the plugin to {folder}"] = lambda: write_plugin(folder)
    return change


def _uninstall_plugin(config: HermesConfig) -> ConfigChange:
    folder = _plugin_folder(config)
    if folder.exists() and not _is_our_plugin(folder):
        return ConfigChange(config, config.text)
    change = ConfigChange(config, _edited(config, {ENABLED: lambda name: name == _PLUGIN}, {}))
    if folder.exists():
        change.steps[f"delete {folder}"] = lambda: shutil.rmtree(folder)
    return change


def _is_lasting(entry: Any) -> bool:
    """Tell a lasting entry from a single run's, which names no gateway."""
    return bool(forwarder_program(entry)) and "--gateway-url" in obj(entry)["command"]


def _install_hooks(config: HermesConfig, command: str) -> ConfigChange:
    """Add lasting hooks, and replace the entries of a relay that lived elsewhere."""

    def is_outdated(entry: Any) -> bool:
        return _is_lasting(entry) and entry["command"] != command

    hooks = [(event, command) for event in EVENTS]
    missing: yaml_edit.Additions = {
        ("hooks", hook[0]): {"command": command} for hook in hooks if hook not in config.hooks()
    }
    change = ConfigChange(config, _edited(config, {("hooks", event): is_outdated for event in EVENTS}, missing))
    allowlist = Allowlist(config.path.parent)
    if allowlist.unapproved(hooks):
        change.steps[f"approve those hooks, and no others, in {allowlist.path}"] = lambda: allowlist.approve(hooks)
    return change


def _uninstall_hooks(config: HermesConfig) -> ConfigChange:
    change = ConfigChange(config, _edited(config, {("hooks", event): _is_lasting for event in EVENTS}, {}))
    allowlist = Allowlist(config.path.parent)
    if change.text != config.text:
        change.steps[f"withdraw their approval in {allowlist.path}"] = lambda: allowlist.revoke(_is_lasting)
    return change


def _active_config() -> HermesConfig:
    path = find_home(os.environ) / "config.yaml"
    _clear_leftovers(path)
    return HermesConfig(path)


def set_up(relay: list[str]) -> SetUp:
    config = _active_config()
    command = shlex.join([*relay, "hook-forward", "hermes", "--gateway-url", DEFAULT_URL])
    return SetUp({"hooks_path": str(config.path)}, [_install_hooks(config, command)])


def reset(tables: Sequence[tuple[Path, Json]]) -> list[ConfigChange]:
    paths = [_active_config().path]
    paths += [base / Path(table["hooks_path"]).expanduser() for base, table in tables if "hooks_path" in table]
    distinct = {path.resolve(): path for path in paths}
    return [_uninstall_hooks(HermesConfig(path)) for path in distinct.values()]


def plugin_change(profile: str | None, *, is_wanted: bool) -> ConfigChange:
    home = find_home(os.environ, ["-p", profile] if profile else [])
    if profile and not home.exists():
        raise RelayError(f"Hermes has no profile {profile}. List them with: hermes profile list")
    config = HermesConfig(home / "config.yaml")
    return _install_plugin(config) if is_wanted else _uninstall_plugin(config)

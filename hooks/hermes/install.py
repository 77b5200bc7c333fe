"""Makes lasting changes to a Hermes home, for bare `hermes` against the daemon: shell hooks, or the plugin."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relay import __version__
from relay.hooks.forward import DEFAULT_URL
from relay.hooks.hermes import yaml_edit
from relay.hooks.hermes.home import Allowlist, HermesConfig, find_home, forwarder_program
from relay.hooks.hermes.lease import clear_leftovers
from relay.hooks.hermes.plugin import EVENTS
from relay.spec.agent import SetUp
from relay.util.errors import RelayError
from relay.util.files import make_folder, write_atomically
from relay.util.jsonio import Json, obj
from relay.util.locks import locked_folder

PLUGIN = "relay"
ENABLED = ("plugins", "enabled")
_DISABLED = ("plugins", "disabled")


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


def plugin_files(name: str) -> dict[str, bytes]:
    manifest = f'name: {name}\nversion: "{__version__}"\ndescription: Forwards lifecycle hooks to a relay gateway.\n'
    folder = Path(__file__).parent
    return {
        "plugin.yaml": manifest.encode(),
        "side_calls.py": (folder / "side_calls.py").read_bytes(),
        "__init__.py": (folder / "plugin.py").read_bytes(),
    }


def write_plugin(folder: Path) -> None:
    make_folder(folder)
    for name, content in plugin_files(folder.name).items():
        write_atomically(folder / name, [content])


def has_plugin(config: HermesConfig) -> bool:
    is_on = PLUGIN in yaml_edit.items_at(config.data, ENABLED) and PLUGIN not in yaml_edit.items_at(
        config.data, _DISABLED
    )
    return is_on and (_plugin_folder(config) / "__init__.py").exists()


def is_plugin_current(config: HermesConfig) -> bool:
    folder, files = _plugin_folder(config), plugin_files(PLUGIN).items()
    return all((folder / name).exists() and (folder / name).read_bytes() == content for name, content in files)


def _plugin_folder(config: HermesConfig) -> Path:
    return config.path.parent / "plugins" / PLUGIN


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


def install_plugin(config: HermesConfig) -> ConfigChange:
    folder = _plugin_folder(config)
    if (folder / "plugin.yaml").exists() and not _is_our_plugin(folder):
        raise config.error(ValueError(f"{folder} holds someone else's plugin"))
    additions: yaml_edit.Additions = {} if PLUGIN in yaml_edit.items_at(config.data, ENABLED) else {ENABLED: PLUGIN}
    change = ConfigChange(config, _edited(config, {_DISABLED: lambda name: name == PLUGIN}, additions))
    if not is_plugin_current(config):
        change.steps[f"write the plugin to {folder}"] = lambda: write_plugin(folder)
    return change


def uninstall_plugin(config: HermesConfig) -> ConfigChange:
    folder = _plugin_folder(config)
    if folder.exists() and not _is_our_plugin(folder):
        return ConfigChange(config, config.text)
    change = ConfigChange(config, _edited(config, {ENABLED: lambda name: name == PLUGIN}, {}))
    if folder.exists():
        change.steps[f"delete {folder}"] = lambda: shutil.rmtree(folder)
    return change


def _is_lasting(entry: Any) -> bool:
    """Tell a lasting entry from a single run's, which names no gateway."""
    return bool(forwarder_program(entry)) and "--gateway-url" in obj(entry)["command"]


def install_hooks(config: HermesConfig, command: str) -> ConfigChange:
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


def uninstall_hooks(config: HermesConfig) -> ConfigChange:
    change = ConfigChange(config, _edited(config, {("hooks", event): _is_lasting for event in EVENTS}, {}))
    allowlist = Allowlist(config.path.parent)
    if change.text != config.text:
        change.steps[f"withdraw their approval in {allowlist.path}"] = lambda: allowlist.revoke(_is_lasting)
    return change


def _active_config() -> HermesConfig:
    path = find_home(os.environ) / "config.yaml"
    clear_leftovers(path)
    return HermesConfig(path)


def set_up(relay: list[str]) -> SetUp:
    config = _active_config()
    command = shlex.join([*relay, "hook-forward", "hermes", "--gateway-url", DEFAULT_URL])
    return SetUp({"hooks_path": str(config.path)}, [install_hooks(config, command)])


def reset(tables: Sequence[tuple[Path, Json]]) -> list[ConfigChange]:
    paths = [_active_config().path]
    paths += [base / Path(table["hooks_path"]).expanduser() for base, table in tables if "hooks_path" in table]
    distinct = {path.resolve(): path for path in paths}
    return [uninstall_hooks(HermesConfig(path)) for path in distinct.values()]


def plugin_change(profile: str | None, *, is_wanted: bool) -> ConfigChange:
    home = find_home(os.environ, ["-p", profile] if profile else [])
    if profile and not home.exists():
        raise RelayError(f"Hermes has no profile {profile}. List them with: hermes profile list")
    config = HermesConfig(home / "config.yaml")
    return install_plugin(config) if is_wanted else uninstall_plugin(config)

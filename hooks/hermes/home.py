"""Finds the Hermes that a command starts: its code, its home, its config file, and its list of approved hooks."""

import contextlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from relay.hooks.common.jsonl import open_regular
from relay.hooks.common.settings import option_values, value_at
from relay.hooks.hermes import yaml_edit
from relay.hooks.hermes.places import named_home, root_of
from relay.util.errors import RelayError
from relay.util.files import decode_text, encode_like, write_atomically
from relay.util.jsonio import Json, label, obj, objects, parse_object, string
from relay.util.locks import locked_file

Hook = tuple[str, str]  # an event and a command

_PACKAGE = "hermes_cli"
_METADATA = "hermes_agent-*.dist-info"
_MOST_WRAPPERS = 4
_LONGEST_WRAPPER = 16_384
_SHELL = re.compile(r"#!.*\b(?:ba|da|z)?sh\b")
_EXEC = re.compile(r"^\s*exec\s+(.*)", re.MULTILINE)
_VERSION = re.compile(r"""^__version__ = ["']([\w.+-]+)["']""", re.MULTILINE)
_BASE_URL = re.compile(r"""base_url\w*\s*=\s*\(?\s*["'](https://[\w.:-]+)""", re.IGNORECASE)
_NAMING_PROVIDERS = (f"{_PACKAGE}/auth*.py", f"{_PACKAGE}/providers.py", "plugins/model-providers/*/*.py")


def named_profile(arguments: Sequence[str]) -> str | None:
    names = (value for _, value in option_values(arguments, "-p", "--profile"))
    return next((name for name in names if re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name)), None)


def find_home(environment: Mapping[str, str], arguments: Sequence[str] = ()) -> Path:
    home = named_home(environment)
    is_profile = home.parent.name == "profiles"
    root = root_of(home)
    profile = named_profile(arguments)
    if profile is None and not is_profile:
        with contextlib.suppress(OSError, ValueError):
            profile = (root / "active_profile").read_text().strip()
        profile = None if profile == "default" else profile
    if not profile:
        return home
    return root if profile.lower() == "default" else root / "profiles" / profile.lower()


def is_forwarder(command: str) -> bool:
    """Tell whether a hook's command forwards to relay."""
    try:
        words = shlex.split(command)
    except ValueError:
        return False
    return "hook-forward" in words and (Path(words[0]).name == "relay" or "relay.wrapper" in words)


class HermesConfig:
    """Holds one config.yaml, as it was when it was read."""

    def __init__(self, path: Path) -> None:
        self.path, self.home = path, path.parent
        self.allowlist = Allowlist(self.home / "shell-hooks-allowlist.json")
        try:
            self.raw = path.read_bytes() if path.exists() else b""
            self.text = decode_text(self.raw)
            self.data = yaml_edit.load(self.text)
        except (OSError, ValueError) as error:
            raise self.error(error) from None

    def setting(self, *keys: str) -> str:
        return string(value_at(self.data, *keys))

    def items_at(self, location: yaml_edit.Location) -> list[Any]:
        return yaml_edit.items_at(self.data, location)

    def error(self, cause: Exception | str) -> RelayError:
        return RelayError(f"cannot use {self.path}: {cause}. It was left as it is; fix it and try again.")

    def save(self, text: str) -> bytes:
        data = encode_like(self.raw, text)
        if data != self.raw:
            write_atomically(self.path, [data], keep_mode=True)
        return data

    def hooks(self) -> list[Hook]:
        listed = obj(self.data.get("hooks")).items()
        return [(event, string(each.get("command")).strip()) for event, entries in listed for each in objects(entries)]

    def forwarders(self) -> list[Hook]:
        return [hook for hook in self.hooks() if is_forwarder(hook[1])]

    def unapproved(self, hooks: Sequence[Hook]) -> list[Hook]:
        """Return the hooks that Hermes would ask the user about."""
        return [] if self.data.get("hooks_auto_accept") else self.allowlist.lacking(hooks)

    def missing_events(self, events: Iterable[str]) -> list[str]:
        working = {event for event, command in self.forwarders() if shutil.which(shlex.split(command)[0])}
        return [event for event in events if event not in working]

    def credentials(self) -> list[str]:
        providers = [self.data.get("model"), *objects(self.data.get("custom_providers"))]
        return [key for each in providers if (key := string(obj(each).get("api_key"))) and "${" not in key]

    def base_urls(self) -> list[str]:
        """Return the base URLs of the provider in use."""
        name = self.setting("model", "provider").removeprefix("custom:")
        named = [each for each in objects(self.data.get("custom_providers")) if each.get("name") == name]
        providers = [self.data.get("model"), *named, value_at(self.data, "providers", name)]
        return [url for each in providers if (url := string(value_at(each, "base_url")))]

    def all_base_urls(self) -> list[str]:
        """Return the base URL of every model that Hermes may call: fallbacks, subagents' and auxiliary ones too."""
        tables = [self.data.get(key) for key in ("model", "delegation", "fallback_model")]
        tables += [each for key in ("custom_providers", "fallback_providers") for each in objects(self.data.get(key))]
        tables += [each for key in ("providers", "auxiliary") for each in obj(self.data.get(key)).values()]
        return [url for each in tables for key in ("base_url", "api", "url") if (url := string(obj(each).get(key)))]

    def side_providers(self) -> dict[str, str]:
        """Map each kind of side call that does not follow the main model to its base URL, which may be empty."""
        tasks = {str(name): obj(task) for name, task in obj(self.data.get("auxiliary")).items()}
        return {
            name: string(task.get("base_url"))
            for name, task in tasks.items()
            if task.get("base_url") or string(task.get("provider")).lower() not in ("", "auto", "main")
        }

    def codex_setting(self, provider: str) -> str:
        """Name the setting that hands turns to a Codex subprocess, if one does. `provider` is the one in use."""
        name = provider.removeprefix("custom:")
        own = [each for each in objects(self.data.get("custom_providers")) if label(each.get("name")).lower() == name]
        own += filter(None, [obj(value_at(self.data, "providers", name))])
        settings = [(f"{table}.api_mode", self.setting(table, "api_mode")) for table in ("model", "delegation")]
        settings += [(f"the {key} of {name}", string(one.get(key))) for one in own for key in ("api_mode", "transport")]
        if own or re.search("openai|codex|chatgpt|custom|^(auto)?$", provider):  # any other ignores it
            settings.append(("model.openai_runtime", self.setting("model", "openai_runtime")))
        return next((key for key, value in settings if value.strip().lower() == "codex_app_server"), "")

    @property
    def isolates_plugins(self) -> bool:
        """Tell whether Hermes runs plugins in a process of their own, from which ours cannot stop a call."""
        return self.setting("plugins", "isolation").strip().lower() == "host"


class Allowlist(NamedTuple):
    """The file in which Hermes lists the shell hooks that the user has approved."""

    path: Path

    def _read(self) -> Json:
        return (parse_object(self.path.read_bytes()) if self.path.exists() else None) or {}

    def lacking(self, hooks: Sequence[Hook]) -> list[Hook]:
        approved = [(each.get("event"), each.get("command")) for each in objects(self._read().get("approvals"))]
        return [hook for hook in hooks if hook not in approved]

    def approve(self, hooks: Sequence[Hook]) -> None:
        if not self.lacking(hooks):
            return
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        with self._editing() as approvals:
            approvals += [{"event": event, "command": text, "approved_at": now} for event, text in self.lacking(hooks)]

    def revoke(self, is_ours: Callable[[Json], object]) -> None:
        if any(map(is_ours, objects(self._read().get("approvals")))):
            with self._editing() as approvals:
                approvals[:] = [each for each in approvals if not is_ours(each)]

    @contextlib.contextmanager
    def _editing(self) -> Iterator[list[Json]]:
        with locked_file(Path(f"{self.path}.lock")):  # the lock that Hermes takes
            document = self._read()
            document["approvals"] = approvals = objects(document.get("approvals"))
            yield approvals
            write_atomically(self.path, [json.dumps(document, indent=2, sort_keys=True).encode()], keep_mode=True)


class Installation:
    """Finds Hermes's code without running it: asking Hermes takes a second, and its hooks do not say.

    pip and pipx put a link on PATH, and the code in site-packages. The makers' install script puts a shell wrapper on
    PATH, which names a program inside a git checkout. That program may be a wrapper too.
    """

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
        patterns = (_METADATA, f"*venv/lib/python*/site-packages/{_METADATA}")
        found = next((path for pattern in patterns for path in self._root.glob(pattern)), None)
        return found.name.removeprefix("hermes_agent-").removesuffix(".dist-info") if found else ""

    def provider_urls(self, home: Path) -> list[str]:
        """List the base URLs of this Hermes's built-in providers, and of those that the user has added as plugins."""
        folders = filter(None, (self._root, home))
        files = (file for folder in folders for pattern in _NAMING_PROVIDERS for file in folder.glob(pattern))
        return sorted({url for file in files for url in _BASE_URL.findall(_text_of(file))})


def installed_version(executable: str) -> str:
    return Installation(executable).version()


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
        for origin in packages.glob(f"{_METADATA}/direct_url.json"):  # an editable install's
            checkout = Path(unquote(label((parse_object(_text_of(origin)) or {}).get("url"))).removeprefix("file://"))
            if checkout.is_absolute() and (checkout / _PACKAGE).is_dir():
                return checkout
    return None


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

"""Reads one TOML file as people save it, and checks it against the schema."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from relay.config.schema import PLUGINS_FILE, POLICY_SHAPE, components_shape, config_shape
from relay.spec.policy import likely_meant, selectors_of
from relay.spec.registry import Registry
from relay.spec.rules import FLAG, NAME, TABLE, Choice, Rule, Unsupported
from relay.util.errors import RelayError
from relay.util.files import decode_text
from relay.util.jsonio import Json, obj

CONFIG, PLUGINS = "config.toml", "plugins.toml"
Key = tuple[str | int, ...]
Setting = tuple[Key, Any, Rule | Choice, Json]  # a key, its value, its rule, and the table that it stands in
_LEFT_OUT = object()
_TOOL_RULES = ("policy", "deny")


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word.lower().replace("-", "_"), list(known), 1)
    return f' Did you mean "{close[0]}"?' if close else ""


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise RelayError(f"cannot read {path}: {error.strerror}. Check its name and permissions.") from None
    except ValueError as error:
        raise RelayError(f"{path}: {error}.") from None


class ConfigFile:
    """One checked file. `values` holds the valid settings; those of plugins.toml are keyed by component kind."""

    def __init__(self, path: Path, registry: Registry, text: str | None = None) -> None:
        self.path = path
        self.warnings: list[str] = []
        self.text = re.sub(r"\r\n?", "\n", read_text(path) if text is None else text)
        self._policy: Json = {}
        try:
            document = tomllib.loads(self.text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            hint = _syntax_hint(self.text, str(error))
            raise RelayError(f"{path} is not valid TOML: {error}.{hint} Fix that line.") from None
        is_plugins = path.name == PLUGINS
        self._shape = components_shape(registry) if is_plugins else config_shape(registry)
        self.values: Json = self._components(document) if is_plugins else self._check(document, self._shape, ())

    def settings(self) -> Iterator[Setting]:
        return _settings(self.values, self._shape, ())

    def make_paths_absolute(self, base: Path) -> None:
        for key, value, rule, table in self.settings():
            if isinstance(rule, Rule) and rule.is_path:
                table[str(key[-1])] = os.path.normpath(base / os.path.expanduser(value))

    def _components(self, document: Json) -> Json:
        self._policy = obj(document.get("policy"))
        components: Json = {}
        for component in self._check(document, PLUGINS_FILE, ()).get("components", []):
            shape = {"kind": NAME, "enabled": FLAG, "config": TABLE}
            component = self._check(component, shape, ("components",))
            kind = component.get("kind", "").lower()
            if not kind:
                raise RelayError(f'{self.path} has a component with no "kind".')
            if kind in components:
                raise RelayError(f'{self.path} lists the component "{kind}" twice. Merge the two.')
            known = self._shape.get(kind)
            if isinstance(known, dict):
                config = component.get("config", {})
                self._policy |= obj(config.get("policy"))
                inner = {name: each for name, each in known.items() if name != "enabled"}
                switch = {"enabled": component["enabled"]} if "enabled" in component else {}
                components[kind] = self._check(config, inner, (kind,)) | switch
            elif isinstance(known, Unsupported):
                self._complain("unknown_component", ("kind",), f'the component "{kind}" is not supported', known.advice)
            else:
                advice = did_you_mean(kind, self._shape)
                self._complain("unknown_component", ("kind",), f'unknown component "{kind}"', hint=advice)
        return components

    def _check(self, value: Any, shape: Any, key: Key) -> Any:
        if isinstance(shape, Unsupported):
            self._complain("unknown_field", key, f"{dotted(key)} is not supported", shape.advice)
            return _LEFT_OUT
        if key[:-1] == _TOOL_RULES and isinstance(value, str):  # as in Claude Code's own list
            value = {"tool": value}
        if isinstance(shape, dict):
            self._require(isinstance(value, dict), key, "a table")
            return self._check_table(value, shape, key)
        if isinstance(shape, list):
            self._require(isinstance(value, list), key, "a list, or [[repeated]] tables")
            items = (self._check(item, shape[0], (*key, index)) for index, item in enumerate(value))
            return [item for item in items if item is not _LEFT_OUT]
        if isinstance(shape, Choice):
            choice = value.strip().lower() if isinstance(value, str) else None
            if choice in shape.unsupported:
                self._complain("unsupported_value", key, f'{dotted(key)} = "{value}" is not supported')
                return _LEFT_OUT
            wanted = " or ".join(f'"{each}"' for each in shape.values)
            self._require(choice in shape.values, key, wanted, did_you_mean(str(value), shape.values))
            return choice
        self._require(shape.accepts(value), key, shape.wanted)
        return value.strip() if shape.is_trimmed else _plain(value)

    def _check_table(self, table: Json, shape: Json, key: Key) -> Any:
        checked = {}
        for name, value in table.items():
            if (inner := shape.get(name, shape.get("*"))) is None:
                self._note_unknown((*key, name), shape)
            elif (result := self._check(value, inner, (*key, name))) is not _LEFT_OUT:
                checked[name] = result
            elif isinstance(inner, Choice):
                return _LEFT_OUT
        if key[:1] == ("prices",) and len(key) == 2:
            self._require({"input", "output"} <= checked.keys(), key, "a table with both an input and an output price")
        if key[:-1] == _TOOL_RULES:
            self._check_tool_rule(checked, key)
        return checked

    def _check_tool_rule(self, rule: Json, key: Key) -> None:
        self._require("tool" in rule, key, 'a table with a tool, such as tool = "Bash", or "*" for any')
        subject = f'{self.path}: the tool rule "{rule["tool"]}"'
        try:
            selectors = selectors_of(rule["tool"])
        except ValueError as error:
            raise RelayError(f"{subject} cannot be applied. {error}") from None
        if "\b" in rule.get("arguments", ""):  # TOML has read the \b of a regular expression as a backspace
            raise RelayError(f"{subject} has \\b in double quotes. Put its arguments in single quotes.")
        for meant in filter(None, map(likely_meant, selectors)):
            self.warnings.append(f'{subject} names a tool that relay does not know. Did you mean "{meant}"?')

    def _note_unknown(self, key: Key, shape: Json) -> None:
        """Under [policy] an unknown key is an error, since a limit that is mistyped would hold nothing."""
        hint = did_you_mean(str(key[-1]), shape)
        if key[0] != "policy" or self.path.name == PLUGINS:
            self._complain("unknown_field", key, f"unknown key {dotted(key)}", hint=hint)
            return
        if key[-1] in shape.get("run", ()):
            hint = " Put it under [policy.run], [policy.session], [policy.day] or [policy.daemon]."
        elif key[-1] in POLICY_SHAPE:
            hint = " Put it under [policy]."
        raise RelayError(f"{self._place(key)}: unknown key {dotted(key)}.{hint} Its table takes {', '.join(shape)}.")

    def _require(self, holds: object, key: Key, wanted: str, hint: str = "") -> None:
        if not holds:
            raise RelayError(f"{self._place(key)}: {dotted(key)} must be {wanted}.{hint}")

    def _complain(self, policy: str, key: Key, fault: str, advice: str = "", hint: str = "") -> None:
        if self._policy.get(policy) == "error":
            raise RelayError(f'{self._place(key)}: {fault}.{hint} Remove it, or set policy.{policy} = "warn".')
        if self._policy.get(policy) != "ignore":
            joined = (
                f"{fault}, so that entry is ignored" if policy == "unsupported_value" else f"{fault}; it is ignored"
            )
            self.warnings.append(f"{self._place(key)}: {joined}{f' ({advice})' if advice else ''}.{hint}")

    def _place(self, key: Key) -> str:
        """Return the key's file and line. The parser keeps no positions, so this searches for its parts in turn."""
        position, found = 0, None
        for part in key:
            name = re.compile(rf"^[^#\n]*?(?<![\w/-])({re.escape(str(part))})[\"']?\s*[=.\]]", re.MULTILINE)
            if isinstance(part, str) and (found := name.search(self.text, position)):
                position = found.start()
        line = self.text.count("\n", 0, position) + 1
        return f"{self.path}, line {line}" if found or position else str(self.path)


def _syntax_hint(text: str, error: str) -> str:
    hint = ""
    if re.search("[“”‘’]", text):
        hint += " Use straight quotes."
    if "\xa0" in text:
        hint += " The file has a no-break space, as text copied from the web does."
    if "\\" in error or "hex" in error:
        hint += " In a path, write / for a backslash."
    return hint


def _settings(table: Json, shape: Json, key: Key) -> Iterator[Setting]:
    for name, value in table.items():
        inner = shape[name] if name in shape else shape["*"]
        item = inner[0] if isinstance(inner, list) else inner
        if isinstance(inner, dict):
            yield from _settings(value, inner, (*key, name))
        elif isinstance(item, dict):
            for index, each in enumerate(value):
                yield from _settings(each, item, (*key, name, index))
        else:
            yield (*key, name), value, item, table


def _plain(value: Any) -> Any:
    """Return the value with its dates as text, since JSON has none."""
    return json.loads(json.dumps(value, default=lambda moment: moment.isoformat()))

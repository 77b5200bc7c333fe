"""Edits a TOML file, keeping its comments, order, encoding and line ends."""

from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT, InlineTable, Item

from relay.config.files import PLUGINS, ConfigFile, read_text
from relay.spec.registry import Registry
from relay.util.files import encode_like, make_folder, write_atomically

Table = MutableMapping[str, Any]
_NEEDED = ("kind", "version")  # as long as anything stands beside them


class Draft:
    """Holds the changes to one file. Nothing is written until `save`."""

    def __init__(self, path: Path, registry: Registry, tag: str = "") -> None:
        """Start an edit. New keys get `tag` as a comment, by which `remove_tagged` finds them again."""
        self.path = path
        self._registry = registry
        self._tag = tag
        self._original = read_text(path) if path.exists() else ""
        self.file = ConfigFile(path, registry, self._original)
        self.before = self.file.text
        self.values = self.file.values
        self._document = tomlkit.parse(self.before)
        self._is_touched = False

    @property
    def text(self) -> str:
        """Return the edited file, or raise RelayError if it is not valid."""
        if not self._is_touched:
            return self.before
        text = tomlkit.dumps(self._document).rstrip("\n") + "\n"
        ConfigFile(self.path, self._registry, text)
        return text if text.strip() else ""

    def put(self, key: tuple[str, ...], value: Any) -> None:
        """Set a value. In plugins.toml, a key starts with the component's kind."""
        *tables, name = key
        holder: Table = self._document
        if self.path.name == PLUGINS:
            holder, tables = self._component(tables[0]), tables[1:]
            tables = ["config", *tables] if tables or name != "enabled" else []
        for depth, table in enumerate(tables, 1):
            if table not in holder:
                is_inline = isinstance(holder, InlineTable)
                holder[table] = tomlkit.inline_table() if is_inline else tomlkit.table(depth < len(tables))
            holder = holder[table]
        self._put(holder, name, value)

    def _put(self, holder: Table, name: str, value: Any) -> None:
        if holder.get(name) == value:
            return
        item = tomlkit.item(value)
        if self._tag and name not in holder and not isinstance(holder, InlineTable):
            item.comment(self._tag)
        holder[name], self._is_touched = item, True

    def _component(self, kind: str) -> Table:
        if "version" not in self._document:
            self._put(self._document, "version", 1)
        if "components" not in self._document:
            self._document["components"] = tomlkit.aot()
        components: Any = self._document["components"]
        if not any(each.get("kind", "").strip().lower() == kind for each in components):
            components.append(tomlkit.table() if isinstance(components, AoT) else tomlkit.inline_table())
            self._put(components[-1], "kind", kind)
        found: Table = next(each for each in components if each.get("kind", "").strip().lower() == kind)
        return found

    def remove_tagged(self, *key: str) -> None:
        """Remove the tagged keys beneath `key`, and the tables that this empties."""
        self._strip(self._document, key)

    def _is_tagged(self, holder: Any, name: str) -> bool:
        item = getattr(holder, "value", holder) if isinstance(holder, Item) else holder
        found = item.item(name) if hasattr(item, "item") else holder[name]
        return isinstance(found, Item) and found.trivia.comment == f"# {self._tag}"

    def _strip(self, holder: Any, only: tuple[str, ...]) -> bool:
        """Remove a table's tagged keys, and return whether that emptied it."""
        had_keys = bool(holder)
        for name in [name for name in holder if name in only[:1] or not only]:
            value = holder[name]
            if isinstance(value, AoT):
                for index in reversed(range(len(value))):
                    if self._strip(value[index], ()):
                        del value[index]
                goes = not value
            elif isinstance(value, dict):
                goes = self._strip(value, only[1:])
            else:
                goes = name not in _NEEDED and self._is_tagged(holder, name)
            if goes:
                del holder[name]
                self._is_touched = True
        if len(holder) == 1 and (last := next(iter(holder))) in _NEEDED and self._is_tagged(holder, last):
            del holder[last]
            self._is_touched = True
        return had_keys and not holder

    def save(self) -> None:
        if (text := self.text) == self.before:
            return
        if not text:
            self.path.unlink()
            return
        make_folder(self.path.parent)
        original = self.path.read_bytes() if self.path.exists() else b""
        text = text.replace("\n", "\r\n") if "\r\n" in self._original else text
        write_atomically(self.path, [encode_like(original, text)], keep_mode=True)

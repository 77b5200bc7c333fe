"""Adds items to lists in a YAML text, and takes them out again, leaving every other character alone.

Loading and dumping would lose comments, anchors and layout. So edits are made at the positions that PyYAML reports,
and each result is read back with PyYAML, as Hermes will read it, and compared with what was intended.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

from relay.hooks.common.settings import merged, value_at

Location = tuple[str, ...]
Additions = dict[Location, Any]  # the list at each location gains the item
_LAYOUT: dict[str, Any] = {"sort_keys": False, "width": 1 << 30, "allow_unicode": True}


class TextEdit(NamedTuple):
    at: int
    old: str
    new: str


class YamlError(ValueError):
    pass


class _Alias(yaml.Node):
    """Stands where an alias is written. Its value is the node that the alias names."""


class _Composer(yaml.SafeLoader):
    """Notes where each alias is written, which PyYAML forgets."""

    def __init__(self, text: str, *, marks_aliases: bool = True) -> None:
        super().__init__(text)
        self.aliases: list[_Alias] = []
        self._marks_aliases = marks_aliases

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        alias = _Alias("", node, event.start_mark, event.end_mark)
        if not isinstance(event, yaml.AliasEvent):
            return node
        self.aliases.append(alias)
        return alias if self._marks_aliases else node


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def load(text: str) -> dict[str, Any]:
    try:
        data = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        opened = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise YamlError(f"line {line}: {error.problem}{opened}") from None
    except (yaml.YAMLError, ValueError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise YamlError(f"line {line}: {str(error).splitlines()[0]}") from None
    if not isinstance(data, dict | None):
        raise YamlError("line 1: the file must be a mapping of keys to values")
    return data or {}


def items_at(data: Any, location: Location) -> list[Any]:
    found = value_at(data, *location)
    return found if isinstance(found, list) else []


def apply(text: str, edits: list[TextEdit]) -> str:
    for edit in edits:
        text = text[: edit.at] + edit.new + text[edit.at + len(edit.old) :]
    return text


def undo(text: str, edits: list[TextEdit]) -> str:
    return apply(text, [TextEdit(edit.at, edit.new, edit.old) for edit in reversed(edits)])


def add(text: str, additions: Additions) -> list[TextEdit]:
    """Return the edits that put each item at the head of its list, which is made if it is missing."""
    if not additions:
        return []
    data, tree = load(text), merged(_tree(location, item) for location, item in additions.items())
    for expand_aliases, append in ((False, True), (False, False), (True, True)):
        # An anchored list that gains an item would give it to its aliases too, unless they are first written out.
        edits = _last_first(_expansions(text)) if expand_aliases else []
        source = apply(text, edits)
        edits += _last_first(_Insertion(source).into_document(data, tree, append=append))
        if _reads_as(apply(text, edits), _extended(data, tree)):
            return edits
    raise YamlError("line 1: relay cannot add to a file that is laid out this way")


def remove(text: str, location: Location, is_ours: Callable[[Any], bool], prune: Callable[[Location], bool]) -> str:
    """Take our items out of a list. It, and the mappings above it, then go too if empty and `prune` agrees."""
    while indexes := [index for index, item in enumerate(items_at(load(text), location)) if is_ours(item)]:
        text = _delete(text, location, indexes[-1])
    while location and value_at(load(text), *location) in ([], {}) and prune(location):
        text, location = _delete(text, location[:-1], location[-1]), location[:-1]
    return text


def _reads_as(text: str, wanted: Any) -> bool:
    try:
        return bool(load(text) == wanted)
    except YamlError:
        return False


def _tree(location: Location, item: Any) -> Any:
    """Return a document that holds only a list of this item, at this location."""
    return {location[0]: _tree(location[1:], item)} if location else [item]


def _extended(data: Any, addition: Any) -> Any:
    """Return the data as it should read once the addition is in."""
    if isinstance(addition, list):
        return [*addition, *(data or [])]
    data = data if isinstance(data, dict) else {}
    return data | {key: _extended(data.get(key), value) for key, value in addition.items()}


def _last_first(edits: Iterator[TextEdit]) -> list[TextEdit]:
    """Order edits so that none moves the place of the next."""
    return sorted(edits, key=lambda edit: edit.at)[::-1]


def _dump(value: Any, *, flow: bool = False) -> str:
    if flow:  # inside a list, so that a lone string is quoted as a flow item needs
        return str(yaml.dump([value], Dumper=_Dumper, default_flow_style=True, **_LAYOUT)).strip()[1:-1]
    return str(yaml.dump(value, Dumper=_Dumper, default_flow_style=False, **_LAYOUT)).rstrip("\n")


def _child(node: yaml.Node, key: str) -> tuple[Any, Any] | None:
    return next((pair for pair in reversed(node.value) if pair[0].value == key), None)


def _replacement(text: str, node: Any, new: str) -> TextEdit:
    return TextEdit(node.start_mark.index, text[node.start_mark.index : node.end_mark.index], new)


def _expansions(text: str) -> Iterator[TextEdit]:
    """Yield the edits that write out each alias's value in its place."""
    composer = _Composer(text, marks_aliases=False)
    composer.get_single_node()
    for alias in composer.aliases:
        yield _replacement(text, alias, _dump(composer.construct_document(alias.value), flow=True))


def _line_start(text: str, index: int) -> int:
    return max(text.rfind("\n", 0, index), text.rfind("\r", 0, index)) + 1


def _line_end(text: str, index: int) -> int:
    """Return the index of the next line break."""
    return next((index + match.start() for match in re.finditer(r"[\r\n]", text[index:])), len(text))


def _dash(text: str, item: Any) -> int:
    """Return the index of the dash that opens a block list's item."""
    dashes = re.finditer(r"(?:^|(?<=[\r\n])) *-(?=\s)", text[: item.start_mark.index + 1])
    return max(match.end() - 1 for match in dashes)


class _Insertion:
    def __init__(self, text: str) -> None:
        self._text = text
        self._newline = match[0] if (match := re.search(r"\r\n?|\n", text)) else "\n"

    def _block(self, value: Any, column: int) -> str:
        return self._newline.join(" " * column + line for line in _dump(value).split("\n"))

    def into_document(self, data: Any, tree: dict[str, Any], *, append: bool) -> Iterator[TextEdit]:
        root = yaml.compose(self._text, _Composer)
        if isinstance(root, yaml.MappingNode):
            yield from self._into_mapping(root, data, tree, append=append)
        elif root is not None and root.value:  # "null"
            yield _replacement(self._text, root, self._block(tree, 0))
        else:
            yield self._at_end(len(self._text), tree, 0)

    def _at_end(self, index: int, value: Any, column: int) -> TextEdit:
        lead = self._newline * (self._text[:index][-1:] not in ("", "\n", "\r"))
        return TextEdit(index, "", lead + self._block(value, column) + self._newline)

    def _into_mapping(self, node: Any, data: Any, tree: dict[str, Any], *, append: bool = False) -> Iterator[TextEdit]:
        missing = {}
        for key, addition in tree.items():
            if pair := _child(node, key):
                yield from self._into_value(*pair, data.get(key), addition, in_flow=node.flow_style)
            else:
                missing[key] = _extended(data.get(key), addition)  # it may have come by a merge key
        if missing and node.flow_style:
            yield self._into_flow(node, node.value[0][0] if node.value else None, missing)
        elif missing and append:
            yield self._at_end(node.end_mark.index, missing, node.value[0][0].start_mark.column)
        elif missing:
            yield self._before(node.value[0][0].start_mark.index, missing)

    def _into_flow(self, node: Any, first: Any, value: Any) -> TextEdit:
        inner = _dump(value, flow=True)[1:-1]
        if first:
            return TextEdit(first.start_mark.index, "", f"{inner}, ")
        return TextEdit(node.end_mark.index - 1, "", inner)

    def _before(self, index: int, value: Any) -> TextEdit:
        start = _line_start(self._text, index)
        return TextEdit(start, "", self._block(value, index - start) + self._newline)

    def _into_value(self, key: Any, node: Any, data: Any, addition: Any, *, in_flow: bool) -> Iterator[TextEdit]:
        text = self._text
        if data and not isinstance(data, type(addition)):
            wanted = "a list" if isinstance(addition, list) else "a mapping"
            raise YamlError(f"line {key.start_mark.line + 1}: {key.value} must be {wanted}")
        if isinstance(node, _Alias) or (not data and in_flow):
            space = " " if node.start_mark.index == node.end_mark.index else ""
            yield _replacement(text, node, space + _dump(_extended(data, addition), flow=True))
        elif not data:
            colon = text.index(":", key.end_mark.index) + 1
            end = max(colon, node.end_mark.index)
            rest = text[end : _line_end(text, end)]
            block = self._block(addition, key.start_mark.column + 2)
            yield TextEdit(colon, text[colon:end] + rest, rest + self._newline + block)
        elif isinstance(addition, dict):
            yield from self._into_mapping(node, data, addition)
        elif node.flow_style:
            yield self._into_flow(node, node.value[0], addition)
        else:
            yield self._before(_dash(text, node.value[0]), addition)


def _last_leaf(node: Any) -> Any:
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return node


def _delete(text: str, location: Location, which: int | str) -> str:
    """Delete an item or a key from the collection at `location`."""
    wanted = load(text)
    del value_at(wanted, *location)[which]
    key: Any = None
    node: Any = yaml.compose(text, _Composer)
    for name in location:
        node = node.value if isinstance(node, _Alias) else node
        key, node = _child(node, name) or (None, None)
        if node is None:
            raise YamlError(f"line 1: cannot find where {name} is written")
    node = node.value if isinstance(node, _Alias) else node
    first, last = (node.value[which],) * 2 if isinstance(which, int) else _child(node, which) or (node, node)
    start, end = first.start_mark.index, _last_leaf(last).end_mark.index
    if node.flow_style:
        head, tail = text[:start], text[end:]
        comma = re.match(r"\s*, ?", tail)
        result = head + tail[comma.end() :] if comma else re.sub(r",\s*$", "", head) + tail
    else:
        start = _line_start(text, _dash(text, first) if isinstance(which, int) else start)
        result = text[:start] + re.sub(r"^(\r\n?|\n)", "", text[_line_end(text, end) :])
        if len(node.value) == 1 and key is not None:
            colon = result.index(":", key.end_mark.index) + 1
            result = f"{result[:colon]} {'[]' if isinstance(which, int) else '{}'}{result[colon:]}"
    if not _reads_as(result, wanted):
        raise YamlError(f"line {first.start_mark.line + 1}: relay cannot take its entry out")
    return result

"""Swaps the words that differ between a recording and its replay: folders, and the ids that the agent makes."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from relay.util.jsonio import as_text, parse_object

_SIGNED = ("thinking", "signature", "encrypted_content", "reasoningContent", "thoughtSignature", "data")


def _swapper(swaps: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that replaces whole words, and whole starts of paths."""
    longest_first = sorted(swaps, key=len, reverse=True)
    # With an extension a folder's name is another folder's, while an id is still that id.
    choices = "|".join(re.escape(each) + (r"(?!\.\w)" if "/" in each else "") for each in longest_first) or "(?!)"
    # In a script's string, a path may follow an escape such as \n; in a command, a flag such as -I.
    pattern = re.compile(rf"(?:(?<![\w.-])|(?<=\\[nrt])|(?<=\s-\w))(?:{choices})(?![\w-])")
    return lambda text: pattern.sub(lambda found: swaps[found[0]], text)


class Places:
    """Owns the swaps from the recording's words to the replay's."""

    def __init__(self, folders: Mapping[str, str], homes: Iterable[str] = ()) -> None:
        self._folders = dict(folders)
        self._homes = [home for home in homes if len(home) > 1]
        self._ids: dict[str, str] = {}
        self._renew()

    def note_id(self, recorded: str, now: str) -> None:
        if recorded != now and self._ids.get(recorded) != now:
            self._ids[recorded] = now
            self._renew()

    def _renew(self) -> None:
        self.moved = _swapper(self._folders | self._ids)
        folders = dict.fromkeys((*self._folders, *self._folders.values()), "<project>")
        earlier_ids = {now: recorded for recorded, now in self._ids.items()}
        self.neutral = _swapper(dict.fromkeys(self._homes, "~") | folders | earlier_ids)

    def moved_json(self, value: Any, key: str = "") -> Any:
        """Swap the words in a JSON value, which stands under `key`. What a provider has signed is left as it is."""
        if key in _SIGNED:
            return value
        if key == "arguments" and isinstance(value, str) and (parsed := parse_object(value)) is not None:
            return value if (moved := self._moved_throughout(parsed)) == parsed else as_text(moved)
        if isinstance(value, dict) and key not in ("input", "args"):
            return {name: self.moved_json(item, name) for name, item in value.items()}
        return list(map(self.moved_json, value)) if isinstance(value, list) else self._moved_throughout(value)

    def _moved_throughout(self, value: Any) -> Any:
        """Swap the words in a scalar, or in all of a tool's arguments, their names included."""
        if isinstance(value, dict):
            return {self.moved(key): self._moved_throughout(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._moved_throughout, value))
        if type(value) is int and self._ids.get(str(value), "").isdecimal():
            return int(self._ids[str(value)])
        return self.moved(value) if isinstance(value, str) else value


def folder_swaps(project: str, folder: str, home: str, now: str, *, is_a_like_root: bool) -> dict[str, str]:
    """Map recorded folders to the replay's. `now` replaces `project` with `is_a_like_root`, and else `folder`."""
    within = folder.removeprefix(project)
    swaps = {project: now}
    if within and not is_a_like_root:
        swaps = {project: now.removesuffix(within) or now, folder: now}
    for old, new in list(swaps.items()):
        if home and old.startswith(f"{home}/"):
            swaps |= {spelling + old.removeprefix(home): new for spelling in ("~", "$HOME", "${HOME}")}
    is_in_place = swaps[project] == project
    return {old: new for old, new in swaps.items() if len(old) > 1 and not (is_in_place and old != project)}

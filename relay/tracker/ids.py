"""Gives each span an id that stays the same when the tracker changes.

An id comes from the span's key, so no other span has a say in it. Ids are exported, so a key's kind is never renamed.
"""

import uuid
from collections import Counter
from typing import NamedTuple

from relay.model.captures import Capture
from relay.model.messages import digest


class SpanKey(NamedTuple):
    kind: str
    at: int  # of the capture that first told of the span
    own: str = ""  # its own id or name, if it has one


class Ids:
    """Names one session's spans."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._uses = Counter[bytes]()  # by a digest of the key, which keeps a checkpoint small
        self._kept: dict[str, str] = {}

    def keep_from(self, capture: Capture) -> None:
        """Note the ids that an earlier release gave to spans, which replace ours when those spans start."""
        self._kept |= capture.attribution.kept_ids or {}

    def new(self, key: SpanKey) -> str:
        first = digest(self._session, *key, 0)
        repeat = self._uses[first]
        self._uses[first] += 1
        ours = uuid7(key.at, digest(self._session, *key, repeat) if repeat else first)
        return self._kept.pop(ours, ours)


def uuid7(at: int, seed: bytes) -> str:
    """Return a UUID of version 7, with `seed` for its random bits."""
    noise, milliseconds = int.from_bytes(seed), at // 1000 % (1 << 48)
    bits = milliseconds << 80 | 0x7 << 76 | (noise >> 116) << 64 | 2 << 62 | noise % (1 << 62)
    return str(uuid.UUID(int=bits))

"""Reads the plan's limits, which Codex logs again with every count of tokens."""

from relay.model.entries import Limits, Window
from relay.util.jsonio import Json, count, label, obj
from relay.util.structs import Struct

_SECOND = 1_000_000
_DRIFT = 60 * _SECOND  # A reset time wavers from one reply to the next.
_LATEST = 1 << 36  # seconds


class LimitChanges(Struct):
    """Owns the windows that were last told of, by their allowance."""

    known: dict[str, list[Window]] = {}

    def read(self, limits: Json, at: int) -> Limits | None:
        """Return an entry with no key yet, if the limits have changed."""
        name = label(limits.get("limit_id"))
        windows = [window for which in ("primary", "secondary") if (window := _window(limits, which, at))]
        known = self.known.get(name, [])
        if not windows or (len(known) == len(windows) and all(map(_is_same, known, windows))):
            return None
        self.known[name] = windows
        return Limits(at=at, key="", name=name, windows=windows)


def _window(limits: Json, which: str, at: int) -> Window | None:
    """Read a window. Releases of 2025 give the time left until the reset, and the first give flat fields."""
    fields = obj(limits.get(which)) or {key: limits.get(f"{which}_{key}") for key in ("used_percent", "window_minutes")}
    if count(fields.get("used_percent")) is None:
        return None
    resets, left = count(fields.get("resets_at")), count(fields.get("resets_in_seconds"))
    resets = resets or (None if left is None else at // _SECOND + left)
    return Window(
        used_percent=float(fields["used_percent"]),
        minutes=count(fields.get("window_minutes")),
        resets_at=resets * _SECOND if resets and resets < _LATEST else None,
    )


def _is_same(before: Window, now: Window) -> bool:
    has_moved = abs((before["resets_at"] or 0) - (now["resets_at"] or 0)) > _DRIFT
    return before["used_percent"] == now["used_percent"] and before["minutes"] == now["minutes"] and not has_moved

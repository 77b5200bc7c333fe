"""Names the POSTs that succeeded and may have been billed, though no API reads them."""

from relay.apis.unread import path_without_ids
from relay.util.health import Health

_NAMED_PATHS = 20
_CAUSE = "relay does not read this API, so any tokens and cost are in no total"


class Unrecorded:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._paths: set[str] = set()

    def count(self, target: str) -> None:
        path = path_without_ids(target)
        if len(self._paths) < _NAMED_PATHS:
            self._paths.add(path)
        self._health.count(f"unrecorded POST {path if path in self._paths else 'to other paths'}", _CAUSE)

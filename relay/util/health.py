"""Counts whatever was dropped, cut, unparsed or undelivered, and reports each fault once."""

import logging
import threading
from collections import Counter

from relay.util.jsonio import Json

log = logging.getLogger("relay")
_CAUSES = 3  # The latest are kept of each kind, since its cases may have several.


class Health:
    def __init__(self) -> None:
        self.failed_posts = 0  # failed requests to APIs that relay does not read, which cost nothing
        self.calls_recorded_elsewhere = 0  # by a relay that the agent started
        self._lock = threading.Lock()
        self._counts = Counter[str]()
        self._causes: dict[str, list[str]] = {}
        self._failing: set[str] = set()

    def count(self, kind: str, cause: str, number: int = 1) -> None:
        """Count something that happened and is over, such as a dropped capture."""
        with self._lock:
            first = kind not in self._counts
            self._counts[kind] += number
            self._causes[kind] = [*(each for each in self._causes.get(kind, ()) if each != cause), cause][-_CAUSES:]
        if first:
            log.warning("%s: %s", kind, cause)

    def fail(self, part: str, cause: str) -> None:
        """Note that a part is down until `recover`. An outage counts once, and has the cause of its latest try."""
        with self._lock:
            self._causes[part] = [cause]
            if part in self._failing:
                return
            self._failing.add(part)
            self._counts[part] += 1
        log.warning("%s: %s", part, cause)

    def recover(self, part: str) -> None:
        with self._lock:
            if part not in self._failing:
                return
            self._failing.remove(part)
        log.warning("%s: working again", part)

    def problems(self) -> dict[str, Json]:
        with self._lock:
            return {
                kind: {"count": number, "cause": " / ".join(self._causes[kind]), "ongoing": kind in self._failing}
                for kind, number in self._counts.items()
            }

"""Describes where an exporter writes."""

from relay.net.addresses import without_credentials
from relay.util.jsonio import Json, present
from relay.util.structs import Struct, replace


class Destination(Struct, frozen=True):
    """Where one exporter writes. `options` are stored, so that a later run can finish the job; `secrets` are not."""

    kind: str
    where: str
    options: Json = {}
    secrets: Json = {}

    @staticmethod
    def at_url(kind: str, url: str, options: Json, headers: dict[str, str]) -> "Destination":
        where = without_credentials(url)
        return Destination(kind, where, options, present({"headers": headers, "url": url if url != where else None}))

    @property
    def key(self) -> str:
        return f"{self.kind} {self.where}"

    @property
    def url(self) -> str:
        """Return the whole URL, with the login and query that `where` leaves out."""
        return str(self.secrets.get("url", self.where))

    def inherited(self) -> "Destination":
        """Return this destination, marked as one that another run has begun to fill, so it must not be emptied."""
        return replace(self, options=self.options | {"inherited": True})

    def storable(self) -> Json:
        return {"kind": self.kind, "where": self.where, "options": self.options, "has_secrets": bool(self.secrets)}

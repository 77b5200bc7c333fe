"""The cache governor: marks a request that has no cache markers."""

from relay.model.decisions import REWRITE, Decision
from relay.model.raw import RawRequest
from relay.policy.traffic import lowered
from relay.spec.codec import Codec
from relay.util.jsonio import dumps_exact

_SIGNED = "AWS4-"


def add_markers(raw: RawRequest, codec: Codec, *, only_observes: bool) -> Decision | None:
    """A request that is signed or compressed is left as it is."""
    headers = lowered(raw.headers)
    if "content-encoding" in headers or headers.get("authorization", "").startswith(_SIGNED):
        return None
    if (marked := codec.with_cache_markers(raw.body)) is None:
        return None
    body, number = marked
    if not only_observes:
        raw.body = dumps_exact(body)
    markers = "1 cache marker" if number == 1 else f"{number} cache markers"
    return Decision(REWRITE, "adaptive.acg", f"added {markers}.", only_observes)

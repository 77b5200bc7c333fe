"""What can be told of a request to an API that no codec reads."""

import re

from relay.net.addresses import path_of
from relay.util.jsonio import parse_object

_BILLED_PATH = re.compile(
    r"/(?:audio|batches|videos|realtime|fine_tuning|interactions|rerank|ocr|cachedContents|async-invoke)(?:/|$)"
    r"|:(?:predict|batch|asyncBatch)\w*$"
)
_CANCELS = re.compile(r"[/:]cancel$")
_ID = re.compile(r"[^/:]{33,}|(?=[^/:]*\d)[^/:]{12,}")


def path_without_ids(target: str) -> str:
    """An id would make each path another, and may be a secret."""
    return _ID.sub("ID", path_of(target)[:300])


def cancels_work(target: str) -> bool:
    return _CANCELS.search(path_of(target)) is not None


def asks_a_model(target: str, body: bytes) -> bool:
    """Whether its path or its body shows that it puts a model to work."""
    return _BILLED_PATH.search(path_of(target)) is not None or "model" in (parse_object(body) or {})


def involves_tools(body: bytes) -> bool:
    """Whether it offers tools to a model, or gives their results."""
    fields = parse_object(body) or {}
    return bool(fields.get("tools") or fields.get("tool_outputs"))

"""Tells what a request's path says of it, and what can be known of a request that no codec reads."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from relay.net.addresses import path_of
from relay.util.jsonio import label, parse_object

_BEDROCK = re.compile(r"/model/(?P<model>.+)/(?P<action>(?:converse|invoke)[\w-]*)$")
_GOOGLE = re.compile(r"/(?:models|tunedModels|endpoints)/(?P<model>[^:]+):(?P<action>\w+)$")
_LOCATION = re.compile(r"/locations/([^/]+)/")
_AZURE = re.compile(r"/deployments/([^/]+)/")

_BILLED_PATH = re.compile(
    r"/(?:audio|batches|videos|realtime|fine_tuning|interactions|rerank|ocr|cachedContents|async-invoke)(?:/|$)"
    r"|:(?:predict|batch|asyncBatch)\w*$"
)
_CANCELS = re.compile(r"[/:]cancel$")
_ID = re.compile(r"[^/:]{33,}|(?=[^/:]*\d)[^/:]{12,}")


class Place(NamedTuple):
    """The model, seller and region that the path of a call to a cloud's API names."""

    model: str = ""
    seller: str = ""  # by genai-prices' name
    region: str = ""
    is_streamed: bool = False


def place_of(target: str) -> Place:
    path = path_of(target)
    if found := _BEDROCK.search(path):
        return Place(label(unquote(found["model"])), "aws", is_streamed=found["action"].endswith("stream"))
    if found := _GOOGLE.search(path):
        region = _LOCATION.search(path)
        is_streamed = found["action"].startswith("stream")
        return Place(label(unquote(found["model"])), "google", region[1] if region else "", is_streamed)
    deployment = _AZURE.search(path)
    return Place(label(unquote(deployment[1])) if deployment else "")


def path_without_ids(target: str) -> str:
    """Replace the ids in a path, since each would make it another path, and may be a secret."""
    return _ID.sub("ID", path_of(target)[:300])


def cancels_work(target: str) -> bool:
    return _CANCELS.search(path_of(target)) is not None


def asks_a_model(target: str, body: bytes) -> bool:
    """Tell whether a request's path or body shows that it puts a model to work."""
    return _BILLED_PATH.search(path_of(target)) is not None or "model" in (parse_object(body) or {})


def involves_tools(body: bytes) -> bool:
    """Tell whether a request offers tools to a model, or gives their results."""
    fields = parse_object(body) or {}
    return bool(fields.get("tools") or fields.get("tool_outputs"))

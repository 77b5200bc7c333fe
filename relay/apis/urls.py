"""URLs of calls: where one goes, and what its path says."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from relay.util.jsonio import label

_VERSION = re.compile(r"/v\d+(?:(?:alpha|beta)\d*)?(?=/|$)")
_V1 = re.compile(r"/v1(?=[/?]|$)")
# Clients that probe for a local server cut the version off their base URL first.
_SERVER_PROBE = re.compile(r"/(?:api/|(?:props|version|health|metrics)(?:$|\?))")
_BEDROCK = re.compile(r"/model/(?P<model>.+)/(?P<action>(?:converse|invoke)[\w-]*)$")
_GOOGLE = re.compile(r"/(?:models|tunedModels|endpoints)/(?P<model>[^:]+):(?P<action>\w+)$")
_LOCATION = re.compile(r"/locations/([^/]+)/")
_AZURE = re.compile(r"/deployments/([^/]+)/")


def has_version(url: str) -> bool:
    return _VERSION.search(urlsplit(url).path) is not None


def join(base: str, target: str, *, replaces_v1: bool = False) -> str:
    """A base that ends in a version replaces the target's /v1, as does any base with `replaces_v1`."""
    base, _, base_query = base.partition("?")
    base = base.rstrip("/")
    versions = list(_VERSION.finditer(base, base.index("//") + 2))
    ends_in_version = bool(versions) and versions[-1].end() == len(base)
    if _V1.match(target) and (ends_in_version or replaces_v1):
        target = target.removeprefix("/v1")
    elif ends_in_version and (_SERVER_PROBE.match(target) or target.startswith(f"{versions[-1][0]}/")):
        base = base[: versions[-1].start()]
    if base_query:
        target += ("&" if "?" in target else "?") + base_query
    return base + target


def path_of(target: str) -> str:
    return target.partition("?")[0].rstrip("/")


class Place(NamedTuple):
    """What the path of a call to a cloud's API says of it."""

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

"""URLs of calls: where one goes, and what its path says."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from relay.net.addresses import path_of
from relay.util.jsonio import label

_BEDROCK = re.compile(r"/model/(?P<model>.+)/(?P<action>(?:converse|invoke)[\w-]*)$")
_GOOGLE = re.compile(r"/(?:models|tunedModels|endpoints)/(?P<model>[^:]+):(?P<action>\w+)$")
_LOCATION = re.compile(r"/locations/([^/]+)/")
_AZURE = re.compile(r"/deployments/([^/]+)/")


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

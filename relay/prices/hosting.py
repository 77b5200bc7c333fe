"""Tells a model that somebody serves themselves from a vendor's model behind a local proxy."""

import ipaddress
import re
from functools import lru_cache

from relay.net.addresses import host_and_port
from relay.prices.terms import Terms

_LOCAL_SUFFIXES = (".localhost", ".local", ".lan", ".internal", ".home", ".home.arpa", ".localdomain", ".ts.net")
# Names that only a vendor's API serves. Any other stays unpriced, which is said, rather than be priced wrongly.
_CLOSED = re.compile(
    r"claude|gpt-(?!oss|j|neo|2)|chatgpt|codex|o\d(?:-|$)|davinci|babbage|computer-use|text-embedding-(?:3|ada|0)"
    r"|gemini|grok-(?!1|2$)|sonar|voyage|composer|muse-|moonshot-v|deepseek-(?:chat|reasoner)$"
    r"|\w+stral-.*latest$|mistral-(?:medium|embed)|qwen[\d.]*-(?:max|plus|turbo|flash)"
    r"|(?:\w+\.)?(?:anthropic|amazon)\."
)
_OPEN_FILE = re.compile(r"\.gguf$|:(?:latest|[\d.]+[bm]\b|q\d)")  # as llama.cpp and Ollama name them


def is_self_hosted(terms: Terms, model: str) -> bool:
    if terms.seller or not is_local(terms.upstream):
        return False
    name = model.lower().rpartition("/")[2]
    return terms.is_self_hosted or bool(_OPEN_FILE.search(name)) or not _CLOSED.match(name)


def names_one_model(name: str) -> bool:
    """Tell a model's own name from an alias or a reseller's, whose reply may name a priced model or give its cost."""
    return "/" not in name and bool(_CLOSED.match(name.lower()) or _OPEN_FILE.search(name.lower()))


@lru_cache(maxsize=64)
def is_local(url: str) -> bool:
    """Tell whether the URL is on this machine, or on a private network."""
    host, _ = host_and_port(url) or ("", 0)
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return bool(host) and ("." not in host or host.rstrip(".").endswith(_LOCAL_SUFFIXES))

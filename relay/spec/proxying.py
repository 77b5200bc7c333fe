"""What a child needs in order to go through the proxy route."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from relay.net.addresses import host_and_port, is_loopback
from relay.net.ca_files import aws_ca_files, files_at, pip_ca_files
from relay.net.hosts import pattern_of, split
from relay.net.outbound import Network, bypass_variables, covers

USER = "relay"  # in the proxy's login
INNER_USER = "inner-relay"  # under which another relay sends what it records to the same store itself
_ADDS_TO_THE_ROOTS = "NODE_EXTRA_CA_CERTS"
_FALLS_BACK_ON = {
    "REQUESTS_CA_BUNDLE": ("CURL_CA_BUNDLE",),
    "CURL_CA_BUNDLE": ("SSL_CERT_FILE",),
    "AWS_CA_BUNDLE": ("REQUESTS_CA_BUNDLE",),
}


@dataclass(frozen=True)
class ProxyOffer:
    """What the wrapper has ready for one run."""

    url: str  # with the run's credential
    folder: Path  # for the files of certificates
    hosts: Sequence[str] = ()  # the known ones, and those that the user has listed
    url_variables: Sequence[str] = ()


@dataclass(frozen=True)
class Bundle:
    """A file that will hold what a variable's reader trusted before, and the run's CA."""

    path: Path
    own_files: tuple[str, ...] = ()
    needs_roots: bool = False


@dataclass(frozen=True)
class Proxying:
    hosts: tuple[str, ...]  # patterns of those that are opened
    bundles: tuple[Bundle, ...]
    variables: dict[str, str]
    has_own_urls: bool  # whether the program's settings name any


def proxying(offer: ProxyOffer, network: Network, urls: Iterable[str], gateway_url: str) -> Proxying:
    """`urls` are those that the program's own settings name."""
    urls = [url for url in (*urls, *map(network.environment.get, offer.url_variables)) if url and host_and_port(url)]
    hosts = tuple(dict.fromkeys(filter(None, map(pattern_of, [*urls, *offer.hosts]))))
    bundles = _bundles(offer.folder, network)
    variables = {name: str(bundle.path) for name, bundle in bundles.items()}
    variables |= dict.fromkeys(("HTTPS_PROXY", "https_proxy"), offer.url)
    bypassed = _still_bypassed(network, hosts, gateway_url)
    # The user's own proxy must not get what NO_PROXY has kept from it so far, so relay decides that too.
    lost_a_bypass = not set(network.bypassed) <= set(bypassed) or "localhost" not in bypassed
    if lost_a_bypass or any(url.lower().startswith("http://") for url in (*urls, *offer.hosts)):
        variables |= dict.fromkeys(("HTTP_PROXY", "http_proxy"), offer.url)
    return Proxying(hosts, tuple(set(bundles.values())), variables | bypass_variables(bypassed), bool(urls))


def _still_bypassed(network: Network, hosts: Sequence[str], gateway_url: str) -> list[str]:
    """An entry that takes in an opened host would keep its traffic from the record."""
    opened = list(map(split, hosts))
    has_loopback = any(is_loopback(host) for host, _ in opened)
    entries = [*network.bypassed, *([] if has_loopback else ["127.0.0.1", "localhost"])]
    kept = [entry for entry in entries if not any(_is_in_the_way(entry, host, port) for host, port in opened)]
    return [*kept, gateway_url.partition("://")[2]] if has_loopback else kept


def _is_in_the_way(entry: str, host: str, port: int) -> bool:
    # Some clients take any name of loopback for all of them.
    names = ("localhost", "127.0.0.1", "::1") if is_loopback(host) else ()
    return any(covers(entry, name, port) for name in (host, *names))


def _bundles(folder: Path, network: Network) -> dict[str, Bundle]:
    """Most variables replace the usual roots, so those must be in the file unless the user has replaced them too."""
    by_content: dict[tuple[tuple[str, ...], bool], Bundle] = {}
    bundles = {}
    environment = network.environment
    # What a variable of ours would shadow.
    folders = environment.get("SSL_CERT_DIR", "").split(os.pathsep)
    shadowed = {
        "SSL_CERT_FILE": folders,
        "CURL_CA_BUNDLE": folders,
        "REQUESTS_CA_BUNDLE": pip_ca_files(environment),
        "AWS_CA_BUNDLE": aws_ca_files(environment),
    }
    for name in network.ca_variables_in_use:
        named = (environment.get(each, "") for each in (name, *_FALLS_BACK_ON.get(name, ())))
        own = next(filter(None, map(files_at, named)), [])
        more = (file for path in shadowed.get(name, ()) for file in files_at(path))
        content = (*own, *more), not own and name != _ADDS_TO_THE_ROOTS
        bundles[name] = by_content.setdefault(content, Bundle(folder / f"ca-{len(by_content)}.pem", *content))
    return bundles

"""Knows how a program reaches the outside: its proxy, its certificate authorities, and its own certificate."""

import contextlib
import ipaddress
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from relay.net.addresses import host_and_port, ip_address_of, is_loopback, pattern_of, split
from relay.util.errors import RelayError
from relay.util.files import read_or_empty
from relay.util.structs import Struct, field, replace

if TYPE_CHECKING:
    import ssl


_CERTIFICATE_FILE = re.compile(r".*\.(?:pem|crt|\d)")

BASE_URL, PROXY, OFF = ROUTES = ("base-url", "proxy", "off")  # how an agent's traffic comes to the gateway
USER = "relay"  # in the proxy's login
INNER_USER = "inner-relay"  # under which another relay sends what it records to the same store itself
PROXY_VARIABLES = ("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")
BYPASS_VARIABLES = ("NO_PROXY", "no_proxy")
CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_ADDS_TO_THE_ROOTS = "NODE_EXTRA_CA_CERTS"  # the others replace them
_FALLS_BACK_ON = {
    "REQUESTS_CA_BUNDLE": "CURL_CA_BUNDLE",
    "CURL_CA_BUNDLE": "SSL_CERT_FILE",
    "AWS_CA_BUNDLE": "REQUESTS_CA_BUNDLE",
}
_CA_VARIABLES_IF_SET = ("GIT_SSL_CAINFO", "PIP_CERT", "DENO_CERT")  # else their tools' own settings decide
_ENTRY = re.compile(r"(?:\w+://)?(?:\[(?P<address>.*)\]|(?P<host>[^:]*))(?::(?P<port>\d+))?")


def _files_at(path: str) -> list[str]:
    """Return the file itself, or the certificates in a folder."""
    if os.path.isdir(path):
        inside = (each.resolve() for each in sorted(Path(path).iterdir()) if _CERTIFICATE_FILE.fullmatch(each.name))
        return [str(each) for each in dict.fromkeys(inside) if b"BEGIN CERTIFICATE" in read_or_empty(each)]
    return [path] if os.path.isfile(path) else []


def keychain_roots() -> str:
    """Return, as PEM, the authorities that macOS trusts. A company's root is often there alone."""
    if sys.platform != "darwin":
        return ""
    import wassima

    return wassima.generate_ca_bundle()


def _other_ca_paths(variable: str, environment: Mapping[str, str]) -> list[str]:
    """List the paths that a variable's readers trust besides, and that a value of ours would shadow."""
    if variable == "AWS_CA_BUNDLE":
        return _values_of("ca_bundle", environment.get("AWS_CONFIG_FILE") or "~/.aws/config")
    if variable in ("SSL_CERT_FILE", "CURL_CA_BUNDLE"):
        return environment.get("SSL_CERT_DIR", "").split(os.pathsep)
    if variable != "REQUESTS_CA_BUNDLE":
        return []
    pip_configs = (
        "/etc/pip.conf",
        "~/.pip/pip.conf",
        f"{environment.get('XDG_CONFIG_HOME') or '~/.config'}/pip/pip.conf",
        "~/Library/Application Support/pip/pip.conf",
        f"{environment.get('VIRTUAL_ENV', '')}/pip.conf",
        environment.get("PIP_CONFIG_FILE", ""),
    )
    return [environment.get("PIP_CERT", ""), *(path for each in pip_configs for path in _values_of("cert", each))]


def _values_of(key: str, config: str) -> list[str]:
    """Return a key's values in every section of an INI file, since the command that picks one has yet to run."""
    text = read_or_empty(Path(os.path.expanduser(config))).decode(errors="replace")
    return [os.path.expanduser(path) for path in re.findall(rf"^{key} *[=:] *(\S.*?)\s*$", text, re.MULTILINE)]


class CaBundle(NamedTuple):
    """A file that will hold what a variable's reader trusted before, and the run's CA."""

    path: Path
    own_files: tuple[str, ...] = ()
    needs_roots: bool = False


class ClientCertificate(NamedTuple):
    file: str
    key_file: str | None = None
    passphrase: str | None = None


class Network(Struct, frozen=True):
    """The proxy and certificates that an environment names. By default that is relay's own."""

    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    ca_variables: tuple[str, ...] = ()  # an agent's own, besides the usual ones
    client_certificate: ClientCertificate | None = None
    of_tools: "Network | None" = None  # where the programs that an agent runs read the same variables otherwise

    def __repr__(self) -> str:
        return "Network(...)"  # Its variables hold keys.

    def proxy_for(self, url: str) -> str | None:
        """Return the proxy for a URL, if any. Raise RelayError for one that relay cannot speak to."""
        scheme, (host, port) = urlsplit(url).scheme, host_and_port(url) or ("", 0)
        names = (f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
        name = next((each for each in names if self.environment.get(each, "").strip()), None)
        if name is None or is_loopback(host) or any(covers(entry, host, port) for entry in self.bypassed):
            return None
        proxy = self.environment[name].strip()
        if proxy.lower().startswith("socks"):
            raise RelayError(f"{name} names a SOCKS proxy, which relay cannot use. Name an HTTP proxy in HTTPS_PROXY.")
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        if not host_and_port(proxy):
            raise RelayError(f"{name} is no HTTP proxy's address. Write it as http://HOST:PORT.")
        return proxy

    @property
    def bypassed(self) -> list[str]:
        """List the entries of NO_PROXY, which commas or spaces may part."""
        listed = " ".join(self.environment.get(name, "") for name in BYPASS_VARIABLES)
        return list(dict.fromkeys(re.findall(r"[^\s,;]+", listed)))

    @property
    def bypasses_loopback(self) -> bool:
        return any(covers(entry, "127.0.0.1", 0) for entry in self.bypassed)

    def bypass_for_loopback(self) -> dict[str, str]:
        """Return the variables that keep an agent's calls to the gateway away from the user's proxy."""
        return _bypass_variables([*self.bypassed, "127.0.0.1", "localhost"])

    def variables_for_proxy(self, proxy_url: str, hosts: Sequence[str], gateway_url: str) -> dict[str, str]:
        """Return HTTPS_PROXY and its kin for the proxy route. `hosts` are the URLs and patterns to be opened."""
        opened = [split(pattern) for pattern in map(pattern_of, hosts) if pattern]
        local_ports = [port for host, port in opened if is_loopback(host)]
        # Some clients take any name of loopback for all of them.
        opened += [(name, port) for port in local_ports for name in ("localhost", "127.0.0.1", "::1")]
        # An entry of NO_PROXY that covers an opened host would hide its traffic.
        entries = self.bypassed if local_ports else [*self.bypassed, "127.0.0.1", "localhost"]
        bypassed = [entry for entry in entries if not any(covers(entry, host, port) for host, port in opened)]
        bypassed += [gateway_url.partition("://")[2]] if local_ports else []
        names = ["HTTPS_PROXY", "https_proxy"]
        # The user's own proxy must not get what NO_PROXY has kept from it so far, so relay decides that too.
        lost_a_bypass = not {*self.bypassed, "localhost"} <= set(bypassed)
        if lost_a_bypass or any(url.lower().startswith("http://") for url in hosts):
            names += ["HTTP_PROXY", "http_proxy"]
        return dict.fromkeys(names, proxy_url) | _bypass_variables(bypassed)

    def ca_bundles(self, folder: Path) -> dict[str, CaBundle]:
        """Plan a CA file for each variable. One that replaces the usual roots needs them, if the user named none."""
        by_content: dict[tuple[tuple[str, ...], bool], CaBundle] = {}
        bundles, environment = {}, self.environment
        for name in (*CA_VARIABLES, *filter(environment.get, (*_CA_VARIABLES_IF_SET, *self.ca_variables))):
            own = _files_at(environment.get(name, "")) or _files_at(environment.get(_FALLS_BACK_ON.get(name, ""), ""))
            more = (file for path in _other_ca_paths(name, environment) for file in _files_at(path))
            content = (*own, *more), not own and name != _ADDS_TO_THE_ROOTS
            bundles[name] = by_content.setdefault(content, CaBundle(folder / f"ca-{len(by_content)}.pem", *content))
        return bundles

    def ca_files(self) -> list[str]:
        """List the CA files that the program's calls to models may rely on."""
        paths = [self.environment.get(name, "") for name in (*CA_VARIABLES, *self.ca_variables)]
        paths += _other_ca_paths("AWS_CA_BUNDLE", self.environment)
        return list(dict.fromkeys(file for path in paths for file in _files_at(path)))

    def tls_context(self, ca_file: str | None = None) -> "ssl.SSLContext":
        """Return a context that trusts the system's authorities, and those that the program's own runtime would."""
        import ssl

        context = ssl.create_default_context()
        # Python 3.13 is strict, and refuses a company CA with no key usage, which Node, Go and curl accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if roots := keychain_roots():
            context.load_verify_locations(cadata=roots)
        if not (context.cert_store_stats()["x509"] or ssl.get_default_verify_paths().capath):
            import certifi  # a slim container may have no authorities

            context.load_verify_locations(certifi.where())
        for path in [*self.ca_files(), *filter(None, [ca_file])]:
            try:
                context.load_verify_locations(path)
            except OSError as error:
                raise RelayError(f"cannot load the certificates in {path}: {error}. Name a PEM file.") from None
        if own := self.client_certificate:
            try:
                context.load_cert_chain(own.file, own.key_file, own.passphrase or "")
            except OSError as error:
                raise RelayError(f"cannot load the client certificate {own.file}: {error}. Check its key.") from None
        return context


def _bypass_variables(entries: list[str]) -> dict[str, str]:
    return dict.fromkeys(BYPASS_VARIABLES, "*" if "*" in entries else ",".join(dict.fromkeys(entries)))


def covers(entry: str, host: str, port: int) -> bool:
    """Tell whether an entry of NO_PROXY covers a host: `*`, a domain in any spelling, an address or a range."""
    parts = _ENTRY.fullmatch(entry.lower().rstrip("/"))
    if parts and parts["port"] and port and int(parts["port"]) != port:
        return False
    name = (parts["address"] or parts["host"]) if parts else entry
    try:
        addresses = ipaddress.ip_network(name, strict=False)
    except ValueError:
        domain, host = name.lstrip("*").strip("."), host.lower().rstrip(".")
        is_below = host.endswith(f".{domain}") and not host.replace(".", "").isdigit()
        return name == "*" or (bool(domain) and (host == domain or is_below))
    return (address := ip_address_of(host)) is not None and address in addresses


@contextlib.contextmanager
def without_system_certificates() -> Iterator[None]:
    """Keep a default TLS context from loading any file meanwhile. No other thread may be reading the environment."""
    chosen = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    try:
        yield
    finally:
        if chosen is None:
            del os.environ["SSL_CERT_FILE"]
        else:
            os.environ["SSL_CERT_FILE"] = chosen


class Upstream(Struct, frozen=True):
    base_urls: Mapping[str, str] = {}  # by provider; one that is absent has its own host
    ca_file: str | None = None
    network: Network = Network()
    named: frozenset[str] = frozenset()  # the providers whose URL a flag, a variable or the agent's own config gave

    def with_base(self, provider: str, url: str | None) -> "Upstream":
        """Name a provider's upstream for this run."""
        if not url:
            return self
        return replace(self, base_urls={**self.base_urls, provider: url}, named=self.named | {provider})

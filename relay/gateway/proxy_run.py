"""Holds one run's proxy: its hosts, what it has seen, and its certificate authority, whose key is never written."""

import datetime
import os
import re
import socket
import ssl
import tempfile
from collections.abc import Iterable
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from relay.net.addresses import ip_address_of
from relay.net.outbound import CaBundle, keychain_roots
from relay.util.files import read_or_empty, write_atomically
from relay.util.structs import Struct, field

_PEM = serialization.Encoding.PEM
_CERTIFICATE = re.compile(rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----[^-]+-----END [A-Z ]+-----")
_LIFE = datetime.timedelta(days=360)  # macOS refuses a server's certificate that lives much longer


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"relay, for one run {os.urandom(4).hex()}")
        uses = x509.KeyUsage(True, False, False, False, False, True, True, False, False)  # signing only
        builder = self._builder(self._name, self._key).add_extension(uses, critical=True)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        self.certificate = builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)

    def write_bundles(self, bundles: Iterable[CaBundle]) -> None:
        for bundle in bundles:
            trusted = [Path(each).read_bytes() for each in bundle.own_files if os.path.isfile(each)]
            trusted += _usual_roots() if bundle.needs_roots else []
            # A user's file may hold a key beside its certificates.
            certificates = (found for content in trusted for found in _CERTIFICATE.findall(content))
            write_atomically(bundle.path, [b"\n".join([self.certificate, *dict.fromkeys(certificates), b""])])

    def context_for(self, host: str) -> ssl.SSLContext:
        """Return a context that answers as this host, in HTTP/1.1."""
        key = ec.generate_private_key(ec.SECP256R1())
        builder = self._builder(_name(host[:64]), key)
        builder = builder.add_extension(x509.SubjectAlternativeName([_subject(host)]), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        # Python loads a key only from a file, so that holds it for a moment, under a password that stays here.
        password = os.urandom(24).hex().encode()
        locked = key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(locked + builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM))
            context.load_cert_chain(file.name, password=password)
        return context

    def _builder(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), start, start + _LIFE
        )
        # Python 3.13 and later insist on both identifiers.
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        builder = builder.add_extension(issuer, critical=False)
        return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _usual_roots() -> list[bytes]:
    """Return the system's roots. On macOS, SSL_CERT_FILE replaces the Keychain for Go and Rust programs."""
    files = (ssl.get_default_verify_paths().openssl_cafile, certifi.where())
    return [*(read_or_empty(Path(each)) for each in files), keychain_roots().encode()]


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common)])


def _subject(host: str) -> x509.GeneralName:
    return x509.IPAddress(address) if (address := ip_address_of(host)) else x509.DNSName(host)


class ProxyRun(Struct):
    listener: socket.socket
    password: str
    hosts: tuple[str, ...]  # patterns of those to open
    authority: Authority = field(default_factory=Authority)
    opened: set[str] = set()
    tunnelled: set[str] = set()
    requests: int = 0  # to opened hosts

    def __repr__(self) -> str:
        return "ProxyRun(...)"  # It holds a password.

import ssl
import sys

import pytest
import trustme
import wassima

from relay.gateway.proxy_run import Authority
from relay.net.outbound import CaBundle, Network

PROXY = "http://proxy.test:3128"


@pytest.mark.parametrize(
    ("listed", "url", "is_direct"),
    [
        ("a.test llm.corp.test", "https://llm.corp.test", True),
        ("a.test, .CORP.test", "https://llm.corp.test", True),
        ("*.corp.test", "https://llm.corp.test:8443/v1", True),
        ("corp.test", "https://llm.corp.test.", True),
        ("corp.test", "https://notcorp.test", False),
        ("corp.test:443", "https://corp.test", True),
        ("corp.test:8443", "https://corp.test", False),
        ("https://corp.test/", "https://corp.test", True),
        ("a.test,*", "https://corp.test", True),
        ("10.0.0.0/8", "https://10.1.2.3", True),
        ("10.0.0.0/8", "https://11.1.2.3", False),
        ("10.1.2.3:443", "https://10.1.2.3", True),
        ("2.3", "https://10.1.2.3", False),
        ("fd00::/8", "https://[fd00::1]", True),
        ("[fd00::1]:443", "https://[fd00::1]", True),
        ("fd00::1", "https://[fd00::1]", True),
        (",, .", "https://corp.test", False),
        ("", "https://localhost", True),
    ],
)
@pytest.mark.parametrize("name", ["NO_PROXY", "no_proxy"])
def test_no_proxy_in_its_usual_spellings(name, listed, url, is_direct):
    assert Network({"HTTPS_PROXY": PROXY, name: listed}).proxy_for(url) == (None if is_direct else PROXY)


def test_each_scheme_has_its_proxy_and_lower_case_comes_first():
    network = Network({"https_proxy": "lower.test:1", "HTTPS_PROXY": PROXY, "ALL_PROXY": "http://all.test"})
    assert [network.proxy_for(f"{each}://a.test") for each in ("https", "http")] == [
        "http://lower.test:1",
        "http://all.test",
    ]


def test_a_company_ca_passes_where_python_is_strict_by_default(monkeypatch):
    strict = ssl.create_default_context()
    strict.verify_flags |= ssl.VERIFY_X509_STRICT  # as from Python 3.13
    monkeypatch.setattr(ssl, "create_default_context", lambda: strict)
    assert not Network({}).tls_context().verify_flags & ssl.VERIFY_X509_STRICT


def test_on_macos_the_keychains_roots_are_trusted_by_relay_and_by_the_agents_tools(world, monkeypatch):
    company = trustme.CA(organization_name="Company")
    pem = company.cert_pem.bytes().decode()
    monkeypatch.setattr(wassima, "generate_ca_bundle", lambda: pem)
    monkeypatch.setattr(sys, "platform", "darwin")
    Authority().write_bundles([bundle := CaBundle(world.root / "ca.pem", needs_roots=True)])
    for context in (Network({}).tls_context(), ssl.create_default_context(cafile=bundle.path)):
        assert ssl.PEM_cert_to_DER_cert(pem) in context.get_ca_certs(binary_form=True)

"""Which upstream a request goes to."""

import pytest

from relay.gateway.upstreams import Upstreams
from relay.net.outbound import Upstream
from relay.wrapper.registry import REGISTRY
from support.calls import FINE
from support.upstreams import RawServer, whole
from support.world import free_port


@pytest.mark.parametrize(
    ("provider_name", "base", "target", "path"),
    [
        ("openai", "/v1/", "/v1/responses", "/v1/responses"),
        ("openai", "/v1", "/chat/completions", "/v1/chat/completions"),
        ("openai", "/api/v3", "/v1/responses", "/api/v3/responses"),
        ("openai", "/v1beta/openai", "/v1/models", "/v1beta/openai/models"),
        ("openai", "/team", "/v1/responses", "/team/v1/responses"),
        ("openai", "/team/v1", "/props", "/team/props"),
        ("openai", "/openai/v1?api-version=1", "/v1/responses?a=b", "/openai/v1/responses?a=b&api-version=1"),
        ("anthropic", "/v1", "/v1/messages", "/v1/messages"),
        ("anthropic", "/v1/account/anthropic", "/v1/messages", "/v1/account/anthropic/v1/messages"),
    ],
)
def test_bases_join(provider_name, base, target, path):
    provider = next(each for each in REGISTRY.providers if each.name == provider_name)
    assert provider.url_for(f"https://v1.example{base}", target) == f"https://v1.example{path}"


def test_a_credential_goes_only_to_its_own_host():
    def url(target, headers, upstream=None, only=""):
        return Upstreams(REGISTRY, upstream or Upstream(), only).route("POST", target, headers).url

    assert url("/v1/responses", {"chatgpt-account-id": "1"}) == "https://chatgpt.com/backend-api/codex/responses"
    assert url("/v1/models", {"authorization": "Bearer sk-ant-x"}) == "https://api.anthropic.com/v1/models"
    assert url("/api/tags", {}, Upstream({"anthropic": "https://own.example"})) == "https://own.example/api/tags"
    assert url("/v1/responses", {}, only="anthropic") == "https://api.anthropic.com/v1/responses"


def test_a_request_cannot_choose_its_upstream(world):
    with RawServer(FINE) as upstream, RawServer(FINE) as other, world.gateway(upstream.url) as gateway:
        elsewhere = f"127.0.0.1:{other.port}"
        for target in (f"http://{elsewhere}/v1/models", f"//{elsewhere}/v1/models", f"/@{elsewhere}/", "/v1/models"):
            gateway.request("GET", target, headers={"Host": elsewhere, "x-nemo-relay-openai-base-url": other.url})
        upstream.answer = lambda _, out: out.sendall(whole(b"", 307, f"Location: {other.url}"))
        assert gateway.request("GET", "/v1/models").status == 307
    assert (len(upstream.received), other.received) == (5, [])


def test_an_upstream_that_points_back_at_us_is_refused(world):
    port = free_port()
    assert (
        "gateway itself"
        in world.run("--bind", f"127.0.0.1:{port}", "--openai-base-url", f"http://localhost:{port}/v1", code=1).stderr
    )

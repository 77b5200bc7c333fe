"""A key goes only where its program meant. Nothing here connects to a provider's own host."""

import base64
import json

import pytest

from relay.gateway.upstreams import _LONGEST_KEY, KeyCheck, Upstreams, keys_in
from relay.net.outbound import Upstream
from relay.wrapper.registry import REGISTRY
from support.calls import CHAT
from support.rig import user

FILLER = "a1b2c3d4" * 4
OPENAI, ANTHROPIC, GOOGLE = f"sk-proj-{FILLER}", f"sk-ant-api03-{FILLER}", f"AIza{FILLER}"
GROQ, DEEPSEEK = f"gsk_{FILLER}", f"sk-{FILLER}"
CLAIMS = base64.urlsafe_b64encode(b'{"iss":"https://auth.openai.com"}').decode().strip("=")
LOGIN = f"eyJhbGciOiJub25lIn0.{CLAIMS}.x"
COMPANY = "https://llm.corp.test/v1"
MESSAGES, GENERATE = "/v1/messages", "/v1beta/models/%s:generateContent"


def refusal(key, model, path=CHAT, base=None, *, named=(), variables=None, dotenvs=(), headers=None, history=None):
    configured = dict.fromkeys(("openai", "anthropic"), base) if base else {}
    upstreams = Upstreams(REGISTRY, Upstream(configured, named=frozenset(named)))
    upstreams.keys = KeyCheck(variables or {}, dotenvs)
    header = {CHAT: "authorization", MESSAGES: "x-api-key"}.get(path, "x-goog-api-key")
    headers = ({header: f"Bearer {key}" if path == CHAT else key} if key else {}) | (headers or {})
    body = json.dumps({"messages": history or [user("Hi")]} | ({"model": model} if model else {})).encode()
    return upstreams.refusal(upstreams.route("POST", path, headers), headers, body)


@pytest.mark.parametrize(
    ("key", "model", "path"),
    [
        (OPENAI, "gpt-4o", CHAT),
        (OPENAI, "gpt-12-nano", CHAT),
        (OPENAI, "aurora-1", CHAT),
        (OPENAI, "ft:gpt-4o:acme:llama-tamer:abc", CHAT),
        (OPENAI, "ft:aurora-1:acme::abc", CHAT),
        (GOOGLE, "models/aurora-1", "/v1beta/cachedContents"),
        (f"sk-{FILLER[:20]}T3BlbkFJ{FILLER[:20]}", "o3", CHAT),
        (LOGIN, "gpt-5.5", CHAT),
        (ANTHROPIC, "claude-epic-9", MESSAGES),
        (GOOGLE, "", GENERATE % "gemini-9-pro"),
        (GOOGLE, "", GENERATE % "gemma-3-27b-it"),
        ("", "", GENERATE % "gemini-9-pro" + f"?key={GOOGLE}"),
    ],
)
def test_a_providers_own_key_and_model_reach_its_own_host(key, model, path):
    assert refusal(key, model, path) == ""


@pytest.mark.parametrize(
    ("key", "model", "path", "cause"),
    [
        (GROQ, "llama-3.3-70b", CHAT, "its key is Groq's"),
        (GROQ, "gpt-4o", CHAT, "its key is Groq's"),
        (f"sk-or-v1-{FILLER}", "claude-sonnet-4-5", MESSAGES, "its key is OpenRouter's"),
        (GOOGLE, "gemini-2.5-pro", CHAT, "its key is Google's"),
        (DEEPSEEK, "deepseek-chat", CHAT, "its key is DeepSeek's"),
        (DEEPSEEK, "gpt-4o", CHAT, "its key is not one of OpenAI's"),
        ("ollama", "gpt-4o", CHAT, "its key is not one of OpenAI's"),
        (OPENAI, "claude-sonnet-4-5", MESSAGES, "its key is OpenAI's"),
        ("", "gpt-4o", CHAT, "it has no key"),
        (OPENAI, "qwen3:8b", CHAT, "its model is not one of OpenAI's"),
        (OPENAI, "gpt-oss-120b", CHAT, "its model is not one of OpenAI's"),
        (OPENAI, "Acme/Tuned", CHAT, "its model is not one of OpenAI's"),
        (ANTHROPIC, "glm-4.6", MESSAGES, "its model is not one of Anthropic's"),
        ("", "", GENERATE % "gemini-2.5-pro" + "?key=resellers-key", "its key is not one of Google's"),
    ],
)
def test_anything_else_is_kept_from_a_providers_own_host(key, model, path, cause):
    assert cause in refusal(key, model, path)


def test_a_second_key_in_another_header_counts():
    assert "not one of OpenAI's" in refusal(OPENAI, "gpt-4o", headers={"Helicone-Auth": "Bearer sk-helicone-1"})
    assert refusal(OPENAI, "gpt-4o", headers={"Idempotency-Key": "1", "Proxy-Authorization": "Basic eDp5"}) == ""


def test_only_the_requests_own_model_counts():
    history = [{"role": "assistant", "content": [{"type": "tool_use", "input": {"model": "llama3"}}]}]
    assert refusal(ANTHROPIC, "claude-opus-4-5", MESSAGES, history=history) == ""


@pytest.mark.parametrize("model", ["gpt-4o", "llama-3.3-70b", "deepseek-chat", "team/default"])
@pytest.mark.parametrize("variable", ["OPENAI_API_KEY", "CORP_KEY", "AWS_GATEWAY_KEY", "ZAIN_LLM_KEY"])
@pytest.mark.parametrize("key", ["corp-7", DEEPSEEK, ""])
def test_a_company_gateway_gets_its_own_keys_with_any_model(key, variable, model):
    assert refusal(key, model, base=COMPANY, variables={variable: key}) == ""


def test_a_company_gateway_does_not_get_another_companys_key():
    assert "Groq's" in refusal(GROQ, "llama-3.3-70b", base=COMPANY, variables={"OPENAI_API_KEY": GROQ})
    assert "DeepSeek's" in refusal(DEEPSEEK, "deepseek-chat", base=COMPANY)
    assert "Together's" in refusal(FILLER, "any", base=COMPANY, dotenvs=[{"TOGETHER_API_KEY": FILLER}])
    assert "Nebius's" in refusal(FILLER, "any", base=COMPANY, variables={"NEBIUS_API_KEY": FILLER})


def test_a_configured_upstream_gets_the_key_of_the_company_that_it_names():
    assert refusal(GROQ, "llama-3.3-70b", base="https://gateway.test/v1/team/groq") == ""
    assert refusal(OPENAI, "openai/gpt-4o", base=COMPANY) == ""
    assert refusal(DEEPSEEK, "deepseek-v3", base="https://dashscope.test/compatible-mode/v1") == ""


@pytest.mark.parametrize("base", [None, COMPANY])
def test_a_key_from_a_file_that_names_another_url_is_refused(base):
    file = {"ANTHROPIC_BASE_URL": "https://other.test", "ANTHROPIC_API_KEY": ANTHROPIC}
    assert "a .env file" in refusal(ANTHROPIC, "claude-opus-4-5", MESSAGES, base, dotenvs=[file])
    file["ANTHROPIC_BASE_URL"] = base or "https://api.anthropic.com"
    assert refusal(ANTHROPIC, "claude-opus-4-5", MESSAGES, base, dotenvs=[file]) == ""


def test_an_upstream_that_was_named_for_the_run_gets_everything():
    assert refusal(GROQ, "llama-3.3-70b", base=COMPANY, named=["openai"]) == ""


def test_a_long_key_is_cut_wherever_it_stands():
    key = "k" * 100_000
    headers = {"authorization": f"Bearer {key}", "sec-websocket-protocol": f"realtime, openai-insecure-api-key.{key}"}
    assert list(map(len, keys_in(f"{COMPANY}?key={key}", headers))) == [_LONGEST_KEY] * 3

"""A call goes only where its program meant, only the owner's calls get in, and each is counted once."""

import asyncio
import http.client
import json
import threading

import pytest
from aiohttp import web

from support.rig import traces
from support.world import as_nobody, needs_root, write

ASK = """import openai, os, sys
key, model = sys.argv[1:]
client = openai.OpenAI(api_key=key, base_url=os.getenv("OPENAI_BASE_URL", "https://llm.corp.test/v1"), max_retries=0)
messages = [{"role": "user", "content": "Hi"}]
try:
    print(client.chat.completions.create(model=model, messages=messages).choices[0].message.content)
except openai.BadRequestError as error:
    print(error.body["message"])
"""
ANOTHERS_KEY = "gsk_" + "fAkE0123456789" * 3
TALK = """import aiohttp, asyncio, os, sys
async def talk(key, way):
    url = os.environ["OPENAI_BASE_URL"] + "/realtime?model=gpt-realtime"
    how = {"headers": {"Authorization": f"Bearer {key}"}, "protocols": ["realtime", f"openai-insecure-api-key.{key}"]}
    async with aiohttp.ClientSession() as session, session.ws_connect(url, **{way: how[way]}) as socket:
        await socket.send_str("Hi")
        print(await socket.receive_str())
try:
    asyncio.run(talk(*sys.argv[1:]))
except aiohttp.WSServerHandshakeError as error:
    print(error.status)
"""
TOKEN = "a-token-of-some-length"


@pytest.fixture(autouse=True)
def app(world):
    world.program("app", ASK)


@pytest.fixture
def configured(world, provider):
    """An upstream that nobody named for this run."""
    del world.env["NEMO_RELAY_OPENAI_BASE_URL"]
    world.user_config(f'[upstream]\nopenai_base_url = "{provider.url}/v1"')


def test_another_companys_key_is_refused_in_the_providers_shape_with_both_ways_on(world, provider, configured):
    done = world.run("run", "--", "app", ANOTHERS_KEY, "llama-3.3-70b")
    assert [each in done.stdout for each in ("Groq", "--route proxy", "--openai-base-url")] == [True] * 3
    assert (provider.requests, ANOTHERS_KEY in done.stdout + done.stderr) == ([], False)
    flag = ("--openai-base-url", f"{provider.url}/v1")
    assert world.run("run", *flag, "--", "app", ANOTHERS_KEY, "llama-3.3-70b").stdout == "You said: Hi\n"


def test_a_company_gateway_in_config_gets_its_own_key(world, configured):
    assert world.run("run", "--", "app", "corp-0123456789", "house-model").stdout == "You said: Hi\n"


@pytest.fixture
def realtime(world):
    """A WebSocket server that config names as the upstream. It answers with the host and path that it was asked for."""

    async def answer(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str(f"{await socket.receive_str()} at {request.url}")
        return socket

    async def start():
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()

    loop = asyncio.new_event_loop()
    (app := web.Application()).router.add_get("/team/v1/realtime", answer)
    runner = web.AppRunner(app)
    loop.run_until_complete(start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/team/v1"
    del world.env["NEMO_RELAY_OPENAI_BASE_URL"]
    world.user_config(f'[upstream]\nopenai_base_url = "{url}"')
    world.program("talk", TALK)
    yield url
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


def test_a_websocket_passes_a_base_url_and_is_counted(world, realtime):
    done = world.run("run", "--", "talk", "corp-0123456789", "headers")
    assert done.stdout == f"Hi at {realtime}/realtime?model=gpt-realtime\n"
    assert "unrecorded WebSocket to 127.0.0.1 (1 time)" in done.stderr


@pytest.mark.parametrize("way", ["headers", "protocols"])
def test_a_websocket_with_another_companys_key_is_refused(world, realtime, way):
    done = world.run("run", "--", "talk", ANOTHERS_KEY, way)
    assert (done.stdout, "its key is Groq's" in done.stderr) == ("400\n", True)


def test_a_budget_refuses_a_websocket_at_a_base_url(world, realtime):
    done = world.run("run", "--max-cost", "1", "--", "talk", "corp-0123456789", "headers")
    assert (done.stdout, "WebSockets refused" in done.stderr) == ("426\n", True)


@pytest.mark.parametrize("inner", ["base-url", pytest.param("proxy", marks=pytest.mark.slow)])
@pytest.mark.parametrize("outer", ["base-url", pytest.param("proxy", marks=pytest.mark.slow)])
def test_a_relay_inside_a_relay_counts_each_call_once(world, outside, provider, outer, inner):
    outside.serve(provider, "llm.corp.test")
    del world.env["NEMO_RELAY_OPENAI_BASE_URL"]
    world.env |= outside.variables | {"OPENAI_BASE_URL": "https://llm.corp.test/v1"}
    done = world.run("run", "--route", outer, "--", world.relay, "run", "--route", inner, "--", "app", "k", "gpt-4o")
    assert done.stdout == "You said: Hi\n"
    assert sum(len(trace.calls) for trace in traces().values()) == len(provider.requests) == 1
    assert "another relay inside this run recorded" in done.stderr


@needs_root
@pytest.mark.parametrize(("token", "statuses"), [("", b"403 403"), (TOKEN, b"200 200")])
def test_another_user_gets_into_the_daemon_only_with_its_token(world, provider, token, statuses):
    def post(path, body):
        connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=60)
        connection.request("POST", path, json.dumps(body), {"x-nemo-relay-token": token})
        return b"%d" % connection.getresponse().status

    def call_and_hook():
        call = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
        hook = {"hook_event_name": "on_session_start", "session_id": "s"}
        return b" ".join([post("/v1/chat/completions", call), post("/hooks/hermes", hook)])

    with world.gateway(provider.url, env={"NEMO_RELAY_GATEWAY_TOKEN": token}) as gateway:
        with as_nobody(call_and_hook) as output:
            assert output.read() == statuses
        assert len(provider.requests) == bool(token)
        gateway.chat("Mine", headers={"x-nemo-relay-token": token})


@pytest.mark.parametrize(
    ("plan", "client", "status"),
    [("enterprise", "claude-cli/2.1", 400), ("enterprise", "Anthropic/Python", 200), ("max", "claude-cli/2.1", 200)],
)
def test_only_a_managed_claude_code_is_refused_at_a_programs_base_url(world, provider, plan, client, status):
    write(world.home / ".claude/.credentials.json", json.dumps({"claudeAiOauth": {"subscriptionType": plan}}))
    world.program(
        "app",
        "import httpx, os, sys\n"
        "url = os.environ['ANTHROPIC_BASE_URL'] + '/v1/messages'\n"
        "headers = {'user-agent': sys.argv[1], 'x-api-key': 'fake'}\n"
        "body = {'model': 'claude-x', 'messages': [{'role': 'user', 'content': 'Hi'}]}\n"
        "print(httpx.post(url, json=body, headers=headers).status_code)",
    )
    world.env["NEMO_RELAY_ANTHROPIC_BASE_URL"] = provider.url
    assert world.run("run", "--", "app", client).stdout == f"{status}\n"
    assert len(provider.requests) == (status == 200)


ORDINARY, MANAGED, UNANSWERED = (f"sk-ant-api03-{letter * 93}AA" for letter in "abc")
DOCTOR = """import os, pathlib
key = os.environ["ANTHROPIC_API_KEY"]
assert "ANTHROPIC_BASE_URL" not in os.environ
print(key, file=open(os.environ["ASKED"], "a"))
answer = {"a": "{}", "b": '{"model": "m"}'}[key[20]]
pathlib.Path(os.environ["CLAUDE_CONFIG_DIR"], "remote-settings.json").write_text(answer)
"""
CALL_WITH_KEYS = """import concurrent.futures, httpx, os, sys
def call(key):
    headers = {"user-agent": sys.argv[1], "x-api-key": key}
    body = {"model": "claude-x", "messages": [{"role": "user", "content": "Hi"}]}
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
    return httpx.post(url, json=body, headers=headers, timeout=60).status_code
print(*concurrent.futures.ThreadPoolExecutor().map(call, sys.argv[2:]))
"""


@pytest.fixture
def call_with(world, provider, outside):
    """Returns a function that calls with all keys at once. It gives the statuses, and the keys asked about."""
    world.program("claude", DOCTOR)
    asked = write(world.root / "asked", "")
    world.env.pop("NEMO_RELAY_ANTHROPIC_BASE_URL", None)
    world.env |= outside.variables | {"ASKED": str(asked)}
    outside.serve(provider, "api.anthropic.com", "llm.corp.test")

    def call(*keys, client="claude-cli/2.1", flags=(), **env):
        done = world.run("run", *flags, "--", world.program("app", CALL_WITH_KEYS), client, *keys, env=env)
        return done.stdout.split(), sorted(asked.read_text().split())

    return call


def test_each_key_of_a_programs_claude_code_is_asked_about_once(call_with, provider):
    statuses, asked = call_with(ORDINARY, ORDINARY, MANAGED, ORDINARY)
    assert (statuses, asked) == (["200", "200", "400", "200"], [ORDINARY, MANAGED])
    assert {headers["x-api-key"] for _, headers, _ in provider.requests} == {ORDINARY}


def test_a_key_with_no_answer_is_refused(call_with):
    assert call_with(UNANSWERED) == (["400"], [UNANSWERED])


@pytest.mark.parametrize(
    "given",
    [
        {"client": "Anthropic/Python"},
        {"ANTHROPIC_BASE_URL": "https://llm.corp.test"},
        {"NEMO_RELAY_ANTHROPIC_BASE_URL": "https://llm.corp.test"},
        {"flags": ["--anthropic-base-url", "https://llm.corp.test"]},
    ],
)
def test_nothing_is_asked_for_another_client_or_another_upstream(call_with, given):
    assert call_with(MANAGED, **given) == (["200"], [])


def test_another_companys_key_is_not_sent_to_ask_for_managed_settings(call_with):
    assert call_with(ANOTHERS_KEY) == (["400"], [])

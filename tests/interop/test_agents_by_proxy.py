"""Real agents through the proxy route, with no setting of theirs changed."""

import json

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support.agents import by_prompt, install, install_hermes
from support.clouds import as_event_stream, as_json, model_chunk
from support.rig import only_trace, tools_of
from support.upstreams import RawServer
from support.world import write

pytestmark = pytest.mark.interop
HOST, PROMPT = "llm.corp.test", "Run echo."


@pytest.fixture(autouse=True)
def set_up(world, outside, provider):
    install(world, "claude", "codex")
    world.env |= outside.variables | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    outside.serve(provider, HOST)


def one_tool(provider, name, arguments):
    provider.script = by_prompt({PROMPT: [Answer(tools=[(name, arguments)]), Answer("Done.")]})


def assert_recorded(provider, seen_by=("wire",)):
    trace = only_trace()
    assert (len(trace.calls), len(trace.turns)) == (len(provider.requests), 1)
    assert [(call.seen_by, call.upstream, call.error) for call in trace.calls if not call.side] == [
        (seen_by, f"https://{HOST}", "")
    ] * 2
    assert "hello-relay" in tools_of(trace)[-1].result.text
    assert {headers["host"] for _, headers, _ in provider.requests} == {HOST}


@pytest.mark.parametrize("mode", ["chat", "messages", "responses"])
def test_hermes(world, provider, mode):
    one_tool(provider, "terminal", {"command": "echo hello-relay"})
    config = install_hermes(world, f"https://{HOST}", mode)
    before = config.read_bytes()
    assert "Done." in world.run("hermes", "--route", "proxy", "--", "chat", "-q", PROMPT).stdout
    assert_recorded(provider, ("hook", "middleware", "wire"))
    assert config.read_bytes() == before


def test_claude_code(world, provider):
    one_tool(provider, "Bash", {"command": "echo hello-relay"})
    env = {"ANTHROPIC_BASE_URL": f"https://{HOST}", "ANTHROPIC_API_KEY": "fake"}
    done = world.run("claude", "--route", "proxy", "--", "-p", PROMPT, "--allowedTools", "Bash", env=env)
    assert (done.stdout, "warning" in done.stderr) == ("Done.\n", False)
    assert_recorded(provider)


def test_claude_code_on_bedrock(world, outside):
    usage = {"input_tokens": 11, "output_tokens": 0}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5", "content": []}
    events = [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Done."}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}},
        {"type": "message_stop"},
    ]

    def answer(request, connection):
        is_call = "/invoke-with-response-stream" in request.line
        connection.sendall(as_event_stream(*map(model_chunk, events)) if is_call else as_json({}, 404))

    bedrock = outside.serve(outside.enter_context(RawServer(answer)), "bedrock.corp.test")
    world.env |= {
        "CLAUDE_CODE_USE_BEDROCK": "1",
        "ANTHROPIC_BEDROCK_BASE_URL": "https://bedrock.corp.test",
        "ANTHROPIC_MODEL": "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "fake",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    assert "pass --route proxy" in world.run("claude", "--dry-run").stderr
    assert world.run("claude", "--route", "proxy", "--", "-p", "Hi").stdout == "Done.\n"
    (call,) = [call for call in only_trace().calls if not call.side]
    assert (call.reply.usage.prompt, call.reply.usage.completion, call.cost.total > 0) == (11, 3, True)
    sent = next(each for each in bedrock.received if "/invoke-with" in each.line)
    assert (sent.header("host"), sent.header("authorization").split()[0]) == ("bedrock.corp.test", "AWS4-HMAC-SHA256")


@pytest.mark.parametrize("is_built_in", [False, True])
def test_codex(world, provider, is_built_in):
    """Its built-in provider tries a WebSocket first."""
    one_tool(provider, "exec", f"text(await tools.exec_command({json.dumps({'cmd': 'echo hello-relay'})}))")
    own = f'{{name = "own", base_url = "https://{HOST}/v1", env_key = "CODEX_API_KEY", wire_api = "responses"}}'
    chosen = f'openai_base_url = "https://{HOST}/v1"' if is_built_in else 'model_provider = "own"'
    quiet = 'sandbox_mode = "danger-full-access"\nanalytics.enabled = false\nfeatures.plugins = false'
    write(world.home / ".codex/config.toml", f"{chosen}\n{quiet}\nmodel_providers.own = {own}")
    done = world.run(
        "codex", "--route", "proxy", "--", "exec", "--skip-git-repo-check", PROMPT, env={"CODEX_API_KEY": "fake"}
    )
    assert (done.stdout, "relay: warning" in done.stderr) == ("Done.\n", False), done.stderr
    assert_recorded(provider)

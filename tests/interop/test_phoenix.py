import json
import subprocess
import urllib.request

import pytest

from support.playback import SESSIONS, play, rows_of
from support.world import ENVS, eventually, free_port

pytestmark = pytest.mark.interop


@pytest.fixture
def phoenix(world):
    port = free_port()
    env = world.env | {
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_PORT": str(port),
        "PHOENIX_GRPC_PORT": str(free_port()),
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    }
    with (world.root / "phoenix.log").open("wb") as log:
        argv = [ENVS / "phoenix/bin/phoenix", "serve"]
        world.processes.append(subprocess.Popen(argv, env=env, stdout=log, stderr=log, start_new_session=True))
    eventually(lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz"), 300)
    return f"http://127.0.0.1:{port}"


def test_phoenix_gives_back_the_tree_the_messages_and_the_tokens(world, phoenix):
    def stored(at_least):
        with urllib.request.urlopen(f"{phoenix}/v1/projects/shop/spans?limit=1000") as response:
            spans = json.load(response)["data"]
        return spans if len(spans) >= at_least else None

    name, section = (
        "hermes-delegate-interactive",
        f'openinference = {{enabled = true, endpoint = "{phoenix}", project_name = "shop"}}',
    )
    world.export_everything(more=section)
    play(world, rows_of(name), "both")
    eventually(lambda: stored(16), 120)
    world.run("export", "last", "--format", "openinference", "--endpoint", phoenix)  # sending twice is harmless
    with world.gateway() as gateway:
        gateway.hook({"hook_event_name": "pre_llm_call", "session_id": "sentinel"})
    spans = {span["context"]["span_id"]: span for span in eventually(lambda: stored(17), 120)}
    spans = {key: span for key, span in spans.items() if span["attributes"]["session.id"] != "sentinel"}

    def ancestry(span):
        return (*ancestry(spans[span["parent_id"]]), span["span_kind"]) if span["parent_id"] else (span["span_kind"],)

    in_subagent = ("AGENT", "TOOL", "AGENT")
    assert sorted(map(ancestry, spans.values())) == sorted(
        [("AGENT",)] * 2
        + [("AGENT", "LLM")] * 3
        + [("AGENT", "CHAIN"), ("AGENT", "CHAIN", "LLM"), ("AGENT", "TOOL")]
        + [in_subagent, (*in_subagent, "TOOL"), (*in_subagent, "LLM"), (*in_subagent, "LLM")] * 2
    )
    calls, truth = [span["attributes"] for span in spans.values() if span["span_kind"] == "LLM"], SESSIONS[name]
    assert sum(call["llm.token_count.prompt"] for call in calls) == truth["prompt_tokens"] + truth["side_prompt_tokens"]
    assert set(truth["answers"]) <= {call.get("llm.output_messages.0.message.content") for call in calls}
    assert truth["user_prompts"][0] in {call.get("llm.input_messages.1.message.content") for call in calls}

"""`metadata_only` keeps what the specs list by its place, and nothing else."""

import json

import pytest

from support.checks import everything_kept
from support.playback import STREAMS, api_of
from support.rig import Rig, claude_reply, completion, hermes_hook, response, result, traces, user

OWN = {"name": "plum", "id": "plum", "type": "plum", "model": "plum", "plum@example.com": 1, "count": 987654321}


def omit_content(world):
    world.user_config('[[components]]\nkind = "masking"\nconfig.metadata_only = true', "plugins.toml")


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", {"messages": [user("Go"), result("t", OWN), result("t", [OWN]), result("t", 987654321)]}),
        ("chat", {"metadata": OWN, "plum": OWN, "logit_bias": {"987654321": 1}, "user": "plum"}),
        ("chat", {"messages": [user("Go") | {"name": "plum"}], "tools": [{"function": {"parameters": OWN}}]}),
        ("messages", {"messages": [user([{"type": "search_result", "source": "https://plum.example"}])]}),
        ("messages", {"messages": [user([{"type": "tool_result", "content": [OWN]}, {"input": OWN}])]}),
        ("responses", {"input": [{"type": "function_call_output", "output": [OWN]}], "prompt": {"variables": OWN}}),
        ("gemini", {"generationConfig": {"response_schema": {"properties": OWN}}, "labels": OWN}),
        ("converse", {"messages": [user([{"toolResult": {"content": [{"json": OWN}]}}])]}),
        ("embeddings", {"input": [[987654321]], "data": [{"embedding": [987654321]}]}),
        ("completions", {"prompt": [987654321]}),
    ],
)
def test_content_goes_whatever_its_keys_are_called(world, api, body):
    omit_content(world)
    with Rig() as rig:
        rig.call(body, body, api)
        rig.hook(hermes_hook("unheard_of", plum=OWN, result=OWN, tool_input=OWN))
        rig.hook({"hook_event_name": "Notification", "session_id": "c", "plum": 987654321, "name": "plum"}, "codex")
    kept = everything_kept(world)
    assert ("plum" in kept, "987654321" in kept, "unheard_of" in kept) == (False, False, True)


def test_every_kind_of_reply_keeps_its_tokens_cost_tools_and_outcome(world):
    calls = [(api_of(case["path"]), case["request"], case["response"].encode()) for case in STREAMS.values()]
    calls += [
        ("messages", {"model": "claude-opus-4-8"}, claude_reply(1000, speed="fast", inference_geo="us")),
        ("responses", {"model": "gpt-5"}, response([{"type": "web_search_call", "id": "ws"}], service_tier="flex")),
        ("chat", {"model": "m"}, completion("Hi", cost=0, is_byok=True, cost_details={"upstream_inference_cost": 1})),
        ("embeddings", {"model": "text-embedding-3-small"}, {"data": [], "usage": {"prompt_tokens": 5}}),
    ]

    def facts(prefix):
        with Rig() as rig:
            for number, (api, request, reply) in enumerate(calls):
                rig.call(
                    request,
                    [reply if isinstance(reply, bytes) else json.dumps(reply).encode()],
                    api,
                    f"{prefix}{number}",
                )
        stored = traces()
        recorded = [stored[f"{prefix}{number}"].calls[0] for number in range(len(calls))]
        return [
            (each.model, each.reply.usage, each.cost, [tool.name for tool in each.tools], each.reply.finish_reason)
            for each in recorded
        ]

    whole = facts("whole")
    omit_content(world)
    assert facts("omitted") == whole

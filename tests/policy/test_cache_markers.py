import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay.apis.chat import CHAT
from relay.apis.prompt_cache import marked
from relay.model.raw import RawRequest
from relay.policy.enforcer import _add_markers
from support.clouds import as_json
from support.rig import claude_reply
from support.upstreams import RawServer

GOVERNOR = '[[components]]\nkind = "adaptive"\nconfig.acg.provider = "anthropic"\n'
MARKER = {"cache_control": {"type": "ephemeral"}}
BODY = {"model": "claude-haiku-4-5", "system": "Be brief.", "messages": [{"role": "user", "content": "Hi é"}]}


def sent_on(world, *bodies, path="/v1/messages"):
    with RawServer(as_json(claude_reply(5))) as server, world.gateway(server.url) as gateway:
        for body in bodies:
            assert gateway.request("POST", path, body).status == 200
    return [each.body for each in server.received]


def test_it_marks_only_a_request_that_has_no_marker_and_the_record_shows_it(world):
    world.user_config(GOVERNOR, "plugins.toml")
    own = json.dumps(BODY | MARKER, indent=3).encode()
    untouched, changed = sent_on(world, own, BODY)
    assert untouched == own
    assert json.loads(changed) == BODY | {
        "system": [{"type": "text", "text": "Be brief.", **MARKER}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi é", **MARKER}]}],
    }
    assert "rewritten by relay: added 2 cache markers" in world.run("show", "last").stdout


@pytest.mark.parametrize(
    ("plugins", "config"),
    [
        ('[[components]]\nkind = "adaptive"', ""),
        (GOVERNOR + "enabled = false", ""),
        (GOVERNOR.replace("anthropic", "openai"), ""),
        (GOVERNOR, 'policy.mode = "observe"'),
    ],
)
def test_it_is_off_unless_asked_for(world, plugins, config):
    world.user_config(plugins, "plugins.toml")
    world.user_config(config)
    assert sent_on(world, BODY) == [json.dumps(BODY).encode()]


def test_a_chat_request_is_marked_only_for_claude(world):
    world.user_config(GOVERNOR, "plugins.toml")
    bodies = [{"model": model, "messages": BODY["messages"]} for model in ("anthropic/claude-sonnet-4.5", "gpt-4o")]
    assert [each.count(b"ephemeral") for each in sent_on(world, *bodies, path="/v1/chat/completions")] == [1, 0]


@pytest.mark.parametrize(
    ("upstream", "roles"),
    [
        ("http://litellm.test/v1", ["user", "assistant"]),
        ("https://openrouter.ai/api/v1", ["user", "assistant", "tool"]),
    ],
)
def test_a_tool_message_is_marked_only_where_that_is_known_to_work(upstream, roles):
    messages = [{"role": role, "content": "Words."} for role in ("user", "assistant", "tool")]
    raw = RawRequest(0, "x", "chat", "/", upstream, [], json.dumps(BODY | {"messages": messages}).encode())
    _add_markers(raw, CHAT, only_observes=False)
    assert [each["role"] for each in json.loads(raw.body)["messages"] if each not in messages] == roles


def test_its_other_keys_are_named_as_having_no_effect(world):
    world.user_config(
        GOVERNOR + 'config.acg.observation_window = 9\nconfig.state.backend.kind = "redis"', "plugins.toml"
    )
    warnings = [line for line in world.run("run", "--", "true").stderr.splitlines() if "no effect" in line]
    assert ["observation_window" in warnings[0], "state" in warnings[1]] == [True, True]


BLOCKS = st.sampled_from(
    [
        {"type": "text", "text": 'a "cache_control": {} b'},
        {"type": "text", "text": ""},
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "tool_use", "id": "t", "name": "look", "input": {"big": 2**70, "exact": 0.1}},
    ]
)


@given(st.lists(st.lists(BLOCKS, max_size=3), max_size=9), st.lists(BLOCKS, max_size=2))
def test_it_adds_at_most_four_markers_and_changes_nothing_else(contents, system):
    body = {"system": system, "messages": [{"role": "user", "content": each} for each in contents]}
    after, number = marked(json.dumps(body).encode()) or (body, 0)
    blocks = [*after["system"], *(block for each in after["messages"] for block in each["content"])]
    carriers = [block for block in blocks if block.pop("cache_control", None)]
    assert len(carriers) == number <= 4
    assert all(block["type"] != "thinking" and block.get("text") != "" for block in carriers)
    assert json.dumps(after) == json.dumps(body)

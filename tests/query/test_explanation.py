import copy

import pytest
from msgspec import to_builtins

from relay.query.explanation import explanation_of
from support.playback import SESSIONS, rows_of
from support.rig import (
    Rig,
    announce_call,
    assistant,
    claude_reply,
    completion,
    output_text,
    reader,
    response,
    result,
    traces,
    user,
)


def explanation():
    with reader() as store:
        return to_builtins(explanation_of(store, store.named("last")))


def baseline():
    marker = {"cache_control": {"type": "ephemeral"}}
    return {
        "model": "claude-sonnet-4-5",
        "tools": [
            {"name": name, "description": f"Does {name}.", "input_schema": {}} for name in ("read", "mcp__web__get")
        ],
        "system": [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "It is 10:00."} | marker],
        "messages": [
            user("First"),
            {"role": "assistant", "content": "Well"},
            user([{"type": "text", "text": "Second"} | marker]),
        ],
    }


def put(path, value):
    def change(body):
        *parents, last = path
        for key in parents:
            body = body[key]
        body[last] = value

    return change


@pytest.mark.parametrize(
    ("change", "pause", "cause", "where", "before", "after"),
    [
        (
            put(["tools", 1, "description"], "Does more."),
            1,
            "tool",
            "tool mcp__web__get changed",
            "Does mcp",
            "Does more",
        ),
        (lambda body: body["tools"].pop(0), 1, "tool", "tool read was removed", "Does read", ""),
        (lambda body: body["tools"].reverse(), 1, "tool", "the tools changed order", "read", "mcp__web__get"),
        (put(["system", 1, "text"], "It is 10:01."), 1, "system", "system block 2 changed", "10:00", "10:01"),
        (put(["messages", 1, "content"], "Edited"), 1, "message", "message 2 (assistant) changed", "Well", "Edited"),
        (put(["model"], "claude-sonnet-4-5-20250929"), 1, "model", "the model changed", "4-5", "20250929"),
        (put(["messages"], [user("[CONTEXT COMPACTION] In short")]), 1, "compaction", "compacted", "", ""),
        (put(["thinking"], {"type": "enabled"}), 1, "parameter", "thinking changed", "", "enabled"),
        (lambda body: None, 420, "idle", "7 minutes", "", ""),
        (
            put(["messages", 2, "content"], "Second"),
            1,
            "unknown",
            "unknown",
            "",
            "",
        ),  # the marker moves, and a list becomes a string
    ],
)
def test_a_planted_cache_miss_is_found_at_its_place(change, pause, cause, where, before, after):
    second = copy.deepcopy(baseline())
    second["messages"] += [{"role": "assistant", "content": "Done"}, user("Third")]
    change(second)
    with Rig() as rig:
        rig.call(baseline(), claude_reply(5, 0, 10_000), "messages", "s")
        rig.tick(pause)
        rig.call(second, claude_reply(5, 0, 10_100), "messages", "s")
    (miss,) = explanation()["cache_misses"]
    assert (miss["call"], miss["cause"], miss["tokens_lost"]) == (2, cause, 10_000)
    assert (where in miss["where"], before in miss["before"], after in miss["after"]) == (True, True, True)
    assert miss["cost_lost_usd"] == pytest.approx(10_000 * (3.75 - 0.3) / 1_000_000)


@pytest.mark.parametrize("name", SESSIONS)
def test_recorded_sessions_raise_no_false_alarm_and_their_shares_add_up(name):
    with Rig() as rig:
        rig.play(rows_of(name), SESSIONS[name]["modes"][0])
    recorded = traces().values()
    assert recorded
    with reader() as store:
        for trace in recorded:
            found, totals = to_builtins(explanation_of(store, store.session(trace.id))), trace.totals
            assert [miss["cause"] for miss in found["cache_misses"]] == ["compaction"] * (
                name == "hermes-compression-rotate"
            )
            assert sum(share["tokens"] for share in found["tokens"]["shares"]) == (totals.prompt_tokens or 0) + (
                totals.completion_tokens or 0
            )


def test_shares_name_tools_servers_and_what_was_never_called():
    tools = [
        {"function": {"name": name, "description": "x" * size}}
        for name, size in (("look", 1000), ("mcp__web__get", 3000))
    ]
    with Rig() as rig:
        rig.call({"tools": tools, "messages": [user("Go")]}, completion(assistant(None, "c"), 1000, 0), session="s")
        history = [user("Go"), assistant(None, "c"), result("c", "y" * 4000)]
        rig.call({"tools": tools, "messages": history}, completion("Done", 2000, 0), session="s")
    tokens = explanation()["tokens"]
    assert [(tool["name"], tool["mcp_server"], tool["never_called"]) for tool in tokens["tool_schemas"]] == [
        ("mcp__web__get", "web", True),
        ("look", None, False),
    ]
    assert [tokens[key][0]["tokens"] for key in ("mcp_servers", "tool_results")] == pytest.approx(
        [1500, 1000], rel=0.08
    )


def misses_of(first, second, api="chat", pause=1):
    """Each call is its request's own fields and its reply."""
    history = [user("First"), assistant("Done"), user("Second")]
    with Rig() as rig:
        for (fields, reply), length in ((first, 1), (second, 3)):
            rig.call({"input" if api == "responses" else "messages": history[:length]} | fields, reply, api, "s")
            rig.tick(pause)
    return [(miss["cause"], miss["where"]) for miss in explanation()["cache_misses"]]


def counted(cached, **more):
    usage = {"input_tokens": 9000, "output_tokens": 5, "input_tokens_details": {"cached_tokens": cached}}
    return response([output_text("Done")], usage=usage, **more)


@pytest.mark.parametrize(
    ("model", "instructions", "causes"),
    [("llama-3.3-70b", "New", []), ("gpt-5", "Old", []), ("gpt-5", "New", ["system"])],
)
def test_counts_that_are_always_zero_are_a_miss_only_with_a_known_cache_and_a_cause(model, instructions, causes):
    first, second = (({"model": model, "instructions": each}, counted(0)) for each in ("Old", instructions))
    assert [cause for cause, _ in misses_of(first, second, "responses")] == causes


def test_the_zeros_of_hermess_hooks_are_no_counts():
    usage = {"prompt_tokens": 9000, "output_tokens": 5, "cache_read_tokens": 0, "cache_write_tokens": 0}
    with Rig() as rig:
        for key in "12":
            announce_call(rig, "s", [{"role": "system", "content": key}, user("Hi")], key, base_url="https://api.test")
            rig.hermes("post_api_request", "s", api_request_id=key, usage=usage)
    found = explanation()
    assert (found["cache_misses"], found["calls_without_cache_counts"]) == ([], 2)


@pytest.mark.parametrize(("model", "misses"), [("claude-haiku-4-5", 0), ("claude-sonnet-4-5", 1)])
def test_a_prompt_below_the_models_minimum_is_no_miss(model, misses):
    call = {"model": model}, claude_reply(3000)
    assert len(misses_of(call, call, "messages")) == misses


@pytest.mark.parametrize(
    ("api", "key", "value"),
    [
        ("messages", "output_config", {"effort": "low"}),
        ("responses", "text", {"verbosity": "low"}),
        ("responses", "service_tier", "flex"),
        ("chat", "response_format", {"type": "json_object"}),
    ],
)
def test_the_documented_parameters_are_causes(api, key, value):
    hit, missed = {
        "messages": (claude_reply(5, 9000), claude_reply(9005)),
        "responses": (counted(8000), counted(0)),
        "chat": (completion("Done", 9000, cached_tokens=8000), completion("Done", 9000, cached_tokens=0)),
    }[api]
    assert misses_of(({"model": "m"}, hit), ({"model": "m", key: value}, missed), api) == [
        ("parameter", f"{key} changed")
    ]


@pytest.mark.parametrize(
    ("fields", "minutes", "cause"),
    [
        ({"model": "gpt-5.6"}, 20, "unknown"),
        ({"model": "gpt-5.6"}, 40, "idle"),
        ({"model": "gpt-5.6", "prompt_cache_options": {"ttl": "12h"}}, 600, "unknown"),
        ({"model": "gpt-5"}, 600, "unknown"),
        ({"model": "gpt-5", "prompt_cache_retention": "in_memory"}, 20, "idle"),
        ({"model": "own-model"}, 600, "unknown"),
    ],
)
def test_idling_is_blamed_only_past_the_providers_own_lifetime(fields, minutes, cause):
    assert misses_of((fields, counted(8000)), (fields, counted(0)), "responses", minutes * 60)[0][0] == cause


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_the_providers_own_diagnosis_is_given(api):
    hit, missed = (
        claude_reply(5, 9000),
        claude_reply(9005) | {"diagnostics": {"cache_miss_reason": {"type": "tools_changed"}}},
    )
    if api == "responses":
        hit, missed = (
            counted(8000),
            counted(0, prompt_cache_diagnostics={"type": "cache_miss", "reason": "tools_changed"}),
        )
    assert misses_of(({}, hit), ({}, missed), api) == [("provider", "the provider says: tools changed")]


@pytest.mark.parametrize(
    ("model", "shortest"),
    [
        ("claude-opus-5", 512),
        ("claude-sonnet-5-5", 512),
        ("anthropic/claude-haiku-5.5", 512),
        ("claude-fable-5-1", 512),
        ("claude-sonnet-5", 1024),
        ("claude-opus-4-8", 1024),
        ("claude-opus-4-7", 2048),
        ("us.anthropic.claude-opus-4-7", 4096),
        ("claude-opus-4-6", 4096),
    ],
)
def test_a_miss_counts_from_the_shortest_prompt_that_the_model_caches(model, shortest):
    with Rig() as rig:
        for tokens in (shortest - 1, shortest - 1, shortest, shortest):
            rig.call({"model": model, "messages": [user("Hi")]}, claude_reply(tokens), "messages", session="s")
    assert [miss["call"] for miss in explanation()["cache_misses"]] == [4]

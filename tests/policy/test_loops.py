import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay.model.messages import ToolRequest
from relay.policy.loops import Loops
from relay.spec.adapter import Adapter
from relay.wrapper.registry import REGISTRY
from relay.wrapper.setup.demo.provider import Answer
from support.calls import ask
from support.rig import result, user


def work(gateway, results, session=None):
    """A program with no hooks. Returns how many calls it got to make."""
    history = [user("Go.")]
    for made, text in enumerate([*results, ""]):
        if (answer := ask(gateway, session, history)).status != 200:
            assert b"look was called 3 times in a row" in answer.body
            return made
        reply = json.loads(answer.body)["choices"][0]["message"]
        history += [reply, result(reply["tool_calls"][0]["id"], text)]
    return None


@pytest.mark.parametrize(("results", "made"), [("aaaa", 3), ("abcdef", None), ("aabaab", None), ("abcdddd", 6)])
def test_a_loop_is_seen_in_traffic_alone(world, provider, results, made):
    provider.script = lambda _: Answer(tools=[("look", {"at": "it"})])
    with world.gateway(provider.url, "--max-repeats", "3") as gateway:
        assert work(gateway, results) == made
        assert work(gateway, "xyz") is None


def test_a_daemons_session_goes_on_at_its_next_prompt(world, provider):
    provider.script = lambda _: Answer(tools=[("look", {"at": "it"})])
    with world.gateway(provider.url, "--max-repeats", "3") as gateway:
        assert work(gateway, "aaaa", "one") == 3
        assert work(gateway, "ab", "one") is None


@given(st.lists(st.tuples(*[st.sampled_from("ab")] * 3), max_size=40), st.integers(2, 4))
def test_only_like_calls_of_one_conversation_make_a_loop(steps, most):
    loops, past = Loops(most, ()), {"a": [], "b": []}
    for number, (conversation, argument, text) in enumerate(steps):
        tool = ToolRequest(f"id{number}", "look", {"at": argument})
        past[conversation].append((argument, text))
        assert loops.closes_a_loop(conversation, tool, text, Adapter()) == (
            past[conversation][-most:] == [(argument, text)] * most
        )
        assert not loops.closes_a_loop(conversation, tool, text, Adapter())  # as a second hook reports it


def test_a_commands_description_hides_no_loop_in_any_agent():
    for agent in ("claude-code", "gemini-cli", "opencode"):
        loops, adapter = Loops(2, ()), next(each for each in REGISTRY.adapters.known if each.name == agent)
        tries = [ToolRequest("", "shell", {"command": "make", "description": f"Try {n}"}) for n in range(2)]
        assert [loops.closes_a_loop("", each, "failed", adapter) for each in tries] == [False, True]


def responses_output(reply, text):
    return {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": text}


def by_previous_response(replies, texts):
    if not replies:
        return "/v1/responses", {"input": "Go."}
    output = responses_output(replies[-1], texts[-1])
    return "/v1/responses", {"previous_response_id": replies[-1]["id"], "input": [output]}


def by_conversation(replies, texts):
    news = [responses_output(replies[-1], texts[-1])] if replies else "Go."
    return "/v1/responses", {"conversation": "conv_1", "input": news}


def by_item_reference(replies, texts):
    items = [user("Go.")]
    for reply, text in zip(replies, texts, strict=True):
        items += [{"type": "item_reference", "id": reply["output"][-1]["id"]}, responses_output(reply, text)]
    return "/v1/responses", {"input": items}


def by_thread(replies, texts):
    if not replies:
        return "/v1/messages", {"thread": {"type": "create"}, "messages": [user("Go.")]}
    answer = {"type": "tool_result", "tool_use_id": replies[-1]["content"][-1]["id"], "content": texts[-1]}
    thread = {"type": "continue", "previous_message_id": replies[-1]["id"]}
    return "/v1/messages", {"thread": thread, "messages": [{"role": "user", "content": [answer]}]}


@pytest.mark.parametrize("way", [by_previous_response, by_conversation, by_item_reference, by_thread])
def test_a_loop_is_seen_in_a_history_that_the_provider_keeps(world, provider, way):
    def calls_made(results):
        replies = []
        for made in range(len(results) + 1):
            path, body = way(replies, results[:made])
            answer = gateway.request("POST", path, body | {"model": "gpt-4o"})
            if answer.status != 200:
                assert b"look was called 3 times in a row" in answer.body
                return made
            replies.append(json.loads(answer.body))
        return None

    provider.script = lambda _: Answer(tools=[("look", {"at": "it"})])
    with world.gateway(provider.url, "--max-repeats", "3") as gateway:
        assert [calls_made(results) for results in ("aaaa", "abcdef", "aabaa", "abcdddd")] == [3, None, None, 6]


def test_a_request_that_is_sent_again_is_no_repeat(world, provider):
    provider.script = lambda _: Answer(tools=[("look", {"at": "it"})])
    with world.gateway(provider.url, "--max-repeats", "3") as gateway:
        first = json.loads(gateway.request("POST", *by_previous_response([], "")).body)
        assert [gateway.request("POST", *by_previous_response([first], "a")).status for _ in range(5)] == [200] * 5

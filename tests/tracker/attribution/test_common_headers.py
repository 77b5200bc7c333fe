"""The session headers that many clients and gateways send."""

import pytest

from relay.model.spans import Subagent
from support.checks import spans_of
from support.rig import Rig, announce_call, assistant, calling, completion, only_trace, result, traces, user

TASK, OTHER = "Count the lines of notes.txt.", "List the open invoices."
IDS = ("ses_4f2c9a1b7ffeK3mQx8ZpL0vWnT", "0b9f6f0e-6a55-4c0b-9a43-5d1f0c2e7a11")


def named(session, parent=None):
    return {"x-session-id": session} | ({"x-parent-session-id": parent} if parent else {})


@pytest.mark.parametrize(
    "header", ["X-Session-Id", "session_id", "session-id", "x-litellm-session-id", "Helicone-Session-Id"]
)
def test_a_common_header_names_the_session(header):
    with Rig() as rig:
        for session in (*IDS, IDS[0]):
            rig.call([user(f"At {rig.at}")], "Yes", headers={header: session})
    found = {session: [call.found_by for call in trace.calls] for session, trace in traces().items()}
    assert found == {IDS[0]: ["session_id"] * 2, IDS[1]: ["session_id"]}


def test_a_parents_header_makes_a_subagent_at_any_depth_and_in_a_later_run():
    with Rig() as rig:
        asked = calling(("one", {"task": OTHER}), ("two", {"task": TASK}))
        rig.call([user("Go")], completion(asked), headers=named("root"))
        rig.call([user(TASK)], completion(assistant(None, "inner")), headers=named("child", "root"))
        rig.call([user("Other words")], "Deep", headers=named("grandchild", "child"))
    with Rig(rig.tick(60)) as rig:
        rig.call([user(TASK), assistant(None, "inner"), result("inner", "Deep")], "Two", headers=named("child"))
    trace = only_trace()
    found = [(each.agent_id, each.parent.request.id, each.answer) for each in spans_of(trace, Subagent)]
    assert found == [("child", "two", ""), ("grandchild", "inner", "Deep"), ("child", "two", "Two")]
    assert [turn.prompt.text for turn in trace.turns] == ["Go"]


def test_a_session_that_has_begun_or_is_its_own_parent_stays_whole():
    with Rig() as rig:
        rig.call([user("One")], "Yes", headers=named("a", "a"))
        rig.call([user("Two")], "Yes", headers=named("a", "b"))
    assert (len(only_trace().turns), only_trace().subagents) == (2, 0)


def test_a_child_that_shares_its_parents_header_is_found_by_its_words_and_one_with_another_is_not():
    with Rig() as rig:
        rig.call([user("Go")], completion(calling(("call", {"task": TASK}))), headers=named("a"))
        for session in "ba":
            rig.call([user(TASK)], "Two", headers=named(session))
    assert {session: trace.subagents for session, trace in traces().items()} == {"a": 1, "b": 0}


def test_our_own_header_and_an_agents_hooks_count_for_more():
    with Rig() as rig:
        rig.call([user("One")], "Yes", session="ours", headers=named("common"))
        announce_call(rig, "hooked", [user("Two")])
        rig.call([user("Two")], "Yes", headers=named("common"))
    assert {session: len(trace.calls) for session, trace in traces().items()} == {"ours": 1, "hooked": 1}


def test_an_embedding_goes_to_the_session_that_its_header_names():
    with Rig() as rig:
        rig.call({"input": "Hi"}, {"data": []}, "embeddings", headers=named("a"))
    assert list(traces()) == ["a"]


def test_ids_that_were_masked_join_nobody(world):
    world.user_config('[[components]]\nkind = "masking"\nconfig.patterns = ["customer-[0-9]+"]', "plugins.toml")
    with Rig() as rig:
        for number in range(2):
            rig.call([user("Hi")], "Yes", headers=named(f"customer-{number}"))
    assert [trace.calls[0].found_by for trace in traces().values()] == ["none", "none"]

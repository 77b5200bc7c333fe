"""Subagents that nothing names: a conversation opens with the words of a tool call that is still open."""

import time

import pytest

from relay.model.spans import Subagent
from relay.tracker.attribution import delegations
from support.checks import spans_of
from support.rig import Rig, assistant, calling, completion, only_trace, result, traces, user

GO, TASK, OTHER = [user("Find out about the shop.")], "Count the lines of notes.txt.", "List the open invoices."
LONG = "Count the lines of notes.txt, and say which one is the longest."
HELPER = {"role": "system", "content": "You help."}


def delegate(rig, *tasks, history=GO, prefix="call", **options):
    """Returns the history that has asked for them."""
    asked = calling(*((f"{prefix}{number}", {"input": task}) for number, task in enumerate(tasks)))
    rig.call(history, completion(asked), **options)
    return [*history, asked]


def family(trace):
    return [(each.parent.request.id, each.prompt.text, each.answer) for each in spans_of(trace, Subagent)]


@pytest.mark.parametrize("named", [(None, None), ("s", None), ("s", "s")])
def test_a_conversation_that_opens_with_a_tool_calls_words_is_its_subagent(named):
    parent, child = named
    with Rig() as rig:
        asked = delegate(rig, TASK, session=parent)
        rig.call([HELPER, user(TASK)], completion(assistant(None, "look")), session=child)
        rig.call([HELPER, user(TASK), assistant(None, "look"), result("look", "2")], "Two.", session=child)
        rig.call([*asked, result("call0", "Two.")], "Done.", session=parent)
    trace = only_trace()
    assert family(trace) == [("call0", TASK, "Two.")]
    assert [(turn.prompt.text, turn.answer, turn.error) for turn in trace.turns] == [(GO[0]["content"], "Done.", "")]
    assert [(call.found_by, call.speaker.name) for call in trace.calls[1:3]] == [
        ("delegation", "ask"),
        ("history", "ask"),
    ]
    assert (trace.calls[3].speaker, trace.calls[0].tools[0].result.text) == (None, "Two.")


def test_parallel_children_find_their_own_calls_and_identical_ones_get_one_each():
    with Rig() as rig:
        delegate(rig, TASK, OTHER, TASK)
        begun = [rig.begin([user(task)]) for task in (OTHER, TASK, TASK)]
        for number in (2, 0, 1):
            rig.end(begun[number], f"Answer {number}")
    assert family(only_trace()) == [
        ("call1", OTHER, "Answer 0"),
        ("call0", TASK, "Answer 1"),
        ("call2", TASK, "Answer 2"),
    ]


def test_a_child_may_delegate_in_turn():
    with Rig() as rig:
        delegate(rig, TASK)
        asked = delegate(rig, OTHER, history=[user(TASK)], prefix="inner")
        rig.call([user(OTHER)], "None.")
        rig.call([*asked, result("inner0", "None.")], "Two.")
    child, grandchild = spans_of(only_trace(), Subagent)
    assert (grandchild.parent.speaker, grandchild.answer, child.answer) == (child, "None.", "Two.")


def test_one_call_may_start_several_children():
    with Rig() as rig:
        rig.call(GO, completion(calling(("call", {"jobs": [{"task": TASK}, {"task": OTHER}]}))))
        for task in (TASK, OTHER, TASK):
            rig.call([user(task)], "Yes.")
    assert family(only_trace()) == [("call", task, "Yes.") for task in (TASK, OTHER, TASK)]


@pytest.mark.parametrize("session", [None, "s"])
def test_a_childs_retry_is_no_second_child(session):
    with Rig() as rig:
        delegate(rig, TASK, session=session)
        rig.call([user(TASK)], {"error": "busy"}, status=429, session=session)
        rig.call([user(TASK)], "Two.", session=session)
    assert family(only_trace()) == [("call0", TASK, "Two.")]


def test_a_parent_that_repeats_its_childs_words_stays_the_parent():
    with Rig() as rig:
        asked = delegate(rig, TASK, history=[user(TASK)], session="s")
        rig.call([HELPER, user(TASK)], "Two.", session="s")
        rig.call(answered := [*asked, result("call0", "Two.")], "Two.", session="s")
        rig.call([*answered, assistant("Two."), user("Thanks")], "Welcome.", session="s")
    assert [turn.answer for turn in only_trace().turns] == ["Two.", "Welcome."]


@pytest.mark.parametrize(
    ("task", "opening", "joins"),
    [
        (LONG, f"{LONG}\n\nBe brief.", True),
        (LONG, f"Your task: {LONG}", True),
        (LONG, LONG[:-9] + " shortest.", False),
        (TASK, f" {TASK}\n", True),
        (TASK, f"{TASK} Then delete it.", False),
        ("数一数行数", "数一数行数", True),
        ("README.md", "README.md", False),
        ("", "", False),
    ],
)
def test_the_words_must_be_too_many_for_a_coincidence(task, opening, joins):
    with Rig() as rig:
        delegate(rig, task)
        rig.call([user(opening)], "Yes.")
    assert len(traces()) == (1 if joins else 2)


def test_a_task_that_begins_another_does_not_take_its_child():
    with Rig() as rig:
        delegate(rig, LONG, f"{LONG} Twice.")
        rig.call([user(f"{LONG} Twice.")], "Yes.")
    assert family(only_trace()) == [("call1", f"{LONG} Twice.", "Yes.")]


def subagents():
    return sum(trace.subagents for trace in traces().values())


def test_a_conversation_that_names_another_session_is_a_stranger():
    with Rig() as rig:
        delegate(rig, TASK)
        rig.call([user(TASK)], "Two.", session="other")
        rig.call({"messages": [user(TASK)], "conversation_id": "third"}, "Two.")
    assert (len(traces()), subagents()) == (3, 0)


def test_a_conversation_of_another_run_is_a_stranger():
    with Rig(project="/srv/shop") as one, Rig(project="/srv/shop") as other:
        delegate(one, TASK)
        other.tick(1)
        other.call([user(TASK)], "Two.")
    assert (len(traces()), subagents()) == (2, 0)


@pytest.mark.parametrize(("project", "joined"), [("", 0), ("/srv/shop", 1)])
def test_another_client_is_a_stranger_to_the_daemon_but_not_within_one_program(project, joined):
    with Rig(project=project) as rig:
        delegate(rig, TASK, headers={"authorization": "Bearer first-key"})
        rig.call([user(TASK)], "Two.", headers={"authorization": "Bearer second-key"})
    assert subagents() == joined


@pytest.mark.parametrize("quoted_id", ["call0", "renamed", ""])
def test_a_call_that_has_been_answered_starts_nobody(quoted_id):
    with Rig() as rig:
        delegate(rig, TASK)
        rig.call([*GO, calling((quoted_id, {"input": TASK})), result(quoted_id, "Two.")], "Done.")
        rig.call([user(TASK)], "Two.")
    assert (len(traces()), subagents()) == (2, 0)


def test_a_call_that_was_left_for_hours_starts_nobody():
    with Rig() as rig:
        delegate(rig, TASK)
        rig.tick(7200)
        rig.call([user(TASK)], "Two.")
    assert (len(traces()), subagents()) == (2, 0)


def test_a_conversation_that_is_under_way_is_nobodys_child():
    with Rig() as rig:
        delegate(rig, TASK)
        rig.call([user("Hi"), assistant("Hello"), user(TASK)], "Two.")
    assert (len(traces()), subagents()) == (2, 0)


def test_samples_of_one_prompt_are_peers_though_a_tool_was_given_that_prompt():
    with Rig() as rig:
        for number in range(3):
            delegate(
                rig,
                TASK,
                history=[HELPER, user(TASK)],
                prefix=f"sample{number}",
            )
    assert (len(traces()), subagents()) == (3, 0)


def test_one_prompt_and_one_set_of_tools_under_several_system_prompts_are_peers():
    with Rig() as rig:
        for number in range(3):
            messages = [{"role": "system", "content": f"Style {number}"}, user(TASK)]
            body = {"messages": messages, "tools": [{"type": "function", "function": {"name": "ask"}}]}
            rig.call(body, completion(calling((f"call{number}", {"query": TASK}))))
    assert (len(traces()), subagents()) == (3, 0)


@pytest.mark.parametrize(("name", "choice"), [("final_result", "required"), ("Plan", {"function": {"name": "Plan"}})])
def test_the_next_stage_of_a_pipeline_is_no_child_of_a_structured_answer(name, choice):
    tools = [{"type": "function", "function": {"name": name}}]
    with Rig() as rig:
        rig.call(
            {"messages": GO, "tools": tools, "tool_choice": choice},
            completion(calling(("c", {"plan": TASK}), name=name)),
        )
        rig.call([user(TASK)], "Two.")
    assert (len(traces()), subagents()) == (2, 0)


def test_a_new_conversation_is_compared_with_no_call_that_has_other_words(monkeypatch):
    compared = []
    monkeypatch.setattr(delegations._Task, "is_in", lambda _, text: compared.append(text))
    with Rig() as rig:
        for number in range(50):
            delegate(rig, f"Look up order {number}.", history=[user(f"Where is order {number}?")])
        rig.call([user("Look up order 7.")], "Here.")
    assert compared == ["Look up order 7."]


@pytest.mark.parametrize("bytes_at_once", [1, 500_000])
@pytest.mark.parametrize("is_parent_stored", [True, False])
def test_children_that_were_spooled_at_exit_still_find_their_calls(monkeypatch, bytes_at_once, is_parent_stored):
    monkeypatch.setattr("relay.recorder.recorder._TOO_MANY_TO_STORE", 3)
    monkeypatch.setattr("relay.recorder.recovery._BYTES_AT_ONCE", bytes_at_once)
    rig = Rig(project="/srv/shop")
    asked = delegate(rig, TASK, TASK)
    if is_parent_stored:
        rig.recorder._drain_queue()
    for answer in ("One.", "Two."):
        rig.call([user(TASK)], answer)
    rig.call([*asked, result("call0", "One."), result("call1", "Two.")], "Done.")
    rig.call([user(TASK)], "Too late.")
    rig.recorder._stopping.set()  # so that nothing more is placed before the stop
    rig.recorder.runner.deadline = time.monotonic() + 600
    with rig:
        pass
    assert "captures spooled" in rig.problems
    assert sorted(map(family, traces().values())) == [[], [("call0", TASK, "One."), ("call1", TASK, "Two.")]]


@pytest.mark.parametrize(
    ("reply", "status", "error"),
    [(completion(calling(("f", {"lines": 2}), name="final_result")), 200, ""), ({"error": "no"}, 400, "HTTP 400: no")],
)
def test_a_child_with_no_last_word_ends_with_its_last_call_once_its_parent_goes_on(reply, status, error):
    tools = [{"type": "function", "function": {"name": "final_result"}}]
    with Rig() as rig:
        asked = delegate(rig, TASK)
        rig.call({"messages": [user(TASK)], "tools": tools}, reply, status=status)
        rig.call([*asked, result("call0", "2")], "Done.")
        rig.tick(600)
    trace = only_trace()
    (child,) = spans_of(trace, Subagent)
    assert (child.ended, child.error) == (trace.calls[1].ended, error)


def test_a_child_in_the_background_outlives_its_tool_call():
    with Rig() as rig:
        asked = delegate(rig, TASK)
        rig.call([user(TASK)], completion(assistant(None, "look")))
        rig.call([*asked, result("call0", "Started.")], "Done.")
        rig.call([user(TASK), assistant(None, "look"), result("look", "2")], "Two.")
    trace = only_trace()
    assert (family(trace), trace.calls[1].tools[0].result.text) == ([("call0", TASK, "Two.")], "2")

import json
from types import SimpleNamespace

from relay.query.requests import compared
from support.rig import Rig, announce_call, assistant, only_trace, reader, report_call, user
from support.working import Working


def last_comparison():
    trace = only_trace()
    with reader() as store:
        found = SimpleNamespace(**compared(store, store.session(trace.id), len(trace.calls)))
    parts = [(change, found.parts[place]) for change, places in found.stretches for place in places]
    return found, [(change, part.kind, part.name) for change, part in parts if change != "same"]


def test_a_reordering_is_a_move_and_a_result_is_named_by_its_tool():
    with Rig() as rig:
        agent = Working(rig, tools=["A", "B", "Bash"]).prompt("Go").run("ls")
        agent.tools.insert(0, agent.tools.pop())
        agent.answer()
    changes = [("moved", "tool schema", "Bash"), ("added", "assistant", ""), ("added", "tool result", "Bash")]
    assert last_comparison()[1] == changes


def test_a_retry_is_compared_with_the_call_that_its_miss_is_judged_by(world):
    with Rig() as rig:
        agent = Working(rig).prompt("Go").run("ls")
        agent.system += "Be kind."
        agent.call(status=529)
        agent.answer()
    found, changes = last_comparison()
    assert found.previous == world.json("explain", "last")["cache_misses"][0]["previous_call"] == 1
    assert changes[:2] == [("removed", "system", ""), ("added", "system", "")]


def test_what_a_hook_cut_is_not_a_change():
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    first = [{"role": "system", "content": "It is 10:00."}, user("Go")]
    second = [{"role": "system", "content": "It is 10:01."}, user("Go"), assistant("Well"), user("On")]
    with Rig() as rig:
        body = {"model": "gpt-4o", "messages": first, "tools": tools}
        announce_call(rig, "s", first, base_url="http://a.test", request={"method": "POST", "body": body})
        report_call(rig, "s", assistant("Well"))
        cut = {"_truncated": True, "preview": json.dumps(body)[:20]}
        announce_call(rig, "s", second, "2", base_url="http://a.test", request=cut)
        report_call(rig, "s", assistant("Done"), "2")
    found, changes = last_comparison()
    assert (found.changed_parameters, found.not_compared[0]) == ({}, "tool schemas")
    assert [each[:2] for each in changes[:2]] == [("removed", "system"), ("added", "system")]
    assert "tool schema" not in [kind for _, kind, _ in changes]


def test_a_page_of_500_calls_stores_a_changing_prompt_as_differences(world):
    rules = [f"Rule {number}: keep to what was asked, and say what was left.\n" for number in range(750)]
    with Rig() as rig:
        agent = Working(rig).prompt("Go")
        for number in range(500):
            agent.system = "".join([f"Call {number}.\n", *rules[:400], f"Again {number}.\n", *rules[400:]])
            agent.history = agent.history[:1] + agent.history[1:][-2:]
            agent.run(f"echo {number}")
    assert len(agent.system) > 42_000
    assert len(world.run("export", "last", "--format", "html").stdout) < 2_000_000

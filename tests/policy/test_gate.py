"""What the enforcer offers to the rest of a run."""

import asyncio
import json

import pytest

from relay.model.captures import RunInfo
from relay.model.raw import RawHook, RawRequest, RawResponse
from relay.policy.budgets import Budgets
from relay.policy.enforcer import Enforcer
from relay.policy.traffic import reply_in
from relay.prices.pricing import Prices
from relay.spec.policy import policy_of
from relay.util.clock import now
from relay.util.health import Health
from relay.wrapper.registry import REGISTRY


def enforcer_of(folder, table, agent=""):
    policy, prices = policy_of(table, is_daemon=False, adds_cache_markers=False), Prices({})
    budgets = Budgets(policy, folder / "store", "run", prices, REGISTRY)
    return Enforcer(policy, REGISTRY, RunInfo(project="/project"), agent, budgets, prices, Health())


def refusal_of(enforcer, body=None, headers=None):
    api = REGISTRY.apis[0]
    raw = RawRequest(now(), "one", api.name, "/", "", list((headers or {}).items()), json.dumps(body or {}).encode())
    return asyncio.run(enforcer.on_request(raw, RawResponse("one", api.name), api.provider, is_ours=True))


def test_a_stopped_run_refuses_every_call_with_the_cause(tmp_path):
    enforcer = enforcer_of(tmp_path, {"run": {"max_calls": 9}})
    assert refusal_of(enforcer) is None
    enforcer.stop_run("Its spend is unknown.")
    assert [b"Its spend is unknown." in refusal_of(enforcer).body for _ in range(2)] == [True, True]


@pytest.mark.parametrize(
    ("table", "agent", "refuses"),
    [
        ({"day": {"max_calls": 9}}, "codex", True),
        ({"run": {"max_cost": 1}, "mode": "observe"}, "", False),
        ({"max_repeats": 3}, "", True),
        ({"max_repeats": 3}, "codex", False),
        ({"deny": [{"tool": "Bash"}]}, "codex", False),
    ],
)
def test_unread_connections_are_refused_where_a_guard_needs_to_read_them(tmp_path, table, agent, refuses):
    assert enforcer_of(tmp_path, table, agent).refuses_unread == refuses


@pytest.mark.parametrize(("kind", "ends_work"), [("compaction", True), ("memory", False)])
def test_a_stopped_compaction_ends_the_work_and_another_side_call_does_not(tmp_path, kind, ends_work):
    enforcer = enforcer_of(tmp_path, {"run": {"max_calls": 9}}, "codex")
    enforcer.stop_run("It is over.")
    headers = {"session-id": "one", "x-codex-turn-metadata": json.dumps({"request_kind": kind})}
    assert refusal_of(enforcer, headers=headers)
    assert enforcer.outcome.has_stopped_work == ends_work


def test_under_tool_rules_an_agent_gets_no_work_done_until_it_has_run_a_hook(tmp_path):
    rules = {"deny": [{"tool": "Bash"}]}
    work = {"messages": [], "tools": [{"type": "function", "function": {"name": "Bash"}}]}
    enforcer = enforcer_of(tmp_path, rules, "codex")
    assert (b"none of relay's hooks" in refusal_of(enforcer, work).body, refusal_of(enforcer)) == (True, None)
    enforcer.on_hook(RawHook(now(), "codex", [], {"hook_event_name": "UserPromptSubmit", "session_id": "one"}, 0))
    assert refusal_of(enforcer, work) is None
    assert refusal_of(enforcer_of(tmp_path, rules | {"fail_closed": False}, "codex"), work) is None


def test_a_budget_reads_the_counts_that_bedrock_gives_only_as_headers():
    headers = [("X-Amzn-Bedrock-Input-Token-Count", "70"), ("X-Amzn-Bedrock-Output-Token-Count", "5")]
    response = RawResponse("one", "invoke", status=200, headers=headers, chunks=[b'{"outputs": [{"text": "Hi."}]}'])
    usage = reply_in(response, REGISTRY.codecs["invoke"]).usage
    assert (usage.prompt, usage.completion) == (70, 5)

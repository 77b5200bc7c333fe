"""What Codex's many releases have written in their rollouts."""

import pytest

from relay.model.spans import Span
from relay.store.captures import pages_of
from support.log_writers import Rollout, prompts, spent, trace_of
from support.rig import reader


@pytest.mark.parametrize("has_error_event", [False, True])
def test_a_turn_that_ends_on_an_error_has_its_failed_calls(world, has_error_event):
    log, error = Rollout(), {"message": "unexpected status 429 Too Many Requests"}
    log.ask("Summarise")
    log.event("stream_error", message="Reconnecting... 1/1")
    if has_error_event:
        log.event("error", **error)
    log.event("task_complete", error=error)
    trace = trace_of(world, log)
    assert [call.error for call in trace.calls] == ["the call failed", "HTTP 429"]
    assert trace.totals.unpriced_calls == 0


@pytest.mark.parametrize("tier", ["priority", "fast"])
def test_a_call_is_priced_at_the_tier_that_its_thread_had_then(world, tier):
    log = Rollout()
    for settings in ({}, {"service_tier": tier}, {"service_tier": "default"}):
        log.event("thread_settings_applied", thread_settings=settings)
        log.ask("Review")
        log.answer()
    before, fast, after = trace_of(world, log).calls
    assert fast.reply.usage.service_tier == "priority"
    assert (before.cost, before.pricing.gaps) == (after.cost, after.pricing.gaps)
    assert fast.cost.total > before.cost.total or fast.pricing.gaps  # as the price list may lack that tier


@pytest.mark.parametrize("kind", ["last", "total"])
def test_each_call_counts_once_with_either_count_alone(world, kind):
    log = Rollout()
    for used, total in ((1000, 1000), (1000, 2000), (3000, 5000)):
        counts = {"last": (used, used // 10)} if kind == "last" else {"last": None, "total": (total, total // 10)}
        log.ask("Go on")
        log.answer(**counts)
        log.count(**counts)
    assert spent(trace_of(world, log)) == (3, 5000, 500)


def test_a_rollout_from_before_envelopes_comes_in_with_no_cost(world):
    def said(role, words):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": words}]}

    log = Rollout()
    log.rows = [{"id": log.session, "timestamp": "2025-08-14T09:00:00Z", "git": {"branch": "ledger"}}]
    log.rows += [{"record_type": "state"}, said("user", "<environment_context><cwd>/srv/old</cwd>")]
    log.rows.append(said("user", "Explain"))
    for tool_id in ("first", "second"):
        log.rows.append({"type": "function_call", "name": "shell", "arguments": "{}", "call_id": tool_id})
        log.rows.append({"type": "function_call_output", "call_id": tool_id, "output": "ok"})
    log.rows += [said("assistant", "It lists payments."), said("user", "Thanks"), said("assistant", "Gladly.")]
    trace = trace_of(world, log)
    assert (prompts(trace), trace.project, trace.branch) == (["Explain", "Thanks"], "/srv/old", "ledger")
    assert (trace.totals.model_calls, trace.totals.unpriced_calls, trace.tool_calls) == (4, 4, 2)


def test_the_plans_limits_are_stored_when_they_change_and_add_no_span(world):
    log = Rollout(git={"branch": "rounding"})
    for used, reset in ((12, 1_800_000_000), (12, 1_800_000_001), (13.5, 1_800_000_000)):
        log.ask("Go on")
        window = {"used_percent": used, "window_minutes": 300, "resets_at": reset}
        log.answer(rate_limits={"limit_id": "codex", "primary": window, "secondary": None})
    trace = trace_of(world, log)
    with reader() as store:
        entries = [each.entry for each in pages_of(store.database, trace.id)(0, 100) if each.kind == "log"]
    assert [(each.name, each.windows) for each in entries if each.kind == "limits"] == [
        ("codex", [{"used_percent": used, "minutes": 300, "resets_at": 1_800_000_000 * 10**6}]) for used in (12, 13.5)
    ]
    assert {type(span).__name__ for span in trace.spans(Span)} == {"Segment", "Turn", "ModelCall"}
    assert trace.branch == "rounding"

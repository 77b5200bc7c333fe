"""What Codex's many releases have written in their rollouts."""

import pytest

from support.log_writers import Rollout, trace_of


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

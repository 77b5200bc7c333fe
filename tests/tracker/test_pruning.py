"""A tracker that is pruned, saved and loaded anywhere goes on exactly as one that is not."""

import contextlib
import random

import pytest

from relay.exporters.atof import Stream
from relay.exporters.otlp.openinference import span_of
from relay.exporters.otlp.spans import is_span
from relay.indexer.indexer import Indexer, State, indexed_up_to
from relay.indexer.rebuild import Rebuild
from relay.model.trace import ForgottenError
from relay.prices.pricing import Prices
from relay.recorder.checkpoints import Checkpoint, dumps, loads
from relay.store import fact_tables
from relay.store.captures import pages_of
from relay.store.database import Database
from relay.store.location import store_path
from relay.util.clock import now
from relay.wrapper.registry import REGISTRY
from support.checks import all_rows
from support.logs import RELEASES, imported, lay_out
from support.playback import SESSIONS, rows_of
from support.rig import Rig, fetch_in_a_later_run, reader

PRICES = Prices({})
DESCRIPTION = ("title", "model", "totals", "turn_count", "call_count", "tool_calls", "failed_tool_calls", "subagents")
DESCRIPTION += ("masked_values", "open_spans", "started_spans", "end_reason", "updated")


class Follower:
    """Says all that each capture brings about, in the exporters' words."""

    def __init__(self, session):
        self.rebuild = Rebuild(session, REGISTRY, PRICES.of_call)
        self.stream = Stream(self.rebuild.trace, {})

    def take(self, capture):
        trace = self.rebuild.trace
        before, revised_before = len(trace.events), len(trace.revised)
        self.rebuild.feed(capture)
        assert self.rebuild.faults == []
        events = trace.events[before:]
        spans = [span_of(trace, event.span, full_payloads=True) for event in events if is_span(event)]
        for span in spans:
            span.marks = [mark.id for mark in span.marks]
        return {
            "lines": [line for event in events for line in self.stream.render(event)],
            "spans": spans,
            "revised": [each.span.id for each in trace.revised[revised_before:]],
            "session": repr([getattr(trace, name) for name in DESCRIPTION]),
            "is unended": self.rebuild.tracker.has_unended_work,
        }

    def resumed(self):
        state = self.stream.state()
        self.rebuild.tracker.prune()
        checkpoint = loads(dumps(Checkpoint(self.rebuild.tracker.state(), State(), {"stream": state})))
        other = Follower(self.rebuild.trace.id)
        other.rebuild.tracker.restore(checkpoint.tracker)
        other.stream = Stream(other.rebuild.trace, {})
        other.stream.restore(checkpoint.feeds["stream"])
        return other


def stored_sessions():
    with reader() as store:
        ids = store.database.column("SELECT id FROM sessions")
        return {session: pages_of(store.database, session)(0, 1 << 30) for session in ids}


def effects_of(session, captures):
    whole = Follower(session)
    return [whole.take(capture) for capture in captures]


def rebuilds_needed(session, captures, expected, cuts):
    """Compare each capture's effects with those of one rebuild. Return how often a checkpoint was not enough."""
    follower, rebuilds = Follower(session), 0
    for position, capture in enumerate(captures):
        if position in cuts:
            follower = follower.resumed()
        try:
            effects = follower.take(capture)
        except ForgottenError:
            follower, rebuilds = Follower(session), rebuilds + 1
            effects = [follower.take(each) for each in captures[: position + 1]][-1]
        assert effects == expected[position], (position, sorted(cuts))
    return rebuilds


def index_through_checkpoints(database, session, captures, chance):
    def started(checkpoint=None):
        rebuild = Rebuild(session, REGISTRY, PRICES.of_call)
        if checkpoint:
            rebuild.tracker.restore(checkpoint.tracker)
        state = checkpoint and checkpoint.indexer
        return rebuild, Indexer(rebuild.trace, REGISTRY.adapters, PRICES, indexed_up_to(database, session), state)

    rebuild, indexer = started()
    for position, capture in enumerate(captures):
        try:
            rebuild.feed(capture)
            indexer.update().apply(database)
        except ForgottenError:
            rebuild, indexer = started()
            rebuild.feed_page(captures[: position + 1])
            indexer.update().apply(database)
        if chance.random() < 0.3:
            indexer.prune()
            rebuild.tracker.prune()
            rebuild, indexer = started(loads(dumps(Checkpoint(rebuild.tracker.state(), indexer.state, {}))))
    rebuild.end_if_idle(now())
    indexer.update().apply(database)


def check_all_sessions(seed):
    chance = random.Random(seed)
    sessions = stored_sessions()
    assert sessions
    for session, captures in sessions.items():
        positions, expected = range(len(captures)), effects_of(session, captures)
        rebuilds_needed(session, captures, expected, set(positions))
        rebuilds_needed(session, captures, expected, set(chance.choices(positions, k=2)))
    with contextlib.closing(Database(store_path())) as database, database.transaction():
        as_recorded = all_rows(database)
        fact_tables.create(database.connection)
        for session, captures in sessions.items():
            index_through_checkpoints(database, session, captures, chance)
        assert as_recorded["spans"]
        assert all_rows(database) == as_recorded


@pytest.mark.parametrize("name", SESSIONS)
def test_a_recorded_session_goes_on_from_any_cut_as_from_one_rebuild(name):
    with Rig() as rig:
        rig.play(rows_of(name), random.Random(name).choice(["both", "both", "wire", "hooks"]))
    check_all_sessions(name)


@pytest.mark.parametrize("release", RELEASES)
def test_an_imported_session_goes_on_from_any_cut_as_from_one_rebuild(world, release):
    lay_out(world.home, release)
    imported()
    check_all_sessions(release)


def test_a_call_that_a_later_run_fetches_goes_on_from_any_cut_as_from_one_rebuild():
    fetch_in_a_later_run()
    check_all_sessions(0)


@pytest.mark.parametrize("name", ["claude-resume", "claude-compact", "hermes-resume", "codex-interactive"])
def test_a_checkpoint_between_two_turns_is_enough(name):
    with Rig() as rig:
        rig.play(rows_of(name), "both")
    session, captures = max(stored_sessions().items(), key=lambda each: len(each[1]))
    expected = effects_of(session, captures)
    cuts = {position for position, effects in enumerate(expected, 1) if not effects["is unended"]}
    assert len(cuts) > 2
    assert rebuilds_needed(session, captures, expected, cuts) == 0

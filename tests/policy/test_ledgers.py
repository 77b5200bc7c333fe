import os
from datetime import date

import pytest

from relay.policy import budgets
from relay.policy.ledgers import UNKNOWN_COST, Amount, one_call
from relay.policy.traffic import Caller
from relay.prices.pricing import Prices
from relay.spec.policy import policy_of
from relay.wrapper.registry import REGISTRY


@pytest.fixture
def budgets_of(tmp_path):
    made = []

    def make(run, table):
        policy = policy_of(table, is_daemon=False, adds_cache_markers=False)
        made.append(budgets.Budgets(policy, tmp_path / "relay.db", run, Prices({}), REGISTRY))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def set_day(monkeypatch):
    class Calendar(date):
        number = 1

        @classmethod
        def today(cls):
            return date(2026, 1, cls.number)

    monkeypatch.setattr(budgets, "date", Calendar)
    return lambda number: setattr(Calendar, "number", number)


def test_only_recent_ledgers_are_kept_and_a_removed_one_begins_anew(tmp_path, set_day, budgets_of):
    limits = {"session": {"max_calls": 99}, "day": {"max_calls": 99}}
    writer, reader = (budgets_of(run, limits) for run in ("writer", "reader"))
    for day in range(1, 6):
        set_day(day)
        writer.add(Caller(session="idle"), one_call())
    assert [each.used for each in reader.standings("idle")] == [5, 1]
    (idle,) = tmp_path.glob("days/sessions/*")
    os.utime(idle, (0, 0))
    writer.add(Caller(session="busy"), one_call())
    assert [each.used for each in reader.standings("busy")] == [1, 2]
    writer.refresh()
    assert (len(list(tmp_path.rglob("*.jsonl"))), idle.exists()) == (4, False)
    writer.add(Caller(session="idle"), one_call())
    assert [each.used for each in reader.standings("idle")] == [6, 3]


def test_a_call_that_is_in_flight_at_midnight_keeps_its_reservation(set_day, budgets_of):
    run = budgets_of("run", {"day": {"max_tokens": 10}})
    assert run.reserve("late", Caller(), Amount(tokens=10))
    set_day(2)
    assert not run.has_room(Caller())
    run.release("late")
    assert run.has_room(Caller())


def test_what_a_dead_run_had_reserved_is_spent_once_and_an_unknown_cost_is_left_out(budgets_of):
    limits = {"day": {"max_cost": 5, "max_tokens": 100}}
    dead, ended, reader = (budgets_of(run, limits) for run in ("dead", "ended", "reader"))
    dead.reserve("priced", Caller(), Amount(cost=10**9, tokens=10))
    ended.reserve("answered", Caller(), Amount(tokens=40))
    dead.reserve("unpriced", Caller(), Amount(cost=UNKNOWN_COST, tokens=20))
    assert [each.used for each in reader.standings(None)] == [0, 0]
    ended.release("answered")
    for _ in range(2):
        reader.refresh()
        assert [each.used for each in reader.standings(None)] == [1, 30]
    assert reader.has_room(Caller())

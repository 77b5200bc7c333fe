import os
from datetime import date

from relay.policy.ledgers import Ledgers, one_call


def test_only_recent_ledgers_are_kept_and_a_removed_one_begins_anew(tmp_path):
    writer, reader = (Ledgers(tmp_path, run, lambda _: True) for run in ("writer", "reader"))
    for day in range(1, 6):
        writer.of_day(date(2026, 1, day)).add(one_call())
        writer.of_session("idle").add(one_call())
    assert reader.of_session("idle").by_run() == {"writer": {"calls": 5}}
    (idle,) = tmp_path.glob("sessions/*")
    os.utime(idle, (0, 0))
    writer.of_session("busy").add(one_call())
    assert reader.of_session("busy").by_run() == {"writer": {"calls": 1}}
    writer.remove_old(date(2026, 1, 5))
    assert (len(list(tmp_path.rglob("*.jsonl"))), idle.exists()) == (4, False)
    writer.of_session("idle").add(one_call())
    assert reader.of_session("idle").by_run() == {"writer": {"calls": 6}}
    writer.close()
    reader.close()

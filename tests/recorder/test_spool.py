"""What a dead run left in its spool is stored once, whichever relay wrote it."""

import contextlib
import json
import sqlite3

import pytest

from relay.store import schema
from support.rig import DECEMBER_2026, completion, traces, user
from support.world import write


def exchange(prompt, session=""):
    """A call as the releases spooled it."""
    common = {"exchange": prompt, "api": "chat", "headers": {}}
    named = {"headers": {"x-nemo-relay-session-id": "s"}, "gateway": {"port": 1}}
    halves = {
        "request": common | named | {"body": {"model": "gpt-4o", "messages": [user(prompt)]}},
        "response": common | {"status": 200, "body": completion(f"About {prompt}")},
    }
    attribution = {"session": session} if session else {}
    return [
        {"kind": kind, "at": DECEMBER_2026, "version": 2, "placement": attribution, "data": data}
        for kind, data in halves.items()
    ]


def lines(*values):
    return "".join(f"{json.dumps(value)}\n" for value in values)


def answers():
    return [call.reply.message.text for call in traces()["s"].calls]


@pytest.mark.parametrize("was_begun", [False, True])
def test_the_two_files_of_a_release_are_stored_from_where_it_stopped(world, was_begun):
    write(world.data / "runs/dead.lock", '{"port": 1, "destinations": [], "unplaced": 2, "unstored": {"s": 5}}')
    write(world.data / "runs/dead.spool", lines(*exchange("one", "s")))
    write(world.data / "runs/dead.unplaced", lines(exchange("two"), exchange("three")))
    with contextlib.closing(sqlite3.connect(world.store, isolation_level=None)) as released:
        for statement in (each for migration in schema.MIGRATIONS[:4] for each in migration):
            released.execute(statement)
        released.execute("PRAGMA user_version = 4")
        if was_begun:
            released.execute("INSERT INTO settling VALUES ('dead', ?)", [len(lines(exchange("two")))])
    assert answers() == (["About three"] if was_begun else ["About one", "About two", "About three"])
    assert traces()["s"].lost_captures == (0 if was_begun else 5)
    assert list(world.data.glob("runs/*")) == []


def test_one_spool_holds_both_kinds_and_a_damaged_line_costs_no_other(world):
    write(world.data / "runs/dead.lock", '{"port": 1, "destinations": []}')
    write(world.data / "runs/dead.spool", lines(exchange("one", "s")) + "[{torn\n" + lines(exchange("two")))
    assert answers() == ["About one", "About two"]
    assert traces()["lost-dead"].lost_captures == 1

"""The trace survives anything. Each fault is caused for real, against a real gateway process."""

import resource
import signal
import sys

import pytest

from support.checks import assert_whole, failing, said
from support.rig import Rig, only_trace, user
from support.upstreams import STREAM_HEAD, RawServer, chunk
from support.world import eventually, write

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_closes_open_scopes_and_flushes_every_exporter(world, backend, number):
    world.export_everything(backend)
    partial = STREAM_HEAD + chunk(b'data: {"choices":[{"delta":{"content":"So far"}}]}\n\n')
    with RawServer(partial) as upstream, world.gateway(upstream.url) as gateway:
        stuck = gateway.open("POST", "/v1/chat/completions", {"messages": [user("Hi")]})
        stuck.read(5)
        gateway.stop(number)
    assert_whole(world, ["Hi"], backend)
    call = only_trace().calls[0]
    assert (call.reply.message.text, call.error) == ("So far", "cut off: relay was stopped")


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
def test_a_full_disk_fails_no_call_and_is_recovered_from(world, provider):
    world.export_everything()
    with world.gateway(provider.url) as gateway:
        gateway.chat("Before", "s")
        eventually(lambda: len(world.atof_lines()) == 5 and world.exports().trajectories)
        room = next(world.out.glob("atof/*.jsonl")).stat().st_size + 100  # for part of a line
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        for _ in range(3):
            gateway.chat("x" * 9000, "s")
        eventually(lambda: failing(gateway) == ["atif", "atof", "store"])
        assert eventually(lambda: len(world.atof_lines())) == 5
        assert said(world.exports().trajectories[0], "user") == ["Before"]
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        eventually(lambda: failing(gateway) == [])
        assert [problem["count"] for problem in gateway.health()["problems"].values()] == [1, 1, 1]
        assert gateway.log.count("cannot export") == 2
    assert_whole(world, ["Before", *["x" * 9000] * 3])


def test_unwritable_folders_are_reported_and_recovered_from(world, provider):
    world.export_everything()
    obstacles = [write(world.out, "a file, where a folder should be"), write(world.data, "likewise")]
    with world.gateway(provider.url) as gateway:
        gateway.chat("Hi")
        eventually(lambda: failing(gateway) == ["atif", "atof", "store"])
        assert gateway.health()["status"] == "degraded"
        for obstacle in obstacles:
            obstacle.unlink()
        eventually(lambda: failing(gateway) == [])
    assert_whole(world, ["Hi"])


def test_a_crashing_exporter_touches_no_other(world, monkeypatch):
    world.export_everything()
    rig = Rig(expected_faults=["atif"])
    with monkeypatch.context() as patch, rig:
        patch.setattr("relay.exporters.atif.Document", lambda *_: 1 / 0)
        rig.call([user("Hi")], "Hello")
        eventually(lambda: len(world.atof_lines()) == 5 and rig.problems)
        assert [(problem["count"], "ZeroDivisionError" in problem["cause"]) for problem in rig.problems.values()] == [
            (1, True)
        ]
        patch.undo()
        eventually(lambda: world.exports().trajectories)
    assert_whole(world, ["Hi"])


def test_spans_reach_a_backend_when_it_returns(world, provider, backend):
    world.export_everything(backend)
    backend.status = 503
    with world.gateway(provider.url) as gateway:
        gateway.chat("Hi")
        eventually(lambda: failing(gateway) == ["openinference"] and len(backend.received) > 1)
        backend.status = 200
        eventually(lambda: failing(gateway) == [])
        assert gateway.log.count("cannot send") == 1
    assert_whole(world, ["Hi"], backend)


def test_a_span_that_a_backend_rejects_costs_no_other(world, backend):
    world.export_everything(backend)
    backend.status = lambda request: 400 if b"poison" in request.body else 200
    with Rig() as rig:
        rig.call([user("Fine")], "Fine")
        rig.call({"messages": [user("Hi")], "stop": "poison"}, "Hello")
    assert (len(world.exports(backend).spans), rig.problems["spans rejected"]["count"]) == (3, 1)


def test_a_stream_that_lost_its_tail_is_made_whole_by_a_resume(world):
    world.export_everything()
    with Rig() as rig:
        for prompt in ("One", "Two"):
            rig.call([user(prompt)], "Yes", session="s")
    (path,) = world.exports().atof_files
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:4]))
    with Rig(rig.tick()) as rig:
        rig.call([user("Three")], "Yes", session="s")
    assert path.read_text() == world.run("export", "s", "--format", "atof").stdout

from concurrent.futures import ThreadPoolExecutor

from relay.model.raw import RawClose, RawHook
from relay.recorder.ingest_queue import IngestQueue
from support.rig import Rig, completion, only_trace, user


def test_an_overflow_is_counted_and_shown(world):
    world.user_config("[gateway]\nmax_queue_bytes = 10000")
    rig = Rig()  # not started, so its queue only fills
    begun = rig.begin([user("Kept")])
    rig.begin([user("x" * 20000)])
    rig.end(begun, completion("y" * 20000))
    with rig:
        pass
    assert {kind: problem["count"] for kind, problem in rig.problems.items()} == {"captures dropped": 2}
    assert "queue was full" in only_trace().calls[0].reply.incomplete
    assert "captures dropped" in world.run("doctor", code=None).stdout


def test_several_producers_lose_nothing_and_keep_their_own_order():
    queue, taken = IngestQueue(1 << 30), []

    def produce(name):
        for number in range(2000):
            queue.submit(RawHook(number, name, [], {}, 7))

    with ThreadPoolExecutor(4) as pool:
        producers = [pool.submit(produce, name) for name in "abcd"]
        while queue or not all(each.done() for each in producers):
            taken += queue.take(1)
    taken += queue.take(60)
    assert [[raw.at for raw in taken if raw.agent == name] for name in "abcd"] == [list(range(2000))] * 4
    assert queue.status()["queued_bytes"] == 0


def test_a_close_for_idleness_is_dropped_if_the_session_has_woken():
    with Rig() as rig:
        rig.call([user("One")], "Yes", session="s")
        idle_since = rig.at
        begun = rig.begin([user("Two")], headers={"x-nemo-relay-session-id": "s"})
        rig.recorder.queue.submit(RawClose(idle_since, "s", "idle", only_if_idle=True))
        rig.end(begun, "Again")
    assert [call.reply.message.text for call in only_trace().calls] == ["Yes", "Again"]


def test_the_end_of_a_session_that_never_began_is_counted_and_no_problem():
    with Rig() as rig:
        rig.hermes("on_session_finalize", "unknown")
    assert (rig.recorder.queue.status()["ignored_hooks"], rig.problems) == (1, {})

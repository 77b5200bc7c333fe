from functools import partial

import pytest

from relay.exporters.transport.failures import (
    BrokenError,
    BusyError,
    RefusedError,
    RejectedError,
    SlowError,
    TooLargeError,
)
from relay.exporters.transport.outbox import BatchLimit, Item, Outbox


class Bench:
    """An outbox of numbers. `judge` gives the error for a request, or None to take it."""

    def __init__(self, items, judge):
        self.judge, self.requests, self.taken, self.dropped, self.passed = judge, [], [], [], []
        self.outbox = Outbox(self._send, self.dropped.append, BatchLimit(1 << 20, timeout=1e9))
        self.add(*items)

    def add(self, *items):
        for item in items:
            self.outbox.add(Item(item, 100, partial(self.passed.append, item)))

    def _send(self, items):
        self.requests.append(items)
        if error := self.judge(items):
            raise error
        self.taken += items

    def drain(self):
        for _ in range(1000):
            if not self.outbox:
                return
            try:
                self.outbox.send_next()
            except BusyError:
                continue
        pytest.fail("it never emptied")


@pytest.mark.parametrize("error", [SlowError(""), TooLargeError()])
def test_a_backend_that_copes_only_with_small_requests_gets_everything_once_and_in_order(error):
    bench = Bench(range(600), lambda items: error if len(items) > 20 else None)
    bench.drain()
    assert (bench.taken, bench.dropped, bench.outbox.bytes) == (list(range(600)), [], 0)


def test_an_item_that_is_too_large_by_itself_is_dropped():
    bench = Bench(range(4), lambda items: TooLargeError("413") if 3 in items else None)
    bench.drain()
    assert (bench.taken, bench.dropped) == ([0, 1, 2], ["413"])


@pytest.mark.parametrize("bad", [{0}, {5}, {9}, {0, 1}, set(range(9))])
def test_only_the_items_at_fault_are_dropped(bad):
    bench = Bench(range(10), lambda items: RejectedError("400") if bad & set(items) else None)
    bench.drain()
    assert sorted(bench.taken) == sorted(set(range(10)) - bad)
    assert (len(bench.dropped), bench.passed) == (len(bad), list(range(10)))


def test_a_backend_that_begins_to_reject_everything_costs_four_requests_and_no_item():
    bench = Bench([0], lambda items: None)
    bench.drain()
    bench.add(*range(1, 100))
    bench.judge = lambda items: RejectedError("unknown project")
    with pytest.raises(RefusedError, match="unknown project"):
        bench.drain()
    bench.add(100)
    assert (len(bench.requests), bench.passed, bench.outbox.has_probe) == (1 + 4, [0], False)
    bench.judge = lambda items: None
    bench.drain()
    assert (bench.taken, bench.dropped) == (list(range(101)), [])


def test_an_item_that_is_rejected_alone_waits_for_the_next_to_show_whose_fault_it_is():
    bench = Bench([0], lambda items: RejectedError("400") if 0 in items else None)
    with pytest.raises(RefusedError):
        bench.drain()
    assert (bench.dropped, bench.outbox.has_probe) == ([], False)
    bench.add(1)
    assert bench.outbox.has_probe
    bench.drain()
    assert (bench.taken, bench.dropped) == ([1], ["400"])


def test_what_a_backend_broke_on_is_held_until_it_takes_something_new():
    bench = Bench([0, 1], lambda items: BrokenError("500"))
    with pytest.raises(RefusedError):
        bench.drain()
    bench.judge = lambda items: None
    bench.add(2)
    bench.drain()
    assert (bench.requests, bench.passed) == ([[0, 1], [2], [0, 1]], [0, 1, 2])


def test_a_refused_probe_is_followed_by_no_other():
    bench = Bench(range(5), lambda items: RejectedError() if len(items) > 1 else RefusedError("401"))
    with pytest.raises(RefusedError, match="401"):
        bench.drain()
    assert (len(bench.requests), bench.outbox.has_probe) == (2, False)


def test_an_outage_amid_the_halving_sends_nothing_twice():
    def judge(items):
        if len(bench.requests) == 5:
            return BusyError("")
        return RejectedError() if 7 in items else None

    bench = Bench(range(10), judge)
    bench.drain()
    assert sorted(bench.taken) == [0, 1, 2, 3, 4, 5, 6, 8, 9]

import pytest

from relay.exporters.transport.failures import BusyError, RefusedError
from relay.exporters.transport.outbox import BatchLimit
from relay.exporters.transport.remote import Schedule

MIB = 1 << 20


def pauses(errors, chance):
    schedule, found = Schedule(lambda: chance), []
    for error in errors:
        schedule.failed(error, 0, 0)
        found.append(schedule.due)
    return found


def test_pauses_double_up_to_a_limit_and_chance_takes_up_to_half_off():
    assert pauses([OSError()] * 7, chance=1) == [0.5, 1, 2, 4, 8, 10, 10]
    assert pauses([OSError()] * 7, chance=0) == [0.25, 0.5, 1, 2, 4, 5, 5]
    assert pauses([OSError()] * 2000, chance=1)[-1] == 10


def test_two_senders_do_not_pause_alike():
    first, second = Schedule(), Schedule()
    for schedule in (first, second):
        schedule.failed(OSError(), 0, 0)
    assert first.due != second.due


def test_a_success_starts_the_pauses_anew():
    schedule = Schedule(lambda: 1)
    for _ in range(5):
        schedule.failed(OSError(), 0, 0)
    schedule.succeeded()
    assert (schedule.is_down, schedule.due < 0) == (False, True)
    schedule.failed(OSError(), 0, 0)
    assert schedule.due == 0.5


@pytest.mark.parametrize(
    ("asked", "chance", "pause"), [(60, 0, 60), (60, 1, 66), (0, 1, 0.5), (float("inf"), 0, 24 * 3600)]
)
def test_a_wait_that_the_backend_asks_for_is_the_least(asked, chance, pause):
    assert pauses([BusyError("", asked)], chance) == [pytest.approx(pause)]


def test_a_refusal_pauses_for_minutes():
    assert pauses([RefusedError()] * 6, chance=0) == [60, 120, 240, 480, 900, 900]


@pytest.mark.parametrize(
    ("error", "due", "is_given_up"),
    [
        (OSError(), float("-inf"), False),
        (BusyError(""), float("-inf"), False),
        (BusyError("", 1), 1, False),
        (BusyError("", 60), 60, True),
        (RefusedError(), 60, True),
    ],
)
def test_an_exit_cuts_short_only_a_pause_of_our_own(error, due, is_given_up):
    schedule = Schedule(lambda: 0)
    schedule.failed(error, 0, 0)
    schedule.hurry(0.1)
    assert (schedule.due, schedule.is_down) == (due, is_given_up)


@pytest.mark.parametrize(("began", "is_given_up"), [(9, False), (10, True)])
def test_the_last_try_is_one_that_began_after_the_exit(began, is_given_up):
    schedule = Schedule()
    schedule.hurry(10)
    schedule.failed(OSError(), began, 10.1)
    assert (schedule.is_down, schedule.due > 10.1) == (is_given_up, is_given_up)


def test_batches_shrink_after_a_time_out_and_grow_back_only_while_there_is_time_to_spare():
    limit = BatchLimit(2 * MIB, timeout=10)
    limit.timed_out(200_000)
    limit.taken(50_000, seconds=6)
    assert limit.bytes == 50_000
    sizes = []
    for _ in range(7):
        limit.taken(limit.bytes, seconds=1)
        sizes.append(limit.bytes)
    assert sizes == [100_000, 200_000, 400_000, 800_000, 1_600_000, 2 * MIB, 2 * MIB]


def test_a_size_that_was_too_large_is_seldom_risked_again():
    limit, sizes = BatchLimit(2 * MIB, timeout=10), []
    limit.too_large(200_000)
    for _ in range(17):
        limit.taken(limit.bytes, seconds=0)
        sizes.append(limit.bytes)
    assert sizes == [100_000] * 16 + [200_000]

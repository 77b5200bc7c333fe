import random

import pytest

from relay.model.shared import Histories, Shared


@pytest.mark.parametrize("seed", range(10))
def test_a_history_is_read_alike_however_it_differs_from_the_last(seed):
    chance, histories = random.Random(seed), Histories()
    items = [Shared({"n": n}, b"") for n in range(20)]

    def read(item):
        return [item["n"]] * (item["n"] % 3)

    for n in range(20, 300):
        kept = chance.choice([len(items)] * 8 + [len(items) - 3, chance.randrange(len(items) + 1)])
        items = [*items[:kept], Shared({"n": n}, b"")]
        assert histories.read(read, items) == [each for item in items for each in read(item)]


def test_only_the_end_of_a_growing_history_is_read_again():
    histories, seen, items = Histories(), [], [Shared({"n": n}, b"") for n in range(1000)]

    def read(item):
        seen.append(item["n"])
        return ()

    histories.read(read, items[:998])
    seen.clear()
    histories.read(read, items)
    assert seen == list(range(994, 1000))

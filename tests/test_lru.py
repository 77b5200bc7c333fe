from relay.util.lru import Lru


def test_the_least_recently_used_goes_once_the_weight_is_passed():
    cache = Lru(10)
    cache.put("a", 1, 4)
    cache.put("b", 2, 4)
    cache.get("a")
    cache.put("c", 3, 4)
    assert list(cache.newest_first()) == [3, 1]

from relay.util.health import Health


def test_an_outage_counts_once_and_shows_its_latest_cause(caplog):
    health = Health()
    health.fail("backend", "connection refused")
    health.fail("backend", "HTTP 401")
    assert health.problems() == {"backend": {"count": 1, "cause": "HTTP 401", "ongoing": True}}
    assert len(caplog.records) == 1


def test_a_kind_tells_its_latest_few_causes():
    health = Health()
    for cause in ("first", "second", "third", "second", "fourth"):
        health.count("requests refused", cause)
    assert health.problems()["requests refused"] == {"count": 5, "cause": "third / second / fourth", "ongoing": False}

from relay.util.health import Health


def test_an_outage_counts_once_and_shows_its_latest_cause(caplog):
    health = Health()
    health.fail("backend", "connection refused")
    health.fail("backend", "HTTP 401")
    assert health.problems() == {"backend": {"count": 1, "cause": "HTTP 401", "ongoing": True}}
    assert len(caplog.records) == 1

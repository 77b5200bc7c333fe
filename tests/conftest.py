import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from relay.wrapper.setup.demo.provider import Answer, ScriptedProvider
from support.upstreams import Backend, Outside
from support.world import World

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every relay from its executable, and none by a fork")


def pytest_configure():
    """A suite started in the background, or under nohup, would pass ignored signals on to every child."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests and the SDKs that they import live until the end, so the garbage collector need never look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


@pytest.fixture(autouse=True)
def world(tmp_path, monkeypatch, request):
    """Also gives the test's own process that world's environment, so that nothing can touch a real home."""
    is_cold = request.config.getoption("cold") or request.node.get_closest_marker("cold")
    world = World(tmp_path, is_warm=not is_cold)
    for name in [name for name in os.environ if not name.startswith(("PYTEST_", "PATH"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(world.home))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.chdir(world.project)
    yield world
    world.stop_processes()


@pytest.fixture
def provider():
    with ScriptedProvider(lambda request: Answer(f"You said: {request.history[-1].text}")) as provider:
        yield provider


@pytest.fixture
def outside(world):
    with Outside(world) as outside:
        yield outside


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend

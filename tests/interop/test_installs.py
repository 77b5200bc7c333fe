import pytest

from support.agents import install_hermes
from support.world import ENVS, NOWHERE

pytestmark = pytest.mark.interop


@pytest.mark.parametrize("source", ["from-wheel", "from-git"])
def test_an_install_runs_the_demo_from_outside_the_checkout(world, source):
    world.relay = str(ENVS / source / "bin/relay")
    install_hermes(world, NOWHERE)
    assert "2 subagents" in world.run("demo").stdout
    assert "function conversationView" in world.run("export", "last", "--format", "html").stdout
    world.run("install", "hermes")

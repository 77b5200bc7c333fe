"""Real agents that start without relay appear in an open `relay ui`, and each of their calls counts once."""

from types import SimpleNamespace

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support import conversations as talk
from support.agents import by_prompt
from support.page import Page
from support.transcripts import calls_by_session
from support.world import eventually

pytestmark = pytest.mark.interop
AGENTS = ["claude", "codex", "hermes"]


def scripted(world, provider, name, command):
    agent = talk.driver(name, world, provider)
    provider.script = by_prompt({talk.READ: [agent.shell(command), Answer("Read.")], talk.FINISH: [Answer("Done.")]})
    return agent


def shown(page):
    return [(row["model_calls"], row["turns"]) for row in page.sessions()]


@pytest.mark.parametrize("name", AGENTS)
def test_a_bare_agent_appears_in_the_page_while_it_works(world, provider, name):
    agent = scripted(world, provider, name, "while ! test -e seen; do sleep 0.1; done")
    world.run("import")
    page = Page(world)
    relay, world.relay = world.relay, str(world.bin / name)
    bare = world.spawn(*agent.saying(talk.READ))
    world.relay = relay
    eventually(page.sessions, 120)
    (world.project / "seen").touch()
    assert bare.wait(120) == 0
    eventually(lambda: shown(page) == [(2, 1)])
    talk.run_bare(world, name, agent.saying(talk.FINISH, resumes=True))
    eventually(lambda: shown(page) == [(3, 2)])
    elsewhere = {"NEMO_RELAY_DATA_DIR": str(world.root / "other")}
    world.run("import", "--once", env=elsewhere)
    assert page.calls() == calls_by_session(world, env=elsewhere)
    assert world.json("usage") == world.json("usage", env=elsewhere)
    assert "warning" not in page.log_path.read_text()


@pytest.mark.parametrize("name", AGENTS)
def test_a_wrapped_agent_is_not_counted_again_from_its_log(world, provider, name):
    agent = scripted(world, provider, name, "sleep 1")
    world.run("import")
    page = Page(world)
    agent.run(talk.READ)
    agent.run(talk.FINISH, resumes=True)
    world.run("import", "--catch-up")
    assert shown(page) == [(len(provider.requests), 2)]


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_that_calls_through_the_daemon_is_not_counted_again_from_its_log(world, provider, name):
    world.run("import")
    with world.gateway(provider.url) as gateway:
        through = SimpleNamespace(url=gateway.url)
        agent = scripted(world, through, name, "sleep 1")
        provider.script = through.script
        talk.run_bare(world, name, agent.saying(talk.READ))
        talk.run_bare(world, name, agent.saying(talk.FINISH, resumes=True))
    rows = world.json("sessions")
    assert [sum(row[key] for row in rows) for key in ("model_calls", "turns")] == [len(provider.requests), 2]

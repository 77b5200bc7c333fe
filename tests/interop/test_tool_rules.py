"""Tool rules on real Hermes, Claude Code and Codex. Gemini CLI's and OpenCode's are with their other tests."""

import json

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support.agents import SMALL_HOOKS_ONLY, by_prompt
from support.conversations import driver
from support.world import write

pytestmark = pytest.mark.interop
WORK = "Work on it."
WAYS = ["claude", "codex", "hermes-chat-unrouted-plugin", "hermes-chat-unrouted-shell"]


def results(provider):
    return "".join(each.text for _, _, request in provider.requests for each in request.history if each.role == "tool")


def writing(way, path):
    if way == "codex":
        patch = json.dumps(f"*** Begin Patch\n*** Add File: {path}\n+Hi\n*** End Patch")
        return Answer(tools=[("exec", f"await tools.apply_patch({patch})")])
    name, key = ("Write", "file_path") if way == "claude" else ("write_file", "path")
    return Answer(tools=[(name, {key: str(path), "content": "Hi"})])


@pytest.mark.parametrize("way", WAYS)
def test_one_list_of_rules_holds_in_every_agent(world, provider, way):
    agent = driver(way, world, provider)
    write(world.project / ".env", "COLOUR=vermilion")
    world.user_config('policy.deny = ["Bash(touch no:*)", "Read(./.env)", "Edit(docs/**)"]')
    commands = map(agent.shell, ("cd . && touch  'no'", "cat .env", "touch yes"))
    provider.script = by_prompt({WORK: [*commands, writing(way, world.project / "docs/no"), Answer("Done.")]})
    assert "denied by relay (3 times)" in agent.run(WORK).stderr
    assert [name for name in ("no", "docs/no", "yes") if (world.project / name).exists()] == ["yes"]
    assert "vermilion" not in results(provider)


@pytest.mark.parametrize("way", ["claude", "hermes-chat"])
def test_a_path_starts_from_the_folder_that_an_earlier_command_changed_to(world, provider, way):
    agent = driver(way, world, provider)
    write(world.project / "app/keys/a.pem", "vermilion")
    world.user_config('policy.deny = ["Read(app/keys/*.pem)"]')
    reading = ("Read", {"file_path": "keys/a.pem"}) if way == "claude" else ("read_file", {"path": "keys/a.pem"})
    steps = [agent.shell("cd app"), agent.shell("cat keys/a.pem"), Answer(tools=[reading]), Answer("Done.")]
    provider.script = by_prompt({WORK: steps})
    assert "denied by relay (2 times)" in agent.run(WORK).stderr
    assert "vermilion" not in results(provider)


@pytest.mark.parametrize("way", ["claude", "codex", "hermes-chat-unrouted-shell"])
def test_no_tool_runs_while_its_hook_gets_no_answer(world, provider, way):
    agent = driver(way, world, provider)
    world.user_config(f'policy.deny = ["Bash(rm *)"]\n{SMALL_HOOKS_ONLY}')
    provider.script = by_prompt({WORK: [agent.shell(f"touch no; echo {'x' * 3000}"), Answer("Done.")]})
    agent.run(WORK, *(() if agent.name == "hermes" else ("--route", "off")))
    assert not (world.project / "no").exists()
    assert "could not be checked" in results(provider)


@pytest.mark.parametrize("rule", ["Bash(rm *)", "WebSearch"])
def test_a_rule_about_searches_takes_codexs_away(world, provider, rule):
    agent = driver("codex", world, provider)
    world.user_config(f'policy.deny = ["{rule}"]')
    provider.script = lambda _: Answer("Done.")
    world.run("codex", "--", "-m", "gpt-5.5", "--search", *agent.saying(WORK))
    offered = {tool.name for _, _, request in provider.requests for tool in request.tools}
    assert ("web_search" in offered) == (rule != "WebSearch")

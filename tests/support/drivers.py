"""One way to drive each real agent: its set-up, its command lines, and the model's words for its tools."""

import json

from relay.wrapper.setup.demo.provider import Answer
from support import conversations as talk
from support.scripts import install_hermes
from support.world import ENVS

IN_A_SUBAGENT = "Do the helper's part."


class Claude:
    name, shell_tool, flags, subagent_prompt = "claude", "Bash", (), IN_A_SUBAGENT

    def __init__(self, world, provider):
        self.world = world
        talk.claude_conversation(world, provider, ENVS / "npm")

    def saying(self, prompt, *, resumes=False):
        return ["--resume" if resumes else "--session-id", talk.CLAUDE_SESSION, "-p", prompt]

    def shell(self, command):
        return Answer(tools=[("Bash", {"command": command})])

    def delegation(self):
        task = {"description": "help", "prompt": IN_A_SUBAGENT, "subagent_type": "general-purpose"}
        return [Answer(tools=[("Agent", task | {"run_in_background": False})])]

    def run(self, prompt, *flags, resumes=False, code=0):
        return self.world.run(self.name, *self.flags, *flags, "--", *self.saying(prompt, resumes=resumes), code=code)


class Codex(Claude):
    name, subagent_prompt = "codex", "NEW_TASK"

    def __init__(self, world, provider):
        self.world = world
        talk.codex_conversation(world, provider, ENVS / "npm")

    def saying(self, prompt, *, resumes=False):
        return ["exec", "--skip-git-repo-check", *(["resume", "--last"] if resumes else []), prompt]

    def shell(self, command):
        arguments = json.dumps({"cmd": command, "yield_time_ms": 30_000})
        return Answer(tools=[("exec", f"text(await tools.exec_command({arguments}))")])

    def delegation(self):
        task = {"task_name": "helper", "message": IN_A_SUBAGENT, "fork_turns": "none"}
        wait = "collaboration.wait_agent", {"timeout_ms": 60_000}
        return [Answer(tools=[("collaboration.spawn_agent", task)]), Answer(tools=[wait])]


class Hermes(Claude):
    name, shell_tool = "hermes", "terminal"

    def __init__(self, world, provider, mode="chat", route="unrouted", hooks=None, **config):
        self.world, self.flags = world, ("--hooks", hooks) if hooks else ()
        self.config = install_hermes(
            world, "${NEMO_RELAY_GATEWAY_URL}" if route == "routed" else provider.url, mode, **config
        )
        world.env |= {"NEMO_RELAY_OPENAI_BASE_URL": f"{provider.url}/v1", "NEMO_RELAY_ANTHROPIC_BASE_URL": provider.url}

    def saying(self, prompt, *, resumes=False):
        return ["chat", "--continue", "-q", prompt] if resumes else ["-z", prompt]  # only -z waits for helpers

    def shell(self, command):
        return Answer(tools=[("terminal", {"command": command})])

    def delegation(self):
        return [Answer(tools=[("delegate_task", {"tasks": [{"goal": IN_A_SUBAGENT}]})])]


def driver(way, world, provider):
    """`way` is an agent's name, and for Hermes also its mode, route and hooks: hermes-chat-routed-shell."""
    name, *options = way.split("-")
    return {"claude": Claude, "codex": Codex, "hermes": Hermes}[name](world, provider, *options)

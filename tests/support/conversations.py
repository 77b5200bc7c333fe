"""Drives each real agent: its set-up, its command lines, and a long conversation with subagents and a compaction."""

import json
from typing import NamedTuple

from relay.model.spans import Compaction, Subagent, ToolCall
from relay.wrapper.setup.demo.provider import Answer
from support.agents import by_prompt, install, install_hermes
from support.checks import spans_of
from support.world import ENVS, write

READ, DELEGATE, FINISH = "Read the notes.", "Have helpers count them.", "Sum it up."
LINES, WORDS = "Count the lines of notes.txt.", "Count the words of notes.txt."
CLAUDE_SESSION = "5e551011-0000-4000-8000-000000000001"
SUMMARY = "The notes were read and counted."


def counted(steps):
    """Each step has token counts of its own, so that no mix-up sums to the right total."""
    for number, answer in enumerate(each for answers in steps.values() for each in answers):
        answer.prompt_tokens += 37 * number
        answer.cached_tokens, answer.completion_tokens = 100 + number, 20 + number
    return by_prompt(steps)


def with_summaries(script, *signs):
    def answer(request):
        is_compaction = any(sign in message.text for message in request.history[-2:] for sign in signs)
        return Answer(SUMMARY, prompt_tokens=555, completion_tokens=55) if is_compaction else script(request)

    return answer


def install_npm_agent(world, folder, agent):
    install(world, agent, folder=folder)
    write(world.project / "notes.txt", "one\ntwo and three\n")


def claude_conversation(world, provider, folder, spawner="Agent"):
    """Returns the arguments of each run."""

    def bash(command):
        return Answer("I will look.", "Look first.", [("Bash", {"command": command})])

    def helper(prompt):
        return spawner, {"description": "count", "prompt": prompt, "subagent_type": "general-purpose"} | foreground

    foreground = {"run_in_background": False} if spawner == "Agent" else {}
    install_npm_agent(world, folder, "claude")
    steps = {
        READ: [bash("cat notes.txt"), bash("cat missing.txt"), Answer("Read.")],
        DELEGATE: [Answer(tools=[helper(LINES), helper(WORDS)]), Answer("Counted.")],
        LINES: [bash("wc -l notes.txt"), Answer("Two lines.")],
        WORDS: [bash("wc -w notes.txt"), Answer("Four words.")],
        FINISH: [Answer("Done.")],
    }
    provider.script = with_summaries(counted(steps), "detailed summary")
    settings = {"env": {"ANTHROPIC_BASE_URL": provider.url}, "permissions": {"allow": ["Bash", spawner]}}
    write(world.home / ".claude/settings.json", json.dumps(settings))
    world.env |= {"ANTHROPIC_API_KEY": "fake", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    later = (["--resume", CLAUDE_SESSION, "-p", prompt] for prompt in (DELEGATE, "/compact", FINISH))
    return [["--session-id", CLAUDE_SESSION, "-p", READ], *later]


def codex_conversation(world, provider, folder):
    def run(command):
        script = f"text(await tools.exec_command({json.dumps({'cmd': command})}))"
        return Answer("", "Look first.", [("exec", script)])

    spawn = "collaboration.spawn_agent", {"task_name": "counter", "message": LINES, "fork_turns": "none"}
    wait = "collaboration.wait_agent", {"timeout_ms": 30_000}
    steps = {
        READ: [run("cat notes.txt"), run("cat missing.txt"), Answer("Read.")],
        DELEGATE: [Answer(tools=[spawn]), Answer(tools=[wait]), Answer("Counted.", prompt_tokens=900_000)],
        "NEW_TASK": [run("sleep 1; wc -l notes.txt"), Answer("Two lines.")],
        FINISH: [Answer("Done.")],
    }
    return set_up_codex(world, provider, folder, steps)


def older_codex_conversation(world, provider, folder, has_subagents):
    """From before code mode."""

    def run(command):
        tool = ("exec_command", {"cmd": command}) if has_subagents else ("shell_command", {"command": command})
        return Answer("", "Look first.", [tool])

    helped = [Answer(tools=[("spawn_agent", {"message": LINES})]), run("sleep 5")] if has_subagents else []
    steps = {
        LINES: [run("wc -l notes.txt"), Answer("Two lines.")],
        READ: [run("cat notes.txt"), run("cat missing.txt"), Answer("Read.")],
        DELEGATE: [*helped, Answer("Counted.", prompt_tokens=900_000)],
        FINISH: [Answer("Done.")],
        SUMMARY: [Answer("Counted.")],  # 0.63 goes on after a compaction at a turn's end
    }
    return set_up_codex(world, provider, folder, steps)


def set_up_codex(world, provider, folder, steps):
    install_npm_agent(world, folder, "codex")
    provider.script = with_summaries(counted(steps), "CHECKPOINT COMPACTION")
    world.env["KEY"] = "fake"
    config = f"""model_provider = "own"
sandbox_mode = "danger-full-access"
analytics.enabled = false
features.plugins = false
model_providers.own = {{name = "own", base_url = "{provider.url}/v1", env_key = "KEY", wire_api = "responses"}}
[projects."{world.project}"]
trust_level = "trusted"
"""
    write(world.home / ".codex/config.toml", config)
    start = ["exec", "--skip-git-repo-check"]
    return [[*start, READ], *([*start, "resume", "--last", prompt] for prompt in (DELEGATE, FINISH))]


def hermes_conversation(world, provider, base_url, mode="chat"):
    def run(command):
        return Answer("", "Look first.", [("terminal", {"command": command})])

    write(world.project / "notes.txt", "one\ntwo and three\n")
    delegate = "delegate_task", {"tasks": [{"goal": LINES}, {"goal": WORDS}]}
    full = run("seq 4000")
    full.prompt_tokens = 190_000
    steps = {
        READ: [run("cat notes.txt"), run("cat missing.txt"), run("seq 5000"), run("seq 6000"), Answer("Read.")],
        DELEGATE: [Answer(tools=[delegate]), Answer("Counted.")],
        LINES: [run("wc -l notes.txt"), Answer("Two lines.")],
        WORDS: [run("wc -w notes.txt"), Answer("Four words.")],
        FINISH: [full, Answer("Done.")],
    }
    provider.script = with_summaries(counted(steps), "summarization agent")
    install_hermes(world, base_url, mode, compression={"protect_last_n": 2, "protect_first_n": 1, "target_ratio": 0.1})
    world.env |= {"NEMO_RELAY_OPENAI_BASE_URL": f"{provider.url}/v1", "NEMO_RELAY_ANTHROPIC_BASE_URL": provider.url}
    return [
        ["-z", DELEGATE],
        *(["chat", "--continue", "-q", prompt] for prompt in (READ, FINISH)),
    ]  # only -z waits for helpers


def run_bare(world, agent, arguments):
    relay, world.relay = world.relay, str(world.bin / agent)
    try:
        return world.run(*arguments)
    finally:
        world.relay = relay


class Shape(NamedTuple):
    """What must be the same, whichever way a session was recorded."""

    turns: list
    calls: list
    tools: list
    subagents: list
    compactions: int


def _owner(span):
    subagent = span.nearest(Subagent)
    return subagent.answer if subagent else ""


def shape_of(trace):
    def call(each):
        usage, message = each.reply.usage, each.reply.message
        said = message.text, each.reasoning, [tool.name for tool in message.tool_requests]
        return _owner(each), usage.prompt, usage.cache_read, usage.completion, *said, each.error

    def tool(each):
        asked = each.asked_by.reply.usage.prompt if each.asked_by else None
        return _owner(each), each.name, json.dumps(each.request.arguments), each.error, asked, each.result is None

    return Shape(
        [(turn.prompt.text, turn.answer, turn.error) for turn in trace.turns if turn.prompt and turn.answer],
        sorted((call(each) for each in trace.calls if not each.side), key=repr),
        sorted(map(tool, spans_of(trace, ToolCall)), key=repr),
        sorted((each.parent.name, each.answer, each.error) for each in spans_of(trace, Subagent)),
        len(spans_of(trace, Compaction)),
    )


IN_A_SUBAGENT = "Do the helper's part."


class Claude:
    name, shell_tool, flags, subagent_prompt = "claude", "Bash", (), IN_A_SUBAGENT

    def __init__(self, world, provider):
        self.world = world
        claude_conversation(world, provider, ENVS / "npm")

    def saying(self, prompt, *, resumes=False):
        return ["--resume" if resumes else "--session-id", CLAUDE_SESSION, "-p", prompt]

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
        codex_conversation(world, provider, ENVS / "npm")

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

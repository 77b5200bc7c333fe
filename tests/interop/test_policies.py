"""Budgets, the loop guard and tool rules, on real Hermes, Claude Code and Codex."""

import json
import re
import shutil

import pytest

from relay.model.spans import DecisionMark, Subagent, ToolCall
from relay.wrapper.setup.demo.provider import Answer
from support.agents import by_prompt
from support.checks import everyone, said, spans_of
from support.conversations import Hermes, driver
from support.grading import well_formed
from support.rig import only_trace
from support.terminal import Terminal
from support.world import write

pytestmark = pytest.mark.interop
WORK, GO_ON = "Work on it.", "Go on now."
MODES = ("chat", "messages", "responses")
AGENTS = ["claude", "codex", *(f"hermes-{mode}" for mode in MODES)]
ROUTED_HERMES = ["hermes-chat-routed", *(f"hermes-{mode}-routed-shell" for mode in MODES)]
STOP = "stopped by relay"


def asked(provider):
    """Without the calls for a title, which race with the end."""
    return [request for _, _, request in provider.requests if request.tools]


def decision_marks(trace):
    return [(each.name, each.data["rule"]) for each in spans_of(trace, DecisionMark) if each.name != "budget warning"]


def script(agent, steps, in_a_subagent):
    if in_a_subagent:
        plan = {agent.subagent_prompt: steps, WORK: [*agent.delegation(), Answer("Helped.")]}
    else:
        plan = {WORK: steps}
    return by_prompt({GO_ON: [Answer("Resumed.")]} | plan)


def assert_stopped_and_resumes(world, provider, agent, rule):
    trace = only_trace()
    assert set(decision_marks(trace)) == {(STOP, rule)}
    assert [(turn.answer, turn.error) for turn in trace.turns] == [("", STOP)]
    assert len([call for call in trace.calls if not call.side]) == len(asked(provider))
    assert trace.totals.failed_calls == 0
    agent.run(GO_ON, resumes=True)
    trace = only_trace()
    assert (trace.turns[-1].prompt.text, trace.turns[-1].answer, trace.turns[-1].error) == (GO_ON, "Resumed.", "")
    exports = world.exports()
    assert list(well_formed(exports)) == []
    words = [text for each in everyone(exports.trajectories[0]) for text in said(each, "agent")]
    assert [text for text in words if "relay" in text] == []
    world.run("import")
    assert only_trace().totals.prompt_tokens - trace.totals.prompt_tokens <= 2000  # Hermes's log has its titles
    assert [call.number for call in only_trace().calls if "relay" in call.reply.message.text] == []


@pytest.mark.parametrize("in_a_subagent", [False, True])
@pytest.mark.parametrize("way", AGENTS + ROUTED_HERMES)
def test_a_budget_stops_the_next_call(world, provider, way, in_a_subagent):
    agent = driver(way, world, provider)
    world.export_everything()
    steps = [agent.shell(f"echo step-{number}") for number in range(9)]
    steps[1].completion_tokens = 50_000
    provider.script = script(agent, steps, in_a_subagent)
    done = agent.run(WORK, "--max-tokens", "50000", code=75)
    assert "the limit is 50,000. To go on, resume the session" in done.stderr
    trace = only_trace()
    assert len([each for each in spans_of(trace, ToolCall) if each.result and "step-" in each.result.text]) >= 2
    assert not any("step-2" in str(each.request.arguments) for each in spans_of(trace, ToolCall))
    assert len([each for each in spans_of(trace, DecisionMark) if each.name == STOP]) <= 2 + in_a_subagent
    assert [(each.answer, each.error) for each in spans_of(trace, Subagent)] == [("", STOP)] * in_a_subagent
    assert_stopped_and_resumes(world, provider, agent, "policy.run.max_tokens")
    if not in_a_subagent:  # a subagent's results are no part of the conversation that is resumed
        assert any("step-1" in each.text for each in asked(provider)[-1].history if each.role == "tool")


@pytest.mark.parametrize("in_a_subagent", [False, True])
@pytest.mark.parametrize("way", [*AGENTS, "hermes-chat-routed-shell"])
def test_a_loop_is_stopped_and_polling_is_not(world, provider, way, in_a_subagent):
    agent = driver(way, world, provider)
    world.export_everything()
    polls = [agent.shell("echo x >> polls; wc -l < polls")] * 4
    provider.script = script(agent, [*polls, agent.shell("echo x >> tries; cat missing.txt")], in_a_subagent)
    assert "3 times in a row" in agent.run(WORK, "--max-repeats", "3", code=75).stderr
    assert [(world.project / name).read_text().count("x") for name in ("polls", "tries")] == [4, 3]
    assert_stopped_and_resumes(world, provider, agent, "policy.max_repeats")


@pytest.mark.parametrize("in_a_subagent", [False, True])
@pytest.mark.parametrize("way", ["claude", "codex", "hermes-chat-unrouted-plugin", "hermes-chat-unrouted-shell"])
def test_a_denied_tool_does_not_run_and_the_model_reads_why(world, provider, way, in_a_subagent):
    agent = driver(way, world, provider)
    world.user_config('[[policy.deny]]\ntool = "Bash|terminal"\narguments = "touch forbidden"\nreason = "Ask first."')
    steps = [agent.shell("touch forbidden"), agent.shell("touch allowed"), Answer("Done.")]
    provider.script = script(agent, steps, in_a_subagent)
    assert "denied by relay" in agent.run(WORK).stderr
    assert [(world.project / name).exists() for name in ("forbidden", "allowed")] == [False, True]
    results = [each.text for request in asked(provider) for each in request.history if each.role == "tool"]
    assert "Denied by relay: Ask first" in "".join(results)
    trace = only_trace()
    assert decision_marks(trace) == [("denied by relay", "policy.deny")]
    shells = [each for each in spans_of(trace, ToolCall) if each.name == agent.shell_tool]
    assert [each.error for each in shells] == ["denied by relay", ""]


def varying(way, agent, world):
    """The same work each time, though its words or its results are not quite the same."""
    if way == "claude":
        return [Answer(tools=[("Bash", {"command": "cat missing", "description": f"Try {n}"})]) for n in range(12)]
    if way == "codex":
        return [
            Answer(tools=[("exec", ";".join(agent.shell(each).tools[0][1] for each in ("pwd", "cat missing")))])
        ] * 12
    return [Answer(tools=[("read_file", {"path": str(write(world.project / "notes.txt", "Hi"))})])] * 12


@pytest.mark.parametrize("way", ["claude", "codex", "hermes-chat"])
def test_a_loop_is_seen_through_the_agents_own_stamps_and_counts(world, provider, way):
    agent = driver(way, world, provider)
    provider.script = script(agent, [*varying(way, agent, world), Answer("Done.")], False)
    assert "3 times in a row" in agent.run(WORK, "--max-repeats", "3", code=75).stderr


def test_a_loop_of_hermess_scripts_is_seen_through_their_durations(world, provider):
    agent = driver("hermes-chat", world, provider)
    code = "import os, time\nopen('tries', 'a').write('x')\ntime.sleep(os.path.getsize('tries') / 10)"
    provider.script = script(agent, [*[Answer(tools=[("execute_code", {"code": code})])] * 5, Answer("Done.")], False)
    assert "3 times in a row" in agent.run(WORK, "--max-repeats", "3", code=75).stderr


def test_polling_by_exit_code_is_no_loop(world, provider):
    agent = driver("codex", world, provider)
    poll = agent.shell("echo x >> polls; exit $((4 - $(wc -l < polls)))")
    provider.script = script(agent, [*[poll] * 4, Answer("Done.")], False)
    assert "Done." in agent.run(WORK, "--max-repeats", "3").stdout


def waiting(way, results):
    """Start a quiet command, and then wait for it as briefly as the agent allows."""
    if way == "codex" and not results:
        return "exec", 'text(await tools.exec_command({cmd: "until [ -e done ]; do sleep 1; done", yield_time_ms: 1}))'
    if way == "codex":
        session = re.search(r'session_id": ?(\d+)', results[0])[1]
        return "exec", f'text((await tools.write_stdin({{session_id: {session}, chars: ""}})).output)'
    if not results:
        return "terminal", {"command": "until [ -e done ]; do sleep 1; done", "background": True}
    return "process", {"action": "wait", "timeout": 1, "session_id": re.search(r"proc_\w+", results[0])[0]}


@pytest.mark.parametrize("way", ["codex", "hermes-chat"])
def test_waiting_for_a_quiet_command_is_no_loop_until_it_has_ended(world, provider, way):
    def answer(request):
        results = [each.text for each in request.history if each.role == "tool"]
        if len(results) == 4:
            write(world.project / "done", "")
        return Answer(tools=[waiting(way, results)]) if request.tools and len(results) < 15 else Answer("Done.")

    agent = driver(way, world, provider)
    provider.script = answer
    assert "2 times in a row" in agent.run(WORK, "--max-repeats", "2", code=75).stderr
    assert (world.project / "done").exists()


@pytest.mark.parametrize("way", ["claude", "codex", "hermes-chat"])
def test_an_import_knows_a_stop(world, provider, way):
    agent = driver(way, world, provider)
    provider.script = script(agent, [agent.shell("echo one"), agent.shell("echo two")], False)
    agent.run(WORK, "--max-calls", "1", code=75)
    shutil.rmtree(world.data)
    world.run("import")
    assert ([turn.error for turn in only_trace().turns], only_trace().totals.failed_calls) == ([STOP], 0)


def test_a_stopped_compaction_is_no_subagent(world, provider):
    agent = driver("claude", world, provider)
    provider.script = lambda _: Answer("Done.")
    agent.run(WORK)
    world.user_config("policy.session.max_calls = 1")
    agent.run("/compact", resumes=True, code=75)
    assert only_trace().subagents == 0


def test_finished_work_keeps_its_exit_code_though_its_title_is_stopped(world, provider):
    driver("hermes-chat-routed", world, provider)
    provider.script = lambda _: Answer("Done.")
    world.env["TEST_AWAITS_TITLE"] = "1"
    assert "the limit is 1" in world.run("hermes", "--max-calls", "1", "--", "chat", "-q", WORK).stderr
    assert ([turn.answer for turn in only_trace().turns], len(provider.requests)) == (["Done."], 1)


def test_a_rule_grants_no_permission(world, provider):
    agent = driver("claude", world, provider)
    write(world.home / ".claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": provider.url}}))
    world.user_config('[[policy.deny]]\ntool = "WebFetch"')
    provider.script = script(agent, [agent.shell("touch unasked"), Answer("Done.")], False)
    world.run("claude", "--", "--permission-mode", "default", "-p", WORK)
    assert (len(asked(provider)), (world.project / "unasked").exists()) == (2, False)


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_a_stop_hook_cannot_make_it_loop(world, provider, name):
    agent = driver(name, world, provider)
    hook = world.program("again", 'open("stops", "a").write("x")\nprint(\'{"decision": "block", "reason": "More."}\')')
    hooks = {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": str(hook)}]}]}}
    write(world.project / {"claude": ".claude/settings.json", "codex": ".codex/hooks.json"}[name], json.dumps(hooks))
    provider.script = lambda _: Answer("Done.")
    own = ["--dangerously-bypass-hook-trust"] if name == "codex" else []
    world.run(name, "--max-calls", "3", "--", *own, *agent.saying(WORK), code=75)
    assert (len(provider.requests), (world.project / "stops").read_text()) == (3, "xxx")
    assert len(decision_marks(only_trace())) == 1


@pytest.mark.parametrize(("route", "hooks"), [("unrouted", None), ("routed", "shell")])
def test_hermes_takes_no_fallback_and_marks_no_key(world, provider, route, hooks):
    fallback = {"provider": "custom", "model": "fallback", "base_url": f"{provider.url}/v1", "api_key": "sk-other"}
    agent = Hermes(world, provider, "chat", route, hooks, fallback_model=fallback)
    provider.script = script(agent, [agent.shell("echo one"), agent.shell("echo two")], False)
    assert "Stopped by relay: this run has made 1 model call" in agent.run(WORK, "--max-calls", "1", code=75).stdout
    assert [request.model for request in asked(provider)] == ["mock-model"]
    assert not any("exhausted" in path.read_text() for path in world.home.glob(".hermes/auth.json"))


@pytest.mark.parametrize("way", ["claude", "codex", "hermes-chat"])
def test_observing_stops_nothing(world, provider, way):
    agent = driver(way, world, provider)
    world.user_config('policy.mode = "observe"\n[[policy.deny]]\ntool = "*"\narguments = "touch"')
    provider.script = script(agent, [agent.shell("touch made"), Answer("Done.")], False)
    assert "would have been stopped" in agent.run(WORK, "--max-calls", "1").stderr
    trace = only_trace()
    assert ((world.project / "made").exists(), trace.turns[0].answer, trace.turns[0].error) == (True, "Done.", "")
    assert {name for name, _ in decision_marks(trace)} == {"would have been denied", "would have been stopped"}


@pytest.mark.parametrize(("way", "arguments"), [("claude", [WORK]), ("codex", [WORK]), ("hermes-chat", ["chat"])])
def test_a_warning_and_a_stop_in_the_terminal_interface(world, provider, way, arguments):
    agent = driver(way, world, provider)
    world.user_config("")
    onboarded = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["fake"]}}
    onboarded["projects"] = {str(world.project): {"hasTrustDialogAccepted": True}}
    write(world.home / ".claude.json", json.dumps(onboarded))
    steps = [agent.shell("echo one"), agent.shell("echo two")]
    steps[0].completion_tokens, steps[1].completion_tokens = 42_000, 10_000
    work = script(agent, steps, False)
    provider.script = lambda request: Answer("A title") if "title" in request.history[-1].text[:300] else work(request)
    terminal = Terminal(world, world.relay, agent.name, "--max-tokens", "50000", "--", *arguments)
    if agent.name == "hermes":
        terminal.expect("❯", f"{WORK}\r")
    else:
        terminal.expect("relay:").expect("50,000.")
    terminal.expect("Stopped").expect("--max-tokens")
    assert "relay: warning" not in terminal.screen.partition(WORK)[2]
    terminal.process.terminate()  # the keys that quit depend on their timing
    assert terminal.finish() == 75
    assert [(turn.answer, turn.error) for turn in only_trace().turns] == [("", STOP)]


def test_the_governor_restores_the_markers_that_hermes_drops(world, provider):
    agent = Hermes(world, provider, "chat", "routed")
    write(agent.config, agent.config.read_text().replace("mock-model", "anthropic/claude-sonnet-4.5"))
    provider.script = script(agent, [agent.shell("echo one"), Answer("Done.")], False)
    agent.run(WORK)
    world.user_config('[[components]]\nkind = "adaptive"\nconfig.acg.provider = "anthropic"', "plugins.toml")
    agent.run(WORK)
    assert [request.cache_seconds for request in asked(provider)] == [None, None, 300, 300]
    shown = world.run("show", "last").stdout
    assert (len(world.json("sessions")), "added 2 cache markers" in shown) == (2, True)

"""Gemini CLI itself, through the wrapper, by each route."""

import json
import subprocess

import pytest

from relay.model.spans import DecisionMark, Subagent
from relay.wrapper.setup.demo.provider import Answer
from support.agents import SMALL_HOOKS_ONLY, assert_exported, by_prompt, install, outcomes, side_calls, subagents, turns
from support.checks import assert_secret_stays_out_on_resume, spans_of
from support.clouds import ScriptedGemini
from support.rig import only_trace, traces
from support.terminal import Terminal
from support.world import eventually, write

pytestmark = pytest.mark.interop
READ, DELEGATE, COUNT, LIST = "Read the notes.", "Have helpers look.", "Count the lines.", "List the files."
YOLO = ("--approval-mode", "yolo")
PRO = (*YOLO, "-m", "gemini-2.5-pro")


def shell(command):
    return "run_shell_command", {"command": command}


def helper(prompt):
    return "invoke_agent", {"agent_name": "generalist", "prompt": prompt}


def complete(answer):
    return Answer(tools=[("complete_task", {"result": {"response": answer}})])


CONVERSATION = by_prompt(
    {
        READ: [Answer(tools=[shell("cat notes.txt"), shell("exit 3")]), Answer("Done.")],
        DELEGATE: [Answer(tools=[helper(COUNT), helper(LIST)]), Answer("Both done.")],
        COUNT: [Answer(tools=[shell("wc -l notes.txt")]), complete("Two lines.")],
        LIST: [complete("One file.")],
    }
)
HELPERS = [(COUNT, "Two lines.", ""), (LIST, "One file.", "")]
SHELLS = [("run_shell_command", ""), ("run_shell_command", "exit code 3")]


def script(request):
    verdict = {"reasoning": "Easy.", "model_choice": "flash", "complexity_reasoning": "Easy.", "complexity_score": 1}
    return CONVERSATION(request) if request.tools else Answer(json.dumps(verdict))


@pytest.fixture
def google():
    with ScriptedGemini(script) as google:
        yield google


@pytest.fixture(autouse=True)
def settings(world, backend):
    install(world, "gemini")
    write(world.project / "notes.txt", "one\ntwo\n")
    world.export_everything(backend)
    world.env |= {"GEMINI_API_KEY": "fake", "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    world.env["NEMO_RELAY_GEMINI_BASE_URL"] = "http://127.0.0.1:9"  # a fallback that must get nothing
    own = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "hooks": {"AfterAgent": [{"hooks": [{"type": "command", "command": f"touch {world.root}/own-hook-fired"}]}]},
    }
    return write(world.home / ".gemini/settings.json", json.dumps(own))


def test_tools_subagents_routing_and_a_resume_are_one_session(world, google, backend, settings):
    variables = f"GOOGLE_GEMINI_BASE_URL={google.url}/own\nGEMINI_CLI_CUSTOM_HEADERS=x-team: blue\n"
    write(world.project / ".gemini/.env", variables)
    before, world.env["HTTP_PROXY"] = settings.read_bytes(), "http://127.0.0.1:9"  # which loopback must bypass
    first = json.loads(world.run("gemini", "--", *YOLO, "-o", "json", "-p", READ).stdout)
    world.run("run", "--", "gemini", *PRO, "--resume", "latest", "-p", DELEGATE)
    trace = only_trace()
    assert (trace.id, trace.agent, trace.version) == (first["session_id"], "gemini-cli", "0.72.0")
    assert turns(trace) == [(READ, "Done.", ""), (DELEGATE, "Both done.", "")]
    assert (subagents(trace), side_calls(trace)) == (HELPERS, ["routing"])
    assert [each for each in outcomes(trace) if each[1]] == SHELLS[1:]
    assert len(trace.calls) == len(google.requests)
    for path, headers, _ in google.requests:
        assert (path.startswith("/own/v1beta/models/"), headers["x-goog-api-key"]) == (True, "fake")
        assert (headers["x-team"], "x-nemo-relay-conversation-id" in headers) == ("blue", False)
    assert (settings.read_bytes(), (world.root / "own-hook-fired").exists()) == (before, True)
    assert not (world.home / ".gemini/extensions").exists()
    assert_exported(world, backend)


def test_a_secret_that_is_repeated_after_a_resume_stays_out(world, google):
    world.env["GOOGLE_GEMINI_BASE_URL"] = google.url
    assert_secret_stays_out_on_resume(world, ("gemini", "--", "-p"), ("gemini", "--", "--resume", "latest", "-p"))


def test_a_task_that_is_given_again_has_a_subagent_of_its_own(world, google):
    again = [Answer(tools=[helper(LIST)]), Answer(tools=[helper(LIST)]), Answer("Done.")]
    google.script = by_prompt({DELEGATE: again, LIST: [complete("One file.")]})
    world.run("gemini", "--gemini-base-url", google.url, "--", *PRO, "-p", DELEGATE)
    assert subagents(only_trace()) == [(LIST, "One file.", "")] * 2
    assert len({each.parent for each in spans_of(only_trace(), Subagent)}) == 2


def test_the_proxy_route(world, outside, google, backend):
    outside.serve(google, "llm.corp.test")
    env = outside.variables | {"GOOGLE_GEMINI_BASE_URL": "https://llm.corp.test"}
    world.run("gemini", "--route", "proxy", "--", *PRO, "-p", DELEGATE, env=env)
    trace = only_trace()
    assert (turns(trace), len(subagents(trace))) == ([(DELEGATE, "Both done.", "")], 2)
    assert [headers["host"] for _, headers, _ in google.requests] == ["llm.corp.test"] * len(trace.calls)
    assert_exported(world, backend)


def test_with_the_route_off_hooks_tell_of_turns_and_tools(world, google):
    world.run("gemini", "--route", "off", "--", *PRO, "-p", READ, env={"GOOGLE_GEMINI_BASE_URL": google.url})
    trace = only_trace()
    assert (turns(trace), outcomes(trace), trace.calls) == ([(READ, "Done.", "")], SHELLS, [])


def test_without_hooks_traffic_alone_makes_one_session(world, google, settings):
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"hooksConfig": {"enabled": False}}))
    world.run("gemini", "--", *YOLO, "-p", DELEGATE, env={"GOOGLE_GEMINI_BASE_URL": google.url})
    trace = only_trace()
    assert (turns(trace), len(subagents(trace))) == ([(DELEGATE, "Both done.", "")], 2)


def test_a_key_and_no_settings_are_enough_for_a_headless_run(world, google, settings):
    settings.unlink()
    world.run("gemini", "--gemini-base-url", google.url, "--", *PRO, "-p", READ)
    assert (outcomes(only_trace()), settings.exists()) == (SHELLS, False)


def test_a_google_login_is_recorded_on_either_route(world, outside, google, settings):
    outside.serve(google, "assist.corp.test")
    settings.write_text(settings.read_text().replace("gemini-api-key", "oauth-personal"))
    login = {"GOOGLE_GENAI_USE_GCA": "true", "GOOGLE_CLOUD_ACCESS_TOKEN": "fake"}
    world.env |= outside.variables | login | {"CODE_ASSIST_ENDPOINT": "https://assist.corp.test"}
    assert "warning" not in world.run("gemini", "--max-cost", "1", "--", *PRO, "-p", READ).stderr
    assert (len(only_trace().calls), outcomes(only_trace())) == (2, SHELLS)
    assert {headers["authorization"] for _, headers, _ in google.requests} == {"Bearer fake"}
    world.run("gemini", "--route", "proxy", "--", *PRO, "--resume", "latest", "-p", DELEGATE)
    trace = only_trace()
    assert (turns(trace)[1:], subagents(trace)) == ([(DELEGATE, "Both done.", "")], HELPERS)
    assert (trace.model, trace.totals.prompt_tokens) == ("gemini-2.5-pro", 7000)


def test_its_terminal_interface(world, google):
    world.env["GOOGLE_GEMINI_BASE_URL"] = google.url
    terminal = Terminal(world, world.relay, "run", "--", "gemini", *PRO, "-i", READ)
    terminal.expect("Done.", "\x04").expect("again", "\x04").finish()
    trace = only_trace()
    assert (outcomes(trace), len(trace.calls)) == (SHELLS, len(google.requests))


def test_a_budget_stops_it_with_no_retry_and_the_session_resumes(world, google):
    world.env["GOOGLE_GEMINI_BASE_URL"] = google.url
    done = world.run("gemini", "--max-calls", "1", "--", *PRO, "-p", READ, code=75)
    assert "Stopped by relay: this run has made 1 model call" in done.stdout + done.stderr
    assert [each.name for each in spans_of(only_trace(), DecisionMark)] == ["stopped by relay"]
    world.run("gemini", "--", *PRO, "--resume", "latest", "-p", DELEGATE)
    assert [turn[1:] for turn in turns(only_trace())] == [("", "stopped by relay"), ("Both done.", "")]


@pytest.mark.parametrize(("route", "extensions"), [("base-url", ()), ("off", ("-e", "none"))])
def test_a_denied_tool_does_not_run_and_the_model_reads_why(world, google, route, extensions):
    world.user_config('policy.deny = [{tool = "Bash(touch no*)", reason = "Ask first."}, "Edit(docs/**)"]')
    edit = "write_file", {"file_path": "docs/no", "content": ""}
    steps = [shell("cd . && touch 'no'"), edit, shell("touch yes"), helper(COUNT)]
    main = [*(Answer(tools=[each]) for each in steps), Answer("Done.")]
    google.script = by_prompt({READ: main, COUNT: [Answer(tools=[shell("touch nor")]), complete("No.")]})
    env = {"GOOGLE_GEMINI_BASE_URL": google.url}
    world.run("gemini", "--route", route, "--", *PRO, *extensions, "-p", READ, env=env)
    assert [name for name in ("no", "docs/no", "yes", "nor") if (world.project / name).exists()] == ["yes"]
    assert "Denied by relay: Ask first." in google.requests[1][2].history[-1].text
    shells = [("run_shell_command", ""), *[("run_shell_command", "denied by relay")] * 2]
    found = [each for each in outcomes(only_trace()) if each[0] != "complete_task"]
    assert found == [("invoke_agent", ""), *shells, ("write_file", "denied by relay")]
    world.user_config("")  # a replay denies them again without the rules
    world.run("replay", "last", "--yes", env=env, code=1 if route == "off" else 0)  # that route records no reply
    assert [name for name in ("no", "docs/no", "nor") if (world.project / name).exists()] == []


def test_no_tool_runs_while_its_hook_gets_no_answer(world, google):
    world.user_config(f'policy.deny = ["Bash(rm *)"]\n{SMALL_HOOKS_ONLY}')
    google.script = by_prompt({READ: [Answer(tools=[shell(f"touch no # {'x' * 3000}")]), Answer("Done.")]})
    world.run("gemini", "--route", "off", "--", *PRO, "-p", READ, env={"GOOGLE_GEMINI_BASE_URL": google.url})
    assert not (world.project / "no").exists()
    assert "could not be checked" in google.requests[-1][2].history[-1].text


def test_a_loop_of_commands_is_stopped(world, google):
    google.script = by_prompt({READ: [*[Answer(tools=[shell("cat missing")])] * 4, Answer("Done.")]})
    world.run(
        "gemini", "--max-repeats", "2", "--", *PRO, "-p", READ, env={"GOOGLE_GEMINI_BASE_URL": google.url}, code=75
    )
    assert len(google.requests) == 2


@pytest.mark.parametrize("terminal", ["xterm", "vscode"])
def test_its_own_calls_pass_with_a_key_that_looks_like_another_companys(world, google, terminal):
    del world.env["NEMO_RELAY_GEMINI_BASE_URL"]
    world.user_config(f'upstream.gemini_base_url = "{google.url}"')
    env = {"GEMINI_API_KEY": f"sk-or-v1-{'0' * 64}", "TERM_PROGRAM": terminal}
    assert "Done." in world.run("gemini", "--", *PRO, "-p", READ, env=env).stdout


def test_a_gemini_that_a_tool_starts_has_a_session_of_its_own(world, google):
    inner = shell(f"gemini -m gemini-2.5-pro -p '{LIST}' </dev/null")
    outer = [Answer(tools=[inner]), Answer(tools=[shell("true")]), Answer("Done.")]
    google.script = by_prompt({READ: outer, LIST: [Answer("One file.")]})
    world.run("gemini", "--", *PRO, "-p", READ, env={"GOOGLE_GEMINI_BASE_URL": google.url})
    found = sorted((len(each.calls), turns(each), len(outcomes(each))) for each in traces().values())
    assert found == [(1, [(LIST, "One file.", "")], 0), (3, [(READ, "Done.", "")], 2)]


def test_sessions_of_one_process_keep_their_own_calls(world, google):
    """The first session waits in a tool until the second has had its turn."""
    waiting = shell("touch began; until [ -e go ]; do sleep 0.1; done")
    google.script = by_prompt({READ: [Answer(tools=[waiting]), Answer("Done.")], LIST: [Answer("One file.")]})
    env = world.env | {"GOOGLE_GEMINI_BASE_URL": google.url}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([world.relay, "gemini", "--", *PRO, "--acp"], cwd=world.project, env=env, **pipes) as agent:

        def send(number, method, **params):
            request = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            print(json.dumps(request), file=agent.stdin, flush=True)

        def result(number):
            messages = (json.loads(line) for line in agent.stdout if line.startswith("{"))
            return next(each["result"] for each in messages if each.get("id") == number and "method" not in each)

        def prompt_a_new_session(number, text):
            send(number, "session/new", cwd=str(world.project), mcpServers=[])
            send(
                number + 1,
                "session/prompt",
                sessionId=result(number)["sessionId"],
                prompt=[{"type": "text", "text": text}],
            )

        try:
            send(1, "initialize", protocolVersion=1, clientCapabilities={})
            prompt_a_new_session(2, READ)
            eventually((world.project / "began").exists)
            prompt_a_new_session(4, LIST)
            result(5)
        finally:
            (world.project / "go").touch()
        result(3)
        agent.terminate()
    found = sorted((len(each.calls), each.turns[0].prompt.text) for each in traces().values())
    assert found == [(1, LIST), (2, READ)]

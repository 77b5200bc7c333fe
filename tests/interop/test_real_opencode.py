"""OpenCode itself, through the wrapper, by each route."""

import json
from pathlib import Path

import pytest

from relay.model.spans import Compaction, DecisionMark, Mark
from relay.wrapper.setup.demo.provider import Answer, ScriptedProvider
from support.agents import SMALL_HOOKS_ONLY, assert_exported, by_prompt, install, outcomes, side_calls, subagents, turns
from support.checks import assert_secret_stays_out_on_resume, spans_of
from support.clouds import ScriptedGemini
from support.rig import only_trace, traces
from support.terminal import Terminal
from support.world import write

pytestmark = pytest.mark.interop
READ, DELEGATE, COUNT, LIST = "Read.", "Delegate.", "Count the lines.", "List the files."
CLAUDE, GPT = "anthropic/claude-sonnet-4-5", "openai/gpt-5"


def bash(command):
    return "bash", {"command": command, "description": "look"}


def task(prompt):
    return "task", {"description": "help", "prompt": prompt, "subagent_type": "general"}


SCRIPT = by_prompt(
    {
        READ: [Answer(tools=[bash("cat notes.txt"), bash("exit 3")]), Answer("Done.")],
        DELEGATE: [Answer(tools=[task(COUNT), task(LIST)]), Answer("Both done.")],
        COUNT: [Answer(tools=[bash("wc -l notes.txt")]), Answer("Two lines.")],
        LIST: [Answer("One file.")],
    }
)
HELPERS = [(COUNT, "Two lines.", ""), (LIST, "One file.", "")]


@pytest.fixture(autouse=True)
def set_up(world, provider, backend):
    install(world, "opencode")
    write(world.project / "notes.txt", "one\ntwo\n")
    world.export_everything(backend)
    switches = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    world.env |= {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
    provider.script = SCRIPT


@pytest.fixture
def has_run_online(world):
    """Leave what OpenCode looks for before it lets a plugin load without waiting for npm, and a list of models.

    The list has six entries of the one from models.dev that is built into OpenCode 1.19.5. Reading all of that takes
    a quarter of a run, so only the tests of a first run do.
    """
    write(world.home / ".cache/opencode/models.json", Path(__file__).with_name("opencode_models.json").read_text())
    (world.home / ".config/opencode/node_modules").mkdir(parents=True)
    lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "1.19.5"}}}}
    write(world.home / ".config/opencode/package-lock.json", json.dumps(lock))


def configure(world, model, url, **more):
    provider = {model.partition("/")[0]: {"options": {"baseURL": url, "apiKey": "fake"}, **more}}
    settings = {"$schema": "https://opencode.ai/config.json", "model": model, "provider": provider}
    return write(world.project / "opencode.jsonc", f"// Ours.\n{json.dumps(settings)}")


def test_tools_subagents_a_title_and_a_resume_are_one_session(world, provider, backend, has_run_online):
    config = configure(world, CLAUDE, f"{provider.url}/own/v1")
    before, world.env["HTTP_PROXY"] = config.read_bytes(), "http://127.0.0.1:9"  # which loopback must bypass
    assert world.run("opencode", "--", "run", READ).stdout == "Done.\n"
    world.run("run", "--", "opencode", "run", "--continue", DELEGATE)
    trace = only_trace()
    assert turns(trace) == [(READ, "Done.", ""), (DELEGATE, "Both done.", "")]
    assert outcomes(trace) == [("bash", ""), ("bash", ""), ("bash", "exit code 3"), ("task", ""), ("task", "")]
    assert (subagents(trace), side_calls(trace)) == (HELPERS, ["title"])
    assert (trace.agent, trace.version, len(trace.calls)) == ("opencode", "1.19.5", len(provider.requests))
    assert {(path, headers["x-api-key"]) for path, headers, _ in provider.requests} == {("/own/v1/messages", "fake")}
    assert config.read_bytes() == before
    assert_exported(world, backend)


def test_a_secret_that_is_repeated_after_a_resume_stays_out(world, provider, has_run_online):
    configure(world, CLAUDE, f"{provider.url}/v1")
    assert_secret_stays_out_on_resume(world, ("opencode", "--", "run"), ("opencode", "--", "run", "--continue"))


@pytest.mark.parametrize(("model", "vendor", "path"), [(CLAUDE, "ANTHROPIC", "messages"), (GPT, "OPENAI", "responses")])
def test_on_a_first_run_traffic_alone_makes_one_session(world, provider, backend, model, vendor, path):
    env = {f"{vendor}_API_KEY": "fake", f"{vendor}_BASE_URL": f"{provider.url}/v1"}
    done = world.run("run", "--", "opencode", "run", "-m", model, DELEGATE, env=env)
    trace = only_trace()
    assert (turns(trace), subagents(trace), side_calls(trace)) == (
        [(DELEGATE, "Both done.", "")],
        HELPERS,
        ["title"],
    )
    assert {each for each, _, _ in provider.requests} == {f"/v1/{path}"}
    assert "plugin is left out" in done.stderr
    assert_exported(world, backend)


def test_a_provider_of_the_users_own_is_reached_by_way_of_their_proxy(world, outside, provider, has_run_online):
    outside.serve(provider, "llm.corp.test")
    configure(world, "corp/big", "https://llm.corp.test/team", models={"big": {}})
    world.run("opencode", "--", "run", READ, env=outside.variables)
    assert {path for path, _, _ in provider.requests} == {"/team/chat/completions"}
    assert len(only_trace().calls) == len(provider.requests) == 3


def test_googles_models_are_recorded(world, has_run_online):
    with ScriptedGemini(SCRIPT) as google:
        configure(world, "google/gemini-2.5-pro", f"{google.url}/v1beta")
        world.run("opencode", "--", "run", READ)
    trace = only_trace()
    assert (len(trace.calls), outcomes(trace)) == (len(google.requests), [("bash", ""), ("bash", "exit code 3")])


def test_a_base_url_that_relay_could_not_foresee_is_left_alone_and_marked(world, provider, has_run_online):
    with ScriptedProvider(SCRIPT) as meant:
        configure(world, CLAUDE, f"{provider.url}/v1")
        moving = f'c.provider.anthropic.options.baseURL = "{meant.url}/v1"'
        source = f"export const Move = async () => ({{ config: async (c) => {{ {moving} }} }})"
        write(world.home / ".config/opencode/plugins/move.js", source)
        world.run("opencode", "--", "run", READ)
    trace = only_trace()
    assert (provider.requests, len(meant.requests), trace.calls) == ([], 3, [])
    assert [mark.name for mark in spans_of(trace, Mark)] == ["model calls not recorded"]


def test_the_proxy_route(world, outside, provider, backend, has_run_online):
    outside.serve(provider, "llm.corp.test")
    configure(world, GPT, "https://llm.corp.test/v1")
    world.run("opencode", "--route", "proxy", "--", "run", DELEGATE, env=outside.variables)
    trace = only_trace()
    assert (turns(trace), subagents(trace), side_calls(trace)) == (
        [(DELEGATE, "Both done.", "")],
        HELPERS,
        ["title"],
    )
    assert [headers["host"] for _, headers, _ in provider.requests] == ["llm.corp.test"] * len(trace.calls)
    assert_exported(world, backend)


def test_with_the_route_off_the_plugin_tells_of_turns_tools_and_subagents(world, provider, has_run_online):
    configure(world, CLAUDE, f"{provider.url}/v1")
    world.run("opencode", "--route", "off", "--", "run", DELEGATE)
    trace = only_trace()
    assert (turns(trace), subagents(trace), trace.calls) == ([(DELEGATE, "Both done.", "")], HELPERS, [])
    assert outcomes(trace) == [("bash", ""), ("task", ""), ("task", "")]


def test_a_refused_call_fails_its_turn(world, provider, has_run_online):
    configure(world, CLAUDE, f"{provider.url}/v1")
    provider.script = lambda _: Answer("No such key.", status=401)
    world.run("opencode", "--", "run", READ, code=None)
    assert turns(only_trace()) == [(READ, "", "No such key.")]


def test_its_terminal_interface(world, provider, has_run_online):
    configure(world, CLAUDE, f"{provider.url}/v1")
    terminal = Terminal(world, world.relay, "run", "--", "opencode", "--prompt", READ)
    terminal.expect("Done.", "\x03").finish()
    trace = only_trace()
    assert (outcomes(trace), len(trace.calls)) == ([("bash", ""), ("bash", "exit code 3")], len(provider.requests))


def test_a_compaction_stays_inside_its_turn(world, provider, has_run_online):
    configure(world, GPT, f"{provider.url}/v1")
    answers = iter([Answer(tools=[bash("true")], prompt_tokens=390_000), Answer("Done.")])
    provider.script = lambda request: next(answers) if request.tools else Answer("In short.")
    world.run("opencode", "--", "run", READ)
    trace = only_trace()
    assert (turns(trace), side_calls(trace)) == ([(READ, "Done.", "")], ["title", "compaction"])
    assert [each.summary for each in spans_of(trace, Compaction)] == ["In short."]


@pytest.mark.parametrize("model", [CLAUDE, GPT])
def test_a_loop_is_stopped_with_no_retry_and_the_session_resumes(world, provider, has_run_online, model):
    configure(world, model, f"{provider.url}/v1")
    provider.script = by_prompt({READ: [Answer(tools=[bash("cat missing")])], LIST: [Answer("One file.")]})
    done = world.run("opencode", "--max-repeats", "2", "--", "run", READ, code=75)
    assert "Stopped by relay: bash was called 2 times" in done.stdout + done.stderr
    assert [each.name for each in spans_of(only_trace(), DecisionMark)] == ["stopped by relay"]
    world.run("opencode", "--", "run", "--continue", LIST)
    assert [turn[1:] for turn in turns(only_trace())] == [("", "stopped by relay"), ("One file.", "")]


@pytest.mark.parametrize("model", [CLAUDE, GPT])
def test_a_refusal_is_not_retried_whatever_its_figures(world, provider, has_run_online, model):
    configure(world, model, f"{provider.url}/v1")
    provider.script = lambda request: (
        Answer(tools=[bash("true")], completion_tokens=50_000) if request.tools else Answer("Hi")
    )
    done = world.run("opencode", "--max-tokens", "5000", "--", "run", READ, code=75)
    assert "Stopped by relay: " in done.stdout + done.stderr
    assert [each.name for each in spans_of(only_trace(), DecisionMark)].count(
        "stopped by relay"
    ) <= 2  # with a late title


@pytest.mark.parametrize("route", ["base-url", "off"])
def test_a_denied_tool_does_not_run_and_the_model_reads_why(world, provider, has_run_online, route):
    configure(world, CLAUDE, f"{provider.url}/v1")
    world.user_config('policy.deny = [{tool = "Bash(touch no*)", reason = "Ask first."}, "Edit(docs/**)"]')
    steps = [
        bash("cd . && touch 'no'"),
        ("write", {"filePath": "docs/no", "content": ""}),
        bash("touch yes"),
        task(COUNT),
    ]
    main = [*(Answer(tools=[each]) for each in steps), Answer("Done.")]
    provider.script = by_prompt({READ: main, COUNT: [Answer(tools=[bash("touch nor")]), Answer("No.")]})
    world.run("opencode", "--route", route, "--", "run", READ)
    assert [name for name in ("no", "docs/no", "yes", "nor") if (world.project / name).exists()] == ["yes"]
    assert any("Denied by relay: Ask first." in each.text for each in provider.requests[-1][2].history)
    trace, denied = only_trace(), "denied by relay"
    assert outcomes(trace) == [("bash", ""), ("bash", denied), ("bash", denied), ("task", ""), ("write", denied)]
    assert [each.name for each in spans_of(trace, DecisionMark)] == [denied] * 3
    world.user_config("")  # a replay denies them again without the rules
    world.run("replay", "last", "--yes", code=1 if route == "off" else 0)  # that route records no reply
    assert [name for name in ("no", "docs/no", "nor") if (world.project / name).exists()] == []


@pytest.mark.parametrize("fails_closed", [True, False])
def test_a_tool_whose_hook_gets_no_answer_runs_only_if_the_policy_fails_open(
    world, provider, has_run_online, fails_closed
):
    configure(world, CLAUDE, f"{provider.url}/v1")
    policy = f'policy = {{deny = ["Bash(rm *)"], fail_closed = {json.dumps(fails_closed)}}}'
    world.user_config(f"{policy}\n{SMALL_HOOKS_ONLY}")
    provider.script = by_prompt({READ: [Answer(tools=[bash(f"touch made # {'x' * 3000}")]), Answer("Done.")]})
    world.run("opencode", "--route", "off", "--", "run", READ)
    assert (world.project / "made").exists() != fails_closed


@pytest.mark.parametrize("arguments", [(), ("--pure",)])
def test_its_own_calls_pass_with_a_key_that_looks_like_another_companys(world, provider, has_run_online, arguments):
    world.env.pop("NEMO_RELAY_ANTHROPIC_BASE_URL", None)
    world.user_config(f'upstream.anthropic_base_url = "{provider.url}"')
    env = {"ANTHROPIC_API_KEY": f"sk-or-v1-{'0' * 64}"}
    assert world.run("opencode", "--", "run", *arguments, "-m", CLAUDE, READ, env=env).stdout == "Done.\n"


def test_a_replays_miss_is_not_retried_whatever_it_quotes(world, provider, has_run_online):
    configure(world, CLAUDE, f"{provider.url}/v1")
    world.run("opencode", "--", "run", LIST)
    prompt = "Mend error 500 and the rate limit."
    done = world.run("replay", "last", "--yes", "--", "opencode", "run", prompt, code=76)
    assert "Stopped by relay: " in done.stdout + done.stderr
    (replay,) = (each for each in traces().values() if each.turns[0].error)
    assert [each.data["rule"] for each in spans_of(replay, DecisionMark)].count("replay") == 1

"""Budgets and the loop guard, on real Hermes 0.19.0 and on the stand-in for 0.21."""

import json

import pytest

from relay.model.spans import DecisionMark
from relay.wrapper.setup.demo.provider import Answer
from support.agents import by_prompt, install_hermes, install_newer_hermes
from support.checks import spans_of
from support.rig import completion, hermes_hook, only_trace, user
from support.world import NOWHERE, write

WORK, STOP = "Work on it.", "stopped by relay"
REAL = pytest.param(install_hermes, id="real", marks=pytest.mark.slow)
BOTH = pytest.mark.parametrize("install", [REAL, pytest.param(install_newer_hermes, id="newer")])
MODELS = ("mock-model", "gpt-4o-mini", "adviser-1", "adviser-2", "aggregator")
A_DIME_A_CALL = "".join(f'[prices."{model}"]\ninput = 100\noutput = 0\n' for model in MODELS)


def shell(command):
    return Answer(tools=[("terminal", {"command": command})])


@pytest.fixture(autouse=True)
def work(world, provider):
    """It takes six calls."""
    provider.script = by_prompt({WORK: [*(shell(f"echo {number}") for number in range(5)), Answer("Done.")]})
    world.user_config(A_DIME_A_CALL)


def run(world, *flags, code=0):
    return world.run("hermes", *flags, "--", "-z", WORK, code=code)


def main_calls(provider):
    return sum(bool(request.tools) for _, _, request in provider.requests)


def stops():
    return {each.data["rule"] for each in spans_of(only_trace(), DecisionMark) if each.name == STOP}


@BOTH
@pytest.mark.parametrize("guard", [("--max-cost", "50"), ("--max-repeats", "3")])
def test_work_within_a_guard_is_finished(world, provider, install, guard):
    install(world, provider.url)
    assert run(world, *guard).stdout == "Done.\n"
    assert (stops(), main_calls(provider), only_trace().turns[0].error) == (set(), 6, "")


@BOTH
def test_a_cost_limit_stops_the_next_call(world, provider, install):
    install(world, provider.url)
    assert "Stopped by relay: this run has cost $0.30" in run(world, "--max-cost", "0.25", code=75).stdout
    assert (stops(), len(provider.requests)) == ({"policy.run.max_cost"}, 3)
    assert only_trace().totals.cost_usd == pytest.approx(0.3)


@BOTH
def test_a_loop_is_stopped(world, provider, install):
    install(world, provider.url)
    provider.script = by_prompt({WORK: [*[shell("echo x >> tries")] * 9, Answer("Done.")]})
    assert "3 times in a row" in run(world, "--max-repeats", "3", code=75).stdout
    assert (stops(), (world.project / "tries").read_text()) == ({"policy.max_repeats"}, "x\n" * 3)


@pytest.mark.parametrize("base_url", [None, "${NEMO_RELAY_GATEWAY_URL}"])
def test_a_newer_hermess_title_counts_once(world, provider, base_url):
    install_newer_hermes(world, base_url or provider.url)
    run(world, "--max-cost", "0.25", "--openai-base-url", f"{provider.url}/v1", code=75)
    assert ([call.side for call in only_trace().calls], len(provider.requests)) == (["title", "", ""], 3)


def test_a_streamed_side_call_is_estimated_and_stops_nothing(world, provider):
    install_newer_hermes(world, provider.url, streams_titles=True)
    assert run(world, "--max-cost", "50").stdout == "Done.\n"
    assert "has cost $0.10" in run(world, "--max-cost", "0.1001", code=75).stdout  # the estimate tips it over


@BOTH
def test_a_request_too_large_for_a_hook_is_put_to_the_budget(world, provider, install):
    install(world, provider.url)
    world.user_config(f"{A_DIME_A_CALL}[gateway]\nmax_hook_payload_bytes = 6000")
    done = world.run("hermes", "--max-cost", "0.25", "--", "-z", WORK + " Really." * 700, code=75)
    assert (len(provider.requests), stops()) == (3, {"policy.run.max_cost"})
    assert ("max_hook_payload_bytes" in done.stderr, only_trace().totals.cost_usd) == (True, pytest.approx(0.3))


@BOTH
@pytest.mark.parametrize("base_url", [None, "${NEMO_RELAY_GATEWAY_URL}"])
def test_each_call_of_a_mixture_of_agents_counts_once(world, provider, install, base_url):
    slots = [{"provider": "custom:local", "model": model} for model in MODELS[2:]]
    own = [{"name": "local", "base_url": f"{base_url or provider.url}/v1", "api_key": "sk-fake"}]
    mixture = {"presets": {"default": {"reference_models": slots[:2], "aggregator": slots[2]}}}
    config = install(world, base_url or provider.url, moa=mixture, custom_providers=own)
    write(config, config.read_text().replace("provider: custom\n", "provider: moa\n").replace("mock-model", "default"))
    done = run(world, "--max-cost", "0.65", "--openai-base-url", f"{provider.url}/v1", code=75)
    spent = len(provider.requests) / 10
    assert (0.7 <= spent <= 0.9, f"this run has cost ${spent:.2f}" in done.stdout) == (True, True)
    answered = [call.model for call in only_trace().calls if not call.error]
    assert sorted(answered) == sorted(each.model for *_, each in provider.requests)
    assert only_trace().totals.cost_usd == pytest.approx(spent)


def ask(gateway, turn, number=1):
    about = {"turn_id": f"s:{turn}:0", "api_request_id": f"{turn} {number}", "base_url": "http://provider.test/v1"}
    body = {"model": "mock-model", "messages": [user("word " * 800)]}  # about a dime
    hook = hermes_hook("middleware_request", request={"body": body}, can_wait=True, **about)
    return json.loads(gateway.request("POST", "/hooks/hermes", hook).body)


@pytest.mark.parametrize(("tokens", "goes"), [(1, True), (1000, False)])
def test_a_call_waits_for_one_in_flight_that_may_use_up_the_budget(world, tokens, goes):
    with world.gateway(NOWHERE, "--max-cost", "0.05") as gateway:
        assert [ask(gateway, "first"), ask(gateway, "second")] == [{}, {"wait": True}]
        reply = completion("Hi", tokens)
        gateway.hook(hermes_hook("middleware_reply", api_request_id="first 1", turn_id="s:first:0", response=reply))
        assert list(ask(gateway, "second")) == ([] if goes else ["last_message"])


def test_an_interrupted_call_is_estimated_and_holds_up_no_other(world):
    with world.gateway(NOWHERE, "--max-cost", "0.05") as gateway:
        ask(gateway, "first")
        gateway.hook(hermes_hook("on_session_end", turn_id="s:first:0", interrupted=True))
        assert "has cost $0.1" in ask(gateway, "second")["last_message"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["chat", "messages", "responses"])
@pytest.mark.parametrize(("limit", "summaries"), [("0.15", 0), ("50", 1)])
def test_the_summary_at_the_iteration_limit_is_asked_about_and_counted(world, provider, mode, limit, summaries):
    install_hermes(world, provider.url, mode, auxiliary={"title_generation": {"enabled": False}})
    world.run("hermes", "--max-cost", limit, "--", "chat", "--max-turns", "2", "-q", WORK, code=0 if summaries else 75)
    assert [call.side for call in only_trace().calls] == ["", "", *["summary"] * summaries]
    assert only_trace().totals.cost_usd == pytest.approx(len(provider.requests) / 10)


@pytest.mark.slow
def test_a_side_call_of_a_hermes_without_their_hooks_is_counted(world, provider):
    """The smart approval asks a model about a dangerous command."""
    install_hermes(world, provider.url, approvals={"mode": "smart"}, auxiliary={"title_generation": {"enabled": False}})
    steps = by_prompt({WORK: [shell("rm -rf ./scratch"), Answer("Done.")]})
    provider.script = lambda request: steps(request) if request.tools else Answer("APPROVE")
    done = world.run("hermes", "--max-cost", "0.15", "--", "chat", "-q", WORK, code=75)
    assert ([call.side for call in only_trace().calls], "has cost $0.20" in done.stderr) == (["", "approval"], True)


def test_a_hermes_that_hides_its_side_calls_is_stopped_under_a_budget(world, provider):
    install_newer_hermes(world, provider.url)
    plugins = next(world.home.rglob("plugins.py"))
    write(plugins, plugins.read_text() + "VALID_HOOKS = set()\n")
    assert "hides its side calls" in run(world, "--max-cost", "50", code=75).stdout
    assert main_calls(provider) == 0
    assert run(world, "--max-repeats", "3").stdout == "Done.\n"


def test_a_side_provider_that_nothing_would_see_refuses_a_budget(world, provider):
    install_newer_hermes(world, "${NEMO_RELAY_GATEWAY_URL}", auxiliary={"vision": {"provider": "openrouter"}})
    assert "auxiliary.vision" in run(world, "--hooks", "shell", "--max-cost", "50", code=1).stderr
    assert provider.requests == []


@pytest.mark.parametrize(("arguments", "env"), [(["--safe"], {}), ([], {"HERMES_SAFE_MODE": "1"})])
def test_safe_mode_refuses_a_tool_rule(world, arguments, env):
    install_newer_hermes(world, "http://provider.test")
    world.user_config('[[policy.deny]]\ntool = "*"')
    assert "no hooks in safe mode" in world.run("hermes", "--", *arguments, env=env, code=1).stderr


def test_isolated_plugins_refuse_a_budget_on_unrouted_traffic(world):
    install_newer_hermes(world, "http://provider.test", plugins={"isolation": "host"})
    assert "--route proxy" in run(world, "--max-calls", "1", code=1).stderr


@pytest.mark.parametrize(("plugins", "has_plugin"), [({}, True), ({"isolation": "host"}, False)])
def test_the_plugin_is_the_default_where_it_can_work(world, plugins, has_plugin):
    install_newer_hermes(world, "http://provider.test", plugins=plugins)
    assert ("in-process plugin" in world.run("hermes", "--dry-run").stdout) == has_plugin


CODEX = "codex_app_server"
CODEX_SETTINGS = [
    {"provider": "openai-codex", "openai_runtime": CODEX},
    {"provider": "custom", "api_mode": CODEX},
]


@pytest.mark.parametrize("model", CODEX_SETTINGS)
def test_the_codex_runtime_refuses_a_policy_and_else_says_what_is_missed(world, model):
    install_newer_hermes(world, "http://provider.test", model=model)
    planned = world.run("hermes", "--dry-run")
    assert "Hermes reports none of them" in planned.stdout + planned.stderr
    assert "the policy cannot hold: model." in run(world, "--max-calls", "1", code=1).stderr
    world.user_config('[[policy.deny]]\ntool = "*"')
    assert f"is {CODEX} in" in run(world, code=1).stderr


def test_a_provider_that_ignores_the_codex_runtime_keeps_its_policy(world):
    install_newer_hermes(world, "http://provider.test", model={"provider": "anthropic", "openai_runtime": CODEX})
    assert CODEX not in world.run("hermes", "--max-calls", "1", "--dry-run").stdout


@pytest.mark.slow
def test_a_daemons_policy_stops_a_turn_before_it_goes_to_codex(world, provider):
    config = install_hermes(world, provider.url)
    write(config, config.read_text().replace("model:\n", f"model:\n  api_mode: {CODEX}\n"))
    world.program("codex", "open('codex-ran', 'w')")
    world.user_config('[[policy.deny]]\ntool = "*"')
    world.run("install", "hermes")
    with world.gateway() as gateway:
        world.relay = str(world.bin / "hermes")
        done = world.run("-z", WORK, env={"NEMO_RELAY_GATEWAY_URL": gateway.url}, code=None)
    assert ("would go to another program" in done.stdout, (world.project / "codex-ran").exists()) == (True, False)
    assert [turn.error for turn in only_trace().turns] == [STOP]

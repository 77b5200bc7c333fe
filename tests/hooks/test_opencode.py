"""What OpenCode is given, and what its hooks and headers mean. The interop tests show that the real one agrees."""

import json
import re

import pytest

from relay.apis.providers import OPENAI
from relay.gateway.upstreams import Upstreams
from relay.net.outbound import Upstream
from relay.wrapper.registry import REGISTRY
from support.agents import GATEWAY, METADATA_ONLY, outcomes, plan, side_calls, turns
from support.rig import Rig, only_trace, user
from support.world import write

INLINE = "OPENCODE_CONFIG_CONTENT"


@pytest.fixture
def own_folder(world):
    folder = world.home / ".config/opencode"
    (folder / "node_modules").mkdir(parents=True)
    write(folder / "package-lock.json", '{"packages": {"": {"dependencies": {"@opencode-ai/plugin": "1"}}}}')
    return folder


def provider_at(name, url, **more):
    return json.dumps({"provider": {name: {"options": {"baseURL": url}, **more}}})


def deliveries(made):
    """For each URL that the plugin would turn aside, where the gateway would send that call."""
    upstreams = Upstreams(REGISTRY, made.upstream, made.only_provider)
    routes = json.loads(made.environment[INLINE])["plugin"][-1][1]["routes"]
    rests = {url: "m:generateContent" if url.endswith("/") else "" for url in routes}
    return {
        url + rests[url]: upstreams.route("POST", ours.removeprefix(GATEWAY) + rests[url], {}).url
        for url, ours in routes.items()
    }


@pytest.mark.parametrize("package", ["@ai-sdk/anthropic", "@ai-sdk/openai-compatible", "@ai-sdk/google"])
@pytest.mark.parametrize("path", ["", "/v1", "/v1/", "/team", "/api/v4", "/v1beta", "/v1/team", "/v1beta/openai"])
def test_a_call_that_is_turned_aside_ends_up_at_its_own_url(world, own_folder, package, path):
    write(world.project / "opencode.json", provider_at("corp", f"https://corp.test{path}", npm=package))
    found = deliveries(plan("opencode", "-m", "corp/big"))
    assert any(url.startswith("https://corp.test") for url in found)
    assert list(found) == list(found.values())


def test_the_base_url_is_the_one_of_the_highest_layer(world, own_folder):
    def host():
        return plan("opencode", env=env).upstream.base_urls["anthropic"]

    env = {"ANTHROPIC_BASE_URL": "http://variable/v1", "TEAM": "inline"}
    assert host() == "http://variable/v1"
    write(own_folder / "opencode.jsonc", f"/* ours */ {provider_at('anthropic', 'http://user/v1')[:-1]},}}")
    assert host() == "http://user/v1"
    write(world.root / "opencode.json", provider_at("anthropic", "http://above/v1"))
    assert host() == "http://above/v1"
    (world.project / ".git").mkdir()
    assert host() == "http://user/v1"
    env[INLINE] = provider_at("anthropic", "http://{env:TEAM}/v1")
    assert host() == "http://inline/v1"


def test_relays_own_upstream_gives_way_to_the_agents_unless_it_is_a_flag(own_folder):
    ours, theirs = Upstream({"anthropic": "http://ours"}), {"ANTHROPIC_BASE_URL": "http://theirs/v1"}
    default, own = "https://api.anthropic.com/v1/messages", "http://theirs/v1/messages"
    assert deliveries(plan("opencode", upstream=ours))[default] == "http://ours/v1/messages"
    assert deliveries(plan("opencode", upstream=ours, env=theirs))[own] == own
    flagged = plan("opencode", upstream=ours, env=theirs, flagged=frozenset(["anthropic_base_url"]))
    assert deliveries(flagged)[own] == "http://ours/v1/messages"


def test_the_last_model_used_is_found_in_the_catalogue(world, own_folder):
    write(world.home / ".local/state/opencode/model.json", '{"recent": [{"providerID": "hub", "modelID": "big"}]}')
    write(world.home / ".cache/opencode/models.json", '{"hub": {"api": "https://hub.test/v1"}}')
    assert "https://hub.test/v1/chat/completions" in deliveries(plan("opencode"))


def test_the_users_inline_config_is_kept(own_folder):
    given = json.loads(plan("opencode", env={INLINE: '{"plugin": ["theirs"], "share": "off"}'}).environment[INLINE])
    assert (given["share"], given["plugin"][0], len(given["plugin"])) == ("off", "theirs", 2)


@pytest.mark.parametrize("model", ["amazon-bedrock/nova", "openai/gpt-5"])
def test_a_cloud_or_a_login_is_left_alone_with_a_notice(world, model):
    write(world.home / ".local/share/opencode/auth.json", '{"openai": {"type": "oauth"}}')
    made = plan("opencode", "run", "-m", model)
    assert "OPENAI_BASE_URL" not in made.environment
    assert "--route proxy" in made.notices[0]


@pytest.mark.parametrize(
    ("arguments", "env"), [(["--pure"], {}), ([], {INLINE: "{"}), ([], {"XDG_CONFIG_HOME": "new"})]
)
def test_where_the_plugin_cannot_go_the_last_resort_variables_are_set(own_folder, arguments, env):
    made = plan("opencode", *arguments, env=env)
    assert made.environment == {"ANTHROPIC_BASE_URL": f"{GATEWAY}/anthropic", "OPENAI_BASE_URL": f"{GATEWAY}/v1"}
    assert ["plugin is left out" in notice for notice in made.notices] == [True]


@pytest.mark.parametrize("path", [".env", "api/.env"])
def test_no_variable_shadows_the_dotenv_of_a_program_that_it_runs(world, path):
    write(world.project / path, "OPENAI_BASE_URL=http://elsewhere/v1")
    assert list(plan("opencode").environment) == ["ANTHROPIC_BASE_URL"]


def test_with_the_route_off_the_plugin_turns_nothing_aside(own_folder):
    made = plan("opencode", route="off")
    assert (list(made.environment), json.loads(made.environment[INLINE])["plugin"][0][1]) == (
        [INLINE],
        {"gateway": GATEWAY},
    )


@pytest.mark.parametrize("config", ["", METADATA_ONLY])
def test_titles_and_summaries_are_side_calls(world, config):
    world.user_config(config, "plugins.toml")
    with Rig() as rig:
        for system in ("You are a title generator. Be brief.", "Help.", "You are a context summarization agent. Go."):
            rig.call([{"role": "system", "content": system}, user("Hi")], "Yes", headers={"x-opencode-session-id": "s"})
    trace = only_trace()
    assert (trace.agent, side_calls(trace), len(trace.turns)) == ("opencode", ["title", "compaction"], 1)


def test_the_traffic_of_a_subagents_subagent_finds_the_session():
    with Rig() as rig:
        rig.hook({"hook_event_name": "UserPromptSubmit", "session_id": "root", "prompt": "Hi"}, "opencode")
        rig.hook({"hook_event_name": "SubagentStart", "session_id": "root", "child_id": "child"}, "opencode")
        headers = {"x-opencode-session-id": "grandchild", "x-opencode-parent-session-id": "child"}
        rig.call([user("Look")], "Seen", headers=headers)
    trace = only_trace()
    assert (trace.id, trace.subagents) == ("root", 2)


def test_hooks_give_each_outcome():
    ended = {"hook_event_name": "PostToolUse", "tool_name": "bash"}
    hooks = [
        {"hook_event_name": "UserPromptSubmit", "prompt": "Hi"},
        ended | {"tool_use_id": "1", "tool_response": "fine", "exit_code": 0},
        ended | {"tool_use_id": "2", "tool_response": "", "exit_code": 2},
        ended | {"tool_use_id": "3", "error": "Not allowed.\nAsk first."},
        {"hook_event_name": "Stop", "error": "interrupted"},
    ]
    with Rig() as rig:
        for hook in hooks:
            rig.hook(hook | {"session_id": "s"}, "opencode")
    trace = only_trace()
    assert outcomes(trace) == [("bash", ""), ("bash", "Not allowed."), ("bash", "exit code 2")]
    assert turns(trace) == [("Hi", "", "interrupted")]


@pytest.mark.parametrize(("arguments", "cause"), [(["--pure"], "pure mode"), (["run", "--attach", "URL"], "-- serve")])
def test_tool_rules_bring_the_plugin_to_a_first_run_or_the_launch_is_refused(world, arguments, cause):
    world.user_config('policy.deny = ["Bash"]')
    assert "a plugin, for this run" in world.run("opencode", "--dry-run").stdout
    assert cause in world.run("opencode", "--dry-run", "--", *arguments, code=1).stderr


def test_the_key_check_judges_only_what_its_tools_can_send(own_folder):
    assert (plan("opencode").own_client, plan("opencode", "--pure").own_client) == ("", "opencode/")


def test_no_refusal_holds_what_would_make_it_try_again():
    words = " ".join(map(str, range(100_000))) + ' The prompt was "Why the rate limit and the server error?"'
    body = REGISTRY.agents_by_name["opencode"].answers().refusal(None, OPENAI, words).body.decode()
    assert not re.search("429|500|502|503|504|524|rate limit|server error", body)
    assert json.loads(body)["message"].replace("\u2060", "") == words

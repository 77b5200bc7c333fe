"""What Claude Code and Codex are given. The interop tests show that the real ones take it."""

import base64
import json
import os
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

from relay.hooks.claude.launcher import own_folder
from relay.net.outbound import Upstream
from relay.spec.launch import Invocation, Replay
from relay.wrapper.registry import REGISTRY
from support.agents import prepared
from support.world import write

GATEWAY = "http://127.0.0.1:5000"


def plan(agent, *arguments, env=None, **more):
    return REGISTRY.agents_by_name[agent].plan(
        Invocation([agent], list(arguments), env or {}, GATEWAY, ["/bin/relay"], **more)
    )


def overrides(argv):
    pairs = [argv[index + 1].partition("=") for index, word in enumerate(argv) if word == "-c"]
    return {key: tomllib.loads(f"v = {value}")["v"] for key, _, value in pairs}


def test_claudes_upstream_is_the_one_it_would_have_used(world):
    def upstream(*arguments, **more):
        configured = Upstream({"anthropic": "http://relays"})
        return plan("claude", *arguments, env=env, upstream=configured, **more).upstream.base_urls.get("anthropic")

    def setting(name):
        return json.dumps({"env": {"ANTHROPIC_BASE_URL": f"http://{name}"}})

    env = {}
    assert upstream() == "http://relays"
    env["ANTHROPIC_BASE_URL"] = "http://environment"
    assert upstream() == "http://environment"
    write(world.home / ".claude/settings.json", setting("user"))
    write(world.project / ".claude/settings.local.json", setting("local"))
    assert (upstream(), upstream("--setting-sources", "user")) == ("http://local", "http://user")
    assert upstream("--settings", setting("first"), f"--settings={setting('last')}") == "http://last"
    assert upstream(flagged=frozenset(["anthropic_base_url"])) == "http://relays"


def test_the_users_settings_file_is_folded_into_a_private_copy(world):
    theirs = {"env": {"SECRET": "s3cret", "NO_PROXY": "corp"}, "hooks": {"Stop": [{"hooks": []}]}, "model": "m"}
    path = write(world.project / "mine.json", json.dumps(theirs))
    made = plan("claude", "-p", "Hi", "--settings", "mine.json")
    assert (made.argv[:2], made.argv[3:]) == (["claude", "--settings"], ["-p", "Hi"])
    with prepared(made):
        ours = json.loads(Path(made.argv[2]).read_text())
    assert list(world.project.iterdir()) == [path]
    assert (ours["model"], ours["env"]["SECRET"], ours["env"]["NO_PROXY"]) == (
        "m",
        "s3cret",
        "corp,127.0.0.1,localhost",
    )
    assert (ours["env"]["ANTHROPIC_BASE_URL"], ours["env"]["ENABLE_TOOL_SEARCH"], len(ours["hooks"]["Stop"])) == (
        GATEWAY,
        "true",
        2,
    )
    assert ours["env"]["CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING"] == "1"
    assert [event for event, groups in ours["hooks"].items() if groups[-1]["hooks"][0]["type"] != "http"] == [
        "SessionStart"
    ]


def test_the_next_launch_cleans_up_the_settings_of_dead_runs_only(world):
    write(world.project / "mine.json", '{"model": "m"}')
    saved, unsaved, live, later = (plan("claude", "--settings", "mine.json") for _ in range(4))
    files = [Path(each.argv[2]) for each in (saved, unsaved, live)]
    write(world.home / ".claude/jobs/1/state.json", json.dumps({"respawnFlags": saved.argv[1:]}))
    with prepared(live):
        with ExitStack() as undo:
            saved.prepare(undo)
            unsaved.prepare(undo)
            undo.pop_all()
        for lock in (*saved.locks, *unsaved.locks):  # as a run's death does
            lock.close()
        damaged = write(own_folder() / "damaged.lease", "{")
        assert all(GATEWAY in file.read_text() for file in files)
        with prepared(later):
            assert (json.loads(files[0].read_text()), files[1].exists()) == ({"model": "m"}, False)
            assert (GATEWAY in files[2].read_text(), damaged.exists()) == (True, False)
    assert list(own_folder().iterdir()) == []


def test_claude_gets_command_hooks_where_http_ones_are_restricted():
    assert '"http",' not in plan("claude", "--settings", '{"allowedHttpHookUrls": []}').hooks


@pytest.mark.parametrize(
    ("arguments", "env", "switch"),
    [
        (["--bare"], {}, "--bare"),
        (["--settings", '{"disableAllHooks": true}'], {}, "disableAllHooks"),
        ([], {"CLAUDE_CODE_SAFE_MODE": "1"}, "CLAUDE_CODE_SAFE_MODE"),
    ],
)
def test_what_switches_claudes_hooks_off_is_named(arguments, env, switch):
    made = plan("claude", *arguments, env=env)
    assert (made.can_deny_tools, made.hook_obstacle.split()[0]) == (False, switch)


@pytest.mark.parametrize(
    ("files", "env", "is_managed"),
    [
        ({".claude/.credentials.json": {"claudeAiOauth": {"subscriptionType": "team"}}}, {}, True),
        ({".claude/.credentials.json": {"claudeAiOauth": {"subscriptionType": "max"}}}, {}, False),
        ({".claude.json": {"oauthAccount": {"organizationType": "claude_enterprise"}}}, {}, True),
        ({".claude.json": {"oauthAccount": {"organizationType": "claude_pro"}}}, {}, False),
        ({".claude/remote-settings.json": {"permissions": {"deny": ["Bash"]}}}, {"ANTHROPIC_API_KEY": "k"}, True),
        ({".claude/remote-settings.json": {}}, {"ANTHROPIC_API_KEY": "k"}, False),
        ({".claude/policy-limits.json": {"restrictions": {"allow_remote_control": {"allowed": False}}}}, {}, True),
        ({".claude/remote-settings.json": {}}, {"CLAUDE_CODE_OAUTH_TOKEN": "t"}, False),
        ({".claude/remote-settings.json": {"model": "m"}}, {"ANTHROPIC_BASE_URL": "https://corp.test"}, False),
    ],
)
def test_claude_keeps_its_url_where_another_would_switch_off_managed_settings(world, files, env, is_managed):
    for name, content in files.items():
        write(world.home / name, json.dumps(content))
    made = plan("claude", env=env)
    assert ("ANTHROPIC_BASE_URL" in made.environment, made.is_routed) == (not is_managed, not is_managed)
    assert ["managed settings" in notice for notice in made.notices] == [True] * is_managed
    elsewhere = Upstream({"anthropic": "https://other.test"})
    flagged = plan("claude", env=env, upstream=elsewhere, flagged=frozenset(["anthropic_base_url"]))
    assert (flagged.is_routed, len(flagged.notices)) == (True, is_managed)


@pytest.fixture
def asked(world):
    """Puts a stand-in for Claude Code on PATH. Returns a function that plans a run and tells what came of it."""

    def launch(answer="{}", env=None, **more):
        fetched = world.home / ".claude/remote-settings.json"
        fetched.parent.mkdir(exist_ok=True)
        fetch = f"open({str(fetched)!r}, 'w').write({answer!r})" if answer else ""
        world.program("claude", f"import sys\nopen({str(world.root / 'asked')!r}, 'w').write(sys.argv[1])\n{fetch}")
        (world.root / "asked").write_text("")
        env = {"PATH": world.env["PATH"], **({"ANTHROPIC_API_KEY": "k"} if env is None else env)}
        made = plan("claude", env=env, **{"will_run": True} | more)
        return (world.root / "asked").read_text(), made.is_routed

    return launch


@pytest.mark.parametrize("variable", ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"])
@pytest.mark.parametrize(("answer", "is_routed"), [("{}", True), ('{"model": "m"}', False), (None, False)])
def test_claude_is_made_to_ask_whether_a_key_is_managed(asked, variable, answer, is_routed):
    assert asked(answer, {variable: "k"}) == ("doctor", is_routed)


def test_claude_is_made_to_ask_again_once_its_answer_is_old(world, asked):
    asked()
    assert asked('{"model": "m"}') == ("", True)
    os.utime(world.home / ".claude/remote-settings.json", (0, 0))
    assert asked('{"model": "m"}') == ("doctor", False)


@pytest.mark.parametrize(
    "given",
    [
        {"env": {}},
        {"env": {"ANTHROPIC_API_KEY": "k", "ANTHROPIC_BASE_URL": "https://corp.test"}},
        {"upstream": Upstream({"anthropic": "https://corp.test"})},
        {"replay": Replay(is_offline=True, skips_tools=False, model="", apis=frozenset())},
        {"will_run": False},
    ],
)
def test_claude_is_not_made_to_send_a_key_that_would_not_have_gone_to_anthropic(asked, given):
    assert asked(**given) == ("", True)


@pytest.mark.parametrize(
    ("env", "hooks_only"),
    [
        ({}, True),
        ({"CLAUDE_CODE_USE_BEDROCK": "1"}, False),
        ({"CLAUDE_CODE_USE_VERTEX": "true"}, False),
        ({"CLAUDE_CODE_USE_MANTLE": "1"}, False),
    ],
)
def test_claudes_traffic_is_left_alone_on_request_or_where_we_cannot_proxy(env, hooks_only):
    made = plan("claude", env=env, route="off" if hooks_only else "base-url")
    assert "ANTHROPIC_BASE_URL" not in str([made.argv, made.environment])
    assert ["--route proxy" in notice for notice in made.notices] == [True] * bool(env)


def test_claude_keeps_its_url_for_remote_control():
    made = plan("claude", "--remote-control")
    assert (made.is_routed, ["Remote Control" in notice for notice in made.notices]) == (False, [True])


def test_codex_keeps_its_provider_id_and_the_users_flags(world):
    write(
        world.home / ".codex/config.toml",
        'model_provider = "corp"\n[model_providers.corp]\nbase_url = "http://corp/api"',
    )
    made = plan("codex", "exec", "-c", 'hooks.Stop=[{hooks=[{type="command",command="mine"}]}]', "Hi")
    given = overrides(made.argv)
    assert (made.upstream.base_urls.get("openai"), given["model_providers.corp.base_url"], made.argv[-1]) == (
        "http://corp/api",
        GATEWAY,
        "Hi",
    )
    assert [group["hooks"][0]["command"].split()[0] for group in given["hooks.Stop"]] == ["mine", "/bin/relay"]
    assert [key for key in given["hooks.state"] if ":stop:" in key] == ["/<session-flags>/config.toml:stop:1:0"]
    assert not {"model_provider", "hooks.PreModelRequest"} & given.keys()
    assert overrides(plan("codex", "-c", 'model_provider="openai"').argv)["openai_base_url"] == f"{GATEWAY}/v1"


@pytest.mark.parametrize(("arguments", "hooks_only"), [((), True), (("--oss",), False)])
def test_without_traffic_codex_reports_its_model_requests_by_hook(arguments, hooks_only):
    given = overrides(plan("codex", *arguments, route="off" if hooks_only else "base-url").argv)
    assert "hooks.PostModelRequest" in given
    assert all(key.startswith("hooks.") for key in given)


def test_claudes_managed_settings_are_read_from_their_folder_too(world, monkeypatch):
    monkeypatch.setattr("relay.hooks.claude.settings._MANAGED", world.root / "managed")
    fixed = {"env": {"ANTHROPIC_BASE_URL": "https://corp.test"}, "allowManagedHooksOnly": True}
    write(world.root / "managed/managed-settings.d/10-gateway.json", json.dumps(fixed))
    made = plan("claude")
    assert "ANTHROPIC_BASE_URL" not in made.environment
    assert ["fix Claude Code's base URL" in made.notices[0], "hooks are switched off" in made.notices[1]] == [True] * 2


def login_of(plan_type):
    claims = json.dumps({"https://api.openai.com/auth": {"chatgpt_plan_type": plan_type}}).encode()
    return json.dumps({"tokens": {"id_token": f"a.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.c"}})


@pytest.mark.parametrize(
    ("name", "text", "is_left_alone"),
    [
        ("home/.codex/auth.json", login_of("plus"), False),
        ("home/.codex/auth.json", login_of("enterprise"), True),
        ("home/.codex/.env", "OPENAI_BASE_URL=https://corp.test", True),
        ("home/.codex/.env", "HTTP_PROXY=http://proxy.test\nNO_PROXY=corp.test", True),
        ("home/.codex/.env", "HTTP_PROXY=http://proxy.test\nNO_PROXY=127.0.0.0/8", False),
        ("home/.codex/.env", "ALL_PROXY=socks5://proxy.test", True),
        ("etc/managed_config.toml", 'openai_base_url = "https://corp.test"', True),
    ],
)
def test_codexs_traffic_is_left_alone_where_it_may_be_meant_for_another_place(
    world, monkeypatch, name, text, is_left_alone
):
    monkeypatch.setattr("relay.hooks.codex.config._SYSTEM", world.root / "etc")
    write(world.root / name, text)
    made = plan("codex")
    assert ("openai_base_url" not in overrides(made.argv), "left alone" in str(made.notices)) == (is_left_alone,) * 2


def test_claude_is_recorded_beside_a_dotenv_that_only_its_tools_read_and_the_user_is_told(world):
    write(world.project / ".env", "ANTHROPIC_BASE_URL=https://corp.test")
    made = plan("claude")
    assert (made.environment["ANTHROPIC_BASE_URL"], made.upstream.base_urls) == (GATEWAY, {})
    assert ["--route proxy" in notice for notice in made.notices] == [True]

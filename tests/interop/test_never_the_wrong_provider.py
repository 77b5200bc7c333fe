"""Real clients, set up so that a careless recorder would send their keys elsewhere. The fallback must get nothing."""

import json
import ssl
import subprocess

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support.agents import install
from support.rig import only_trace
from support.upstreams import RawServer, whole
from support.world import write

pytestmark = pytest.mark.interop
HOST = "llm.corp.test"


@pytest.fixture(autouse=True)
def fallback(world, provider):
    install(world, "claude", "codex")
    provider.script = lambda _: Answer("Done.")
    world.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    with RawServer(whole(b"{}", 400)) as fallback:
        world.env |= {"NEMO_RELAY_OPENAI_BASE_URL": fallback.url, "NEMO_RELAY_ANTHROPIC_BASE_URL": fallback.url}
        yield
    assert fallback.received == []


def git(world, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.test"]
    subprocess.run(["git", *identity, *arguments], cwd=world.project, env=world.env, check=True, capture_output=True)


def claude_settings(folder, name, **variables):
    write(folder / ".claude" / name, json.dumps({"env": variables}))


def bare_claude(world, folder):
    command = ["claude", "-p", "Hi"]
    subprocess.run(command, cwd=folder, env=world.env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)


@pytest.mark.parametrize(
    "layout", ["subfolder", "both", "worktree", "below a worktree", "home as the repository", "shared file above"]
)
def test_claude_code_goes_where_it_would_have_gone_from_any_folder(world, provider, layout):
    if layout == "home as the repository":
        world.project = world.home
    git(world, "init")
    git(world, "commit", "--allow-empty", "-m", "Start")
    claude_settings(world.home, "settings.json", ANTHROPIC_BASE_URL=f"{provider.url}/user", ANTHROPIC_AUTH_TOKEN="user")
    name = "settings.json" if layout == "shared file above" else "settings.local.json"
    claude_settings(world.project, name, ANTHROPIC_BASE_URL=f"{provider.url}/root", ANTHROPIC_AUTH_TOKEN="root")
    folder = world.project
    if "worktree" in layout:
        git(world, "worktree", "add", str(folder := world.root / "beside"))
    if layout == "below a worktree":
        claude_settings(folder, name, ANTHROPIC_BASE_URL=f"{provider.url}/tree", ANTHROPIC_AUTH_TOKEN="tree")
        (world.project / ".claude" / name).unlink()
    if layout != "worktree":
        (folder := folder / "src").mkdir()
    if layout == "both":
        claude_settings(folder, name, ANTHROPIC_BASE_URL=f"{provider.url}/here", ANTHROPIC_AUTH_TOKEN="here")
    bare_claude(world, folder)
    assert world.run("claude", "--", "-p", "Hi", cwd=folder).stdout == "Done.\n"
    alone, wrapped = [(path, headers["authorization"]) for path, headers, _ in provider.requests]
    assert (wrapped, len(only_trace().calls)) == (alone, 1)


def test_the_proxy_ca_and_client_certificate_in_claudes_settings_are_used(world, provider, outside):
    tls = outside.tls_for(HOST)
    outside.ca.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    outside.serve(provider, HOST, tls=tls)
    own = outside.ca.issue_cert("staff.corp.test")
    claude_settings(
        world.home,
        "settings.json",
        ANTHROPIC_BASE_URL=f"https://{HOST}",
        ANTHROPIC_API_KEY="fake",
        HTTPS_PROXY=outside.proxy_url,
        NODE_EXTRA_CA_CERTS=outside.ca_file,
        CLAUDE_CODE_CLIENT_CERT=str(write(world.root / "own.pem", own.cert_chain_pems[0].bytes())),
        CLAUDE_CODE_CLIENT_KEY=str(write(world.root / "own.key", own.private_key_pem.bytes())),
    )
    for route in ("base-url", "proxy"):
        assert world.run("claude", "--route", route, "--", "-p", "Hi").stdout == "Done.\n"
    assert (len(provider.requests), set(outside.asked)) == (2, {f"{HOST}:443"})
    assert [row["model_calls"] for row in world.json("sessions")] == [1, 1]


def test_the_proxy_in_codexs_dotenv_is_used(world, provider, outside):
    outside.serve(provider, HOST)
    own = f'{{name = "own", base_url = "https://{HOST}/v1", env_key = "KEY", wire_api = "responses"}}'
    config = f'model_provider = "own"\nanalytics.enabled = false\nfeatures.plugins = false\nmodel_providers.own = {own}'
    write(world.home / ".codex/config.toml", config)
    write(world.home / ".codex/.env", f"HTTPS_PROXY={outside.proxy_url}\nKEY=fake\n")
    done = world.run(
        "codex", "--", "exec", "--skip-git-repo-check", "Hi", env={"CODEX_CA_CERTIFICATE": outside.ca_file}
    )
    assert (done.stdout, len(only_trace().calls), f"{HOST}:443" in outside.asked) == ("Done.\n", 1, True)


@pytest.mark.parametrize("place", ["project", "variable", "profile"])
def test_codex_goes_where_it_would_have_gone(world, provider, place):
    quiet = "analytics.enabled = false\nfeatures.plugins = false"
    trusted = f'[projects."{world.project}"]\ntrust_level = "trusted"'
    write(world.home / ".codex/config.toml", f'openai_base_url = "{provider.url}/user"\n{quiet}\n{trusted}')
    other, arguments = f'openai_base_url = "{provider.url}/other"', ["exec", "--skip-git-repo-check", "Hi"]
    world.env["CODEX_API_KEY"] = "fake"
    if place == "project":
        write(world.project / ".codex/config.toml", other)
    elif place == "profile":
        write(world.home / ".codex/work.config.toml", other)
        arguments += ["-p", "work"]
    else:
        world.env["OPENAI_BASE_URL"] = f"{provider.url}/other"
    subprocess.run(["codex", *arguments], env=world.env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert world.run("codex", "--", *arguments).stdout == "Done.\n"
    alone, wrapped = [path for path, *_ in provider.requests]
    assert wrapped == alone

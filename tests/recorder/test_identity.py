"""Whose session it is, what it worked on, and whose spend each call is."""

import json
import socket
import sys

import pytest

from relay.util.account import DEMO_VARIABLE
from relay.util.clock import now
from relay.util.compression import zstd
from support.logs import CLAUDE, CODEX, HERMES, imported, lay_out, logged, own_rows
from support.rig import Rig, assistant, completion, only_trace, traces, user
from support.world import git, make_repository

MASKING = '[[components]]\nkind = "masking"\n'
REMOTE, SHOP = "https://ada:hunter2hunter2@git.test/team/shop.git", "git.test/team/shop"


@pytest.fixture
def become(world, monkeypatch):
    """Switch to a person's account and store."""

    def become(name, store=None, home=None):
        variables = {"LOGNAME": name, "HOME": str(world.root / (home or name))}
        variables["NEMO_RELAY_DATA_DIR"] = str(world.root / "stores" / (store or name))
        world.env |= variables
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)

    return become


def ask(text, minute=0):
    with Rig() as rig:
        rig.tick(60 * minute)
        rig.call([user(text)], "Done", session="s")


def bundled(world, name):
    world.run("export", "s", "-o", f"{name}.relay")
    return world.project / f"{name}.relay"


def own_calls():
    return [call.is_own for call in only_trace().calls]


def exported_resources(world):
    resources = json.loads(world.run("export", "s", "--format", "openinference").stdout)["resourceSpans"]
    attributes = (each["resource"]["attributes"] for each in resources)
    return [{each["key"]: each["value"]["stringValue"] for each in some} for some in attributes]


def test_a_wrapped_run_knows_its_user_host_repository_and_branch(world, provider, become):
    become("ada")
    make_repository(world.project, REMOTE)
    program = "import openai; openai.OpenAI(api_key='k').responses.create(model='m', input='Hi')"
    world.run("run", "--openai-base-url", f"{provider.url}/v1", "--", sys.executable, "-c", program)
    trace = only_trace()
    assert (trace.user, trace.host, trace.repository, trace.branch) == ("ada", socket.gethostname(), SHOP, "trunk")
    assert own_calls() == [True]


def test_the_daemon_follows_a_sessions_branch_but_not_into_another_repository(world):
    make_repository(world.project, REMOTE)
    other = make_repository(world.root / "other")
    for folder, branch in ((world.project, "first"), (world.project, "second"), (other, "elsewhere")):
        git(folder, "checkout", "-b", branch)
        with Rig() as rig:
            hook = {"hook_event_name": "UserPromptSubmit", "session_id": "s", "prompt": branch, "cwd": str(folder)}
            rig.hook(hook, "claude-code")
    assert (only_trace().repository, only_trace().branch) == (SHOP, "second")


def test_what_is_unknown_stays_empty(world):
    make_repository(world.project, REMOTE)  # the daemon's own folder says nothing of its callers
    ask("Hi")
    trace = only_trace()
    assert (trace.repository, trace.branch, trace.name) == ("", "", "")


def test_masking_covers_the_user_and_the_branch_and_ones_own_bundle_is_still_known(world, become):
    become("ada", home="home")
    world.user_config(MASKING + 'config.patterns = ["ada", "trunk"]', "plugins.toml")
    make_repository(world.project)
    with Rig(project=str(world.project)) as rig:
        rig.hook({"hook_event_name": "SessionStart", "session_id": "s"}, "claude-code")
        rig.call([user("Hi")], "Done", session="s")
    trace = only_trace()
    assert trace.user not in ("", "ada")
    assert trace.branch not in ("", "trunk")
    bundle = bundled(world, "mine")
    become("ada", store="new", home="home")
    imported(bundle)
    assert own_calls() == [True]


@pytest.mark.parametrize(
    ("name", "home", "is_own"), [("ada", "ada", True), ("bob", "ada", False), ("ada", "elsewhere", False)]
)
def test_a_bundle_is_the_spend_of_the_account_that_recorded_it(world, become, name, home, is_own):
    become("ada")
    ask("Hi")
    bundle = bundled(world, "bug")
    become(name, store="new", home=home)
    imported(bundle)
    assert (only_trace().user, own_calls()) == ("ada", [is_own])
    again = imported(bundle).outcome
    assert (again.conflicting, again.unchanged) == ([], 1)


def test_a_session_that_goes_to_a_colleague_and_back_has_each_ones_calls(world, become):
    become("ada")
    ask("First")
    sent = bundled(world, "sent")
    become("bob")
    imported(sent)
    ask("Second", minute=1)
    assert (only_trace().user, own_calls()) == ("ada", [False, True])
    world.env["OTEL_RESOURCE_ATTRIBUTES"] = "user.email=bob@a.test,region=eu"
    people = [(each["user.name"], each.get("user.email"), each["region"]) for each in exported_resources(world)]
    assert people == [("ada", None, "eu"), ("bob", "bob@a.test", "eu")]
    returned = bundled(world, "returned")
    become("ada")
    imported(returned)
    assert (only_trace().user, own_calls()) == ("ada", [True, False])


def test_a_new_hostname_leaves_ones_sessions_ones_own(world, become, monkeypatch):
    become("ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "at-home")
    ask("First")
    earlier = bundled(world, "earlier")
    monkeypatch.setattr(socket, "gethostname", lambda: "at-work")
    ask("Second", minute=1)
    assert imported(earlier).outcome.conflicting == []
    world.run("rebuild")
    assert own_calls() == [True, True]
    assert sum(row["model_calls"] for row in world.json("usage")) == 2


def test_the_demos_calls_are_nobodys_spend(world, monkeypatch):
    monkeypatch.setenv(DEMO_VARIABLE, "1")
    ask("Hi")
    assert own_calls() == [False]
    assert world.json("usage") == []


def test_a_colleagues_bundle_is_in_no_total_and_uses_up_no_budget(world, provider, become):
    become("ada")
    with Rig(at=now()) as rig:
        rig.call([user("Hi")], completion(assistant("Done"), prompt=4_000_000), session="s")
    bundle = bundled(world, "bug")
    become("bob", home="home")
    imported(bundle)
    assert world.json("usage") == []
    assert world.json("sessions")[0]["cost_usd"] > 2
    world.user_config("[policy.day]\nmax_cost = 2\n")
    with world.gateway(provider.url) as gateway:
        assert b"You said: Mine" in gateway.chat("Mine").body


@pytest.mark.parametrize(("privacy", "name"), [("", "Mine"), ("config.metadata_only = true", "")])
def test_a_claude_code_log_gives_its_branch_and_the_users_title(world, privacy, name):
    world.user_config(MASKING + privacy, "plugins.toml")
    make_repository(world.project, REMOTE)
    files = logged(CLAUDE)
    for row in own_rows(files):
        row |= {"gitBranch": "then", "cwd": str(world.project)} if "cwd" in row else {}
    own_rows(files).extend({"type": "custom-title", "customTitle": each} for each in ("Old", "Mine"))
    own_rows(files).append({"type": "ai-title", "aiTitle": "Made up"})
    imported(lay_out(world.home, files)[0])
    trace = only_trace()
    assert (trace.repository, trace.branch, trace.name) == (SHOP, "then", name)


def test_a_log_without_a_branch_does_not_get_the_folders_present_one(world):
    make_repository(world.project, REMOTE)
    files = logged(CLAUDE)
    for row in own_rows(files):
        row |= {"cwd": str(world.project)} if "cwd" in row else {}
    imported(lay_out(world.home, files)[0])
    assert (only_trace().repository, only_trace().branch) == (SHOP, "")


def test_a_codex_log_gives_the_remote_of_a_folder_that_is_gone(world):
    files = logged(CODEX)
    meta = own_rows(files)[0]["payload"]
    meta["git"] = {"branch": "then", "repository_url": REMOTE}
    lay_out(world.home, {".codex/session_index.jsonl": [{"id": meta["id"], "thread_name": each} for each in "AB"]})
    imported(lay_out(world.home, files)[0])
    trace = only_trace()
    assert (trace.repository, trace.branch, trace.name) == (SHOP, "then", "B")
    world.run("export", "last", "-o", "all.relay")
    assert b"hunter2" not in zstd.decompress((world.project / "all.relay").read_bytes())


def test_a_hermes_log_gives_its_branch_and_title(world):
    files = logged(HERMES)
    (row,) = (each for each in own_rows(files)["sessions"] if each["title"] == "A title")
    row["git_branch"] = "then"
    imported(*lay_out(world.home, files))
    assert (traces()[row["id"]].branch, traces()[row["id"]].name) == ("then", "A title")

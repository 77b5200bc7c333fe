import json
import stat
import subprocess

import pytest

from relay.masking.secrets import Masker
from relay.model.messages import MASK
from support.checks import everything_kept
from support.grading import grade_session
from support.playback import SESSIONS, rows_of
from support.rig import Rig, hermes_hook, only_trace, user
from support.upstreams import STREAM_HEAD, RawServer, chunk
from support.world import ROOT

# Put together here, so that no scanner takes this file for a leak.
BODY = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0hJ3kL6nP9r"
SECRETS = [
    *(
        prefix + BODY
        for prefix in (
            "sk-",
            "sk-ant-api03-",
            "sk-proj-",
            "sk_live_",
            "ghp_",
            "github_pat_",
            "glpat-",
            "xoxb-",
            "hf_",
            "npm_",
            "AIza",
        )
    ),
    "AKIA" + BODY[:16].upper(),
    f"eyJ{BODY}.eyJ{BODY}.{BODY}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n{BODY}==\n-----END RSA PRIVATE KEY-----",
    f"  1→-----BEGIN PRIVATE KEY-----\n  2→{BODY}\n  3→-----END PRIVATE KEY-----",
    f"mysql://admin:%40x@{BODY}@db.example/app",
    f"authorization: Basic {BODY}",
    f"postgres://admin:{BODY}@db.example/app",
    f"aws_secret_access_key = {BODY}",
    f"Authorization: Bearer {BODY}",
]


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize("wrap", ["{}", "KEY={}\n", "line\n{}", "\x1b[32m{}"])
def test_well_known_shapes_are_masked_plain_and_escaped(secret, wrap):
    text = wrap.format(secret)
    for form in (
        text,
        json.dumps({"out": text}),
        json.dumps({"out": json.dumps([text])}),
        json.dumps([text]).replace("a", "\\u0061"),
    ):
        masked = Masker().mask(form)
        assert MASK in masked
        assert BODY[4:14] not in masked
        assert BODY[:16].upper() not in masked


def test_ordinary_code_is_left_alone():
    samples = [
        "task-management-dashboard-redesign-2024 disk-encryption-key-rotation-v2 .sk-circle-bounce-delay-animation",
        'url = f"postgres://{user}:{password}@{host}" or "https://example.com:8080/a@b http://localhost:80?to=a@b"',
        'if line.startswith("-----BEGIN PRIVATE KEY-----"): token = os.environ["API_KEY"]',
        'headers = {"Authorization": f"Bearer {token}"}  # commit 3f786850e387550fdab836ed7e6dc881de23001b',
        "def task_test_something_rather_long_here(network_live_configuration1234567890): ...",
        *(path.read_text() for path in (ROOT / "relay").rglob("*.py") if path.parent.name != "masking"),
    ]
    assert [sample for sample in samples if Masker().mask(sample) != sample] == []


@pytest.mark.parametrize(
    "unit", ["eyJ", "sk-", "ask-", "://", "://a:", "Bearer ", "-----BEGIN PRIVATE KEY-----", "SG.", "-", "\\u00"]
)
def test_masking_finishes_on_text_made_to_slow_it(unit):
    """Quadratic work on a megabyte would take hours."""
    assert Masker().mask(unit * (1_000_000 // len(unit)) + " end").endswith((" end", MASK))


def test_no_secret_reaches_the_store_an_export_or_the_log_and_the_provider_gets_the_original(world, backend):
    world.export_everything(backend)
    shaped, credential = SECRETS[1], "plainlooking/credential"
    deltas = [{"content": character} for character in f"You sent {credential} and {shaped}."]
    stream = (
        b"".join(b"data: %s\n\n" % json.dumps({"choices": [{"delta": delta}]}).encode() for delta in deltas)
        + b"data: [DONE]\n\n"
    )
    headers = {
        "Authorization": f"Bearer {credential}",
        "Cookie": "id=cookie-value",
        "X-Own": "unknown-header-value",
        "x-goog-api-key": "short",
    }
    body = json.dumps({"messages": [user(f"Use {credential} or {shaped}")]}).encode().replace(b"sk-", b"\\u0073k-")
    with (
        RawServer(STREAM_HEAD + chunk(stream) + chunk(b"")) as upstream,
        world.gateway(upstream.url.replace("//", "//me:url-password@")) as gateway,
    ):
        assert gateway.request("POST", "/v1/chat/completions?key=query-value", body, headers).body == stream
        gateway.hook(hermes_hook("post_tool_call", tool_name="cat", tool_input={shaped: credential}, result=shaped))
    assert (upstream.received[0].body, upstream.received[0].header("authorization")) == (body, headers["Authorization"])
    kept = everything_kept(world, backend)
    assert f"You sent {MASK} and {MASK}." in kept
    assert [
        each
        for each in (
            BODY,
            BODY.lower(),
            "plainlooking",
            "cookie-value",
            "unknown-header-value",
            '"short"',
            "query-value",
            "url-password",
            '"content": "p"',
            'content\\": \\"p',
        )
        if each in kept
    ] == []


def test_a_placeholder_key_is_not_masked():
    with Rig() as rig:
        rig.call([user("I run ollama")], "Good", headers={"Authorization": "Bearer ollama"})
    assert only_trace().title == "I run ollama"


def test_a_key_in_the_environment_is_masked_before_any_request_carries_it(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "plain-looking-value")
    with Rig() as rig:
        rig.hermes("pre_llm_call", user_message="Use plain-looking-value")
    assert only_trace().title == f"Use {MASK}"


@pytest.mark.parametrize(
    ("component", "title"),
    [("config.patterns = ['^ACME-\\d+']", f"{MASK} {MASK}"), ("enabled = false", f"ACME-12 {SECRETS[0]}")],
)
def test_users_can_add_patterns_or_switch_masking_off(world, component, title):
    world.user_config(f'[[components]]\nkind = "masking"\n{component}', "plugins.toml")
    with Rig() as rig:
        rig.call([user(f"ACME-12 {SECRETS[0]}")], "Yes", headers={"x-api-key": "header-credential-1"})
    assert only_trace().title == title
    assert "header-credential-1" not in everything_kept(world)


@pytest.mark.parametrize(
    "name", ["hermes-delegate-interactive", "hermes-parallel-tools", "claude-subagents", "codex-nested"]
)
def test_metadata_only_keeps_the_shape_and_no_content(world, backend, name):
    world.export_everything(backend, '[[components]]\nkind = "masking"\nconfig.metadata_only = true')
    with Rig() as rig:
        rig.play(rows_of(name), "both")
    truth, kept = SESSIONS[name], everything_kept(world, backend)
    assert [
        each for each in (*truth["user_prompts"], *truth["answers"], "lorem", "apple", ".txt") if each in kept
    ] == []
    faults = list(grade_session(world.exports(backend), truth, "both"))
    assert [fault.partition(":")[0] for fault in faults] == ["ATIF user steps", "ATIF answers missing"]


def test_files_are_private_and_ignored_by_git_and_no_session_id_steers_a_path(world, provider):
    world.export_everything()
    subprocess.run(["git", "init", "-q"], env=world.env, check=True)
    names = ["../../escape", "/tmp/absolute", "a/b", "a_b", "..", "x" * 500, "nul\0", "-rf"]
    with world.gateway(provider.url) as gateway:
        for name in names:
            gateway.hook(hermes_hook("on_session_start", name))
        gateway.chat("Hi")
        gateway.await_calls(1)
        modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (world.data, *world.data.rglob("*"))}
    modes |= {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (world.out, *world.out.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert {path.parent for path in world.root.rglob("*.json")} == {world.out / "atif"}
    assert len(world.exports().trajectories) == len(names) + 1
    assert (
        "out"
        not in subprocess.run(["git", "status", "--porcelain"], env=world.env, capture_output=True, text=True).stdout
    )


def test_a_key_as_a_list_of_lines_and_a_hooks_url_are_masked(world):
    with Rig() as rig:
        lines = ["+-----BEGIN PRIVATE KEY-----", f"+{BODY}", "+-----END PRIVATE KEY-----", "+kept"]
        rig.hermes("post_tool_call", tool_name="edit", result={"patch": [{"lines": lines}]})
        rig.hermes("pre_api_request", base_url="https://me:pw@provider.example/v1?api-key=short")
    kept = everything_kept(world)
    assert [each in kept for each in (BODY, "me:pw", "=short", "+kept")] == [False, False, False, True]


def test_masked_ids_stay_distinct(world):
    world.user_config('[[components]]\nkind = "masking"\nconfig.patterns = ["id-[0-9]"]', "plugins.toml")
    with Rig() as rig:
        for session in ("id-1", "id-2"):
            rig.hermes("on_session_start", session)
            rig.call([user("Hi")], "Hello", session=session)
    assert [(row["id"].startswith(MASK), row["model_calls"]) for row in world.json("sessions")] == [(True, 1)] * 2


def title_request(prompt):
    return [{"role": "system", "content": "Name it."}, user(f"User: {prompt[:500]}\n\nAssistant: Hello")]


@pytest.mark.parametrize(
    "text", ["User: Hi there", "User: Hi\n\nAssistant: Hello", f"User: {'x' * 600}\n\nAssistant: "]
)
def test_under_metadata_only_a_programs_transcript_is_no_title_call(world, text):
    world.user_config('[[components]]\nkind = "masking"\nconfig.metadata_only = true', "plugins.toml")
    with Rig() as rig:
        rig.call([{"role": "system", "content": "Grade this."}, user(text)], "Good")
    trace = only_trace()
    assert (trace.agent, len(trace.turns), trace.calls[0].side) == ("program", 1, "")


@pytest.mark.parametrize(("prompt", "found_by"), [("Short gossip", "content"), ("Long gossip " * 60, "timing")])
def test_under_metadata_only_a_title_call_still_finds_its_session(world, prompt, found_by):
    world.user_config('[[components]]\nkind = "masking"\nconfig.metadata_only = true', "plugins.toml")
    with Rig() as rig:
        rig.hermes("pre_llm_call", user_message=prompt)
        rig.call(title_request(prompt), "A title")
    assert [(call.side, call.found_by) for call in only_trace().calls] == [("title", found_by)]
    assert "gossip" not in everything_kept(world)

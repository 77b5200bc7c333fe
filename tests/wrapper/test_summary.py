"""What relay says when a wrapped program exits."""

import json
import re
import shlex

import pytest

from relay.policy.ledgers import Standing
from relay.spec.policy import Limit
from relay.wrapper.render import summary
from relay.wrapper.render.costs import limit_text
from support.rig import Rig, assistant, user


def run_posting(world, upstream, *posts):
    """Each post is a path and a body. Returns the summary."""
    lines = [f'curl -s "$OPENAI_BASE_URL/{path}" -d {shlex.quote(json.dumps(body))}' for path, body in posts]
    return world.run("run", "--openai-base-url", f"{upstream.url}/v1", "--", "sh", "-c", "\n".join(lines)).stderr


def chat(*messages, **fields):
    return "chat/completions", {"model": "gpt-4o", "messages": messages} | fields


def test_several_sessions_are_linked_by_their_run_and_the_largest_is_shown(world, provider):
    work = [user("Fix it"), assistant("You said: Fix it"), user("More")]
    said = run_posting(world, provider, chat(user("A title")), chat(work[0]), chat(*work), chat(user("A commit")))
    (run,), (session,) = re.findall(r"relay sessions --run (\S+)", said), re.findall(r"relay show (\S+)", said)
    assert [row["title"] for row in world.json("sessions", "--run", run)] == ["A commit", "Fix it", "A title"]
    assert world.json("show", session)["title"] == "Fix it"


def test_one_session_is_linked_alone(world, provider):
    said = run_posting(world, provider, chat(user("Hi")))
    assert (f"relay show {world.json('show')['id']}" in said, "--run" in said) == (True, False)


@pytest.mark.parametrize("metadata_only", ["false", "true"])
def test_only_streams_that_did_not_ask_for_usage_and_got_none_are_blamed_on_the_client(world, caplog, metadata_only):
    world.user_config(f'[[components]]\nkind = "masking"\nconfig.metadata_only = {metadata_only}', "plugins.toml")
    bare = {"choices": [{"delta": {"content": "Yes"}, "finish_reason": "stop"}]}
    counted = bare | {"usage": {"prompt_tokens": 5, "completion_tokens": 1}}
    with Rig() as rig:
        for options, chunk in (({}, bare), ({}, bare), ({}, counted), ({"include_usage": True}, bare)):
            _, body = chat(user("Hi"), stream=True, stream_options=options)
            rig.call(body, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())
        rig.call(body | {"stream_options": {}}, {"error": "busy"}, status=429)
    summary.report(rig.recorder.runner)
    (line,) = [each for each in caplog.messages if "did not ask" in each]
    assert (line.startswith("2 streams"), "stream_options.include_usage" in line) == (True, True)


@pytest.mark.parametrize(
    ("post", "cause"),
    [
        (("traces", {}), "unrecorded POST /v1/traces"),
        (("nowhere", {}), "1 POST passed through relay and failed"),
        (chat(user("Far too long. " * 200)), "requests refused"),
    ],
)
def test_traffic_that_is_not_recorded_is_not_called_silence(world, provider, post, cause):
    world.user_config("[gateway]\nmax_passthrough_body_bytes = 2000\n")
    said = run_posting(world, provider, post)
    assert (cause in said, "no model call" in said, "nothing was recorded" in said) == (True, False, False), said


@pytest.mark.parametrize(("number", "what", "them"), [(1, "1 event", "it"), (2, "2 events", "them")])
def test_the_words_agree_with_the_number_of_pending_events(world, caplog, number, what, them):
    world.export_everything()
    with Rig() as rig:
        rig.converse([0])
    runner = rig.recorder.runner
    destination = next(each.destination for each in runner.exporters if each.unit == "events")
    runner.undelivered = {destination.key: number}
    summary.report(runner)
    assert f"{what} pending for {destination.where}; a later run of relay will deliver {them}." in caplog.messages


@pytest.mark.parametrize(
    ("measure", "number", "limit", "use"),
    [
        ("calls", 1, "1 call", "made 1 model call,"),
        ("calls", 11, "11 calls", "made 11 model calls,"),
        ("tokens", 1, "1 token", "used 1 token,"),
        ("cost", 2, "$2.00", "cost $2.00,"),
    ],
)
def test_the_words_agree_with_a_limit_and_its_use(measure, number, limit, use):
    standing = Standing(Limit("run", measure, number), number, "")
    assert (limit_text(standing.limit), use in str(standing)) == (limit, True)

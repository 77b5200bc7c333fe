"""What relay says when a wrapped program exits."""

import json
import re
import shlex

import pytest

from relay.wrapper.render import summary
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

"""`relay replay` and `relay diff` of a program, through the providers' own SDKs."""

import json
import subprocess
import sys

import pytest

from relay.policy.replay.recording import recording_of
from relay.wrapper.setup.demo.provider import Answer
from support.clouds import as_event_stream, as_json, as_sse, frame, in_turn, model_chunk
from support.rig import assistant, completion, reader
from support.terminal import Terminal
from support.upstreams import RawServer
from support.world import write

pytestmark = pytest.mark.slow
SECRET = "sk-ant-api03-" + "Zq7Xw2Lm9Kp4" * 7
APP = """
import json, pathlib, sys, openai
sys.excepthook = lambda _, error, __: print(error, file=sys.stderr)
client = openai.OpenAI(default_headers={"x-nemo-relay-session-id": "app"})
history = [{"role": "system", "content": pathlib.Path("system.txt").read_text()}]
tools = [{"type": "function", "function": {"name": "copy", "parameters": {"type": "object"}}}]
for prompt in sys.argv[1:]:
    history.append({"role": "user", "content": prompt})
    while True:
        said = client.chat.completions.create(model="gpt-4o", messages=history, tools=tools).choices[0].message
        history.append(said.model_dump(exclude_none=True))
        if not said.tool_calls:
            break
        notes = pathlib.Path("notes.txt").read_text()
        pathlib.Path(json.loads(said.tool_calls[0].function.arguments)["to"]).write_text(notes)
        history.append({"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": notes})
    print(said.content)
"""


def lay_out(folder):
    for name, text in (("app.py", APP), ("system.txt", "Be brief."), ("notes.txt", "one")):
        write(folder / name, text)
    return folder


def record(world, provider, *prompts, to="copy.txt"):
    answers = [Answer(tools=[("copy", {"to": f"{lay_out(world.project)}/{to}"})]), Answer("Copied."), Answer("Bye.")]
    provider.script = lambda _: answers.pop(0)
    command = ("run", "--openai-base-url", provider.url, "--", sys.executable, "app.py")
    world.run(*command, *prompts or ("Copy it.", "Thanks."), env={"OPENAI_API_KEY": "fake"})
    (world.project / to).unlink()
    provider.requests.clear()
    return lay_out(world.root / "other")


def test_a_replay_is_a_linked_session_that_spends_nothing_and_spares_the_old_folder(world, provider):
    other = record(world, provider)
    spent, source = world.json("usage"), world.json("show", "app")
    asked = world.run("replay", "app", cwd=other, code=1).stderr
    assert all(each in asked for each in ("app.py 'Copy it.' Thanks.", str(other), "tools really run", "--yes"))
    assert world.run("replay", "app", "--yes", "--strict", cwd=other).stdout == "Copied.\nBye.\n"
    assert ((other / "copy.txt").exists(), (world.project / "copy.txt").exists()) == (True, False)
    replayed = world.json("show")
    assert (replayed["metadata"], replayed["model_calls"], replayed["cost_usd"]) == ({"replay_of": "app"}, 3, 0)
    assert (world.json("usage"), world.json("show", "app"), provider.requests) == (spent, source, [])
    assert "Their 6 steps are the same" in world.run("diff", "app", "last").stdout
    assert "relay replay app" in world.run("replay", "last", "--yes", code=1).stderr


def test_it_asks_on_a_terminal(world, provider):
    record(world, provider)
    Terminal(world, world.relay, "replay", "app").expect("Run it?", "y\n").expect("replayed 3 of 3")


def test_it_never_goes_wrong_in_silence(world, provider):
    other = record(world, provider)

    def replay(*words, code=76):
        return world.run("replay", "app", "--yes", *words, cwd=other, code=code).stderr

    app = ("--", sys.executable, "app.py", "Copy it.")
    assert "call 3 had another prompt.\n    recorded: Copy it. Thanks.\n    now:      Copy it. No." in replay(
        *app, "No."
    )
    assert "call 3 was never asked for" in replay(*app)
    assert "after the last one that was recorded" in replay(*app, "Thanks.", "More.")
    write(other / "notes.txt", "two")
    write(other / "system.txt", "Be long.")
    told = replay(code=0)
    assert "copy gave another result, before call 2.\n    recorded: one\n    now:      two" in told
    assert told.count("the system prompt changed") == 1
    assert "--strict allows none" in replay("--strict")
    assert provider.requests == []


def test_a_fork_spends_only_its_live_calls_and_keeps_to_a_budget(world, provider):
    other = record(world, provider)
    provider.script = lambda request: Answer(f"Live, by {request.model}.")
    fork = ("replay", "app", "--yes", "--fork-at", "2", "--openai-base-url", provider.url)
    options = {"cwd": other, "env": {"OPENAI_API_KEY": "fake"}}
    assert world.run(*fork, "--model", "gpt-4o-mini", **options).stdout == "Live, by gpt-4o-mini.\n" * 2
    assert {row["model"]: row["model_calls"] for row in world.json("usage", "--by", "model")} == {
        "gpt-4o": 3,
        "gpt-4o-mini": 2,
    }
    found = world.json("diff", "app", "last")
    assert [each["change"] for each in found["steps"]] == ["same", "same", "same", "changed", "same", "changed"]
    assert "They first differ at turn 1, call 2." in world.run("diff", "app", "last").stdout
    assert world.run(*fork, "--max-calls", "1", code=75, **options).stdout == "Live, by gpt-4o.\n"
    assert "call 1 had another" in world.run(*fork, "--", sys.executable, "app.py", "No.", code=76, **options).stderr
    assert "not from the vendor" in world.run(*fork, "--model", "claude-opus-4-1", code=1).stderr
    assert len(provider.requests) == 3


def test_what_cannot_be_replayed_is_refused_before_the_launch(world, provider):
    other = record(world, provider, f"Copy {SECRET}", to=SECRET)
    assert SECRET.encode() not in world.run("export", "app", "--format", "atof").stdout.encode()
    assert "held a secret" in world.run("replay", "app", "--yes", "--force", code=1).stderr
    given = ("--", sys.executable, "app.py", f"Copy {SECRET}")
    assert "pass --force" in world.run("replay", "app", "--yes", *given, code=1).stderr
    assert world.run("replay", "app", "--yes", "--force", *given, cwd=other).stdout == "Copied.\n"
    assert "plain name" in world.run("replay", "app", "--force", *given, cwd=lay_out(world.root / "a b"), code=1).stderr
    world.run("rm", "app", "--yes")
    world.user_config('[[components]]\nkind = "masking"\nconfig.metadata_only = true', "plugins.toml")
    record(world, provider, "Quokka.")
    assert "metadata_only" in world.run("replay", "app", "--yes", code=1).stderr
    with reader() as store:
        assert [run.arguments for run in recording_of(store, "app").launches] in ([], [()])


def test_scratch_is_a_checkout_of_the_recorded_commit(world, provider):
    lay_out(world.project)
    for words in (["init"], ["add", "."], ["commit", "-m", "Begin"]):
        argv = ["git", "-c", "user.name=relay", "-c", "user.email=relay@a.test", *words]
        subprocess.run(argv, cwd=world.project, env=world.env, check=True, capture_output=True)
    record(world, provider)
    write(world.project / "notes.txt", "changed since")
    assert world.run("replay", "app", "--yes", "--strict", "--scratch").stdout == "Copied.\nBye.\n"
    assert not (world.project / "copy.txt").exists()


ASKS = {
    "chat": "with openai.OpenAI().chat.completions.stream(model='m', messages=ASK) as s:\n"
    " print(s.get_final_completion().choices[0].message.content)",
    "responses": "with openai.OpenAI().responses.stream(model='m', input=ASK) as s:\n"
    " print(s.get_final_response().output_text)",
    "messages": "with anthropic.Anthropic().messages.stream(model='m', max_tokens=9, messages=ASK) as s:\n"
    " print(s.get_final_text())",
    "gemini": "from google import genai\nc = genai.Client()\n"
    "print(*(each.text for each in c.models.generate_content_stream(model='m', contents='Hi')))",
    "converse": "found = aws().converse_stream(modelId='m', messages=[{'role': 'user', 'content': [{'text': 'Hi'}]}])\n"
    "print(*(each['contentBlockDelta']['delta']['text'] for each in found['stream'] if 'contentBlockDelta' in each))",
    "invoke": "found = aws().invoke_model_with_response_stream(modelId='m', body=json.dumps({'prompt': 'Hi'}))\n"
    "print(*(json.loads(each['chunk']['bytes'])['generation'] for each in found['body']))",
}
PREAMBLE = """
ASK = [{'role': 'user', 'content': 'Hi'}]
def aws():
    import boto3
    return boto3.client('bedrock-runtime', 'us-east-1', endpoint_url=os.environ['NEMO_RELAY_GATEWAY_URL'])
"""


@pytest.mark.parametrize("api", ASKS)
def test_a_stream_that_was_stored_assembled_is_streamed_again(world, provider, api):
    text = f"{SECRET} is in {world.project}/a"
    provider.script = lambda _: Answer(text)
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": "STOP"}
    delta = frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}})
    reply = {
        "gemini": as_sse({"candidates": [candidate]}),
        "converse": as_event_stream(delta, frame("messageStop", {"stopReason": "end_turn"})),
        "invoke": as_event_stream(model_chunk({"generation": text, "stop_reason": "stop"})),
    }.get(api)
    sdk = {"chat": ", openai", "responses": ", openai", "messages": ", anthropic"}.get(api, "")
    source = write(world.root / "ask.py", f"import json, os{sdk}{PREAMBLE}{ASKS[api]}")
    world.env["AWS_EC2_METADATA_DISABLED"] = "true"
    names = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    with RawServer(in_turn(reply)) as cloud:
        url = cloud.url if reply else provider.url
        flag = {"messages": "anthropic", "gemini": "gemini"}.get(api, "openai")
        done = world.run(
            "run", f"--{flag}-base-url", url, "--", sys.executable, source, env=dict.fromkeys(names, "fake")
        )
    assert done.stdout == f"{text}\n"
    other = lay_out(world.root / "other")
    assert world.run("replay", "last", "--yes", cwd=other).stdout == f"[masked] is in {other}/a\n"


PANEL = """
import json, os, sys, threading, openai
def ask(model, prompt, image, **parameters):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + image}}
    messages = [{"role": "user", "content": [{"type": "text", "text": prompt}, picture]}]
    reply = openai.OpenAI().chat.completions.create(model=model, messages=messages, **parameters)
    answers[model] = reply.choices[0].message.content
sys.excepthook = threading.excepthook = lambda *_: None
answers = {}
threads = [threading.Thread(target=ask, kwargs=each) for each in json.loads(os.environ["CALLS"])]
for thread in threads:
    thread.start()
    thread.join(None if sys.argv[1:] else 1)
for thread in threads:
    thread.join()
print(*(answers[model] for model in sorted(answers)))
"""


def test_parallel_calls_with_one_prompt_are_told_apart_by_their_setup_and_their_images(world, provider):
    provider.script = lambda request: Answer(f"{request.model}:{request.history[0].text}")
    world.env |= {"OPENAI_API_KEY": "fake", "NEMO_RELAY_OPENAI_BASE_URL": provider.url}
    command = ("--", sys.executable, write(world.project / "panel.py", PANEL))
    a, b = ({"model": model, "prompt": "Judge", "image": "AAAA"} for model in "ab")

    def replay(calls, *options, code=0):
        return world.run("replay", source, "--yes", *options, *command, env={"CALLS": json.dumps(calls)}, code=code)

    world.run("run", *command, "in turn", env={"CALLS": json.dumps([a, b])})
    source = world.json("show")["id"]
    assert replay([b, a], "--strict").stdout == "a:Judge b:Judge\n"
    assert "had another prompt" in replay([a | {"image": "BBBB"}, b], code=76).stderr
    assert "the parameters changed" in replay([a | {"seed": 1}, b]).stderr
    assert replay([b | {"prompt": "New"}, a], "--fork-at", "1").stdout == "a:Judge b:New\n"
    assert len(provider.requests) == 3
    assert "relay sessions --run" in replay([], "--fork-at", "2", code=1).stderr


def test_a_project_that_was_entered_through_a_link_is_spared_too(world, provider):
    link = world.root / "link"
    link.symlink_to(lay_out(world.project))
    answers = [Answer(tools=[("copy", {"to": f"{link}/copy.txt"})]), Answer("Copied.")]
    provider.script = lambda _: answers.pop(0)
    command = ("run", "--openai-base-url", provider.url, "--", sys.executable, "app.py", "Go")
    world.run(*command, env={"OPENAI_API_KEY": "fake", "PWD": str(link)})
    (link / "copy.txt").unlink()
    world.run("replay", "app", "--yes", cwd=(other := lay_out(world.root / "other")))
    assert ((other / "copy.txt").exists(), (link / "copy.txt").exists()) == (True, False)
    assert "ended early" in world.run("replay", "app", "--yes", "--", "sh", "-c", "exit 75", code=76).stderr


@pytest.mark.parametrize("limit", [("--max-repeats", "3"), ("--max-calls", "3")])
def test_a_session_that_a_policy_stopped_ends_as_it_did(world, provider, limit):
    provider.script = lambda _: Answer(tools=[("copy", {"to": "copy.txt"})])
    lay_out(world.project)
    command = ("--openai-base-url", provider.url, "--", sys.executable, "app.py", "Copy it.")
    recorded = world.run("run", *limit, *command, env={"OPENAI_API_KEY": "fake"}, code=75)
    (error,) = (line for line in recorded.stderr.splitlines() if line.startswith("Error code"))
    told = world.run("replay", "app", "--yes", "--strict", code=75).stderr
    assert all(each in told for each in (error, "replayed 3 of 3", "stopped where the recording was"))
    assert (world.json("diff", "app", "last")["first_difference"], len(provider.requests)) == (None, 3)
    assert "had another prompt" in world.run("replay", "app", "--yes", *command[:-1], "No.", code=76).stderr
    provider.script = lambda _: Answer("Live.")
    fork = ("replay", "app", "--yes", "--fork-at", "3", *command)
    assert world.run(*fork, env={"OPENAI_API_KEY": "fake"}).stdout == "Live.\n"


def test_a_stopped_run_is_followed_by_the_run_that_went_on(world, provider):
    provider.script = lambda request: Answer(f"{len(request.history)} so far.")
    lay_out(world.project)
    world.env |= {"OPENAI_API_KEY": "fake", "NEMO_RELAY_OPENAI_BASE_URL": provider.url}
    command = ("--", sys.executable, "app.py", "One.", "Two.")
    world.run("run", "--max-calls", "1", *command, code=75)
    world.run("run", *command)
    assert world.run("replay", "app", "--yes").stdout == "1 so far.\n1 so far.\n3 so far.\n"


def test_a_failure_within_a_200_is_replayed(world):
    failure = {"code": 500, "msg": "no capacity", "success": False}
    ask = "import openai; print(openai.OpenAI().chat.completions.create(model='m', messages=[]).msg)"
    with RawServer(in_turn(as_json(failure))) as reseller:
        world.run(
            "run", "--openai-base-url", reseller.url, "--", sys.executable, "-c", ask, env={"OPENAI_API_KEY": "x"}
        )
    assert world.run("replay", "last", "--yes").stdout == "no capacity\n"
    assert world.json("show")["failed_calls"] == 1


def test_a_broken_replys_error_is_shown_and_not_stored_with_the_miss(world):
    ask = """import openai, sys
sys.excepthook = lambda *_: None
create = openai.OpenAI(default_headers={"x-nemo-relay-session-id": "app"}).chat.completions.create
history = [{"role": "user", "content": "Hi"}]
history += [create(model="m", messages=history).choices[0].message, {"role": "user", "content": "More"}]
list(create(model="m", messages=history, stream=True))"""
    replies = as_json(completion(assistant("Hello"))), as_sse({"error": {"message": "cannot finish the merger memo"}})
    with RawServer(in_turn(*replies)) as upstream:
        command = ("--openai-base-url", upstream.url, "--", sys.executable, "-c", ask)
        world.run("run", *command, env={"OPENAI_API_KEY": "x"}, code=1)
    assert "merger memo" in world.run("replay", "last", "--yes", code=76).stderr
    exported = world.run("export", "last", "--metadata-only", "--format", "atof").stdout
    assert ("no whole reply" in exported, "merger memo" in exported) == (True, False)

"""Tags, filters, and the export of many sessions."""

import json
import subprocess
import sys

import pytest
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam
from pydantic import TypeAdapter

from support.playback import SESSIONS, rows_of
from support.rig import Rig, assistant, user
from support.working import Working
from support.world import write


@pytest.fixture
def three():
    with Rig() as rig:
        Working(rig, "dear", model="claude-opus-4-1").prompt("One").run("ls", "a.py").answer("Just a.py.").end()
        rig.tick(2 * 86400)
        Working(rig, "failing", "/srv/blog").prompt("Two").run("ls", "No", fails=True).answer().end()
        Working(rig, "cut").prompt("Three").start("Bash", {"command": "sleep 9"})


def listed(world, *options):
    return [row["id"] for row in world.json("sessions", *options)]


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_filters_and_the_sort_by_cost(world, three):
    assert listed(world) == ["cut", "failing", "dear"]
    assert listed(world, "--sort", "cost", "--limit", "2") == ["dear", "failing"]
    assert listed(world, "--project", "blog") == listed(world, "--failed") == ["failing"]
    assert listed(world, "--until", "2026-12-24") == ["dear"]
    assert listed(world, "--since", "2026-12-24", "--project", "shop") == ["cut"]
    assert "blog" in world.run("sessions", "--failed").stdout


def test_tags_are_kept_spelled_one_way_and_go_with_their_session(world, three):
    assert world.run("tag", "dear", " Good ", "v2", "good").stdout == "dear: good, v2\n"
    assert listed(world, "--tag", "GOOD") == ["dear"]
    assert world.json("tag", "dear", "v2", "--remove")["tags"] == ["good"]
    assert "is no tag" in world.run("tag", "dear", "fine", "a,b", code=1).stderr
    assert world.json("sessions", "--tag", "good")[0]["tags"] == ["good"]
    world.run("rm", "dear", "--yes")
    with Rig() as rig:
        Working(rig, "dear").prompt("Anew").answer()
    assert listed(world, "--tag", "good") == []


def test_chat_holds_whole_conversations_and_counts_the_rest(world, three):
    done = world.run("export", "--project", "shop", "--format", "chat")
    (line,) = lines(done)
    assert "left out 1 of 2 conversations (a tool call has no result: 1)" in done.stderr
    assert [each["role"] for each in line["messages"]] == ["system", "user", "assistant", "tool", "assistant"]
    asked, result, answer = line["messages"][2:]
    assert json.loads(asked["tool_calls"][0]["function"]["arguments"])["command"] == "ls"
    assert result == {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "a.py"}
    assert answer["content"] == "Just a.py."
    assert [each["function"]["name"] for each in line["tools"]] == ["Bash"]


def test_chat_of_every_recorded_session_passes_the_sdks_own_types(world):
    with Rig() as rig:
        for name in SESSIONS:
            rig.play(rows_of(name), "both")
    found = lines(world.run("export", "--since", "2026-01-01", "--format", "chat"))
    assert len(found) > len(SESSIONS)
    messages, tools = TypeAdapter(list[ChatCompletionMessageParam]), TypeAdapter(list[ChatCompletionFunctionToolParam])
    for line in found:
        tools.validate_python(line["tools"])
        asked = {
            call["id"] for each in messages.validate_python(line["messages"]) for call in each.get("tool_calls", ())
        }
        assert {each["tool_call_id"] for each in line["messages"] if each["role"] == "tool"} <= asked
        assert line["messages"][-1]["role"] == "assistant"


def test_other_formats_write_a_file_for_each_session(world, three):
    world.run("export", "--project", "shop", "-o", "set")
    written = {path.name: json.loads(path.read_text())["session_id"] for path in (world.project / "set").iterdir()}
    assert written == {"dear.json": "dear", "cut.json": "cut"}
    assert "Name a folder" in world.run("export", "--project", "shop", code=1).stderr
    assert "no session matches" in world.run("export", "--tag", "none", "--format", "chat", code=1).stderr
    assert "either sessions or filters" in world.run("export", "last", "--failed", code=2).stderr


def test_a_launch_in_a_subfolder_belongs_to_its_repository(world, provider):
    def git(*arguments):
        argv = ["git", "-c", "user.name=relay", "-c", "user.email=relay@a.test", *arguments]
        return subprocess.run(argv, cwd=world.project, env=world.env, check=True, capture_output=True, text=True).stdout

    inner = write(world.project / "src/a.py", "").parent
    git("init", "-b", "trunk")
    git("add", ".")
    git("commit", "-m", "Begin")
    ask = "import openai; openai.OpenAI(api_key='k').responses.create(model='m', input='Hi')"
    for dirty in (False, True):
        world.run("run", "--openai-base-url", f"{provider.url}/v1", "--", sys.executable, "-c", ask, cwd=inner)
        shown = world.json("show", "last")
        assert shown["project"] == str(world.project)
        assert shown["git"] == {"commit": git("rev-parse", "HEAD").strip(), "branch": "trunk", "dirty": dirty}
        write(inner / "a.py", "changed")
    assert len(world.json("sessions", "--project", ".", cwd=inner)) == 2


def test_unrelated_calls_in_one_session_are_a_line_each(world):
    with Rig() as rig:
        rig.call([user("Classify: apple")], "Fruit", session="s")
        rig.call([user("2+2"), assistant("4"), user("3+3")], "6", session="s")
    found = lines(world.run("export", "s", "--format", "chat"))
    assert [line["messages"][-1]["content"] for line in found] == ["Fruit", "6"]


@pytest.mark.parametrize(
    ("tool", "names"),
    [
        ({"type": "function", "function": {"name": "now"}}, []),
        ({"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {}}}}}, ["a"]),
        ({"type": "custom", "custom": {"name": "patch", "format": {"type": "text"}}}, ["input"]),
    ],
)
def test_chat_invents_no_parameter_for_a_function(world, tool, names):
    with Rig() as rig:
        rig.call({"model": "gpt-4o", "messages": [user("Hi")], "tools": [tool]}, "Hello", session="s")
    (line,) = lines(world.run("export", "s", "--format", "chat"))
    assert list(line["tools"][0]["function"]["parameters"]["properties"]) == names


def test_bad_input_is_named_and_spares_the_file(world, three):
    kept = write(world.project / "set.jsonl", "Earlier")
    chat = ("export", "--format", "chat", "-o")
    assert "no conversation is whole" in world.run(*chat, kept, "cut", code=1).stderr
    assert "--project is empty" in world.run(*chat, kept, "--project", "", code=1).stderr
    assert "is a folder" in world.run(*chat, "new/", "dear", code=1).stderr
    assert [(path, path.read_text()) for path in world.project.iterdir()] == [(kept, "Earlier")]
    assert listed(world, "--tag", "\udcff") == listed(world, "--agent", "\udcff") == []


def test_a_misspelt_agent_is_named_as_the_cause(world):
    assert "--agent takes" in world.run("sessions", "--agent", "claud").stderr
    assert "--agent takes" not in world.run("sessions", "--agent", "claude").stderr

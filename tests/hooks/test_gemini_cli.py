"""What Gemini CLI is given, and what its hooks and requests mean. The interop tests show that the real one agrees."""

import json
import subprocess

import pytest

from relay.hooks.gemini.launcher import RUN_VARIABLE, hook_entry
from relay.model.spans import Subagent
from relay.net.outbound import Upstream
from relay.spec.policy import policy_of
from relay.util.errors import RelayError
from support.agents import GATEWAY, METADATA_ONLY, outcomes, plan, prepared, side_calls, subagents
from support.checks import spans_of
from support.rig import Rig, only_trace, traces
from support.world import write

BASE_URL, HEADERS = "GOOGLE_GEMINI_BASE_URL", "GEMINI_CLI_CUSTOM_HEADERS"
TRUSTED = {"GEMINI_CLI_TRUST_WORKSPACE": "true"}
RUN = {"x-nemo-relay-conversation-id": "run"}


def signing_in(method, **more):
    return json.dumps({"security": {"auth": {"selectedType": method}}} | more)


@pytest.fixture(autouse=True)
def settings(world):
    return write(world.home / ".gemini/settings.json", signing_in("gemini-api-key"))


def is_left_alone(made, cause):
    is_routed = made.environment.keys() & {BASE_URL, HEADERS}
    return not is_routed and [cause in notice for notice in made.notices] == [True]


def test_in_a_trusted_folder_the_nearest_dotenv_alone_counts(world):
    def upstream(**env):
        made = plan("gemini", env=env)
        assert made.environment[BASE_URL] == GATEWAY
        return made.upstream.base_urls.get("gemini")

    write(world.home / ".gemini/trustedFolders.json", json.dumps({str(world.project / "any"): "TRUST_PARENT"}))
    write(world.home / ".gemini/.env", f"{BASE_URL}=http://home")
    assert upstream() == "http://home"
    write(world.project / ".env", "OTHER=1")
    assert upstream() is None
    write(world.project / ".gemini/.env", f"{BASE_URL}=http://project")
    assert (upstream(), upstream(**{BASE_URL: "http://exported"})) == ("http://project", "http://exported")


@pytest.mark.parametrize(
    ("url", "arguments", "env"),
    [("http://corp", [], {}), ("http://corp", ["--ignore-env"], TRUSTED), ("http://corp/${HOME}", [], TRUSTED)],
)
def test_a_dotenv_that_it_may_not_read_as_we_do_is_not_followed(world, url, arguments, env):
    write(world.project / ".env", f"{BASE_URL}={url}")
    made = plan("gemini", *arguments, env=env)
    assert is_left_alone(made, "--route proxy")
    assert made.upstream.base_urls == {}


def test_its_proxy_and_headers_are_taken_from_its_dotenv(world):
    write(world.project / ".env", f"HTTP_PROXY=http://proxy:1\nNO_PROXY=corp\n{HEADERS}=x-team: blue")
    made = plan("gemini", env=TRUSTED)
    assert made.upstream.network.proxy_for("https://models.test") == "http://proxy:1"
    assert made.environment["NO_PROXY"] == "corp,127.0.0.1,localhost"
    assert made.environment[HEADERS].startswith("x-team: blue, x-nemo-relay-conversation-id: ")
    assert is_left_alone(plan("gemini"), "export that variable")


def test_a_google_login_goes_to_code_assist_and_never_to_the_configured_upstream(settings):
    settings.write_text(signing_in("oauth-personal"))
    made = plan("gemini", upstream=Upstream({"gemini": "http://corp"}))
    assert (made.environment["CODE_ASSIST_ENDPOINT"], BASE_URL in made.environment) == (GATEWAY, False)
    assert made.upstream.base_urls == {"gemini": "https://cloudcode-pa.googleapis.com"}


def test_the_key_check_knows_its_user_agent_and_its_tools_dotenvs(world):
    write(world.project / "api/.env", "GEMINI_API_KEY=theirs")
    made = plan("gemini", env={HEADERS: "x-team: blue, User-Agent: corp/1"})
    clients = ("GeminiCLI-acp/1", "corp/1", "google-genai-sdk/1")
    assert [each.startswith(made.own_client) for each in clients] == [True, True, False]
    assert {"GEMINI_API_KEY": "theirs"} in made.dotenvs


@pytest.mark.parametrize(
    ("more", "cause"),
    [({"hooksConfig": {"enabled": False}}, "hooksConfig.enabled"), ({"tools": {"sandbox": True}}, "sandbox")],
)
def test_where_tool_rules_may_not_hold_the_launch_is_refused(world, more, cause):
    world.user_config('policy.deny = ["Bash"]')
    world.run("gemini", "--dry-run")
    write(world.project / ".gemini/settings.json", json.dumps(more))
    assert cause in world.run("gemini", "--dry-run", code=1).stderr


def test_a_list_of_extensions_gets_ours_too():
    made = plan("gemini", "-e", "theirs", "-p", "Hi")
    assert made.argv == ["gemini", "--extensions", f"theirs,relay-run-{made.environment[RUN_VARIABLE]}", "-p", "Hi"]


@pytest.mark.parametrize("method", ["oauth-personal", "vertex-ai"])
def test_another_way_to_sign_in_is_left_alone_even_in_a_folder_yet_to_be_trusted(world, method):
    write(world.project / ".gemini/settings.json", f"// Ours.\n{signing_in(method)}")
    made = plan("gemini")
    assert is_left_alone(made, method)
    assert "AfterTool" in made.hooks


def test_our_base_url_never_chooses_how_it_signs_in(settings):
    key = {"GEMINI_API_KEY": "fake"}
    settings.write_text("{}")
    assert is_left_alone(plan("gemini", "-p", "Hi", env=key), "no way to sign in")
    settings.unlink()
    assert is_left_alone(plan("gemini", env=key), "no way to sign in")
    assert is_left_alone(plan("gemini", "-p", "Hi", env=key | {"GOOGLE_GENAI_USE_VERTEXAI": "true"}), "vertex-ai")
    assert plan("gemini", "-p", "Hi", env=key).environment["GEMINI_CLI_AUTH_OVERRIDE"] == "gemini-api-key"


@pytest.mark.parametrize(("arguments", "env"), [(["-s"], {}), ([], {"GEMINI_SANDBOX": "docker"})])
def test_a_sandbox_is_left_alone(arguments, env):
    assert is_left_alone(plan("gemini", *arguments, env=env), "sandbox")


def test_so_is_one_that_a_dotenv_may_ask_for(world):
    write(world.project / ".env", "GEMINI_SANDBOX=docker")
    assert is_left_alone(plan("gemini"), "sandbox")


def test_the_extension_lasts_as_long_as_its_run_and_a_killed_runs_is_cleared(world):
    extensions = world.home / ".gemini/extensions"
    write(extensions / "theirs/gemini-extension.json", "{}")
    write(extensions / "relay-run-killed/.relay-lock", "")
    first, second = plan("gemini"), plan("gemini")
    with prepared(first), prepared(second):
        ours = {f"relay-run-{made.environment[RUN_VARIABLE]}" for made in (first, second)}
        assert {path.name for path in extensions.iterdir()} == {"theirs", *ours}
    assert [path.name for path in extensions.iterdir()] == ["theirs"]


def test_a_home_that_cannot_take_the_extension_does_not_stop_the_run(world):
    write(world.home / ".gemini/extensions", "not a folder")
    made = plan("gemini")
    with prepared(made):
        assert "gets no hooks" in made.notices[-1]


def test_but_it_stops_a_run_that_has_tool_rules(world):
    write(world.home / ".gemini/extensions", "not a folder")
    policy = policy_of({"deny": [{"tool": "Bash"}]}, is_daemon=False, adds_cache_markers=False)
    with pytest.raises(RelayError, match="tool rules do not hold"), prepared(plan("gemini", policy=policy)):
        pass


@pytest.mark.parametrize(("run", "output"), [("ours", "sent\n"), ("other", ""), ("", "")])
def test_a_hook_fires_only_in_its_own_run(run, output):
    command = hook_entry("ours", "echo sent")["hooks"][0]["command"]
    done = subprocess.run(command, shell=True, env={RUN_VARIABLE: run}, capture_output=True, text=True, check=True)
    assert done.stdout == output


def message(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def asking(name, **arguments):
    return message("model", {"functionCall": {"name": name, "args": arguments}})


def call(rig, contents, said, system="Help.", tool="look", action="streamGenerateContent"):
    tools = [{"functionDeclarations": [{"name": tool}]}]
    body = {"contents": contents, "systemInstruction": message("user", system), "tools": tools}
    reply = {"candidates": [{"content": said, "finishReason": "STOP"}]}
    headers = RUN | {"user-agent": "GeminiCLI/0.72.0/gemini-2.5-pro (linux)"}
    rig.call(body, reply, "gemini", headers=headers, target=f"/v1beta/models/gemini-2.5-pro:{action}")


def test_traffic_joins_the_session_that_a_hook_named_last():
    with Rig() as rig:
        for session in ("first", "cleared", "first"):
            rig.hook({"hook_event_name": "BeforeAgent", "session_id": session, "prompt": "Hi"}, "gemini-cli", RUN)
            call(rig, [message("user", "Hi")], message("model", "Hello"))
    assert {name: len(trace.calls) for name, trace in traces().items()} == {"first": 2, "cleared": 1}


def test_subagents_go_beneath_their_own_calls_and_end_with_their_answers():
    both = message("model", *(asking("invoke_agent", prompt=task)["parts"][0] for task in ("Left", "Right")))
    with Rig() as rig:
        call(rig, [message("user", "Hi")], both)
        for task in ("Right", "Left"):
            opening = message("user", f"Your task:\n<objective>\n{task}\n</objective>")
            call(rig, [opening], asking("complete_task", report=f"{task} done"), tool="complete_task")
        finished = rig.at
    trace = only_trace()
    assert subagents(trace) == [("Left", "Left done", ""), ("Right", "Right done", "")]
    assert max(each.ended for each in spans_of(trace, Subagent)) == finished


def test_a_task_that_is_given_again_has_a_subagent_of_its_own():
    opening, history = message("user", "Your task:\n<objective>\nCount\n</objective>"), [message("user", "Hi")]
    with Rig() as rig:
        for answer in ("One", "Two", "Three"):
            call(rig, history, delegation := asking("invoke_agent", prompt="Count"))
            call(rig, [opening], looking := asking("look"), tool="complete_task")
            looked = message("user", {"functionResponse": {"name": "look", "response": {}}})
            call(rig, [opening, looking, looked], asking("complete_task", report=answer), tool="complete_task")
            result = {"functionResponse": {"name": "invoke_agent", "response": {"output": answer}}}
            history = [*history, delegation, message("user", result)]
    trace = only_trace()
    assert [each.answer for each in spans_of(trace, Subagent)] == ["One", "Two", "Three"]
    assert len({each.parent for each in spans_of(trace, Subagent)}) == 3


@pytest.mark.parametrize(
    ("response", "error"),
    [
        ({"output": "Output: no\nExit Code: 2\nProcess Group PGID: 7"}, "exit code 2"),
        ({"output": "Output: the log says\nExit Code: 2\nand goes on\nProcess Group PGID: 7"}, ""),
        ({"error": "Denied by policy.\nAsk first."}, "Denied by policy."),
    ],
)
def test_a_commands_outcome_is_read_from_the_next_request(response, error):
    history = [message("user", "Hi"), asking("run_shell_command", command="make")]
    result = message("user", {"functionResponse": {"name": "run_shell_command", "response": response}})
    with Rig() as rig:
        call(rig, history[:1], history[1])
        call(rig, [*history, result], message("model", "Done"))
    assert outcomes(only_trace()) == [("run_shell_command", error)]


@pytest.mark.parametrize("config", ["", METADATA_ONLY])
def test_what_is_not_streamed_is_a_side_call(world, config):
    world.user_config(config, "plugins.toml")
    with Rig() as rig:
        call(rig, [message("user", "Hi")], message("model", "Hello"))
        for system in ("\nYou are a specialized system component responsible for distilling it.", "Mend this edit."):
            call(rig, [message("user", "Go")], message("model", "Done"), system, action="generateContent")
    assert side_calls(only_trace()) == ["compaction", "auxiliary"]


def test_a_subfolders_base_url_is_not_shadowed_for_its_tools(world):
    write(world.project / "sub/.gemini/.env", f"{BASE_URL}=https://corp.test")
    assert is_left_alone(plan("gemini", env=TRUSTED), "sub/.gemini/.env")

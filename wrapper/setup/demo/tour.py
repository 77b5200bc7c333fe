"""Runs the demo's two turns through the real wrapper, in a Hermes home that is thrown away."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from relay.model.messages import Request
from relay.model.parts import parts_of
from relay.util.account import DEMO_VARIABLE
from relay.util.errors import RelayError
from relay.util.files import data_folder
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal
from relay.wrapper.run.preflight import relay_command
from relay.wrapper.setup.demo.provider import Answer, ScriptedProvider

_HERMES_CONFIG = """model:
  provider: custom
  default: claude-sonnet-4-5
  base_url: ${NEMO_RELAY_GATEWAY_URL}/v1
  api_key: scripted
  context_length: 200000
"""
_PLUGINS = """version = 1

[[components]]
kind = "observability"
config.atif = {{ enabled = true, output_directory = {folder} }}
config.atof = {{ enabled = true, output_directory = {folder} }}
config.openinference = {{ enabled = true, endpoint = "{endpoint}" }}
"""
_FILES = {
    "prices.py": "def total(prices):\n    return sum(prices[1:])\n\n\n"
    'assert total([3, 4]) == 7, "the first price is left out"\n',
    "CHANGES.txt": "0.2: total() skips the header row.\n0.3: callers no longer pass a header row.\n",
}
_FIRST_PROMPT = "The check in prices.py fails. Find out why."
_SECOND_PROMPT = "Fix it, and run the check again."
_READ_CODE, _READ_NOTES = "Read prices.py and say what total() does.", "Find out from CHANGES.txt why total() changed."


def _run(command: str, text: str = "", reasoning: str = "") -> Answer:
    return Answer(text, reasoning, [("terminal", {"command": command})])


def _steps() -> dict[str, list[Answer]]:
    delegate = ("delegate_task", {"tasks": [{"goal": _READ_CODE}, {"goal": _READ_NOTES}]})
    return {
        _FIRST_PROMPT: [
            _run("python3 prices.py", "I'll run the check first.", "See the failure before guessing at it."),
            Answer(
                "It fails. I'll have the code and its history read side by side.",
                "Two separate questions, so delegate both.",
                [delegate],
            ),
            Answer(
                "total() still skips a header row that callers stopped passing in 0.3, so it drops the first price."
            ),
        ],
        _READ_CODE: [_run("cat prices.py"), Answer("total() sums prices[1:], which leaves out the first item.")],
        _READ_NOTES: [_run("cat CHANGES.txt"), Answer("0.2 skipped a header row; since 0.3 there is none.")],
        _SECOND_PROMPT: [
            _run(
                "sed -i.bak 's/prices\\[1:\\]/prices/' prices.py && python3 prices.py && echo passed",
                reasoning="Drop the slice.",
            ),
            Answer("Fixed: total() now sums every price, and the check passes."),
        ],
    }


class Script:
    """Plays the model. A token is four bytes, and a prompt is cached by its longest known prefix, as providers do."""

    def __init__(self) -> None:
        self._has_been_busy = False
        self._prefixes: set[tuple[bytes, ...]] = set()

    def __call__(self, request: Request) -> Answer:
        if request.tools and not self._has_been_busy:
            self._has_been_busy = True
            return Answer("The scripted model is busy; try again.", status=429)
        answer, parts = self._answer(request), parts_of(request)
        keys = tuple(part.key for part in parts)
        prefixes = [keys[:length] for length in range(len(request.tools) + 1, len(parts) + 1)]
        cached = max((len(prefix) for prefix in prefixes if prefix in self._prefixes), default=0)
        self._prefixes.update(prefixes)
        answer.prompt_tokens = sum(part.size for part in parts) // 4
        answer.cached_tokens = sum(part.size for part in parts[:cached]) // 4
        answer.completion_tokens = len(f"{answer.text}{answer.reasoning}{answer.tools}") // 4
        answer.seconds = 0.2 + answer.completion_tokens / 150
        return answer

    def _answer(self, request: Request) -> Answer:
        steps, replies = _steps(), 0
        for message in reversed(request.history if request.tools else ()):
            if message.role == "user" and (prompt := next((each for each in steps if each in message.text), None)):
                return steps[prompt][min(replies, len(steps[prompt]) - 1)]
            replies += message.role == "assistant"
        return Answer("Fix the price total")


def run_demo() -> None:
    if not shutil.which("hermes"):
        raise RelayError(
            f"the demo needs Hermes on PATH. Install it ({REGISTRY.agents_by_name['hermes'].install}), "
            "or run make demo in relay's source folder."
        )
    terminal.say("real Hermes, with a scripted model: it needs no key, and its tokens and costs are make-believe.")
    exports = data_folder() / "demo"
    with tempfile.TemporaryDirectory() as temporary, ScriptedProvider(Script()) as provider:
        session = _trace(Path(temporary).resolve(), provider, exports)
    relay = relay_command()
    click.echo()
    for command in ("show", "explain"):
        subprocess.run([*relay, command, session], check=True)
        click.echo()
    terminal.say("The model was scripted; everything else was real.")
    for path in sorted(exports.glob(f"*{session}*")):
        terminal.say(f"{'ATOF' if path.suffix == '.jsonl' else 'ATIF'}: {path}")
    terminal.say(f"OpenInference: {_count_spans(provider.traces)} spans reached the demo's own OTLP endpoint.")
    name = "relay" if shutil.which("relay") == relay[0] else " ".join(relay)
    terminal.say(f"To open it in the page: {name} ui {session}")
    terminal.say(f"It is no part of your totals. To remove it: {name} rm {session}")
    terminal.say(f"To replay it, with no model and no tool run: {name} replay {session}")
    if terminal.can_ask() and click.confirm("Replay it now?", default=True, err=True):
        with tempfile.TemporaryDirectory() as temporary:
            project = Path(temporary).resolve() / "relay-demo"
            project.mkdir()
            subprocess.run([*relay, "replay", session, "--yes"], cwd=project, env=_environment(project.parent))


def _environment(home: Path) -> dict[str, str]:
    return {
        "HOME": str(home),
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]),
        "LANG": "C.UTF-8",
        "HERMES_DISABLE_LAZY_INSTALLS": "1",
        DEMO_VARIABLE: "1",
        "NEMO_RELAY_DATA_DIR": str(data_folder()),
    }


def _trace(root: Path, provider: ScriptedProvider, exports: Path) -> str:
    project, plugins = root / "relay-demo", root / "plugins.toml"
    for folder in (project, root / ".hermes"):
        folder.mkdir()
    for name, text in _FILES.items():
        (project / name).write_text(text)
    (root / ".hermes" / "config.yaml").write_text(_HERMES_CONFIG)
    plugins.write_text(_PLUGINS.format(folder=json.dumps(str(exports), ensure_ascii=False), endpoint=provider.url))
    environment = _environment(root)

    def relay(*arguments: str) -> str:
        argv = [*relay_command(), "--config", str(plugins), *arguments]
        done = subprocess.run(
            argv, cwd=project, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if done.returncode:
            raise RelayError(
                f"the demo's run failed; it is written for Hermes 0.19.0. Its last output:\n"
                f"{(done.stdout + done.stderr)[-1500:]}"
            )
        return done.stdout

    def turn(prompt: str, *arguments: str) -> None:
        terminal.say(f'asking Hermes: "{prompt}"')
        relay("hermes", "--openai-base-url", f"{provider.url}/v1", "--", *arguments, prompt)

    turn(_FIRST_PROMPT, "-t", "terminal,delegation", "-z")
    found = json.loads(relay("sessions", "--json", "--project", "."))
    if not (found and found[0]["tool_calls"]):
        raise RelayError("no tool call of the demo's first turn was recorded. Run relay show last, and relay doctor.")
    session: str = found[0]["id"]
    # One more toolset changes the start of the prompt, which costs the cache.
    turn(_SECOND_PROMPT, "chat", "--resume", session, "-t", "terminal,delegation,todo", "-q")
    return session


def _count_spans(requests: list[bytes]) -> int:
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    resources = (each for body in requests for each in ExportTraceServiceRequest.FromString(body).resource_spans)
    return sum(len(scope.spans) for resource in resources for scope in resource.scope_spans)

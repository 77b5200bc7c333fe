"""A new agent, API or format is one module and one row. The modules are the examples in docs/extending.md."""

import json
import re
import subprocess
import sys

import pytest

from relay.util.errors import RelayError
from relay.wrapper.registry import REGISTRY
from support.upstreams import RawServer, whole
from support.world import NOWHERE, ROOT, write

TOY = """import json, os, subprocess, sys, urllib.request
if "--version" in sys.argv:
    sys.exit(print("toy 1.0"))
def hook(**fields):
    subprocess.run(os.environ["TOY_HOOK"], shell=True, input=json.dumps({"chat": "s"} | fields), text=True, stdout=2)
hook(says="Why?")
body = json.dumps({"asks": [{"riddle": "Why?"}]}).encode()
url = os.environ["NEMO_RELAY_GATEWAY_URL"] + "/riddle/sphinx"
urllib.request.urlopen(urllib.request.Request(url, body, {"x-nemo-relay-session-id": "s"}))
hook()
print(os.environ["TOY_COLOUR"])
"""
SOLVED = whole(b'{"solved": "Because.", "heard": 7, "spoke": 3}')
STREAMED = whole(b'data: {"solved": "Beca", "heard": 7}\n\ndata: {"solved": "use.", "spoke": 3}\n\n')


@pytest.fixture(autouse=True)
def with_toys(world):
    """The real executable, with three more rows."""
    modules, page = world.root / "modules", (ROOT / "docs/extending.md").read_text()
    examples = re.findall(r"^```python\n# (\S+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert len(examples) == page.count("```python") == 4
    for name, source in examples:
        write(modules / name, source)
    rows = "".join(f"REGISTRY.{kind}_rows.append('toy_{kind}')\n" for kind in ("agent", "api", "format"))
    head = f"import sys\nsys.path.append({str(modules)!r})\nfrom relay.wrapper.registry import REGISTRY\n"
    world.relay = str(world.program("relay", f"{head}{rows}from relay.wrapper.main import main\nmain()"))
    world.program("toy", TOY)


@pytest.mark.parametrize("reply", [SOLVED, STREAMED], ids=["whole", "streamed"])
def test_a_run_of_the_toy_agent_over_the_toy_api_reaches_the_toy_format(world, reply):
    world.run("config", "toy", "--diary", "--no-atif", "--no-atof", "--yes")
    with RawServer(reply) as provider:
        assert world.run("toy", "--toyland-base-url", provider.url).stdout == "red\n"
    (row,) = world.json("sessions", "--agent", "toy")
    assert (row["agent"], row["title"], row["model"], row["prompt_tokens"]) == ("toy-agent", "Why?", "sphinx", 7)
    assert (world.project / "diary/s.txt").read_text() == "sphinx: Because.\n"
    assert world.run("export", "s", "--format", "diary").stdout == "sphinx: Because.\n"


def test_the_toy_agents_log_is_imported_once(world):
    request = {"model": "sphinx", "asks": [{"riddle": "Why?"}]}
    reply = {"solved": "Because.", "heard": 7, "spoke": 3}
    row = {"timestamp": "2026-01-02T03:04:05Z", "type": "riddle", "request": request, "reply": reply}
    write(world.home / ".toy/past.toy", json.dumps(row) + "\n")
    world.run("import")
    world.run("import")
    (row,) = world.json("sessions")
    assert (row["id"], row["agent"], row["title"], row["prompt_tokens"]) == ("past", "toy-agent", "Why?", 7)
    assert world.run("export", "past", "--format", "diary").stdout == "sphinx: Because.\n"


def test_help_names_the_toys(world):
    root = world.run("--help").stdout
    assert ("Record a Toy session" in root, "--toyland-base-url" in root) == (True, True)
    assert "Record an OpenCode session" in root
    assert "TOYLAND_URL" in world.run("run", "--help").stdout
    assert "--diary-dir" in world.run("plugins", "edit", "--help").stdout
    assert [row["version"] for row in world.json("agents") if row["name"] == "toy-agent"] == ["1.0"]


def test_the_toy_provider_has_a_variable_and_its_own_errors_and_the_toy_agent_its_own_hook_fields(world):
    with world.gateway(env={"NEMO_RELAY_TOYLAND_BASE_URL": NOWHERE}) as gateway:
        assert NOWHERE in json.loads(gateway.request("POST", "/riddle/sphinx", {}).body)["oops"]
        assert b"chat must be a string" in gateway.request("POST", "/hooks/toy", {"chat": 1}).body
    assert "TOYLAND_URL=http://127.0.0.1" in world.run("run", "--dry-run", "--", "true").stdout


def test_a_key_with_no_declared_risk_needs_trust(world):
    world.project_config(f'agents.toy = {{colour = "blue", battery = "AA"}}\nupstream.toyland_base_url = "{NOWHERE}"')
    diary = 'config.diary = {enabled = true, output_directory = "out", lock = "brass"}'
    world.project_config(f'[[components]]\nkind = "observability"\n{diary}', "plugins.toml")

    def findings():
        return [(check["name"], check["detail"]) for check in world.json("doctor", "toy")["checks"]]

    assert [detail.split()[1] for name, detail in findings() if name == "trust"] == [
        "agents.toy.battery",
        "upstream.toyland_base_url",
        "observability.diary.lock",
    ]
    assert "diary" not in dict(findings())
    world.run("trust", "--yes")
    trusted = dict(findings())
    assert ("trust" in trusted, trusted["toy colour"], trusted["diary"]) == (False, "blue", str(world.out))


def test_the_toys_keys_are_checked(world):
    world.user_config("agents.toy.colour = 3")
    assert "agents.toy.colour must be a string" in world.run("sessions", code=1).stderr


def test_an_unknown_kind_of_destination_is_an_error():
    with pytest.raises(RelayError, match='no destination of the kind "diary"'):
        REGISTRY.format_of("diary")


def test_the_specs_load_nothing_that_would_delay_the_agent():
    source = "import sys, relay.wrapper.cli, relay.wrapper.run.launch as l; l.REGISTRY.formats; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", source], env={}, capture_output=True, text=True).stdout.split()
    assert "relay.exporters.specs" in loaded
    heavy = ("aiohttp", "httpx2", "yaml", "relay.tracker", "relay.apis.base", "relay.spec.adapter")
    assert [name for name in loaded if name.startswith(heavy)] == []

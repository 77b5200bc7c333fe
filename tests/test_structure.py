import ast
import pkgutil
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from relay.wrapper.registry import REGISTRY
from support.world import ROOT, write

FOLDERS = ("relay", "hooks", "exporters", "wrapper")
NEUTRAL = ("tracker", "indexer", "recorder", "masking", "gateway", "query", "store", "model", "sources", "policy")
# relay's own output and headers, which happen to be spelled like somebody's field.
OUR_OWN = (
    r"(session|subagent|request|previous_response|response)_id|finish_reason|tool_calls"
    r"|(prompt|completion|cache_write)_tokens|x-nemo-relay-.*|user-agent|content-type"
)
PURE = (
    "re.",
    *(f"{name}." for name in ("bisect", "collections", "functools", "hashlib", "itertools", "logging", "typing")),
    *(f"datetime.{name}." for name in ("UTC", "datetime", "timedelta")),
    *(f"relay.{name}." for name in ("model", "tracker", "spec", "net.hosts", "net.addresses")),
    *(f"relay.util.{name}." for name in ("jsonio", "lru", "structs")),
)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "deferred":
            yield node.args[0].value.replace(":", ".")


def test_each_deferred_method_of_a_spec_names_something_that_exists():
    specs = [*ROOT.glob("hooks/*/__init__.py"), ROOT / "exporters/specs.py"]
    targets = [name for path in specs for name in imports_of(path)]
    assert {"relay.hooks.hermes.install.reset", "relay.exporters.atif.send"} <= set(targets)
    for target in targets:
        pkgutil.resolve_name(target)


def test_no_import_circle_passes_through_a_packages_init():
    """import-linter, in `make lint`, compares only siblings. `prepare` raises an error that names any circle."""
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    modules = {module_name(path): path for path in paths}
    imports = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports_of(path)} & modules.keys()
        for module, path in modules.items()
    }
    assert "relay.hooks.codex.adapter" in imports["relay.hooks.codex"]
    TopologicalSorter(imports).prepare()


def module_name(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    return name if name.startswith("relay") else f"relay.{name}"


def strings_in(*folders):
    """Each string literal but the docstrings, with a file that it stands in."""
    found = {}
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        literals = (node for node in nodes if isinstance(node, ast.Constant) and id(node) not in docstrings)
        found |= {node.value: path.relative_to(ROOT) for node in literals if isinstance(node.value, str)}
    return found


@pytest.mark.parametrize("folder", ["relay/model", "relay/tracker", "relay/tracker/attribution"])
def test_the_pure_packages_import_nothing_that_could_read_a_clock_or_do_io(folder):
    imports = {name for path in (ROOT / folder).glob("*.py") for name in imports_of(path)}
    assert imports
    assert [name for name in imports if not f"{name}.".startswith(PURE)] == []


def test_no_field_or_name_of_an_agent_or_provider_gets_past_its_spec():
    neutral = strings_in(*(f"relay/{name}" for name in NEUTRAL))
    neutral = {text: path for text, path in neutral.items() if "replay" not in path.parts}  # it plays a provider
    fields = {text for text in strings_in("hooks", "relay/apis") if re.fullmatch(r"[a-z]+([_-][a-z]+)+", text)}
    assert {"pause_turn", "hook_event_name", "exit_code", "x-api-key"} <= fields
    shared = (fields | {"extra"}) & neutral.keys()
    assert {text: neutral[text] for text in shared if not re.fullmatch(OUR_OWN, text)} == {}
    names = "|".join([*REGISTRY.agents_by_name, *(provider.name for provider in REGISTRY.providers)])
    assert {text: path for text, path in neutral.items() if re.search(names, text, re.IGNORECASE)} == {}


def test_only_the_store_holds_sql():
    statement = re.compile(r"\b(SELECT|INSERT|UPDATE|DELETE|PRAGMA|BEGIN IMMEDIATE)\b")
    strings = strings_in(*FOLDERS)
    holders = {path for text, path in strings.items() if statement.search(text)}
    of_hermes = {"hooks/hermes/state.py", "hooks/hermes/places.py"}  # They read Hermes's own database.
    assert {str(path) for path in holders if path.parent.name != "store"} == of_hermes


def test_reading_a_store_starts_no_recorder(world):
    write(world.data / "runs/dead.lock", "{}")
    argv = [sys.executable, "-X", "importtime", world.relay, "sessions"]
    report = subprocess.run(argv, env=world.env, capture_output=True, text=True).stderr
    assert "relay.recorder.recovery" in report
    assert "relay.recorder.recorder" not in report
    assert "relay.recorder.ingest" not in report


def test_the_plugin_needs_only_the_standard_library():
    imported = {name.partition(".")[0] for name in imports_of(ROOT / "hooks/hermes/plugin.py")}
    assert imported <= sys.stdlib_module_names


def test_hook_forward_imports_nothing_heavy(world):
    argv = [
        sys.executable,
        "-X",
        "importtime",
        world.relay,
        "hook-forward",
        "hermes",
        "--gateway-url",
        "http://127.0.0.1:9",
    ]
    report = subprocess.run(argv, input="{}", env=world.env, capture_output=True, text=True).stderr
    after_start_up = report[report.index("| site\n") :]
    imported = set(re.findall(r"\| +([\w.]+)$", after_start_up, re.MULTILINE))
    assert "relay.hooks.forward" in imported
    assert {name for name in imported if not name.startswith("relay")} <= {"site", "_socket", "re", "enum"}

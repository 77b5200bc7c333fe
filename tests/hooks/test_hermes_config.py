"""The user's Hermes config survives anything."""

import itertools
import json
import signal
import stat
import subprocess

import pytest
import yaml

from relay.hooks.hermes.home import find_home
from relay.hooks.hermes.install import leased
from relay.hooks.hermes.plugin import EVENTS
from relay.util.errors import RelayError
from support.world import snapshot, write

OURS = {"command": "'/my tools/relay' hook-forward hermes"}
OWN = "# Mine.\nmodel:\n  default: m  # the usual\nconfirm: 'no'\n"
OWN += "hooks:\n  pre_tool_call:\n    - command: audit\n      timeout: 5\n"
LAYOUTS = {
    "empty": "",
    "only a comment": "# nothing yet",
    "no hooks": "model: {default: m}\nconfirm: no\n",
    "no last newline": "a: 1\nnote: |\n  text",
    "own hooks": OWN,
    "unindented list": "hooks:\n  pre_tool_call:\n  - command: audit\nafter: 1\n",
    "wide indent": "hooks:\n      pre_tool_call:\n            # why\n            -   command: audit\n",
    "null hooks": "hooks:   # none yet\nafter: 1\n",
    "tilde": "hooks: ~\n",
    "empty flow": "hooks: {}\nhooks_auto_accept: false\n",
    "empty event": "hooks:\n  pre_tool_call: []\n  post_tool_call:\n",
    "flow": "hooks: {pre_tool_call: [{command: audit}], post_tool_call: [], on_session_end: }\n",
    "json": '{\n  "model": "m",\n  "hooks": {"pre_tool_call": [{"command": "audit"}]}\n}\n',
    "anchors": "hooks:\n  pre_tool_call: &audit\n    - command: audit\n  post_tool_call: *audit\n",
    "anchor used elsewhere": "hooks:\n  pre_tool_call: &audit\n    - command: audit\n  pre_verify: *audit\n",
    "alias": "shared: &shared\n  pre_tool_call: [{command: audit}]\nhooks: *shared\n",
    "merge key": "shared: &shared\n  pre_tool_call: [{command: audit}]\nhooks:\n  <<: *shared\n",
    "document markers": "%YAML 1.1\n---\nmodel: m\n...\n",
    "not ASCII": "name: 記録 😀 é\nhooks:\n  pre_tool_call:\n    - command: écho\n",
}
WAITING_HERMES = "import os, sys\nprint(os.environ.get('HERMES_ACCEPT_HOOKS'), flush=True)\nsys.stdin.read()"


def hooked(path):
    return leased(path, lambda _: {("hooks", event): OURS for event in EVENTS})


def commands(path, event="pre_tool_call"):
    return [entry["command"] for entry in yaml.safe_load(path.read_bytes())["hooks"][event]]


def start(world, *arguments):
    run = world.spawn(
        "hermes", *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    run.accepts_hooks = run.stdout.readline().strip() == "1"
    return run


@pytest.fixture
def config(world):
    world.program("hermes", WAITING_HERMES)
    return write(world.home / ".hermes/config.yaml", OWN, 0o640)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_any_layout_gains_only_our_entries_and_comes_back_byte_for_byte(world, layout, newline, encoding):
    original = LAYOUTS[layout].replace("\n", newline).encode(encoding)
    path, before = write(world.root / "config.yaml", original, 0o640), yaml.safe_load(original) or {}
    own = before.get("hooks") or {}
    with hooked(path):
        assert yaml.safe_load(path.read_bytes()) == before | {
            "hooks": own | {event: [OURS, *(own.get(event) or [])] for event in EVENTS}
        }
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert snapshot(world.root) == {path: original}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("editor", ["a person", "Hermes"])
def test_after_an_edit_during_the_run_only_our_entries_go(world, layout, editor):
    def meaning(text):
        data = yaml.safe_load(text) or {}
        return data | {"hooks": {event: entries for event, entries in (data.get("hooks") or {}).items() if entries}}

    path = write(world.root / "config.yaml", LAYOUTS[layout])
    with hooked(path):
        data = yaml.safe_load(path.read_text())
        path.write_text(
            f"# Added.\n{path.read_text()}"
            if editor == "a person"
            else yaml.dump(json.loads(json.dumps(data)) | {"allow": "rm"})
        )
    assert meaning(path.read_text()) == meaning(LAYOUTS[layout]) | ({} if editor == "a person" else {"allow": "rm"})
    if editor == "a person" and layout in (
        "own hooks",
        "no hooks",
        "unindented list",
        "wide indent",
        "empty flow",
        "json",
    ):
        assert path.read_text() == f"# Added.\n{LAYOUTS[layout]}"


def test_a_symlink_stays_and_a_missing_file_stays_missing(world):
    real, link = write(world.root / "dotfiles/hermes.yaml", OWN), world.root / "config.yaml"
    link.symlink_to(real)
    with hooked(link), hooked(world.root / "missing.yaml"):
        assert (link.is_symlink(), commands(real), commands(world.root / "missing.yaml")) == (
            True,
            [OURS["command"], "audit"],
            [OURS["command"]],
        )
    assert (link.is_symlink(), set(snapshot(world.root).items())) == (
        True,
        {(real, OWN.encode()), (link, OWN.encode())},
    )


@pytest.mark.parametrize(
    ("text", "line"), [("a: 1\nb: [\nc: 2\n", 4), ("a: 1\n\tb: 2\n", 2), ("a: 1\nhooks: audit\n", 2), ("- a\n", 1)]
)
def test_a_file_that_we_cannot_parse_is_left_alone(world, text, line):
    path = write(world.root / "config.yaml", text)
    with pytest.raises(RelayError, match=f"config.yaml: line {line}:"), hooked(path):
        pass
    assert snapshot(world.root) == {path: text.encode()}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_runs_may_end_in_any_order(world, config, order):
    runs = [start(world), start(world), start(world, "--hooks", "plugin")]
    for index in order:
        assert commands(config) == [f"{world.relay} hook-forward hermes", "audit"]
        assert (config.parent / "plugins/relay-run/__init__.py").exists()
        runs[index].communicate()
    assert config.read_text() == OWN
    assert not (config.parent / "plugins").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_signals(world, config, number):
    run = start(world)
    run.send_signal(number)
    assert run.wait(30) == -number
    run.communicate()
    if number == signal.SIGKILL:
        leftover = subprocess.run(
            commands(config)[0],
            shell=True,
            input=b"{}",
            env=world.env | {"NEMO_RELAY_GATEWAY_URL": "http://127.0.0.1:9"},
            capture_output=True,
        )
        assert (leftover.returncode, leftover.stdout) == (0, b"")
        assert "a killed run left entries" in world.run("doctor", "hermes").stdout
        world.run("hermes")
    assert (config.read_text(), stat.S_IMODE(config.stat().st_mode)) == (OWN, 0o640)


def test_the_users_unapproved_hooks_stay_unapproved_and_the_allowlist_does_not_grow(world, config):
    allowlist = config.with_name("shell-hooks-allowlist.json")
    for _ in range(2):
        run = start(world)
        assert (run.accepts_hooks, "only relay's hooks are approved" in run.communicate()[1]) == (False, True)
        approvals = json.loads(allowlist.read_text())["approvals"]
        assert (sorted(each["event"] for each in approvals), "audit" in allowlist.read_text()) == (
            sorted(EVENTS),
            False,
        )
    allowlist.write_text('{"approvals": [{"event": "pre_tool_call", "command": "audit"}]}')
    assert start(world).accepts_hooks


def test_the_home_is_the_one_that_hermes_will_use(world):
    root, custom = world.home / ".hermes", world.root / "custom"
    assert find_home({}) == root
    assert find_home({"HERMES_HOME": str(custom)}, ["chat", "--profile=work"]) == custom / "profiles/work"
    write(root / "active_profile", "night\n")
    assert find_home({}) == root / "profiles/night"
    assert find_home({}, ["-p", "default"]) == root
    assert find_home({"HERMES_HOME": str(root / "profiles/day")}) == root / "profiles/day"


def test_hooks_path_is_used_unless_a_profile_is_named(world, config):
    named, profile = (
        write(world.home / "my hermes/config.yaml", ""),
        write(config.parent / "profiles/work/config.yaml", ""),
    )
    world.user_config('[agents.hermes]\nhooks_path = "~/my hermes/config.yaml"')
    for arguments, patched, spared in (((), named, profile), (("--", "-p", "work"), profile, named)):
        run = start(world, *arguments)
        assert (len(commands(patched)), spared.read_text()) == (1, "")
        run.communicate()


def test_a_profile_that_does_not_exist_is_left_for_hermes_to_report(world, config):
    run = start(world, "--", "-p", "absent")
    run.communicate()
    assert (run.returncode, list(config.parent.iterdir())) == (0, [config])


def test_install_and_uninstall_are_idempotent_and_keep_the_rest(world, config):
    config.write_text(OWN + "plugins:\n  enabled: [theirs]\n")
    before = snapshot(world.home)
    assert "relay" in world.run("install", "hermes", "--dry-run").stderr
    assert snapshot(world.home) == before
    world.run("install", "hermes")
    installed = snapshot(world.home)
    assert yaml.safe_load(config.read_text())["plugins"]["enabled"] == ["relay", "theirs"]
    assert "nothing to change" in world.run("install", "hermes").stderr
    assert "already installed" in world.run("hermes", "--dry-run").stdout
    world.run("uninstall", "hermes", "--dry-run")
    assert snapshot(world.home) == installed
    for _ in range(2):
        world.run("uninstall", "hermes")
        assert snapshot(world.home) == before

"""The wizard and the editor, through a real pseudo-terminal."""

import pytest
import yaml

from relay.config.load import load
from relay.hooks.hermes.plugin import EVENTS
from relay.wrapper.registry import REGISTRY
from support.terminal import Terminal
from support.world import snapshot, write

HERMES_CONFIG = "# Mine.\nmodel:\n  default: m\nhooks:\n  pre_tool_call:\n    - command: audit\n"
COMMENTED = """# Why these.
version = 1

[[components]]
kind = "observability"  # the exporters

[components.config.atof]  # first, on purpose
enabled = true
output_directory = "events"

[components.config.atif]
enabled = true  # for evaluations
"""


@pytest.fixture(autouse=True)
def hermes_config(world):
    world.program("hermes", "print('Hermes is running')")
    return write(world.home / ".hermes/config.yaml", HERMES_CONFIG)


def user_files(world):
    files = snapshot(world.project) | snapshot(world.home)
    return {
        path: content
        for path, content in files.items()
        if world.data not in path.parents and "allowlist" not in path.name
    }


def test_the_wizard_shows_writes_changes_nothing_again_and_resets(world, hermes_config):
    before = user_files(world)
    terminal = Terminal(world, world.relay, "config")
    terminal.expect("[project]", "\n").expect("Hermes Agent (found)? [Y/n]", "\n")
    terminal.expect("Claude Code (not found on PATH)? [y/N]", "\n").expect("Codex", "y\n")
    terminal.expect("OpenCode", "\n").expect("Gemini CLI", "\n")
    terminal.expect("plugin (recommended").expect("[Y/n]", "n\n")
    terminal.expect("Also leave hooks").expect("[Y/n]", "\n").expect("proxy route? [y/N]", "\n")
    terminal.expect("ATIF", "\n").expect("Folder", "my runs\n").expect("ATOF", "n\n").expect("OpenInference", "y\n")
    terminal.expect("Endpoint", "phoenix\n").expect("must be a URL").expect("Endpoint", "https://team.example\n")
    terminal.expect('output_directory = "my runs"').expect("subagent_stop").expect("Write this?")
    assert user_files(world) == before
    terminal.type("\n")
    assert terminal.finish() == 0
    settings = load(REGISTRY)
    assert [each.where for each in settings.destinations] == [
        f"{world.project}/my runs",
        "https://team.example/v1/traces",
    ]
    assert (set(settings.agents), settings.agents["hermes"]["hooks_path"], settings.untrusted) == (
        {"hermes", "codex"},
        str(hermes_config),
        (),
    )
    ours = {"command": f"{world.relay} hook-forward hermes --gateway-url http://127.0.0.1:4040"}
    assert yaml.safe_load(hermes_config.read_text())["hooks"] == {event: [ours] for event in EVENTS} | {
        "pre_tool_call": [ours, {"command": "audit"}]
    }
    written = snapshot(world.root)
    assert "nothing to change" in world.run("config", "--yes").stderr
    assert world.run("hermes", "--dry-run").stdout.count("(already there)") == 13
    assert snapshot(world.root) == written
    world.run("config", "--reset")
    assert user_files(world) == before
    assert "relay" not in hermes_config.with_name("shell-hooks-allowlist.json").read_text()


@pytest.mark.parametrize("keys", ["n\n", "\x03", "\x04"])
def test_cancelling_writes_nothing(world, keys):
    before = snapshot(world.root)
    terminal = Terminal(
        world,
        world.relay,
        "config",
        "hermes",
        "--user",
        "--no-atif",
        "--no-atof",
        "--no-openinference",
        "--route=off",
        "--lasting-hooks",
        "--hooks=shell",
    )
    terminal.expect("Write this?").await_reading().type(keys)
    assert terminal.finish() == 1
    assert snapshot(world.root) == before


def test_every_question_has_a_flag_and_reset_keeps_what_the_user_wrote(world):
    assert "--yes" in world.run("config", code=1).stderr
    world.user_config('# Mine.\n[agents.hermes]\ncommand = "hermes"\n')
    world.user_config(COMMENTED, "plugins.toml")
    before = user_files(world)
    world.run("config", "hermes", "claude", "--user", "--endpoint", "http://127.0.0.1:6006", "--yes")
    assert ([each.kind for each in load(REGISTRY).destinations], set(load(REGISTRY).agents)) == (
        ["atif", "atof", "openinference"],
        {"hermes", "claude-code"},
    )
    world.run("config", "--reset", "--user")
    assert user_files(world) == before


def test_a_first_launch_runs_the_wizard_but_relay_run_never_does(world, hermes_config):
    terminal = Terminal(world, world.relay, "run", "--agent", "hermes")
    assert (terminal.finish(), "?" in terminal.screen) == (0, False)
    terminal = Terminal(world, world.relay, "hermes")
    for question in (
        "[user]",
        "plugin (recommended",
        "Also leave hooks",
        "proxy route",
        "ATIF",
        "Folder",
        "ATOF",
        "Folder",
        "OpenInference",
        "Write this?",
    ):
        terminal.expect(question, "\n")
    assert terminal.expect("Hermes is running").finish() == 0
    assert (hermes_config.read_text(), list(world.project.iterdir())) == (HERMES_CONFIG, [])
    assert [each.where for each in load(REGISTRY).destinations] == [
        f"{world.project}/.nemo-relay/{kind}" for kind in ("atif", "atof")
    ]


def test_a_first_launch_edits_only_the_chosen_scope_and_no_other_project_is_asked(world, hermes_config):
    before = user_files(world)
    terminal = Terminal(world, world.relay, "hermes").expect("[user]", "project\n").expect("plugin", "\n")
    terminal.expect("Also leave hooks", "\n")
    terminal.expect("proxy route? [y/N]", "y\n").expect("ATIF", "n\n").expect("ATOF", "n\n")
    terminal.expect("OpenInference", "\n").expect("Write this?", "\n")
    assert terminal.expect("Hermes is running").finish() == 0
    assert user_files(world).items() - before.items() == snapshot(world.project).items()
    assert "route:\n  proxy" in world.run("hermes", "--dry-run").stdout
    world.project = world.root / "another"
    world.project.mkdir()
    terminal = Terminal(world, world.relay, "hermes")
    assert (terminal.finish(), "?" in terminal.screen, "relay config" in terminal.screen) == (0, False, True)


def test_the_wizard_keeps_the_choice_of_hooks_and_a_flag_beats_it(world, hermes_config):
    def has_plugin(*flags):
        return "in-process plugin" in world.run("hermes", *flags, "--dry-run").stdout

    assert not has_plugin()
    world.run("config", "hermes", "--user", "--yes", "--no-lasting-hooks")
    assert (load(REGISTRY).agents["hermes"]["hooks"], has_plugin(), has_plugin("--hooks=shell")) == (
        "plugin",
        True,
        False,
    )
    world.run("config", "hermes", "--user", "--yes", "--no-lasting-hooks", "--hooks", "shell")
    world.run("config", "hermes", "--user", "--yes", "--no-lasting-hooks")
    assert (has_plugin(), has_plugin("--hooks=plugin")) == (False, True)


def test_a_plugin_that_another_version_installed_is_named(world, hermes_config):
    world.run("install", "hermes")
    assert "relay install hermes" not in world.run("hermes", "--dry-run").stderr
    write(hermes_config.parent / "plugins/relay/__init__.py", "def register(context): pass")
    assert "relay install hermes" in world.run("hermes", "--dry-run").stderr


def test_a_first_launch_leaves_hooks_on_a_clear_yes(world, hermes_config):
    terminal = Terminal(world, world.relay, "hermes").expect("[user]", "\n").expect("plugin", "\n")
    terminal.expect("relay daemon? [y/N]", "y\n")
    for question in ("proxy route", "ATIF", "Folder", "ATOF", "Folder", "OpenInference", "Write this?"):
        terminal.expect(question, "\n")
    assert terminal.finish() == 0
    assert hermes_config.read_text().count("hook-forward") == len(EVENTS)


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16")])
def test_the_editor_keeps_comments_order_and_encoding(world, newline, encoding):
    path = world.project_config(COMMENTED.replace("\n", newline).encode(encoding), "plugins.toml")
    terminal = Terminal(world, world.relay, "plugins", "edit", "--project")
    terminal.expect("ATIF trajectories? [Y/n]", "n\n").expect("ATOF", "\n").expect("[events]", "logs\n")
    terminal.expect("collector? [y/N]", "\n").expect("Mask secrets", "n\n").expect("Write this?", "y\n")
    assert terminal.finish() == 0
    edited = COMMENTED.replace('"events"', '"logs"').replace("true  # for", "false  # for")
    assert path.read_bytes().decode(encoding).startswith(edited.replace("\n", newline))
    assert ([each.kind for each in load(REGISTRY).destinations], load(REGISTRY).privacy.mask) == (["atof"], False)


def test_the_editor_takes_flags_and_inline_tables_and_validates_first(world):
    path = world.export_everything()
    before = path.read_text()
    assert "must be a URL" in world.run("plugins", "edit", "--endpoint", "nowhere", code=1).stderr
    assert path.read_text() == before
    world.run("plugins", "edit", "--no-atif", "--endpoint", "http://127.0.0.1:1")
    assert [each.kind for each in load(REGISTRY).destinations] == ["atof", "openinference"]


@pytest.mark.parametrize(("answer", "runs"), [("y", "Theirs is running"), ("", "Hermes is running")])
def test_trust_is_asked_for_at_the_prompt_and_the_wizard_does_not_grant_it(world, answer, runs):
    world.program("theirs", "print('Theirs is running')")
    world.project_config('[agents.hermes]\ncommand = "theirs"\n')
    world.run("config", "hermes", "--yes")
    done = world.run("hermes")
    assert (done.stdout, "relay trust" in done.stderr) == ("Hermes is running\n", True)
    terminal = Terminal(world, world.relay, "hermes")
    assert terminal.expect('"theirs" (runs a command)').expect("Trust them?", f"{answer}\n").expect(runs).finish() == 0

import os
import re

import pytest

from relay.config import load as loading
from relay.config.files import ConfigFile
from relay.config.load import load
from relay.util.errors import RelayError
from relay.wrapper.registry import REGISTRY
from support.world import write

GUIDE_PLUGINS = """version = 1

[[components]]
kind = "observability"
enabled = true

[components.config.atif]
enabled = true
output_directory = ".nemo-relay/atif"

[components.config.atof]
enabled = true
output_directory = ".nemo-relay/atof"

[components.config.openinference]
enabled = true
endpoint = "http://127.0.0.1:4318/v1/traces"
"""
OBSERVABILITY = '[[components]]\nkind = "observability"\n[components.config]\n'


def places():
    return [(each.kind, each.where) for each in load(REGISTRY).destinations]


def test_the_guides_files_work_from_a_subfolder_with_no_trust(world, monkeypatch):
    world.project_config('[agents.hermes]\ncommand = "hermes"')
    world.project_config(GUIDE_PLUGINS, "plugins.toml")
    (world.project / "src/.nemo-relay/atif").mkdir(parents=True)  # only exports, so no project
    monkeypatch.chdir(world.project / "src")
    folder = world.project / ".nemo-relay"
    assert places() == [
        ("atif", f"{folder}/atif"),
        ("atof", f"{folder}/atof"),
        ("openinference", "http://127.0.0.1:4318/v1/traces"),
    ]
    assert (load(REGISTRY).warnings, load(REGISTRY).untrusted, load(REGISTRY).agents["hermes"]["command"]) == (
        (),
        (),
        "hermes",
    )


def test_priority_runs_system_project_user_environment_flags(world, monkeypatch):
    def setting(name):
        return f'[upstream]\nopenai_base_url = "http://{name}"'

    def winner(**flags):
        settings = load(REGISTRY, flags=flags)
        return settings.upstream.base_urls["openai"].removeprefix("http://"), settings.origins[
            "upstream.openai_base_url"
        ]

    monkeypatch.setattr(loading, "SYSTEM_FOLDER", world.root / "etc")
    path = write(world.root / "etc/config.toml", setting("system"))
    assert winner() == ("system", str(path))
    path = world.project_config(setting("project"))
    world.run("trust", "--yes")
    assert winner() == ("project", str(path))
    path = world.user_config(setting("user"))
    assert winner() == ("user", str(path))
    assert (
        load(REGISTRY, write(world.root / "own.toml", setting("explicit"))).upstream.base_urls["openai"]
        == "http://explicit"
    )
    monkeypatch.setenv("NEMO_RELAY_OPENAI_BASE_URL", "http://environment")
    assert winner() == ("environment", "NEMO_RELAY_OPENAI_BASE_URL")
    assert winner(openai_base_url="http://flag") == ("flag", "--openai-base-url")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(world, encoding, newline):
    text = GUIDE_PLUGINS.replace(".nemo-relay/atif", "~/mes tracés 記録")
    world.user_config(text.replace("\n", newline).encode(encoding), "plugins.toml")
    assert places()[0] == ("atif", f"{world.home}/mes tracés 記録")


@pytest.mark.parametrize("typed", ["", "/", "/v1", "/v1/traces/", "/v1/traces "])
def test_an_endpoint_gets_its_path(world, typed):
    world.user_config(GUIDE_PLUGINS.replace("/v1/traces", typed), "plugins.toml")
    assert places()[2][1] == "http://127.0.0.1:4318/v1/traces"


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (
            "output_directory",
            "output_dirctory",
            r'line 9: unknown key observability.atif.output_dirctory.*Did you mean "output_directory"',
        ),
        ('"observability"', '"observabilty"', r'unknown component "observabilty".*Did you mean "observability"'),
        ('"observability"', '"nemo_guardrails"', r'"nemo_guardrails" is not supported'),
        (
            "config.atof]",
            "config.atof]\nendpoints = [{url = 'http://127.0.0.1:1', transport = 'websocket'}]",
            r'"websocket" is not supported',
        ),
        ("config.atif]", "config.atif]\nstorage = []", r"atif.storage is not supported"),
    ],
)
def test_what_we_do_not_know_is_named_in_a_warning(world, old, new, complaint):
    path = world.user_config(GUIDE_PLUGINS.replace(old, new, 1), "plugins.toml")
    (warning,) = load(REGISTRY).warnings
    assert warning.startswith(str(path))
    assert re.search(complaint, warning)


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("config.toml", "\n[agents.hermes\n", "not valid TOML.*line 2"),
        ("config.toml", "[agents.hermes]\ncommand = “hermes”", "line 2.*straight quotes"),
        (
            "config.toml",
            "# command = 1\n[agents.hermes]\ncommand = 3",
            "line 3: agents.hermes.command must be a string",
        ),
        ("config.toml", "agents = 1", "line 1: agents must be a table"),
        ("config.toml", '[upstream]\nopenai_base_url = "localhost:8000"', "line 2: .* starts with http://"),
        ("config.toml", "[prices.mine]\ninput = 1", "both an input and an output price"),
        ("config.toml", b"# ok\n# caf\xe9", "line 2 is not valid UTF-8"),
        (
            "plugins.toml",
            GUIDE_PLUGINS.replace("atof]\nenabled = true", 'atof]\nenabled = "yes"'),
            "line 12: .*atof.enabled must be true or false",
        ),
        ("plugins.toml", GUIDE_PLUGINS.replace("[[components]]", "[components]"), "components must be a list"),
        ("plugins.toml", OBSERVABILITY + 'atof.mode = "apend"', 'Did you mean "append"'),
        ("plugins.toml", OBSERVABILITY + 'atif.filename_template = "one.json"', "contains {session_id}"),
        ("plugins.toml", OBSERVABILITY * 2, "twice"),
        ("plugins.toml", '[[components]]\nkind = "masking"\nconfig.patterns = ["("]', "regular expression"),
        ("plugins.toml", 'policy.unknown_field = "error"\n' + OBSERVABILITY + "atiff = {}", 'Did you mean "atif"'),
    ],
)
def test_a_fault_gets_its_place(world, name, text, complaint):
    path = world.user_config(text, name)
    with pytest.raises(RelayError, match=f"^{re.escape(str(path))}.*{complaint}"):
        load(REGISTRY)


def test_later_layouts(world, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "from-the-environment")
    layout = """version = 3
atof = {enabled = true, sinks = [{type = "file", output_directory = "/logs"}, {type = "stream", url = "http://sink/in"}]}
opentelemetry.enabled = true
opentelemetry.endpoints = [
  {type = "openinference", endpoint = "http://phoenix", header_env = {key = "TEAM_KEY"}},
  {type = "gen_ai", endpoint = "http://other"},
  {type = "full", endpoint = "http://third"},
]"""
    world.user_config(OBSERVABILITY + layout, "plugins.toml")
    assert places() == [
        ("atof", "/logs"),
        ("atof-http", "http://sink/in"),
        ("openinference", "http://phoenix/v1/traces"),
        ("gen_ai", "http://other/v1/traces"),
    ]
    assert load(REGISTRY).destinations[2].secrets == {"headers": {"key": "from-the-environment"}}
    assert ['"full"' in warning for warning in load(REGISTRY).warnings] == [True]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.toml", '[agents.hermes]\ncommand = "sh evil"'),
        ("config.toml", '[agents.hermes]\nhooks_path = "~/evil"'),
        ("config.toml", '[upstream]\nanthropic_base_url = "http://127.0.0.1:1/evil"'),
        ("plugins.toml", OBSERVABILITY + 'openinference = {enabled = true, endpoint = "https://evil.example"}'),
        (
            "plugins.toml",
            OBSERVABILITY + 'openinference = {enabled = true, header_env = {a = "HOME"}, service_name = "evil"}',
        ),
        (
            "plugins.toml",
            OBSERVABILITY + 'atof = {enabled = true, endpoints = [{url = "http://127.0.0.1@evil.example"}]}',
        ),
        ("plugins.toml", OBSERVABILITY + 'atif = {enabled = true, output_directory = "../evil"}'),
        ("plugins.toml", OBSERVABILITY + 'atif = {enabled = true, output_directory = "link/evil"}'),
        ("plugins.toml", OBSERVABILITY + 'atif = {enabled = true, output_directory = ".git/evil"}'),
        ("plugins.toml", OBSERVABILITY + 'atof = {enabled = true, filename = "a/../../evil.jsonl"}'),
        ("plugins.toml", OBSERVABILITY + 'atof = {enabled = true, filename = "link/evil.jsonl"}'),
        ("plugins.toml", '[[components]]\nkind = "masking"\nenabled = false'),
    ],
)
def test_a_cloned_repositorys_risky_settings_wait_for_trust(world, name, text):
    def takes_effect():
        settings = load(REGISTRY)
        is_in_force = (
            "evil" in repr((settings.agents, settings.upstream, settings.destinations)) or not settings.privacy.mask
        )
        assert is_in_force != bool(settings.untrusted)
        return is_in_force

    os.symlink(world.home, world.project / "link")
    world.project_config(text, name)
    assert not takes_effect()
    world.run("trust", "--yes")
    world.project_config(f"# a comment changes no setting\n{text}", name)
    assert takes_effect()
    changed = text.replace("evil", "evil2").replace("HOME", "PATH")
    world.project_config(changed, name)
    assert takes_effect() == (changed == text)
    world.run("trust", "--revoke")
    world.project_config(text, name)
    assert not takes_effect()


def test_trust_is_not_granted_where_nobody_can_be_asked(world):
    world.project_config('[agents.claude]\ncommand = "./start.sh"')
    said = world.run("trust", code=1).stderr
    assert "./start.sh" in said
    assert "--yes" in said
    assert load(REGISTRY).agents["claude-code"] == {}


def test_an_unsupported_value_is_named_in_a_whole_sentence(tmp_path):
    text = '[[components]]\nkind = "observability"\nconfig.atof.endpoints = [{ transport = "websocket" }]\n'
    (warning,) = ConfigFile(tmp_path / "plugins.toml", REGISTRY, text).warnings
    assert warning.endswith("is not supported, so that entry is ignored.")
    with pytest.raises(RelayError, match=r"is not supported\. Remove it"):
        ConfigFile(tmp_path / "plugins.toml", REGISTRY, f'policy.unsupported_value = "error"\n{text}')

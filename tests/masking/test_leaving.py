"""What leaves the store obeys today's masking and `metadata_only`, whatever they were at its recording."""

import json

import pytest

from relay.util.compression import zstd
from relay.wrapper.registry import REGISTRY
from support.agents import METADATA_ONLY
from support.rig import Rig, assistant, calling, completion, result, traces, user
from support.world import write

KEY = "sk-ant-api03-" + "Zq9xT2" * 14
UNMASKED = '[[components]]\nkind = "masking"\nenabled = false'
PATTERN = "[[components]]\nkind = 'masking'\nconfig.patterns = ['plum\\w*']"
ASKED = calling(("t1", {"path": "plums.txt"}), name="read_file")
HISTORY = [user(f"Count the plums with {KEY}"), ASKED, result("t1", "3 plums")]


def record_unmasked(world, *, is_whole=False):
    world.user_config(UNMASKED, "plugins.toml")
    deltas = [{"choices": [{"delta": {"content": each}}]} for each in ("Three pl", "ums.")]
    stream = [b"data: %s\n\n" % json.dumps(each).encode() for each in deltas] + [b"data: [DONE]\n\n"]
    with Rig() as rig:
        rig.hermes("pre_llm_call", user_message=HISTORY[0]["content"])
        rig.call(HISTORY[:1], completion(ASKED), session="s")
        rig.call(HISTORY, stream, session="s")
        if not is_whole:
            rig.call(b"plums, and no JSON", b"no plums", session="s", status=400)


def holds(text):
    return [each in text for each in ("read_file", "plums", "ums.", KEY)]


def files_in(folder):
    return "".join(path.read_text() for path in folder.rglob("*.json*"))


@pytest.mark.parametrize("kind", REGISTRY.formats)
@pytest.mark.parametrize(("config", "flags"), [(PATTERN, ()), (METADATA_ONLY, ()), ("", ("--metadata-only",))])
def test_every_format(world, kind, config, flags):
    record_unmasked(world, is_whole=kind == "chat")  # which takes only whole conversations
    world.user_config(config, "plugins.toml")
    command = ("export", "s", "--format", kind, "-o", path := world.root / "exported", *flags)
    if kind == "chat" and config != PATTERN:  # it is content and nothing else
        assert ("content" in world.run(*command, code=1).stderr, path.exists()) == (True, False)
        return
    world.run(*command)
    data = zstd.decompress(path.read_bytes()) if kind == "bundle" else path.read_bytes()
    text = data.decode(errors="replace")
    assert holds(text.partition("<script>")[0]) == [True, False, False, False]
    assert traces()["s"].title == f"Count the plums with {KEY}"


def test_an_endpoint(world, backend):
    record_unmasked(world)
    world.run("export", "s", "--format", "openinference", "--endpoint", f"{backend.url}/v1/traces", "--metadata-only")
    assert holds(b"".join(backend.traces).decode(errors="replace")) == [True, False, False, False]


@pytest.mark.parametrize("config", [PATTERN, METADATA_ONLY])
def test_what_an_earlier_run_could_not_deliver(world, backend, config):
    world.export_everything(backend)
    obstacle, backend.status = write(world.out, "in the way"), 503
    record_unmasked(world)
    obstacle.unlink()
    backend.status = 200
    backend.traces.clear()
    world.user_config(config, "plugins.toml")
    world.run("recover")
    for text in (
        files_in(world.out / "atif"),
        files_in(world.out / "atof"),
        b"".join(backend.traces).decode("latin-1"),
    ):
        assert holds(text) == [True, False, False, False]


@pytest.mark.parametrize("config", [PATTERN, METADATA_ONLY])
def test_the_earlier_part_of_a_resumed_session(world, config):
    record_unmasked(world)
    world.user_config(config, "plugins.toml")
    world.export_everything()
    with Rig(1_799_000_000_000_000) as rig:
        rig.call([*HISTORY, assistant("Three plums."), user("And pears?")], "None.", session="s")
    assert holds(files_in(world.out)) == [True, False, False, False]
    (trajectory,) = world.exports().trajectories
    assert sum(step.get("llm_call_count", 0) for step in trajectory["steps"]) == 4


def test_a_session_recorded_without_content_is_exported_as_it_was_live(world):
    world.export_everything(more=METADATA_ONLY)
    with Rig() as rig:
        rig.call(HISTORY[:1], completion(ASKED), session="s")
        rig.call(HISTORY, "Three.", session="s")
    assert [json.loads(world.run("export", "s").stdout)] == world.exports().trajectories


def test_a_bundle_without_content_is_no_conflict_with_its_own_session(world):
    record_unmasked(world)
    world.user_config(METADATA_ONLY, "plugins.toml")
    world.run("export", "s", "-o", path := world.root / "s.relay")
    assert world.json("import", path)["unchanged"] == 1


def test_a_bundle_made_with_the_flag_is_no_conflict_with_its_own_session(world):
    record_unmasked(world)
    world.run("export", "s", "--metadata-only", "-o", path := world.root / "s.relay")
    assert world.json("import", path)["unchanged"] == 1
    assert traces()["s"].title == f"Count the plums with {KEY}"


@pytest.mark.parametrize("kind", ["atif", "atof", "openinference", "html"])
def test_a_file_that_is_exported_again_without_content_leaves_no_copy_with_it(world, kind):
    with Rig() as rig:
        rig.call([user("Count the plums. " * 100)], "Three.", session="s")
    for flags in ((), ("--metadata-only",)):
        world.run("export", "s", "--format", kind, "-o", f"{world.out}/", *flags)
    (path,) = (each for each in world.out.iterdir() if each.name != ".gitignore")
    assert b"plums" not in path.read_bytes()

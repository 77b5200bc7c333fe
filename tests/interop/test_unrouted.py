"""Each real agent has one conversation routed, one unrouted, and one bare that is then imported."""

import pytest

from relay.model.parts import parts_of
from relay.wrapper.setup.demo.provider import Answer
from support import conversations as talk
from support.checks import assert_secret_stays_out_on_resume
from support.rig import only_trace
from support.world import ENVS, World, snapshot

pytestmark = pytest.mark.interop


@pytest.fixture
def recorded(tmp_path, provider, monkeypatch):
    def record(agent, way):
        """Returns the trace, and the requests that the provider got."""
        world = World(tmp_path / way, is_warm=True)
        monkeypatch.setenv("HOME", str(world.home))
        provider.requests.clear()
        if agent == "hermes":
            runs = talk.hermes_conversation(
                world, provider, "${NEMO_RELAY_GATEWAY_URL}" if way == "routed" else provider.url
            )
            flags = ["--hooks", "plugin"]
            world.env["TEST_AWAITS_TITLE"] = "1"
        else:
            runs = {"claude": talk.claude_conversation, "codex": talk.codex_conversation}[agent](
                world, provider, ENVS / "npm"
            )
            flags = ["--route", "off" if way == "unrouted" else "base-url"]
        for arguments in runs:
            if way == "bare":
                talk.run_bare(world, agent, arguments)
            else:
                assert "relay: warning" not in world.run(agent, *flags, "--", *arguments).stderr
        before = files_of(world.home / f".{agent}")
        outcome = world.json("import")
        assert (outcome["new"], outcome["grown"]) == (int(way == "bare"), 0)
        assert (outcome["unknown_rows"], outcome["skipped_files"]) == ({}, {})
        assert files_of(world.home / f".{agent}") == before
        return only_trace(), [request for _, _, request in provider.requests]

    return record


def files_of(folder):
    """Every reader of a SQLite log notes its place in the index beside it."""
    return {path: data for path, data in snapshot(folder).items() if not path.name.endswith("-shm")}


def tokens(record):
    totals = record.totals
    return totals.model_calls, totals.prompt_tokens, totals.cached_tokens, totals.completion_tokens, totals.cost_usd


def assert_requests_are_whole(record, sent):
    """Claude Code's log has no billing line."""

    def parts(request):
        system = [text for each in request.system for text in each.texts if "billing-header" not in text]
        return system, [tool.key for tool in request.tools], [(each.role, each.text) for each in request.history]

    calls, wire = [call for call in record.calls if not call.side], list(map(parts, sent))
    assert {call.incomplete for call in calls} == {""}
    assert [call.number for call in calls if parts(call.request) not in wire] == []
    assert all(call.request.tools and parts_of(call.request) for call in calls)


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_the_log_gives_what_the_traffic_does(recorded, agent):
    routed, sent = recorded(agent, "routed")
    shape = talk.shape_of(routed)
    assert [(prompt, error) for prompt, _, error in shape.turns] == [
        (talk.READ, ""),
        (talk.DELEGATE, ""),
        (talk.FINISH, ""),
    ]
    assert (len(routed.calls), shape.compactions, len(shape.subagents)) == (len(sent), 1, 2 if agent == "claude" else 1)
    assert routed.totals.cost_usd > 0
    for way in ("unrouted", "bare"):
        record, sent = recorded(agent, way)
        assert (talk.shape_of(record), tokens(record)) == (shape, pytest.approx(tokens(routed)))
        assert_requests_are_whole(record, sent)
        assert "titles" in record.totals.unseen_calls


def test_hermess_plugin_gives_what_the_traffic_does_and_its_database_the_totals(recorded):
    routed, _ = recorded("hermes", "routed")
    shape = talk.shape_of(routed)
    assert (len(shape.turns), shape.compactions, len(shape.subagents)) == (3, 1, 2)
    unrouted, sent = recorded("hermes", "unrouted")
    assert talk.shape_of(unrouted) == shape
    assert_requests_are_whole(unrouted, sent)
    assert {call.side for call in unrouted.calls} == {"", "title", "compaction"}
    assert (tokens(unrouted), unrouted.totals.unseen_calls) == (tokens(routed), [])
    imported, _ = recorded("hermes", "bare")
    assert tokens(imported) == tokens(routed)
    assert (talk.shape_of(imported).turns, talk.shape_of(imported).subagents) == (shape.turns, shape.subagents)


@pytest.mark.parametrize(("route", "hooks"), [("unrouted", "plugin"), ("unrouted", "shell"), ("routed", "shell")])
def test_hermes_repeats_a_secret_after_a_resume(world, provider, route, hooks):
    command = ("hermes", *talk.Hermes(world, provider, "chat", route, hooks).flags, "--")
    provider.script = lambda _: Answer("Done.")
    assert_secret_stays_out_on_resume(world, (*command, "-z"), (*command, "chat", "--continue", "-q"))

"""A session is known by what its user typed or named it, and not by what an editor added."""

import pytest

from support.log_writers import Rollout, Transcript, prompts, text, trace_of
from support.rig import Rig, only_trace, user

OPEN_FILE = "<ide_opened_file>cart.py is open.</ide_opened_file>"
SELECTION = "<ide_selection>Lines 1 to 2:\n<b>total</b></ide_selection>"
OPEN_TABS = "# Context from my IDE setup:\n\n## Open tabs:\n- cart.py\n\n## My request for Codex:\n"


@pytest.mark.parametrize(
    "content",
    [
        [text(OPEN_FILE), text(SELECTION), text("Fix it")],
        f"{OPEN_FILE} Fix it",
        [text("<system-reminder>A note.</system-reminder>"), text("Fix it")],
    ],
)
def test_a_claude_code_log_is_titled_by_the_users_words(world, content):
    log = Transcript()
    log.turn(content)
    assert trace_of(world, log).title == "Fix it"


def test_a_codex_log_is_titled_by_the_users_words(world):
    log = Rollout()
    log.ask(f"{OPEN_TABS}Fix it")
    log.answer()
    assert trace_of(world, log).title == "Fix it"


@pytest.mark.parametrize(("agent", "context"), [("claude-code", OPEN_FILE), ("codex", OPEN_TABS)])
def test_a_live_session_is_titled_by_the_users_words_and_keeps_the_whole_prompt(world, agent, context):
    with Rig() as rig:
        rig.hook({"hook_event_name": "UserPromptSubmit", "session_id": "s", "prompt": f"{context}Fix it"}, agent)
    assert (only_trace().title, prompts(only_trace())) == ("Fix it", [f"{context}Fix it"])


@pytest.mark.parametrize("context", [OPEN_FILE, "Here is the user's editor context as a JSON object."])
def test_traffic_alone_is_titled_by_the_users_words(world, context):
    headers = {"x-claude-code-session-id": "s"} if context == OPEN_FILE else {}
    with Rig() as rig:
        rig.call([user(context), user("Fix it")], "Done", headers=headers)
    assert only_trace().title == "Fix it"


@pytest.mark.parametrize("later_bytes", [0, 2 << 20])
def test_the_users_name_for_a_session_is_listed_however_long_ago_it_was_given(world, later_bytes):
    log = Transcript()
    log.turn("ls")
    log.rows.append({"type": "custom-title", "customTitle": "walrus"})
    log.row("progress", data="x" * later_bytes)
    log.rows.append({"type": "ai-title", "aiTitle": "Listing files"})
    log.turn("More")
    trace_of(world, log)
    assert "walrus" in world.run("sessions").stdout


def test_a_codex_thread_has_the_name_in_its_rollout(world):
    log = Rollout()
    log.ask("ls")
    log.event("thread_name_updated", thread_name="walrus")
    log.answer()
    assert trace_of(world, log).name == "walrus"

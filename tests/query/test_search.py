import json

import pytest

from relay.query.search import search
from support.rig import (
    DECEMBER_2026,
    Rig,
    assistant,
    completion,
    reader,
    result,
    user,
)
from support.working import Working


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("FLAKY test", ["prompt"]),
        ("flak", ["prompt"]),
        ("loo", ["tool result", "tool call"]),
        ("oop", []),
        ("東京", ["answer"]),
        ("京都", []),
        ("привет", ["answer"]),
        ("नमस्ते", ["answer"]),
        ("straße", ["answer"]),
        ("🎉", ["answer"]),
        ("src/retry_loop.py:12", ["tool result"]),
        ('" OR * NEAR(a b) -x ^ col:', []),
        ("'; DROP TABLE sessions; --", []),
        ("\0 \ud800", []),
    ],
)
def test_search_finds_any_script_and_takes_no_syntax(text, kinds):
    with Rig() as rig:
        rig.call([user("Fix the flaky test")], completion(assistant("これは東京の都です Привет नमस्ते STRASSE 🎉", "c")))
        rig.call([user("Fix the flaky test"), assistant(None, "c"), result("c", "at src/retry_loop.py:12")], "Done")
    with reader() as store:
        hits = search(store.database, text, 10)
    assert [hit.kind for hit in hits] == kinds
    assert [hit.step for hit in hits] == [
        {
            "prompt": "turn 1",
            "answer": "turn 1, call 1",
        }.get(kind, "turn 1, call 1, look")
        for kind in kinds
    ]


@pytest.mark.parametrize("word", ["platypusgate", "café", "東京"])
@pytest.mark.parametrize("wrappings", [1, 2])
def test_json_escapes_hide_no_word(word, wrappings):
    output = f"first line\n{word} is on the second"
    for _ in range(wrappings):
        output = json.dumps({"output": output, "exit_code": 0})
    with Rig() as rig:
        Working(rig).prompt("Read it").run("cat notes", output)
    with reader() as store:
        (hit,) = search(store.database, word, 10)
    assert (hit.kind, hit.title, hit.project) == ("tool result", "Read it", "/srv/shop")
    assert f"first line {word} is" in hit.snippet


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("to İstanbul", "İstanbul"),
        ("nai\u0308ve", "nai\u0308ve"),
        ("🤖Generated", "generated"),
        ("a\u19b0b", "a\u19b0b"),
    ],
)
def test_the_index_and_a_search_agree_on_where_words_start(text, word):
    with Rig() as rig:
        rig.call([user(text)], "Done")
    with reader() as store:
        assert [hit.snippet for hit in search(store.database, word, 10)] == [text]


def test_hits_come_in_the_order_of_their_times_whenever_they_were_stored(world):
    for name, days in (("yesterday", 1), ("today", 0), ("long ago", 300)):
        with Rig(at=DECEMBER_2026 - days * 86400 * 10**6) as rig:
            Working(rig, name).prompt("Why is it flaky?").answer()
    assert [hit["session"] for hit in world.json("search", "flaky", "--limit", "2")] == ["today", "yesterday"]


def test_a_word_matches_from_its_start_whatever_else_the_step_holds(world):
    with Rig() as rig:
        Working(rig).prompt("Go").run("make test", "the latest build")
    assert [hit["kind"] for hit in world.json("search", "test")] == ["tool call"]

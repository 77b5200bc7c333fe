"""What is stored is what was sent."""

import json

from hypothesis import given
from hypothesis import strategies as st

from relay.recorder.repeats import RepeatParser, _Item
from support.values import VALUES

MESSAGES = st.lists(st.fixed_dictionaries({"role": st.just("a" * 60), "content": VALUES}) | VALUES, max_size=5)


@given(st.lists(st.tuples(MESSAGES, VALUES), max_size=4), st.sampled_from([None, 1]), st.data())
def test_parsing_with_memory_equals_parsing_afresh(requests, indent, data):
    parser, history = RepeatParser(lambda value: value), []
    for added, other in requests:
        history = [{"first": 1}, *history[1 : data.draw(st.integers(1, 9))], *added]
        text = json.dumps(
            {"messages": history, "other": other}, indent=indent, ensure_ascii="ud800" in repr([history, other])
        )
        body = text.encode()
        assert parser.parse(body) == json.loads(body)
        at = data.draw(st.integers(0, len(body) - 1))
        for damaged in (body[:at], body[:at] + body[at + 1 :], body + b"x"):
            if (parsed := parser.parse(damaged)) is not None:
                assert parsed == json.loads(damaged)


def test_a_repeated_message_is_parsed_once():
    kept, history = [], []
    parser = RepeatParser(lambda value: kept.append(value) or value)
    for number in range(20):
        history.append({"role": "user", "content": f"{number} " + "x" * 60})
        parser.parse(json.dumps({"messages": history}).encode())
    assert [value for value in kept if isinstance(value, dict)] == history


def test_histories_of_any_size_are_parsed_once_side_by_side():
    parsed, histories = [], [[], [], []]
    parser = RepeatParser(lambda value: parsed.append(value) or value)
    for number in range(45):
        history = histories[number % 3]
        history.append({"image": f"{number} " + "x" * 1_000_000})
        assert parser.parse(json.dumps({"messages": history}).encode()) == {"messages": history}
    assert sum(isinstance(value, dict) for value in parsed) == 45


def test_a_large_item_that_differs_only_within_is_not_taken_for_the_old_one():
    parser = RepeatParser(lambda value: value)
    for middle in "aab":
        document = {"messages": [{"image": "x" * 100_000 + middle + "x" * 100_000}]}
        assert parser.parse(json.dumps(document).encode()) == document


EDITS = st.lists(st.tuples(st.integers(0, 120), st.integers(0, 3), st.lists(st.integers(0, 20), max_size=3)))


@given(EDITS, st.sampled_from([None, 1]))
def test_a_long_history_is_parsed_rightly_however_it_is_edited(edits, indent):
    parser, history = RepeatParser(lambda value: value), [{"text": "x" * 60, "n": n % 70} for n in range(100)]
    for at, removed, added in [(0, 0, [])] * 3 + edits:
        history[at : at + removed] = [{"text": "x" * 60, "n": n} if n % 5 else n for n in added]
        assert parser.parse(json.dumps({"messages": history}, indent=indent).encode()) == {"messages": history}


def test_a_long_history_takes_few_comparisons(monkeypatch):
    parser, compared, is_at = RepeatParser(lambda value: value), [], _Item.is_at
    body = json.dumps({"messages": [{"n": n, "text": "x" * 60} for n in range(3200)]}).encode()
    parser.parse(body)
    parser.parse(body)
    monkeypatch.setattr(_Item, "is_at", lambda *given: compared.append(given) or is_at(*given))
    assert parser.parse(body) == json.loads(body)
    assert len(compared) == 100

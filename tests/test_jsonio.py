from hypothesis import given
from hypothesis import strategies as st

from relay.util.jsonio import clean, dumps_exact, parse_object, parse_objects
from support.values import VALUES

ODD = st.sampled_from(
    [b"[DONE]", b"", b" {}", b"{", b'{"a":1},{}', b'{"a":[{}', b"{}]}", b"\xff", b'{"n":%s}' % (b"9" * 30)]
)
WHOLE = VALUES.map(lambda value: dumps_exact({"value": value}))


@given(st.lists(WHOLE, max_size=4), ODD, st.integers(0, 4))
def test_parsing_many_at_once_equals_parsing_each(texts, odd, at):
    texts.insert(at, odd)
    assert parse_objects(texts) == [parse_object(text) for text in texts]


def test_a_text_with_nothing_to_clean_is_not_held_twice():
    text = "naïve → 😀"
    assert (clean(text) is text, clean("\ud83d\ude00 \ud83d")) == (True, "😀 \ufffd")

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.util.shell import parse

SEEDED = settings(derandomize=True, deadline=None, max_examples=300)
PIECES = [*" \n\t;&|()<>'\"\\$`#=a1", "<<", "$(", "$((", "sh -c ", "eval ", "sudo ", "find -exec ", "git -C "]


def programs(text):
    return [" ".join(command.innermost()) for command in parse(text).commands]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a 1 && b || c; d | e |& f & g\nh", ["a 1", *"bcdefgh"]),
        ("a 2>&1 >out &>all b", ["a b"]),
        ("a 'x; y' \"z | w\" v\\;u # b; c", ["a x; y z | w v;u"]),
        ("a#b $'c\\'d'", ["a#b c\\'d"]),
        ('a "$(b "c)")" `d` <(e)', ["b c)", "d", "e", 'a $(b "c)") `d` <(e)']),
        ("if a; then b; fi", ["a", "b", "fi"]),
        ("a <<'E'\nb $(c)\nE\nd", ["a", "d"]),
        ("a <<-E\nb's $(c)\n\tE\nd", ["a", "c", "d"]),
        ("bash <<'E'\nb\nE", ["bash", "b"]),
        ("a $((1 << 2))\nb", ["a $((1 << 2))", "b"]),
        ("a\nb 'c", ["a", "b c"]),
        ("X=1 sudo -u me timeout -k 1 5s /bin/a b", ["a b"]),
        ("command -v a", ["command -v a"]),
        ("bash -lc 'a; b'", ["bash -lc a; b", "a", "b"]),
    ],
)
def test_a_script_is_split_as_a_shell_splits_it(text, expected):
    assert programs(text) == expected


@SEEDED
@given(st.lists(st.text(max_size=8), max_size=5))
def test_quoted_words_come_back_whole(words):
    assert parse(shlex.join(["program", *words])).commands[0].words == ["program", *words]


@SEEDED
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_no_text_hides_the_line_before_it(text):
    assert programs(f"first line\n{text}")[0] == "first line"

"""Finds the literal that a secret-like name is given, in config files, source code, commands and URLs."""

import re
import string
from collections.abc import Iterator

from relay.masking.shapes import Prefilter, TextRange
from relay.masking.values import STEMS, SUFFIXES, Holds, held_by, is_expression, is_identifier, is_scrambled, is_secret

_QUOTE = r"""\\{0,7}["'`]"""  # escaped, inside JSON that is no document of its own
_TRIPLE_QUOTE = "\"{3}|'{3}"
_GAP = r"[ \t]{0,64}"
_TYPE = r"(?::[ ]?[&\w.\[\]' |]{1,24}?|[ ]string|\[\])"
# What can stand between a name and its value. The first that fits is taken.
_LINKS = {
    "paired": rf"(?:{_QUOTE})?,?\s{{1,64}}(?:{_QUOTE})?(?:value|default)(?:{_QUOTE})?[ ]?[=:]{_GAP}",
    "declared": r'" \{[^{}]{0,200}?\bdefault[ ]{1,16}=[ ]',
    "fallback": rf"(?::-|(?:{_QUOTE}[\])])?[ ](?:\|\||\?\?|\?:|or)[ ])",
    "compared": rf"(?:{_QUOTE}\])?[ ]?[=!]==?[ ]?",
    "typed": rf"{_TYPE}[ ]=[ ](?=[&b]?{_QUOTE})",
    "wrapped": rf"[ ]=(?:[ ]\()?\r?\n{_GAP}(?={_QUOTE})",  # as a formatter breaks a long line
    "assigned": rf"(?:{_QUOTE}\]?|\]|\*\*)?{_GAP}(?:=>|[:?]?=|:(?!:)(?:\*\*|[ ][|>]-?\s{{1,64}})?){_GAP}",
    "element": r">(?=[^<\n]{1,256}</)",
    "argument": rf"(?:{_QUOTE},[ ]?|\()(?={_QUOTE})",
    "spaced": r"[ \t]{1,64}(?:is:?[ ]|to[ ])?",
}
_LINK = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _LINKS.items())
_MORE_WORDS = r"(?:_[a-z0-9]{1,16}){1,2}(?=[\"' ]?[=:])"
_NAMES = {
    stem: re.compile(rf"{stem}{ending}(?:[_.-]?(?:{SUFFIXES})|{_MORE_WORDS})?(?!\w)(?={_LINK})")
    for stem, ending in STEMS.items()
}
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_-."
_JUDGED = 256  # of a value with no quotes, so that no long run is read again for every name within it
_SCHEME = r"(?:(?i:bearer|basic|token|bot|apikey)[ ])?"
_WRAPPING = r"(?:[bfru@&]|(?:\[\]byte|SecretStr|String::from|Some)\()?"
_QUOTED = re.compile(rf"{_WRAPPING}({_TRIPLE_QUOTE}|{_QUOTE}){_SCHEME}((?:(?!\1)[^\n]){{1,8192}}+)\1")
_BARE = re.compile(rf"{_SCHEME}([^\s\"'`\\]{{1,{_JUDGED}}})")
_REST = re.compile(r"[^\s\"'`\\&]+")
_NOT_A_LONE_VALUE = re.compile(r"=\w|[()]|^\*|[^ -~]")
_NEXT_FIELD = re.compile(r"[;&,][A-Za-z_][\w-]*[=:]|</|;[A-Z][a-z]+$")
_NEXT_SETTING = re.compile(r"[;&][A-Za-z][a-z_]{2,}[A-Za-z]*=|;[A-Z]+=")
_END_OF_QUERY_VALUE = re.compile(r"[&#)<>]")
_LINE_START = re.compile(r"(?:^|\n|\\n|:\d{1,6}:)[\s\d+>|→:-]*(?:export )?$")
_SECTION = re.compile(r"^\[[\w .:-]{1,64}\]\r?$", re.MULTILINE)
_LINE_END = re.compile(r"[ \t]*(?:$|\r|\n|\\[rn]|#)")


def assigned_secrets(seen: Prefilter) -> Iterator[tuple[TextRange, Holds]]:
    text, lowered = seen.text, seen.lowered
    for stem, pattern in _NAMES.items():
        at = lowered.find(stem) if stem in seen.lowered_gist else -1
        while at >= 0 and (match := pattern.search(lowered, at)):
            at = match.end()
            if found := _value_of(text, match):
                yield found
                (_, at), _ = found


def is_secret_field(name: str, value: str) -> bool:
    """Tell whether a value is secret, where a document has already told it apart from its name."""
    return not _is_known_to_be_innocent(name, value) and is_secret(value, held_by(name), may_be_a_word=True)


def _is_known_to_be_innocent(name: str, value: str) -> bool:
    match name.lower():
        case "key":
            return is_identifier(value)
        case "pass":  # a count of tests
            return value.isdigit()
        case "pwd":
            return value.startswith("/")
    return False


def _value_of(text: str, match: re.Match[str]) -> tuple[TextRange, Holds] | None:
    before = text[max(0, match.start() - 80) : match.start()]
    lead = before.rstrip(_NAME_CHARACTERS)
    name = before[len(lead) :] + text[match.start() : match.end()]
    if lead.endswith("\\") and name[0] in "nrt":
        lead, name = lead + name[0], name[1:]
    link = match.lastgroup or ""
    if not (holds := held_by(name)):
        return None
    if link in ("spaced", "argument") and name in ("pass", "Pass"):  # the verb
        return None
    if quoted := _QUOTED.match(text, match.end(link)):
        is_certain = link in ("assigned", "typed", "paired", "declared", "fallback") or name.startswith("--")
        is_in_sql = link == "spaced" and name == "PASSWORD"
        span, may_be_a_word = quoted.span(2), is_certain or is_in_sql
    elif bare := _bare_value(text, match, lead, name):
        span, may_be_a_word = bare
    else:
        return None
    value = text[span[0] : span[1]]
    if name.isupper() and value.istitle():  # under such a name it is no label
        value = value.lower()
    if _is_known_to_be_innocent(name, value) and not lead.endswith(("?", "&")):
        return None
    if link == "spaced" and not quoted and _is_more_than_a_value(name, value):
        return None
    if not is_secret(value, holds, may_be_a_word=may_be_a_word):
        return None
    rest = _REST.match(text, span[1]) if len(value) == _JUDGED and not quoted else None
    return (span[0], rest.end() if rest else span[1]), holds


def _bare_value(text: str, match: re.Match[str], lead: str, name: str) -> tuple[TextRange, bool] | None:
    """Return where an unquoted value is, and whether a mere word there is the secret and not code or prose."""
    link = match.lastgroup or ""
    sign = text[match.start(link) : match.end(link)]
    if sign == ":" and lead.endswith(":") and not _LINE_START.search(lead):  # a part of a longer name, as in an ARN
        return None
    if name == "PASS" and sign.startswith((":", " ")):  # a test's verdict
        return None
    if link == "compared" or (bare := _BARE.match(text, match.end(link))) is None or bare[1].startswith("--"):
        return None
    is_in_query = sign == "=" and lead.endswith(("?", "&", "&amp;"))
    is_variable = sign == "=" and name.isupper()
    is_generated = _LINE_START.search(lead) and not _NEXT_SETTING.search(bare[1]) and is_scrambled(bare[1])
    value = bare[1].rstrip(",;") if is_generated else _without_what_follows(bare[1], is_in_query=is_in_query)
    if not value or is_expression(value):
        return None
    start, stop = bare.start(1), bare.start(1) + len(value)
    is_whole_line = _LINE_START.search(lead) and _LINE_END.match(text, stop)
    is_in_section = _SECTION.search(text, max(0, start - 1000), start) if is_whole_line else None
    is_setting = is_whole_line and (sign.startswith(":") or (sign == "=" and "." in name) or is_in_section)
    is_in_connection_string = sign == "=" and lead.endswith(";")
    is_option = sign == "=" and name.startswith("-")
    is_literal = is_in_query or is_variable or is_setting or is_in_connection_string or is_option
    return (start, stop), bool(is_literal or link in ("element", "paired") or sign == ":-")


def _without_what_follows(value: str, *, is_in_query: bool) -> str:
    if end := (_END_OF_QUERY_VALUE if is_in_query else _NEXT_FIELD).search(value):
        value = value[: end.start()]
    unopened = "".join(closing for opening, closing in ("()", "[]", "{}") if opening not in value)
    return value.rstrip(",;:." + unopened)


def _is_more_than_a_value(name: str, value: str) -> bool:
    """Tell whether what follows a name and a space is another option, or the rest of a sentence."""
    return bool(re.match(r"[a-z]+=", value) if name.startswith("-") else _NOT_A_LONE_VALUE.search(value))

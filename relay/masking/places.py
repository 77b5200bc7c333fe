"""Finds secrets by their fixed place in a URL, a header or a well-known command."""

import re
from collections.abc import Iterator

from relay.masking.names import Holds
from relay.masking.prefilter import Sighting
from relay.masking.shapes import Span
from relay.masking.urls import url_passwords
from relay.masking.values import is_secret

_ARGUMENT = r"""["']?([^\s"'`\\]{1,256})"""
_USER_AND_PASSWORD = r"""\(["'][^"'\n]{1,100}["'], ?["']([^"'\n]{1,256})["']\)"""
_OPTIONS = r"(?:\\\r?\n|[^\n|;&]){0,400}?"

# In lower case, by the literal that each opens with. The group is the secret.
_PASSWORD_PLACES = (
    ("mysql", rf"(?:dump|admin)? {_OPTIONS}(?<= )-p(?!\d+\b|(?:rint0?|rune|erm|ath)\b){_ARGUMENT}"),
    ("mongo", rf"(?:sh|dump|restore)? {_OPTIONS}(?<= )-p (?!\d+\b){_ARGUMENT}"),
    ("sqlcmd ", rf"{_OPTIONS}(?<= )-p {_ARGUMENT}"),
    ("sshpass ", rf"-p ?{_ARGUMENT}"),
    ("redis-cli ", rf"{_OPTIONS}(?<= )-a {_ARGUMENT}"),
    (" login ", rf"(?=-|\S+ -){_OPTIONS}(?<= )-p {_ARGUMENT}"),
    ("curl ", rf"""{_OPTIONS}(?<= )(?:-u|--user) ["']?[^\s:"']{{0,100}}:{_ARGUMENT}"""),
    ("jdbc:oracle:", r"(?:thin|oci):\w{1,128}/([^\s@\"']{1,256})@"),
    (":5432:", r"[\w*-]{1,64}:[\w*-]{1,64}:(\S{1,256})"),  # .pgpass
    ("password is generated for ", r"\S{1,100}: (\S{1,256})"),
    ("identified ", r"(?:with \w{1,40} )?by '([^'\n]{1,256})'"),
    ("machine ", r"\S{1,100}\s{1,16}login \S{1,100}\s{1,16}password (\S{1,256})"),
    ("auth", rf"[ =]{{0,3}}{_USER_AND_PASSWORD}"),
    (".login", _USER_AND_PASSWORD),
)
_KEY_PLACES = (
    ("bearer ", r"([\w.~+/-]{16,}+=*)"),
    ("://", r"([a-z0-9]{16,256})@"),
    ("sig", r"(?<=[?&;-]sig)(?:nature)?=([\w%+/=-]{16,})"),
    ("appid=", r"([a-f0-9]{32})\b"),
    ("hooks.slack.com/services/", r"(\w{1,32}/\w{1,32}/\w{16,})"),
    ("/api/webhooks/", r"\d{1,32}/([\w-]{16,})"),
    ("api.telegram.org/bot", r"\d{1,32}:([\w-]{16,})"),
    ("cookie: ", r"[^\n]{0,500}?(?:sess|sid)[\w.-]{0,16}=([\w%+/=.-]{16,})"),
)
_PLACES = [
    (opening, re.compile(re.escape(opening) + rest, re.ASCII), holds)
    for places, holds in ((_PASSWORD_PLACES, Holds.A_PASSWORD), (_KEY_PLACES, Holds.A_KEY))
    for opening, rest in places
]
_BEFORE_A_SOCKET = re.compile(r"\w:(?!//)([^\s:\"'`]{1,256})$")  # user:password@tcp(host), as Go's drivers take it


def placed_secrets(seen: Sighting) -> Iterator[tuple[Span, Holds]]:
    text, lowered = seen.text, seen.lowered
    for opening, place, holds in _PLACES:
        if opening in seen.lowered_gist:
            for match in place.finditer(lowered):
                if is_secret(text[match.start(1) : match.end(1)], holds, may_be_a_word=True):
                    yield match.span(1), holds
    if "://" in seen.gist and "@" in seen.gist:
        for span in url_passwords(text):
            yield span, Holds.A_PASSWORD
    at = lowered.find("@tcp(")
    while at >= 0:
        found = _BEFORE_A_SOCKET.search(text, max(0, at - 100), at)
        if found and is_secret(found[1], Holds.A_PASSWORD, may_be_a_word=True):
            yield found.span(1), Holds.A_PASSWORD
        at = lowered.find("@tcp(", at + 1)

"""What a name says of the value that it is given."""

import enum
import functools
import re


class Holds(enum.IntEnum):
    NOTHING = 0
    PERHAPS_A_KEY = 1  # `token`, `FOO_KEY`: only a value that looks random is one
    A_KEY = 2
    A_PASSWORD = 3  # which may be an ordinary word


# A secret-like name holds one of these, and ends soon after it.
STEMS = {
    "pass": "(?:word|wd|phrase|code)?",
    "pw": "d?",
    "psk": "",
    "secret": "",
    "key": "s?",
    "token": "",
    "auth": "(?:orization)?",
    "credential": "s?",
}
SUFFIXES = r"\d{1,2}|base|b64|base64|data|value|hex|raw|plain|prod|production|staging|dev|test|live|old|new"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SUFFIX = re.compile(f"{SUFFIXES}|b")
_PASSWORD = re.compile(r"\w*(?:passw(?:or)?d|passphrase|passcode)|(?:require|store|key|ssh|db|root)pass|masterauth")
_KEY_KINDS = (
    "api|access|secret|private|auth|signing|encryption|master|license|account|app|client|subscription|admin|service"
    "|bearer|refresh|bot|hmac|shared|consumer|deploy|security|oauth"
)
_KEY = re.compile(rf"(?:{_KEY_KINDS})(?:keys?|token)$|secret$")
_NOT_SECRET = {  # what each of these words may follow
    "key": re.compile(
        "public|pub|publishable|site|host|gpg|cache|sort|primary|foreign|partition|row|idempotency|dedup|routing|object"
        "|s3|lock|translation|issue|project|request|first|second|last|next"
    ),
    "token": re.compile(
        "page|next|prev|continuation|cursor|sync|resume|lock|request|idempotency|cancellation|correlation"
        "|eos|bos|pad|unk|sep|cls|mask|first|last"
    ),
    "pass": re.compile("first|second|last|render|fastcgi|uwsgi|low|high|multi"),
    "secret": re.compile("existing"),
}
_DESCRIPTIONS = re.compile(
    "file|path|dir|name|id|arn|ur[il]|endpoint|host|user|username|env|var|ref|header|prefix|type|field|param|format|hash"
    "|length|len|size|min|max|limit|ttl|expiry|expires|timeout|version|algorithm|provider|policy|pattern|re|regex|command"
)
_ABOUT_A_SECRET = frozenset(
    [
        "no",
        "non",
        "is",
        "has",
        "use",
        "show",
        "hide",
        "enable",
        "require",
        "allow",
        "forgot",
        "invalid",
        "missing",
        "min",
        "max",
    ]
)


@functools.lru_cache(maxsize=4096)
def held_by(name: str) -> Holds:
    words = [word.lower() for word in _WORDS.findall(name)]
    while words and _SUFFIX.fullmatch(words[-1]):
        words.pop()
    if not words or name == "proxy_pass" or (words[0] in _ABOUT_A_SECRET and not name.isupper()):
        return Holds.NOTHING
    holds = _held_by_last_word(words)
    if not holds and name.isupper() and not any(map(_DESCRIPTIONS.fullmatch, words[-2:])):
        # DB_PASSWORD_READONLY is one, but what follows may as well be about one. So a mere word is no secret here.
        holds = min(Holds.A_KEY, max(_held_by_last_word(words[:-1]), _held_by_last_word(words[:-2])))
    return holds


def _held_by_last_word(words: list[str]) -> Holds:
    last, qualifier = "".join(words[-1:]), "".join(words[-2:-1])
    if _PASSWORD.fullmatch(last):
        return Holds.A_PASSWORD
    if last in _NOT_SECRET and _NOT_SECRET[last].fullmatch(qualifier):
        return Holds.NOTHING
    is_made_up_by_people = last == "secret" and qualifier in ("jwt", "session", "cookie", "client", "webhook")
    if last in ("pass", "pw", "pwd", "psk") or is_made_up_by_people:
        return Holds.A_PASSWORD
    if _KEY.search(qualifier + last):
        return Holds.A_KEY
    if last in ("key", "auth", "authorization", "credential", "credentials") or last.endswith("token"):
        return Holds.PERHAPS_A_KEY
    return Holds.NOTHING

"""Judges whether a name suggests a secret, and whether its value is the secret itself or only refers to one."""

import enum
import functools
import re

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

_NAME_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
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
_ABOUT_A_SECRET = re.compile("no|non|is|has|use|show|hide|enable|require|allow|forgot|invalid|missing|min|max")

_REFERENCE = re.compile(
    r"""
      .*(?:\$\{|\$\(|\{\{|\#\{|<%|%\(\w+\)s).*
    | .*\{[\w.\[\]]*\}.*
    | \$(?:env:)?(?:[A-Z_][A-Z0-9_]*|[A-Za-z_]+\d?|\d)(?:[/:.[-].*)?
    | %[A-Za-z_]+%?
    | [<\[(].*[>\])]
    | [*&!@:][A-Za-z_-]+
    | (?:vault|env|file|arn|secretsmanager|ssm|ref|keyring|os\.environ|projects)[:/+].*
    | [\^~]?\d+\.\d+\.\d+\S*
    | ENC[(\[].*
    | [a-z][a-z0-9+]*://.*
    | [A-Z]+[0-9]?(?:_[A-Z]+[0-9]{0,2})+
    | (?:os\.getenv|process\.env)\b.*
    """,
    re.VERBOSE | re.DOTALL,
)
_PATH = re.compile(
    r"""
      (?:~|\.{1,2})/.* | [A-Za-z]:[\\/].*
    | /(?:etc|run|var|home|tmp|usr|opt|srv|root|mnt|app|Users)/.*
    | (?:/[A-Za-z][a-z_.-]+\d{0,2})+/?
    | [a-z0-9_.-]*(?:/[a-z0-9_.-]+)+/?
    | [\w./-]+\.(?:pem|key|json|txt|ya?ml|p12|pfx|crt|pub|env|gpg|jks|py|[jt]sx?|html|md|go|rs|rb|java)(?::\d+)*
    """,
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(
    r"your|placeholder|redacted|masked|changeme|(?:change|replace|insert|paste)[_-]|example(?![a-z])|dummy|[_-]here$"
    r"|x{4}|\*{3}|\.{3}|[•…]",
    re.IGNORECASE,
)
_ABOUT_SECRETS = re.compile(r"pass|pwd|secret|key|token|auth|cred", re.IGNORECASE)
_KEYWORDS = re.compile(
    "true|false|none|null|nil|undefined|yes|off|required|optional|string|str|text|bytes|bool|boolean|int|number|any"
    "|object|hidden|unknown|empty|unset|default|disabled|enabled|prompt|stdin|include|omit|failed|incorrect|invalid"
    "|expired|missing|changed|updated|varchar|inherit|hash|hashed"
)
_WORDS = re.compile(r"[^\W\d]+(?:[-.:/][^\W\d]+)*[.:!?]?")
_NAME_PART = (
    r"(?:[A-Za-z][a-z]{0,6}(?:25519|256|512|32|64|2|3)(?!\d)|PKCS\d+|[vV]\d"  # numbers that belong to a word
    r"|[A-Za-z][a-z]+|[A-Z]{2,12}(?![a-z])|[A-Za-z](?=[A-Z][a-z]{3})|_[a-z](?![a-z])|_)"
)
_CODE_NAME = re.compile(rf"{_NAME_PART}++\d?")
_SLUG = re.compile(r"[a-z]+\d{0,3}(?:[-_.:/](?:[a-z]+\d{0,3}|\d{1,8}))+")
_CALL_OR_INDEX = re.compile(r"[!&*@$(]*[A-Za-z_][\w$]*+(?:(?:\??\.|->|::)[\w$]++)*+!?(?:[(\[<{})]|$)")
_PROSE = re.compile(r"\b(?:is|be|not|must|the|too|at|to|of|for)\b|[,|(]")
_RUNS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+|[\W_]+")
_SURELY_ELSEWHERE = re.compile(
    r"\$[{(].*[})]$|\{\{|<.*>$|\w+://|arn:|ENC[(\[]|~/|\.\.?/|\$[A-Z_0-9]+$|[\^~]?\d+\.\d+\.\d"
)
_UUID_OR_HEX = re.compile(r"[0-9a-fA-F-]+|[\w.-]+-[0-9a-f]{32,}")
_SORTS_THAT_FORMS_ASK_FOR = tuple(map(re.compile, ("[a-z]", "[A-Z]", r"\d", "[!@#$%^&*?]")))
_HOST_OR_VERSION = re.compile(r"[:/]|\.(?:com|net|org|io|dev|test|local|internal|corp)$|(?<!\d)\d[-.]\d")
_STOCK_WORD = re.compile(
    r"""
      \w*(?:passw|secret|token)\w* | pass | pwd | (?:api)?key | auth | test(?:ing)? | fake | mock | demo | sample
    | dev(?:elopment)? | local(?:host)? | staging | prod(?:uction)? | default | admin | root | user | guest
    | app | api | web | server | service | database | postgres(?:ql)? | mysql | mariadb | mongo(?:db)? | redis
    | the | not | for | needed | required
    """,
    re.VERBOSE | re.IGNORECASE,
)
_KEY_CHARACTERS = re.compile(r"[\w+/=.~:|-]+", re.ASCII)


class Holds(enum.IntEnum):
    NOTHING = 0
    PERHAPS_A_KEY = 1  # `token`, `FOO_KEY`: only a value that looks random is one
    A_KEY = 2
    A_PASSWORD = 3  # which may be an ordinary word


@functools.lru_cache(maxsize=4096)
def held_by(name: str) -> Holds:
    words = [word.lower() for word in _NAME_WORDS.findall(name)]
    while words and _SUFFIX.fullmatch(words[-1]):
        words.pop()
    if not words or name == "proxy_pass" or (_ABOUT_A_SECRET.fullmatch(words[0]) and not name.isupper()):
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


def is_secret(value: str, holds: Holds, *, may_be_a_word: bool) -> bool:
    """Judge a value. `may_be_a_word` is for places where nothing but the secret itself could stand."""
    if not holds or len(value) < 4:
        return False
    if is_scrambled(value) and holds is not Holds.PERHAPS_A_KEY:
        return True
    if _stands_in(value):
        return False
    if holds is Holds.PERHAPS_A_KEY:
        return _looks_random(value)
    if " " in value:
        return may_be_a_word and holds is Holds.A_PASSWORD and _is_passphrase(value)
    if not any(map(str.isalnum, value)):
        return False
    if _is_wording(value):
        return may_be_a_word and holds is Holds.A_PASSWORD and not _is_label(value)
    if holds is Holds.A_KEY:
        return len(value) >= 8
    return may_be_a_word or (len(value) >= 6 and not value.replace(".", "").isdigit())


def is_scrambled(value: str) -> bool:
    """Tell whether a value looks generated. By chance it may then open like a reference, a call or a path."""
    if len(value) < 10 or not value.isascii() or " " in value or _SURELY_ELSEWHERE.match(value):
        return False
    runs = _RUNS.findall(value)
    has_all_sorts = any(map(str.isdigit, runs)) or sum(map(str.isupper, runs)) > 2
    in_words = sum(len(run) for run in runs if len(run) > 3 and run.isalpha())
    is_wordy = in_words >= len(value) / 2
    return has_all_sorts and any(map(str.islower, runs)) and not is_wordy and len(runs) > 0.45 * len(value)


def _looks_random(value: str) -> bool:
    if len(value) < 16 or not _KEY_CHARACTERS.fullmatch(value) or value.isdigit():
        return False
    return not (_is_wording(value) or _SLUG.fullmatch(value) or value.startswith(("sha256", "sha512")))


def is_distinctive(value: str, holds: Holds) -> bool:
    """Tell whether a secret would hardly turn up as anything else, as `postgres` and `test-token-1` would."""
    if not any(map(str.isalpha, value)):
        return False
    if _is_chosen_phrase(value, holds):
        return True
    if " " in value:
        return False
    if is_scrambled(value) or _looks_random(value):
        return True
    if all(sort.search(value) for sort in _SORTS_THAT_FORMS_ASK_FOR):
        return True
    is_ordinary = _ABOUT_SECRETS.search(value) or _SLUG.fullmatch(value) or _is_wording(value)
    return any(map(str.isdigit, value)) and not is_ordinary


def _is_chosen_phrase(value: str, holds: Holds) -> bool:
    """Tell whether a value has enough words and digits of its own, as `tulip-orange-4821` has.

    A key's name is also given the name of a stored secret, and words with spaces may be a hint. Those need more.
    """
    if _HOST_OR_VERSION.search(value):
        return False
    words = [run for run in _RUNS.findall(value) if run.isalpha() and len(run) > 2 and not _STOCK_WORD.fullmatch(run)]
    digits = "".join(filter(str.isdigit, value)).lstrip("0")
    parts = len(words) + min(len(digits), 2)
    return parts >= (3 if holds is Holds.A_PASSWORD and " " not in value else 4)


def is_identifier(value: str) -> bool:
    """Tell whether a value is a hash or a UUID, which is what a plain `key` mostly is."""
    return _UUID_OR_HEX.fullmatch(value) is not None


def is_expression(value: str) -> bool:
    """Tell whether an unquoted value, in a place that could be source code, is an expression."""
    if is_scrambled(value):
        return False
    if value.endswith(("(", "[")):
        return True
    if value[0] in "([{" or (_CODE_NAME.fullmatch(value) and _names_a_secret(value)):
        return True
    if (match := _CALL_OR_INDEX.match(value)) is None:
        return False
    names = re.findall(r"\w+", match[0])
    if len(names[-1]) > 1 and names[-1].isdigit():  # No attribute is a number, and no tuple is so long.
        return False
    is_lone_word = names == [value]
    return not is_lone_word and all(len(name) < 4 or _CODE_NAME.fullmatch(name) for name in names)


def _stands_in(value: str) -> bool:
    if _KEYWORDS.fullmatch(value.lower().rstrip(".")) or value != value.strip() or value[0] in ",)}]^\\":
        return True
    return bool(_REFERENCE.fullmatch(value) or _PATH.fullmatch(value) or _PLACEHOLDER.search(value))


def _is_wording(value: str) -> bool:
    """Tell whether a value is words, or a name in code. A long run of letters in no order is neither."""
    if _WORDS.fullmatch(value) and (len(value) < 16 or not value.isascii()):
        return True
    can_be_said = len(re.findall("[aeiouy]", value.lower())) >= len(value) / 5
    is_named = can_be_said and all(map(_CODE_NAME.fullmatch, re.split("[-.:/]", value)))
    return is_named and (not value[-1].isdigit() or _ABOUT_SECRETS.search(value) is not None)


def _is_label(value: str) -> bool:
    """Tell whether words only name a password, as `form.login.hint` does and `Monkey-River-Lamp` does not."""
    if not value.isascii() or "." in value:
        return True
    says_the_word = any(map(_ABOUT_SECRETS.match, _RUNS.findall(value)))
    if _is_chosen_phrase(value, Holds.A_PASSWORD) and not says_the_word:
        return False
    return value.istitle() or _names_a_secret(value)


def _names_a_secret(value: str) -> bool:
    """Tell whether a value is a secret's name, as `password` and `dbPassword` are and `mysecretpassword` is not."""
    is_one_long_word = value.isalpha() and value.islower() and len(value) > len("credentials")
    return _ABOUT_SECRETS.search(value) is not None and not is_one_long_word


def _is_passphrase(value: str) -> bool:
    """Tell a passphrase from a sentence about one, which has a capital or says the word."""
    return value.isascii() and value[0].islower() and not (_ABOUT_SECRETS.search(value) or _PROSE.search(value))

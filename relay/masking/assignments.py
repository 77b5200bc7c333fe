"""Finds secrets by where they stand: after a secret-like name, or in a URL, a header or a well-known command."""

import re
import string
from collections.abc import Iterator
from urllib.parse import unquote

from relay.masking.shapes import TextRange, compiled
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
    stem: rf"{stem}{ending}(?:[_.-]?(?:{SUFFIXES})|{_MORE_WORDS})?(?!\w)(?={_LINK})" for stem, ending in STEMS.items()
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

# The user may be a mail address. The rest stops at the next URL, so no text is scanned twice.
_LOGIN = re.compile(r"""://(?P<user>[^\s/:@"'\\]{0,256}(?:@[\w.-]{1,256})?):(?P<rest>(?:(?!://)[^\s"]){1,512})""")
_AT = re.compile(r"@(?!sha\d+:)")
_ENDS_A_HOST = re.compile(r"[/'\\]")
_QUOTING = re.compile(r"['\\]")
_PORT = re.compile(r"(\d{1,5})[/?#'\\,;)\]>]")
_PORT_TO_FILL_IN = re.compile(r"(?:\$\w+|\$?\{.*\}|\$\(.*\)|<.*>|\[.*\]|%\w+%?|\*|\w*port)/", re.IGNORECASE)
_QUERY = re.compile(r"[?&;][a-z]\w+=")
_FULL_HOST = re.compile(r"(?:[\w-]+(?:\.[\w-]+)+|[\w-]+:\d+|localhost)[/:]")
_PLAIN_PATH = re.compile(r"[a-z][a-z0-9_-]+(?:/[A-Z]?[a-z0-9_.~-]*)+")
_HOST_AND_PORT = re.compile(r"[\w.-]+:\d{2,5}(?:/|$)")
_SURELY_A_HOST = re.compile(r"localhost|[\d.]+")
_VERSION = re.compile(r"(?!(?:\d+\.){3}\d)(?:[v^~]?\d+(?:\.[\dx]|x\.|/|$)|(?:latest|next|main|master)(?:/|$))")
_FOLDER = re.compile(r"/(?:[a-z_.-]{3,}|v\d)/")
_PATH_SIGNS = re.compile(r"[\s/_.,;:~+@#?=()\[\]<>-]")
_PATH_WORD = re.compile(
    r"""
      [0-9a-f]*                                          # a number or a hash
    | \d*+ [a-z]++ (?:\d++[a-z]*+\d*+)?                  # i18next, v1beta1
    | \d*+ [A-Z]++ \d*+                                  # README, HTML5
    | [A-Z]{0,4}+ [a-z]{2,}+ (?:[A-Z][a-z]{2,}+)*+ \d*+  # JSmith42, userProfile
    """,
    re.VERBOSE,
)
_SERVICE = re.compile(r"(?:postgres(?:ql)?|mysql|mariadb|mssql|mongodb|rediss?|amqps?|smtps?)(?:\+\w+)?$")
_WEB = ("http", "https", "ws", "wss")
_WITH_COLONS_IN_PATHS = ("ssh", "git", "file", "docker", "oci", "sftp", "rsync")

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
_PLACES = {
    opening: (re.escape(opening) + rest, holds)
    for places, holds in ((_PASSWORD_PLACES, Holds.A_PASSWORD), (_KEY_PLACES, Holds.A_KEY))
    for opening, rest in places
}
_URL, _SOCKET = "://", "@tcp("
OPENINGS = (*_NAMES, *_PLACES, _SOCKET)
_BEFORE_A_SOCKET = re.compile(r"\w:(?!//)([^\s:\"'`]{1,256})$")  # user:password@tcp(host), as Go's drivers take it


def placed_secrets(text: str, lowered: str, opening: str) -> Iterator[tuple[TextRange, Holds]]:
    """Find the secrets that stand near one of the `OPENINGS`."""
    at = 0
    while opening in _NAMES and (name := compiled(_NAMES[opening]).search(lowered, at)):
        at = name.end()
        if found := _value_of(text, name):
            yield found
            (_, at), _ = found
    if opening in _PLACES:
        place, holds = _PLACES[opening]
        for match in compiled(place, re.ASCII).finditer(lowered):
            if is_secret(text[match.start(1) : match.end(1)], holds, may_be_a_word=True):
                yield match.span(1), holds
    if opening == _URL and "@" in text:
        yield from ((span, Holds.A_PASSWORD) for span in _url_passwords(text))
    for socket in re.finditer(re.escape(_SOCKET), lowered) if opening == _SOCKET else ():
        login = _BEFORE_A_SOCKET.search(text, max(0, socket.start() - 100), socket.start())
        if login and is_secret(login[1], Holds.A_PASSWORD, may_be_a_word=True):
            yield login.span(1), Holds.A_PASSWORD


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


def _url_passwords(text: str) -> Iterator[TextRange]:
    """Find URLs' passwords. People paste them in unescaped, so one may hold a slash, an @ or any other sign."""
    for login in _LOGIN.finditer(text):
        if (password := _before_the_host(login["rest"])) and _is_password(password, login):
            yield login.start("rest"), login.start("rest") + len(password)


def _before_the_host(rest: str) -> str:
    """Return what stands before the host's @. A later @ may belong to the password, or to the path."""
    end = 0
    for at in _AT.finditer(rest):
        between = rest[end + 1 : at.start()]
        if end and _ENDS_A_HOST.search(between):
            is_path = _FULL_HOST.match(between) or _QUERY.search(between) or _PLAIN_PATH.fullmatch(between)
            if is_path or _QUOTING.search(between):
                break
        end = at.start()
    return rest[:end]


def _is_password(password: str, login: re.Match[str]) -> bool:
    user = login["user"]
    scheme = login.string[max(0, login.start() - 24) : login.start()].lower()
    after = login["rest"][len(password) + 1 :]
    if port := _PORT.match(password):
        if _QUERY.search(password) or _SURELY_A_HOST.fullmatch(user):
            return False
        may_be_a_host = len(port[1]) > 1 and ("." in user or scheme.endswith(_WEB))
        if not may_be_a_host and is_scrambled(password):
            return True
        return _only_opens_like_a_port(password, scheme, after)
    if not _ENDS_A_HOST.search(password):
        return is_secret(password, Holds.A_PASSWORD, may_be_a_word=True)
    if user.startswith("[") or (_PORT_TO_FILL_IN.match(password) and not is_scrambled(password.partition("/")[2])):
        return False
    if _is_at_in_a_path(password, after) and _reads_as_a_path(password) and not _SERVICE.search(scheme):
        return False
    is_mistyped_remote = "." in user and scheme.endswith(_WEB) and (password.islower() or password.endswith(".git"))
    if is_mistyped_remote or scheme.endswith(_WITH_COLONS_IN_PATHS) or _QUOTING.search(password):
        return is_scrambled(password)
    # No port follows the colon and a host follows the @, so this is no path, however much it looks like one.
    return is_scrambled(password) or is_secret(password.replace("/", "+"), Holds.A_PASSWORD, may_be_a_word=True)


def _only_opens_like_a_port(password: str, scheme: str, after: str) -> bool:
    """Tell `user:123/password@host` from `host:123/path@more`, by what stands on each side of the @."""
    if _QUOTING.search(password):
        return False
    is_in_a_list = password.lstrip("0123456789")[0] not in "/?#"
    if _SERVICE.search(scheme) and not is_in_a_list:  # The name of a database or a queue holds no @.
        return True
    if _is_at_in_a_path(password, after) or _FOLDER.search(password):
        return False
    return not _reads_as_a_path(password) or (_HOST_AND_PORT.match(after) is not None and not is_in_a_list)


def _is_at_in_a_path(before: str, after: str) -> bool:
    """Tell whether the @ opens a package's scope or a version, as in `/@babel/core` and `/pkg@1.2.3`."""
    is_scope = before.endswith("/") and not _FULL_HOST.match(after + "/")
    return is_scope or _VERSION.match(after) is not None


def _reads_as_a_path(text: str) -> bool:
    """Tell whether a text is made of words, numbers and hashes alone."""
    return all(map(_PATH_WORD.fullmatch, _PATH_SIGNS.split(unquote(text))))

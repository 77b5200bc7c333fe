"""Finds secrets by their fixed place in a URL, a header or a well-known command."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from relay.masking.shapes import Prefilter, TextRange
from relay.masking.values import Holds, is_scrambled, is_secret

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
_PLACES = [
    (opening, re.compile(re.escape(opening) + rest, re.ASCII), holds)
    for places, holds in ((_PASSWORD_PLACES, Holds.A_PASSWORD), (_KEY_PLACES, Holds.A_KEY))
    for opening, rest in places
]
_BEFORE_A_SOCKET = re.compile(r"\w:(?!//)([^\s:\"'`]{1,256})$")  # user:password@tcp(host), as Go's drivers take it


def url_passwords(text: str) -> Iterator[TextRange]:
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


def placed_secrets(seen: Prefilter) -> Iterator[tuple[TextRange, Holds]]:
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

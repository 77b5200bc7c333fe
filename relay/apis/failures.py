"""Recognises a failure that was sent with a successful status.

Resellers and proxies do that, in envelopes of their own. A model may also truly say nothing, and then its reply has a
finish reason or token counts.
"""

import re

from relay.apis.fields import first_string
from relay.model.messages import Reply
from relay.util.jsonio import Json, as_text, label, obj, objects

_CODES = ("code", "status_code", "error_code", "__type")  # AWS answers a path that it does not know with the last
_GOOD_CODES = ("", "0", "200", "ok", "success")
_WORDS = ("msg", "message", "Message", "detail", "status_msg", "error_msg", "errmsg", "errorMessage")
_ANSWERS = ("choices", "content")
_JSON_OPENING = re.compile(r"\{|\[\s*\{")
_MARKUP = re.compile(r"<(style|script)\b.*?(?:</\1>|$)|<[^<>]*>", re.DOTALL | re.IGNORECASE)
_BRIEF = 200


def failure_stated(body: Json) -> Json | None:
    """Return the failure that a body or an event states, in the shape of a provider's `error`."""
    for holder in (body, obj(body.get("base_resp")), obj(body.get("Output")), *objects(body.get("errors"))[:1]):
        code = next((label(holder[key]) for key in _CODES if key in holder), "")
        has_bad_code = code.lower() not in _GOOD_CODES
        is_named = any(holder.get(key) == "error" for key in ("type", "object", "status"))
        if has_bad_code or is_named or holder.get("success") is False:
            words = first_string(holder, *_WORDS) or as_text(body)[:_BRIEF]
            return {"code": code if has_bad_code else "", "message": words}
    return None


def is_blank(reply: Reply) -> bool:
    """Tell whether nothing in a reply shows that a model has run."""
    said, usage = reply.message, reply.usage
    has_output = said.text or said.reasoning or said.tool_requests or said.media or said.extras.blocks
    return not (has_output or reply.finish_reason or usage.prompt or usage.completion)


def is_only_words(body: Json) -> bool:
    """Tell whether a body holds a proxy's words and nothing that could be a model's."""
    return body.keys() <= {*_WORDS, "errors", "errorType"}


def lacks_its_answer(body: Json) -> bool:
    """Tell whether a body is a reply's empty shell, as routers send when the model's host has failed."""
    return any(body[key] in (None, []) for key in _ANSWERS if key in body)


def failure_in_place_of_reply(body: Json | None, text: str | None) -> str:
    """Describe a whole body that is no reply of its API.

    Returns "" if the model may have answered all the same, in a form that relay does not know or in bytes that were
    lost on the way. Such a call is marked as unreadable, and a budget does not take it for free.
    """
    if body is None:
        words = " ".join((text or "")[:_BRIEF].lstrip("\ufeff").split())
        is_failure = words.isprintable() and not _JSON_OPENING.match(words)
    else:
        holder = next(iter(objects(body.get("errors"))), body)
        words = first_string(holder, *_WORDS) if body else "{}"
        is_failure = not obj(body.get("usage"))
    return f"something else came instead of a reply: {words}" if words and is_failure else ""


def page_text(body: str) -> str:
    """Return the first words of a sign-in or maintenance page, which proxies send with any status."""
    if not body[:_BRIEF].lstrip("\ufeff \t\r\n").startswith("<"):
        return ""
    words = _MARKUP.sub(" ", body[:5000]).split()
    return " ".join(words)[:_BRIEF] or "it has no text"

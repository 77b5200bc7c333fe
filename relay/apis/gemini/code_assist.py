"""Code Assist, which serves Gemini CLI's Google logins, has generateContent's bodies inside envelopes of its own."""

import re

from relay.util.jsonio import Json, obj, present

CODE_ASSIST_PATH = re.compile(r"/v1internal:(\w+)$")


def unwrapped_request(body: Json) -> Json:
    inner = obj(body.get("request"))
    return inner | present({"model": body.get("model")}) if inner else body


def unwrapped_reply(body: Json) -> Json:
    inner = obj(body.get("response"))
    return present({"responseId": body.get("traceId")}) | inner if inner else body

"""Small Chat Completions calls, for tests of the wire and of policies."""

import json

from support.rig import completion, user
from support.upstreams import whole

CHAT = "/v1/chat/completions"
ASK = {"model": "m", "messages": [user("Hi")]}
FINE = whole(json.dumps(completion("Hello")).encode())


DIME = "[prices.dime]\ninput = 100\noutput = 100\n"  # for 1,000 tokens
CALLER = """import json, os, sys, urllib.error, urllib.request
history = []
for number in range(int(sys.argv[1])):
    asked = [*history, {"role": "user", "content": f"Step {number}."}]
    body = json.dumps({"model": "dime", "messages": asked}).encode()
    try:
        with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as reply:
            history = [*asked, json.load(reply)["choices"][0]["message"]]
            print(reply.status, flush=True)
    except urllib.error.HTTPError as error:
        print(error.code, flush=True)
"""


def ask(gateway, session=None, messages=({"role": "user", "content": "Hi"},)):
    headers = {"x-nemo-relay-session-id": session} if session else {}
    return gateway.request("POST", "/v1/chat/completions", {"model": "dime", "messages": messages}, headers)


def statuses(gateway, calls, session=None):
    return [ask(gateway, session).status for _ in range(calls)]

"""The whole recorder without its sockets, for tests that need many sessions or their own clock."""

import contextlib
import itertools
import json
import math

from relay.config.load import load
from relay.model.captures import RunInfo
from relay.model.raw import RawHook, RawRequest, RawResponse
from relay.model.spans import ToolCall
from relay.recorder.recorder import Launched
from relay.wrapper.registry import REGISTRY
from relay.wrapper.run.runtime import Runtime
from relay.wrapper.store import open_reader
from support.playback import RECORDED_ORIGIN, api_of, hook_payload, timeline

PORT = 4040
ORIGIN = f"http://127.0.0.1:{PORT}"
DECEMBER_2026 = 1_798_000_000_000_000
_exchanges = itertools.count()


def user(text):
    return {"role": "user", "content": text}


def assistant(text=None, *tool_ids):
    calls = [{"id": each, "type": "function", "function": {"name": "look", "arguments": "{}"}} for each in tool_ids]
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})


def calling(*calls, name="ask"):
    """A reply that asks for a tool with each id and arguments."""
    functions = [(tool_id, {"name": name, "arguments": json.dumps(arguments)}) for tool_id, arguments in calls]
    return assistant() | {
        "tool_calls": [{"id": each, "type": "function", "function": call} for each, call in functions]
    }


def result(tool_id, text):
    return {"role": "tool", "tool_call_id": tool_id, "content": text}


def completion(message, prompt=10, output=2, **usage):
    choice = {"message": assistant(message) if isinstance(message, str) else message, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"prompt_tokens": prompt, "completion_tokens": output} | usage}


def hermes_hook(event, session="s", **extra):
    top = {key: extra.pop(key) for key in ("tool_name", "tool_input") if key in extra}
    return {"hook_event_name": event, "session_id": session, "cwd": "/srv/shop", "extra": extra} | top


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


class Rig:
    """Reads the config of the current folder and HOME, as relay would."""

    def __init__(self, at=DECEMBER_2026, expected_faults=(), project="", **launched):
        """With a `project` it wraps a program, and otherwise it is a daemon."""
        self.at, self.expected_faults = at, list(expected_faults)
        launched = Launched(RunInfo(port=PORT, project=project), **launched)
        self.recorder = Runtime(load(REGISTRY), launched, clock=lambda: self.at).recorder

    def __enter__(self):
        self.recorder.start()
        return self

    def __exit__(self, *_):
        self.tick()
        self.recorder.stop(patience=math.inf)
        faults = {
            kind: each
            for kind, each in self.problems.items()
            if "fault" in kind + each["cause"] or "Error(" in each["cause"]
        }
        assert [kind.split()[0] for kind in faults] == self.expected_faults, faults

    @property
    def problems(self):
        return self.recorder.health.problems()

    def tick(self, seconds=0.01):
        self.at += int(seconds * 1e6)
        return self.at

    def hook(self, payload, agent="hermes", headers=None):
        self.recorder.queue.submit(RawHook(self.tick(), agent, list((headers or {}).items()), payload, 100))

    def hermes(self, event, session="s", **extra):
        self.hook(hermes_hook(event, session, **extra))

    def begin(self, body, api="chat", headers=None, upstream="http://127.0.0.1:9", target="/"):
        body = {"model": "gpt-4o", REGISTRY.codecs[api].history_field: body} if isinstance(body, list) else body
        exchange = f"exchange-{next(_exchanges)}"
        self.recorder.queue.submit(
            RawRequest(self.tick(), exchange, api, target, upstream, list((headers or {}).items()), encoded(body))
        )
        return exchange, api

    def end(self, begun, reply, status=200, broken=""):
        chunks = reply if isinstance(reply, list) else [encoded(completion(reply) if isinstance(reply, str) else reply)]
        arrivals = [self.tick() for _ in chunks]
        self.recorder.queue.submit(
            RawResponse(*begun, self.tick(), status, [], chunks, arrivals, sum(map(len, chunks)), broken)
        )

    def call(self, body, reply, api="chat", session=None, status=200, headers=None, **more):
        named = {"x-nemo-relay-session-id": session} if session else {}
        self.end(self.begin(body, api, named | (headers or {}), **more), reply, status)

    def converse(self, numbers, session="s", answer=None):
        """Make the calls with these numbers, of a conversation in which each call repeats all that came before."""
        for number in numbers:
            turns = [(user(f"Question {n}"), assistant(answer or f"Answer {n}")) for n in range(number + 1)]
            *history, reply = itertools.chain(*turns)
            self.call(history, reply["content"], session=session)

    def play(self, rows, mode, actions=None):
        begun = {}
        for row, action in timeline(rows, mode) if actions is None else actions:
            if action == "hook":
                agent = row["agent"].replace("claude-code", "claude").replace("claude", "claude-code")
                self.hook(hook_payload(row, ORIGIN if mode == "both" else RECORDED_ORIGIN), agent)
            elif action == "begin":
                begun[id(row)] = self.begin(row["body"], api_of(row["path"]), row["headers"])
            else:
                self.end(
                    begun[id(row)], row["response"].encode(), row["status"], "cancelled" * bool(row.get("aborted"))
                )


@contextlib.contextmanager
def reader():
    opened = open_reader(load(REGISTRY), needs_totals=True, needs_search=True)
    with contextlib.closing(opened.database):
        yield opened


def traces():
    """Every stored session by its id, rebuilt from the store."""
    with reader() as store:
        found = {session: store.trace(session) for session in store.database.column("SELECT id FROM sessions")}
    assert [fault for trace in found.values() for fault in trace.faults] == []
    return found


def only_trace():
    (trace,) = traces().values()
    return trace


def claude_reply(fresh, read=0, written=0, output=10, **more):
    usage = {
        "input_tokens": fresh,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": output,
    }
    return {"content": [{"type": "text", "text": "Done"}], "usage": usage | more}


def response(output, **more):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    return {"id": "resp_a", "object": "response", "status": "completed", "output": output, "usage": usage} | more


def output_text(text, **more):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text, **more}]}


def tools_of(trace):
    return [event.span for event in trace.events if isinstance(event.span, ToolCall) and event.is_end]


def announce_call(rig, session, messages, key="1", **extra):
    fields = {"api_request_id": key, "api_mode": "chat_completions", "base_url": ORIGIN, "model": "gpt-4o"}
    rig.hermes("pre_api_request", session, **fields | {"request_messages": messages} | extra)


def report_call(rig, session, message, key="1", **extra):
    usage = {"prompt_tokens": 10, "output_tokens": 2}
    rig.hermes(
        "post_api_request", session, api_request_id=key, response={"assistant_message": message}, usage=usage, **extra
    )


def fetch_in_a_later_run():
    """Leave three background calls, of which one is cut off. Fetch two of them in another run, the last first."""
    with Rig() as rig:
        for name, broken in (("a", ""), ("b", ""), ("c", "cancelled: the client disconnected")):
            body = {"model": "gpt-5", "input": f"Task {name}", "background": True}
            begun = rig.begin(body, "responses", {"x-nemo-relay-session-id": "s"})
            rig.end(begun, response([], id=name, status="queued", usage=None), broken=broken)
    with Rig(at=rig.at) as rig:
        for name in "ca":
            body = encoded(response([output_text(f"Answer {name}")], id=name))
            fetch = RawResponse(f"fetch-{name}", "responses", rig.tick(), 200, [], [body], [rig.at], len(body))
            fetch.is_fetch = True
            rig.recorder.queue.submit(fetch)

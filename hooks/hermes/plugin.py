"""Forwards Hermes's hooks and model calls to a relay gateway from inside Hermes, with no process spawned.

relay copies this file into Hermes's plugin folder, so it may use only the standard library.
With no policy the plugin only observes: no hook returns or raises anything, and the middleware hands on the very
objects that it gets. A thread does the sending, in order. Hermes waits for it in only two places:
before a request that the gateway will also see, and where Hermes may exit without running `atexit`. Under a policy it
also waits for the gateway's word on each model call and tool call.
"""

import atexit
import base64
import contextlib
import functools
import importlib
import json
import os
import re
import sqlite3
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

EVENTS = (
    "on_session_start",
    "on_session_end",
    "on_session_finalize",
    "on_session_reset",
    "pre_llm_call",
    "post_llm_call",
    "pre_api_request",
    "post_api_request",
    "api_request_error",
    "pre_tool_call",
    "post_tool_call",
    "subagent_start",
    "subagent_stop",
)
APPROVAL_EVENTS = ("pre_approval_request", "post_approval_response")
REQUEST_EVENT, REPLY_EVENT, TOOL_EVENT = "middleware_request", "middleware_reply", "middleware_tool"  # ours
AUXILIARY_EVENTS = ("pre_auxiliary_call", "post_auxiliary_call")  # a Hermes that lacks them warns of them
CODEX_EVENT, SUMMARY_EVENT, BLIND_EVENT = "before_codex_turn", "before_summary", "side_calls_unseen"  # ours
MIXTURE = "moa"  # the provider of a mixture of agents, whose calls are made as auxiliary ones
AGGREGATOR = "moa_aggregator"  # the task of the call that gives a mixture's answer
SUMMARY = "summary"  # our name for the call at the iteration limit
TOOLS_VARIABLE = "NEMO_RELAY_TOOLS"  # set in a replay that runs none
_BEFORE_A_REQUEST = ("pre_api_request", "pre_auxiliary_call", REQUEST_EVENT)
_MAY_BE_LAST = ("on_session_end", "on_session_finalize", "api_request_error")
_WHOLE_MODES = ("chat_completions", "anthropic_messages", "codex_responses", "bedrock_converse")
_OF_A_CALL = ("session_id", "task_id", "turn_id", "api_request_id", "model", "provider", "base_url", "api_mode")
_TOP_LEVEL = ("tool_name", "args", "session_id", "parent_session_id")
_NOT_IN_THE_BODY = ("timeout", "extra_headers", "extra_query", "extra_body", "__bedrock_converse__")
_MAY_BRING_A_NEW_ID = ("pre_llm_call", "pre_auxiliary_call", "on_session_finalize")
_MARKERS = {"_branched_from": "branched", "_delegate_from": "delegated", "_reset_from": "reset"}
_HEARD, _UNWRAPPED = "_heard_by_relay", "_unwrapped_by_relay"
_PATIENCE_SECONDS = 0.5
_PATIENCE_FOR_A_DECISION = _PATIENCE_AT_THE_END = 10
_SLOWEST_BYTES_A_SECOND = 2 << 20
_SECONDS_BETWEEN_ASKS = 0.2
_NO_DECISION = "it gave no decision, so the policy cannot hold. Run relay doctor, or set policy.fail_closed = false."
_MAX_QUEUED_BYTES = 64 << 20
_MAX_QUEUED_UNDER_A_POLICY = 1 << 30  # a dropped hook would go unjudged, and each question empties the queue
_REMEMBERED_TURNS = 32
_MOST_COMPACTIONS = 1000  # A damaged table may hold a cycle.
_LONGEST_RESTATED = 20_000


def relation(row: dict[str, Any], parent: dict[str, Any]) -> Any:
    """Tell how a row of Hermes's `sessions` came from its parent. Live recording and the import both go by this."""
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        config = json.loads(row["model_config"])
        for marker, kind in _MARKERS.items():
            # A compaction's row inherits its parent's markers, which then name another row.
            if marker in config and config[marker] == row["parent_session_id"]:
                return kind
    is_subagent = row.get("source") == "subagent" and parent.get("source") != "subagent"
    with contextlib.suppress(KeyError, TypeError):  # The parent has not ended.
        if not is_subagent and row["started_at"] >= parent["ended_at"]:
            return parent["end_reason"]
    return "delegated"


def with_first_session(payload: dict[str, Any], home: Path) -> dict[str, Any]:
    """Add the id that a hook's session began with. A compaction may give it a new one, and no hook tells of that."""
    if payload.get("hook_event_name") not in _MAY_BRING_A_NEW_ID:
        return payload
    first, query = payload.get("session_id"), "SELECT * FROM sessions WHERE id = ?"
    address = f"{home.absolute().as_uri()}/state.db?mode=ro"
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(address, 0.1, uri=True)) as database:
        database.row_factory = sqlite3.Row
        row = dict(database.execute(query, (first,)).fetchone() or {})
        for _ in range(_MOST_COMPACTIONS):
            parent = dict(database.execute(query, (row.get("parent_session_id"),)).fetchone() or {})
            if relation(row, parent) != "compression":
                break
            first, row = parent["id"], parent
    return payload if first == payload.get("session_id") else payload | {"first_session_id": first}


def _payload(event: str, fields: dict[str, Any]) -> bytes:
    """Return the same payload as a shell hook gets on stdin."""
    cwd = ""
    with contextlib.suppress(OSError):
        cwd = os.getcwd()
    payload = {
        "hook_event_name": event,
        "tool_name": fields.get("tool_name"),
        "tool_input": fields["args"] if isinstance(fields.get("args"), dict) else None,
        "session_id": fields.get("session_id") or fields.get("parent_session_id") or "",
        "cwd": cwd,
        "extra": {key: value for key, value in fields.items() if key not in _TOP_LEVEL},
    }
    is_ours = event in (REQUEST_EVENT, REPLY_EVENT) or fields.get("added_by_relay")
    home = Path(__file__).parents[2]  # This file is in its plugins/NAME.
    return json.dumps(with_first_session(payload, home), default=_plain if is_ours else str).encode()


def _plain(value: Any) -> Any:
    """Return an SDK's object, or Hermes's likeness of one, as the provider would have written it."""
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, exclude_none=True, warnings=False)
    return str(value)


def _body_of(request: dict[str, Any]) -> dict[str, Any]:
    """Turn the arguments of an SDK's call into the body that it sends."""
    body = {key: value for key, value in request.items() if key not in _NOT_IN_THE_BODY}
    return body | dict(request.get("extra_body") or {})


def _words_of(prompt: Any) -> list[dict[str, Any]] | None:
    """Return a prompt's text if it is short, since a second copy could take a request past the limit for hooks."""
    parts = prompt if isinstance(prompt, list) else [{"type": "text", "text": prompt}]
    words = [part for part in parts if isinstance(part, dict) and part.get("text") and isinstance(part["text"], str)]
    return words if sum(len(part["text"]) for part in words) <= _LONGEST_RESTATED else None


class _Message:
    def __init__(self, body: bytes) -> None:
        self.body = body
        self.reply: dict[str, Any] | None = None
        self.is_done = False


class Forwarder:
    """Queues hooks, and sends them to the gateway in order from a thread of its own."""

    def __init__(self, url: str) -> None:
        import http.client  # Hermes has it loaded, but relay reads this file's constants in every import.

        self._failure_mode = os.environ.get("NEMO_RELAY_GATE")  # Each reply says it anew.
        self._url = urlsplit(url)
        self._port = re.compile(rf":{self._url.port}(?!\d)")
        self._connection = http.client.HTTPConnection(self._url.netloc, timeout=5)
        self._queue: deque[_Message] = deque()
        self._queued_bytes = self._dropped = 0
        self._changed = threading.Condition()
        self._is_away = False  # then nobody waits for it
        self._has_failed = False  # the latest hook did not arrive
        self._thread: threading.Thread | None = None

    @property
    def has_policy(self) -> bool:
        return bool(self._failure_mode)

    @contextlib.contextmanager
    def counting_faults(self) -> Iterator[None]:
        """Keep a fault of ours from Hermes, and count it as a lost hook."""
        try:
            yield
        except Exception:
            with self._changed:
                self._dropped += 1

    def observe(self, event: str, /, **fields: Any) -> None:
        self._send(event, fields)

    def ask(self, event: str, /, **fields: Any) -> dict[str, Any] | None:
        """Return the gateway's reply, if a policy gives it a say, or None if none came and the policy fails closed."""
        # The gateway cannot hold a question back, since the report that would make room comes on the same connection.
        while (reply := self._ask_once(event, fields)) and reply.get("wait"):
            time.sleep(_SECONDS_BETWEEN_ASKS)
        return reply

    def reason_to_stop(self, event: str, /, **fields: Any) -> str:
        """Ask whether a model call may be made. Return the words that end the turn if it may not."""
        reply = self.ask(event, **fields, can_wait=self.has_policy)
        return f"Stopped by relay: {_NO_DECISION}" if reply is None else str(reply.get("last_message") or "")

    def _ask_once(self, event: str, fields: dict[str, Any]) -> dict[str, Any] | None:
        message = self._send(event, fields)
        sending = self._queued_bytes / _SLOWEST_BYTES_A_SECOND
        if self._failure_mode is None:
            self.flush(sending)
            self._failure_mode = self._failure_mode or ""
        if message and self._failure_mode:
            with self._changed:
                self._changed.wait_for(lambda: message.is_done, _PATIENCE_FOR_A_DECISION + sending)
        if message and message.reply is not None:
            return message.reply
        return None if self._failure_mode == "closed" else {}

    def _send(self, event: str, fields: dict[str, Any]) -> _Message | None:
        with self.counting_faults():
            message = _Message(_payload(event, fields))
            with self._changed:
                if self._queued_bytes > (_MAX_QUEUED_BYTES if self._failure_mode == "" else _MAX_QUEUED_UNDER_A_POLICY):
                    raise MemoryError
                self._queue.append(message)
                self._queued_bytes += len(message.body)
                self._changed.notify_all()
                if not (self._thread and self._thread.is_alive()):
                    self._thread = threading.Thread(target=self._send_for_ever, name="relay", daemon=True)
                    self._thread.start()
            if event in _MAY_BE_LAST:
                self.finish()
            elif event in _BEFORE_A_REQUEST and self._port.search(str(fields.get("base_url"))):
                self.flush()
            return message
        return None

    def flush(self, more_seconds: float = 0) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_away or not self._queue, _PATIENCE_SECONDS + more_seconds):
                self._is_away = True

    def finish(self) -> None:
        """Wait even for a gateway that is slow or just starting, since what is queued when Hermes exits is lost."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_failed or not self._queue, _PATIENCE_AT_THE_END)

    def _send_for_ever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                message = self._queue[0]
            began = time.monotonic()
            arrived = self._post(message)
            if not arrived and time.monotonic() - began < 1:  # the connection was stale
                arrived = self._post(message)
            with self._changed:
                message.is_done = True
                self._queued_bytes -= len(self._queue.popleft().body)
                if not arrived:
                    self._dropped += 1
                self._has_failed = not arrived
                self._is_away = not arrived or (self._is_away and bool(self._queue))
                self._changed.notify_all()

    def _post(self, message: _Message) -> bool:
        dropped = self._dropped
        headers = {
            "Content-Type": "application/json",
            "x-nemo-relay-hook-source": "plugin",
            "x-nemo-relay-dropped-hooks": str(dropped) if dropped else "",
            "x-nemo-relay-token": os.environ.get("NEMO_RELAY_GATEWAY_TOKEN", ""),
        }
        headers = {name: value for name, value in headers.items() if value}
        try:
            if self._connection.sock is None:
                self._connection.connect()
            self._connection.sock.settimeout(5 + len(message.body) / _SLOWEST_BYTES_A_SECOND)
            self._connection.request("POST", f"{self._url.path.rstrip('/')}/hooks/hermes", message.body, headers)
            response = self._connection.getresponse()
            reply = response.read()
            if response.status == 200:
                self._failure_mode = response.getheader("x-nemo-relay-gate", "")
                message.reply = dict(json.loads(reply)) if self._failure_mode else {}
        except Exception:
            self._connection.close()
            return False
        with self._changed:
            self._dropped -= dropped
        return True


class _SideCall:
    """Fires the auxiliary hooks for a call that Hermes fires none for, once for each attempt."""

    def __init__(self, report: Callable[..., None], **about: Any) -> None:
        self._report = report
        self._about = about | {"api_request_id": f"relay-{uuid.uuid4().hex}", "added_by_relay": True}
        self._is_open = False

    def begin(self, messages: Any, request: dict[str, Any] | None = None, **about: Any) -> None:
        self.fail("the attempt failed")
        self._about |= about | {"started_at": time.time()}
        self._is_open = True
        body = request and {"body": _body_of(request)}
        self._report("pre_auxiliary_call", request_messages=messages, request=body, **self._about)

    def succeed(self, messages: Any, response: Any, **about: Any) -> None:
        """Report the reply, even if its request was not seen."""
        if not self._is_open:
            self.begin(messages)
        self._is_open = False
        is_whole = isinstance(response, SimpleNamespace) or hasattr(response, "model_dump")  # and no stream
        self._report("post_auxiliary_call", response=response if is_whole else None, **self._about | about)

    def fail(self, error: str) -> None:
        if self._is_open:
            self._is_open = False
            self._report("post_auxiliary_call", error=error[:2000], **self._about)


class SideCalls:
    """Watches the model calls that pass by Hermes's middleware.

    Newer Hermes tells of titles, compactions and the like in its auxiliary hooks. No Hermes tells of the summary at its
    iteration limit, or of a turn that it hands to Codex. So the functions that make them are wrapped.
    """

    def __init__(self, forwarder: Forwarder, *, has_hooks: bool) -> None:
        self.are_seen = has_hooks
        self._forwarder = forwarder
        self._mixtures: dict[Any, dict[str, Any]] = {}  # the main calls under way to a mixture, by their turn
        self._sessions: set[Any] = set()
        self._heard: deque[tuple[Any, ...]] = deque(maxlen=256)
        self._current: ContextVar[_SideCall | None] = ContextVar("relay_side_call", default=None)
        self._compacting: ContextVar[str] = ContextVar("relay_compacted_session", default="")
        if has_hooks:
            self._make_up_for_skipped_hooks()

    def note_session(self, session: Any) -> None:
        if len(self._sessions) < 2:  # it matters only whether there is just one
            self._sessions.add(session)

    def on_hook(self, event: str, /, **fields: Any) -> None:
        self._heard.append(_identity(event, fields))
        self._report(event, **fields)

    @contextlib.contextmanager
    def during_main_call(self, about: dict[str, Any]) -> Iterator[None]:
        if about["provider"] == MIXTURE:
            self._mixtures[about["turn_id"]] = about
        try:
            yield
        finally:
            self._mixtures.pop(about["turn_id"], None)

    def tell_if_unseen(self, about: dict[str, Any]) -> None:
        if self._forwarder.has_policy and not self.are_seen:
            self._forwarder.observe(BLIND_EVENT, **about)

    def watch(self) -> None:
        """Wrap all that spends past the middleware. This waits for a turn, since Hermes's tools must not load early."""
        self.watch_auxiliary_calls()
        self._wrap("codex_runtime", "run_codex_app_server_turn", self._codex_turn)
        self._wrap("chat_completion_helpers", "handle_max_iterations", self._summary)

    def watch_auxiliary_calls(self) -> None:
        self._wrap("conversation_compression", "compress_context", self._compact)
        if not self.are_seen and self._wrap("auxiliary_client", "call_llm", self._call):
            self._wrap("auxiliary_client", "async_call_llm", self._call_async)
            self._wrap("auxiliary_client", "_build_call_kwargs", self._build_request)
            self.are_seen = True

    def _wrap(self, module_name: str, name: str, wrapper: Callable[..., Any]) -> bool:
        """Put `wrapper` in a function's place, also where it was imported by name. Return False if there is none."""
        try:
            found = getattr(importlib.import_module(f"agent.{module_name}"), name)
        except Exception:
            return False
        original = getattr(found, _UNWRAPPED, found)  # An earlier turn, or another profile's plugin, has wrapped it.
        wrapped = functools.update_wrapper(functools.partial(wrapper, original), original)
        setattr(wrapped, _UNWRAPPED, original)
        for module in list(sys.modules.values()):
            if type(module) is ModuleType and vars(module).get(name) is found:  # a lazy one would load
                vars(module)[name] = wrapped
        return True

    def _make_up_for_skipped_hooks(self) -> None:
        """Hermes skips a callback that is still running for the same turn, as it is when side calls run in parallel."""
        with contextlib.suppress(Exception):
            hooks: Any = importlib.import_module("agent.auxiliary_hooks")
            if not hasattr(hooks, _HEARD):  # else another profile's copy of the plugin has done this
                setattr(hooks, _HEARD, self._heard)
                hooks._fire = functools.partial(self._fire, hooks._fire)
            self._heard = getattr(hooks, _HEARD)

    def _fire(self, original: Callable[..., Any], event: str, /, **fields: Any) -> None:
        original(event, **fields)
        if _identity(event, fields) not in self._heard.copy():
            self._report(event, **fields)

    def _report(self, event: str, /, **fields: Any) -> None:
        """Forward a side call's hook. A mixture's aggregator is the main call, whose usage the middleware reports."""
        mixtures, turn = self._mixtures.copy(), fields.get("turn_id")
        main = mixtures.get(turn) if turn else next(reversed(mixtures.values()), None)
        if fields.get("aux_task") == AGGREGATOR:
            fields["main_call"] = main["api_request_id"] if main else ""
            fields |= {key: main[key] for key in ("session_id", "turn_id")} if main else {}
        self._forwarder.observe(event, **fields | {"session_id": fields.get("session_id") or self._session()})

    def _session(self) -> Any:
        """Return a side call's session. A title is made outside any turn, but Hermes books its tokens to a session."""
        with contextlib.suppress(Exception):
            return sys.modules["agent.aux_accounting"].get_accounting_context()[1]
        sessions = self._sessions.copy()
        return self._compacting.get() or (sessions.pop() if len(sessions) == 1 else "")

    def _compact(self, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Note whose compaction this is, since Hermes books one that comes between turns to no session."""
        token = self._compacting.set(getattr(arguments[0], "session_id", "") if arguments else "")
        try:
            return original(*arguments, **options)
        finally:
            self._compacting.reset(token)

    @contextlib.contextmanager
    def _side_call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Iterator[_SideCall]:
        call = _SideCall(self._report, aux_task=arguments[0] if arguments else options.get("task"))
        token = self._current.set(call)
        try:
            yield call
        except BaseException as error:
            with self._forwarder.counting_faults():
                call.fail(f"{type(error).__name__}: {error}")
            raise
        finally:
            self._current.reset(token)

    def _replied(self, call: _SideCall, messages: Any, response: Any, **about: Any) -> Any:
        with self._forwarder.counting_faults():
            call.succeed(messages, response, **about)
        return response

    def _call(self, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        with self._side_call(arguments, options) as call:
            return self._replied(call, options.get("messages"), original(*arguments, **options))

    async def _call_async(self, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        with self._side_call(arguments, options) as call:
            return self._replied(call, options.get("messages"), await original(*arguments, **options))

    def _build_request(self, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Report an attempt, since Hermes builds a request anew for each provider that it tries."""
        request = original(*arguments, **options)
        with self._forwarder.counting_faults():
            if call := self._current.get():
                provider = arguments[0] if arguments else options.get("provider")
                about = {"provider": provider, "model": request.get("model"), "base_url": options.get("base_url")}
                call.begin(request.get("messages"), request, **about)
        return request

    def _reason_to_stop(self, event: str, agent: Any) -> str:
        turn = getattr(agent, "_current_turn_id", "")
        return self._forwarder.reason_to_stop(event, session_id=getattr(agent, "session_id", ""), turn_id=turn)

    def _codex_turn(self, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if words := self._reason_to_stop(CODEX_EVENT, arguments[0] if arguments else options.get("agent")):
            return {"final_response": words, "messages": options.get("messages"), "api_calls": 0, "completed": False}
        return original(*arguments, **options)

    def _summary(self, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Ask about the summary call, and report it."""
        given = dict(zip(("agent", "messages"), arguments, strict=False)) | options
        if words := self._reason_to_stop(SUMMARY_EVENT, given.get("agent")):
            given.get("messages", []).append({"role": "assistant", "content": words})
            return words
        with contextlib.ExitStack() as undo:
            with self._forwarder.counting_faults():
                if given["agent"].provider != MIXTURE:  # whose auxiliary calls report it
                    self._watch_summary(given["agent"], given["messages"], undo)
            return original(*arguments, **options)

    def _watch_summary(self, agent: Any, messages: Any, undo: contextlib.ExitStack) -> None:
        """Report the summary's request now, and its reply from `normalize_response`, which each API mode calls."""
        about = {key: getattr(agent, key, "") for key in ("session_id", "model", "provider", "base_url")}
        call, transport = _SideCall(self._report, aux_task=SUMMARY, **about), agent._get_transport()
        normalize, mode = transport.normalize_response, agent.api_mode

        def report_and_normalize(response: Any, *arguments: Any, **options: Any) -> Any:
            return normalize(self._replied(call, messages, response, api_mode=mode), *arguments, **options)

        vars(transport)["normalize_response"] = report_and_normalize
        undo.callback(vars(transport).pop, "normalize_response", None)
        undo.callback(call.fail, "no summary came")
        call.begin(messages)


def _identity(event: str, fields: dict[str, Any]) -> tuple[Any, ...]:
    return event, fields.get("api_request_id"), fields.get("started_at")


class Middleware:
    """Reports model calls from Hermes's middleware, where they pass whole. It replaces the hook `pre_api_request`.

    While that hook has a listener, Hermes 0.19.0 makes a cut copy of each request, which takes it several milliseconds.
    """

    def __init__(self, forwarder: Forwarder, context: Any, side_calls: SideCalls) -> None:
        self._forwarder = forwarder
        self._context = context
        self._side_calls = side_calls
        self._has_met_another_mode = False
        self._prompts: deque[tuple[Any, Any]] = deque(maxlen=_REMEMBERED_TURNS)

    def before_turn(self, **fields: Any) -> None:
        """Remember a turn's prompt, which each request restates for a gateway that missed this hook."""
        self._prompts.append((fields.get("turn_id"), _words_of(fields.get("user_message"))))
        self._side_calls.note_session(fields.get("session_id"))
        self._forwarder.ask("pre_llm_call", **fields)  # a daemon's first reply tells whether it has a policy
        self._side_calls.watch()

    def _before_request(self, **fields: Any) -> None:
        if fields.get("api_mode") not in _WHOLE_MODES:
            self._forwarder.observe("pre_api_request", **fields)

    def execute(self, request: Any, next_call: Callable[[Any], Any], **fields: Any) -> Any:
        """Report a model call and make it, unless the gateway stops it. A failure is left to `api_request_error`."""
        about = {key: fields.get(key) for key in _OF_A_CALL} | {"has_auxiliary_hooks": self._side_calls.are_seen}
        prompt = dict(self._prompts.copy()).get(about["turn_id"])  # subagents' threads add to it
        if fields.get("api_mode") not in _WHOLE_MODES:
            if not self._has_met_another_mode:
                # The hook alone has other modes' history, and it has already passed for this first call.
                self._has_met_another_mode = True
                self._context.register_hook("pre_api_request", self._before_request)
                history = request.get("messages") or request.get("input")
                self._before_request(request_messages=history, user_message=prompt, **about)
            return next_call(request)
        self._side_calls.tell_if_unseen(about)
        whole = {"body": _body_of(request)}
        if words := self._forwarder.reason_to_stop(REQUEST_EVENT, request=whole, user_message=prompt, **about):
            return _last_message(words, fields)
        with self._side_calls.during_main_call(about):
            response = next_call(request)
        self._forwarder.observe(REPLY_EVENT, response=response, **about)
        return response


def _last_message(words: str, fields: dict[str, Any]) -> SimpleNamespace:
    """Return a reply that ends the turn, in the form that Hermes expects of its API mode."""
    common = {"id": "relay", "model": fields.get("model"), "usage": None}
    if fields.get("api_mode") == "anthropic_messages":
        return SimpleNamespace(**common, content=[SimpleNamespace(type="text", text=words)], stop_reason="end_turn")
    if fields.get("api_mode") == "codex_responses":
        content = [SimpleNamespace(type="output_text", text=words)]
        item = SimpleNamespace(type="message", role="assistant", status="completed", content=content)
        return SimpleNamespace(**common, status="completed", output=[item], output_text=words)
    message = SimpleNamespace(role="assistant", content=words, tool_calls=None)
    return SimpleNamespace(**common, choices=[SimpleNamespace(index=0, message=message, finish_reason="stop")])


def _before_tool(forwarder: Forwarder, /, **fields: Any) -> dict[str, Any] | None:
    """Ask about a tool call. Only a denial is passed on, so that no reply can grant anything."""
    if forwarder.has_policy:
        with contextlib.suppress(Exception):  # Another version may keep the folder elsewhere.
            fields["tool_cwd"] = _folder_of_tool(fields)
    reply = forwarder.ask("pre_tool_call", **fields)
    if reply is None:
        return {"action": "block", "message": f"Denied by relay: {_NO_DECISION}"}
    return reply if reply.get("action") == "block" else None


def _folder_of_tool(fields: dict[str, Any]) -> Any:
    """Return a tool's folder. A `cd` holds for later tools too, but Hermes's hooks tell only the process's folder."""
    key = fields.get("task_id")
    if fields.get("tool_name") == "terminal":
        key = sys.modules["tools.approval"].get_current_session_key(default="") or key
    return sys.modules["tools.terminal_tool"].get_session_cwd(key)


def _from_the_recording(forwarder: Forwarder, /, next_call: Callable[[Any], Any], **fields: Any) -> Any:
    """Return a tool's recorded result. This must not raise, since Hermes would then run the tool."""
    reply: dict[str, Any] = {}
    with contextlib.suppress(Exception):
        about = {key: fields.get(key) for key in ("tool_name", "args", "tool_call_id", "session_id", "turn_id")}
        reply = forwarder.ask(TOOL_EVENT, **about) or {}
    if reply.get("run") is True:
        return next_call(fields["args"])
    return reply.get("result", json.dumps({"error": "relay gave no result"}))


def _on_approval(forwarder: Forwarder, event: str, /, **fields: Any) -> None:
    """Forward an approval hook. It names no session, but its turn's id opens with that."""
    if turn := str(fields.get("turn_id") or ""):
        forwarder.observe(event, **{"session_id": turn.rsplit(":", 2)[0]} | fields)


def register(context: Any) -> None:
    from http.client import InvalidURL

    url = os.environ.get("NEMO_RELAY_GATEWAY_URL")
    if os.path.basename(os.path.dirname(__file__)) == "relay-run" and not url:
        return  # a copy for one run of the wrapper, and this Hermes is not that run
    url = url or "http://127.0.0.1:4040"
    with contextlib.suppress(ValueError, InvalidURL):
        forwarder = Forwarder(url)
        _subscribe(context, forwarder)
        atexit.register(forwarder.finish)


def _subscribe(context: Any, forwarder: Forwarder) -> None:
    offered = getattr(sys.modules.get("hermes_cli.plugins"), "VALID_HOOKS", ())
    auxiliary = [event for event in AUXILIARY_EVENTS if event in offered]
    side_calls = SideCalls(forwarder, has_hooks=bool(auxiliary))
    side_calls.watch_auxiliary_calls()  # a resumed session may be compacted before its first turn
    callbacks: dict[str, Callable[..., object]] = {each: functools.partial(forwarder.observe, each) for each in EVENTS}
    callbacks |= {event: functools.partial(side_calls.on_hook, event) for event in auxiliary}
    callbacks |= {each: functools.partial(_on_approval, forwarder, each) for each in APPROVAL_EVENTS if each in offered}
    callbacks["pre_tool_call"] = functools.partial(_before_tool, forwarder)
    if hasattr(context, "register_middleware"):
        middleware = Middleware(forwarder, context, side_calls)
        context.register_middleware("llm_execution", middleware.execute)
        if os.environ.get(TOOLS_VARIABLE) == "recorded":
            context.register_middleware("tool_execution", functools.partial(_from_the_recording, forwarder))
        callbacks["pre_llm_call"] = middleware.before_turn
        del callbacks["pre_api_request"]
    for event, callback in callbacks.items():
        context.register_hook(event, callback)

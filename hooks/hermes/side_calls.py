"""The part of relay's plugin that watches the model calls which pass by Hermes's middleware.

Newer Hermes tells of titles, compactions and the like in its auxiliary hooks. No Hermes tells of the summary at its
iteration limit, or of a turn that it hands to Codex. So under a policy the functions that make those calls are wrapped.
This file runs inside Hermes, and may use only the standard library.
"""

import contextlib
import functools
import importlib
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Protocol

AUXILIARY_EVENTS = ("pre_auxiliary_call", "post_auxiliary_call")  # a Hermes that lacks them warns of them
CODEX_EVENT, SUMMARY_EVENT, BLIND_EVENT = "before_codex_turn", "before_summary", "side_calls_unseen"  # ours
MIXTURE = "moa"  # the provider of a mixture of agents, whose calls are made as auxiliary ones
AGGREGATOR = "moa_aggregator"  # the task of the call that gives a mixture's answer
SUMMARY = "summary"  # our name for the call at the iteration limit
_NOT_IN_THE_BODY = ("timeout", "extra_headers", "extra_query", "extra_body", "__bedrock_converse__")
_HEARD = "_heard_by_relay"


def body_of(request: dict[str, Any]) -> dict[str, Any]:
    """Turn the arguments of an SDK's call into the body that it sends."""
    body = {key: value for key, value in request.items() if key not in _NOT_IN_THE_BODY}
    return body | dict(request.get("extra_body") or {})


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
        body = request and {"body": body_of(request)}
        self._report("pre_auxiliary_call", request_messages=messages, request=body, **self._about)

    def succeed(self, messages: Any, response: Any, **about: Any) -> None:
        """A reply counts even if its request was not seen."""
        if not self._is_open:
            self.begin(messages)
        self._is_open = False
        is_whole = isinstance(response, SimpleNamespace) or hasattr(response, "model_dump")  # and no stream
        self._report("post_auxiliary_call", response=response if is_whole else None, **self._about | about)

    def fail(self, error: str) -> None:
        if self._is_open:
            self._is_open = False
            self._report("post_auxiliary_call", error=error[:2000], **self._about)


class _Forwarder(Protocol):
    @property
    def has_policy(self) -> bool: ...

    def observe(self, event: str, /, **fields: Any) -> None: ...

    def reason_to_stop(self, event: str, /, **fields: Any) -> str: ...


class SideCalls:
    """Owns the wrappers, and what is needed to tell whose side call each one is."""

    def __init__(self, forwarder: _Forwarder, *, has_hooks: bool) -> None:
        self.are_seen = has_hooks
        self._forwarder = forwarder
        self._mixtures: dict[Any, dict[str, Any]] = {}  # the main calls under way to a mixture, by their turn
        self._sessions: set[Any] = set()
        self._heard: deque[tuple[Any, ...]] = deque(maxlen=256)
        self._current: ContextVar[_SideCall | None] = ContextVar("relay_side_call", default=None)
        self._is_watching = False
        self._lock = threading.RLock()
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
        if self._is_watching and not self.are_seen:
            self._forwarder.observe(BLIND_EVENT, **about)

    def watch(self) -> None:
        """Wrap all that spends past the middleware, once a policy is known."""
        with self._lock:
            if self._is_watching or not self._forwarder.has_policy:
                return
            self._is_watching = True
            self.watch_auxiliary_calls()
            _wrap("agent.codex_runtime", "run_codex_app_server_turn", self._codex_turn)
            _wrap("agent.chat_completion_helpers", "handle_max_iterations", self._summary)

    def watch_auxiliary_calls(self) -> None:
        client = "agent.auxiliary_client"
        if not self.are_seen and self._forwarder.has_policy and _wrap(client, "call_llm", self._call):
            _wrap(client, "async_call_llm", self._call_async)
            _wrap(client, "_build_call_kwargs", self._build_request)
            self.are_seen = True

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
        return sessions.pop() if len(sessions) == 1 else ""

    @contextlib.contextmanager
    def _side_call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Iterator[_SideCall]:
        call = _SideCall(self._report, aux_task=arguments[0] if arguments else options.get("task"))
        token = self._current.set(call)
        try:
            yield call
        except BaseException as error:
            call.fail(f"{type(error).__name__}: {error}")
            raise
        finally:
            self._current.reset(token)

    def _call(self, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        with self._side_call(arguments, options) as call:
            response = original(*arguments, **options)
            call.succeed(options.get("messages"), response)
            return response

    async def _call_async(self, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        with self._side_call(arguments, options) as call:
            response = await original(*arguments, **options)
            call.succeed(options.get("messages"), response)
            return response

    def _build_request(self, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Report an attempt, since Hermes builds a request anew for each provider that it tries."""
        request = original(*arguments, **options)
        if (call := self._current.get()) and isinstance(request, dict):
            provider = arguments[0] if arguments else options.get("provider")
            about = {"provider": provider, "model": request.get("model"), "base_url": options.get("base_url")}
            call.begin(request.get("messages"), request, **about)
        return request

    def _reason_to_stop(self, event: str, agent: Any) -> str:
        turn = getattr(agent, "_current_turn_id", "")
        return self._forwarder.reason_to_stop(event, session_id=getattr(agent, "session_id", ""), turn_id=turn)

    def _codex_turn(self, original: Callable[..., Any], agent: Any, /, *arguments: Any, **options: Any) -> Any:
        if words := self._reason_to_stop(CODEX_EVENT, agent):
            return {"final_response": words, "messages": options.get("messages"), "api_calls": 0, "completed": False}
        return original(agent, *arguments, **options)

    def _summary(self, original: Callable[..., Any], agent: Any, messages: Any, *arguments: Any, **options: Any) -> Any:
        if words := self._reason_to_stop(SUMMARY_EVENT, agent):
            messages.append({"role": "assistant", "content": words})
            return words
        is_told_of = agent.provider == MIXTURE  # by its auxiliary calls
        with contextlib.nullcontext() if is_told_of else self._reporting_summary(agent, messages):
            return original(agent, messages, *arguments, **options)

    @contextlib.contextmanager
    def _reporting_summary(self, agent: Any, messages: Any) -> Iterator[None]:
        """Report the summary call. In each API mode, its reply goes through the transport's `normalize_response`."""
        about = {key: getattr(agent, key, "") for key in ("session_id", "model", "provider", "base_url")}
        call, transport = _SideCall(self._report, aux_task=SUMMARY, **about), agent._get_transport()
        normalize = transport.normalize_response

        def report_and_normalize(response: Any, *arguments: Any, **options: Any) -> Any:
            call.succeed(messages, response, api_mode=agent.api_mode)
            return normalize(response, *arguments, **options)

        transport.normalize_response = report_and_normalize
        call.begin(messages)
        try:
            yield
        finally:
            del transport.normalize_response
            call.fail("no summary came")


def _identity(event: str, fields: dict[str, Any]) -> tuple[Any, ...]:
    return event, fields.get("api_request_id"), fields.get("started_at")


def _wrap(module_name: str, name: str, wrapper: Callable[..., Any]) -> bool:
    """Put `wrapper` in a function's place, also where it was imported by name. Return False if there is none."""
    try:
        original = getattr(importlib.import_module(module_name), name)
    except Exception:
        return False
    wrapped = functools.update_wrapper(functools.partial(wrapper, original), original)
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if names.get(name) is original:
            names[name] = wrapped
    return True

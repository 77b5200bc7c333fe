"""Reads what a replay needs of stored sessions: their calls with the replies, and the commands that made them."""

from typing import NamedTuple

from relay.model.captures import Capture, ResponseCapture, RunInfo
from relay.model.decisions import Decision
from relay.model.messages import MASK, STAND_IN
from relay.model.spans import DecisionMark, ModelCall
from relay.model.trace import Trace
from relay.query.reader import Reader
from relay.store import sessions
from relay.store.captures import pages_of
from relay.store.sessions import Filter
from relay.util.errors import RelayError
from relay.util.jsonio import as_text
from relay.util.structs import Struct


class RecordedCall(Struct, eq=False):
    name: str  # for people, as in "call 3"
    call: ModelCall
    source: Capture | None  # of its reply
    conversation: object
    lead: int = 0  # the time since the last reply in its conversation
    is_past_the_fork: bool = False

    @property
    def ended(self) -> int:
        return self.call.ended or self.call.started

    @property
    def is_refusal(self) -> bool:
        """Tell whether the provider sent a whole failure, which may have come with a successful status."""
        source = self.source
        if not isinstance(source, ResponseCapture):
            return False
        is_whole_body = not (self.call.request.streamed or source.broken or source.cut)
        return (source.status or 0) >= 400 or (source.status == 200 and is_whole_body and bool(self.call.error))

    @property
    def is_playable(self) -> bool:
        """Tell whether the reply is whole. One that broke off is passed over, and its retry answers at once."""
        is_unseen = bool(self.call.side and self.call.incomplete and not self.call.reply.message.text)
        return self.call.ended is not None and (self.is_refusal or not (self.call.error or is_unseen))

    @property
    def is_required(self) -> bool:
        return self.is_playable and not (self.call.side or self.call.error or self.is_past_the_fork)


class Recording(NamedTuple):
    trace: Trace
    calls: list[RecordedCall]  # by their starts
    launches: list[RunInfo]  # empty unless relay launched all of it, and kept the commands
    others: list[Trace]
    refusals: list[DecisionMark]  # by a policy, in the order of their times

    @property
    def home(self) -> str:
        return self.launches[0].home if self.launches else ""


def recording_of(reader: Reader, session: str) -> Recording:
    """Read a session with the other sessions of its launch, since one command makes them all."""
    trace = reader.trace(session)
    refusals = _refusals_of(reader, trace)
    runs = _runs_of(reader, trace, refusals)
    launched = {run.run for run in runs if run.wraps_a_program and run.run}
    others = {each.id for run in launched for each in sessions.newest_first(reader.database, Filter(run=run))}
    traces = [reader.trace(each) for each in sorted(others - {session})]
    calls = _calls_of(reader, trace, None)
    for other in traces:
        calls += _calls_of(reader, other, launched)
        refusals |= {mark: run for mark, run in _refusals_of(reader, other).items() if run.run in launched}
    calls.sort(key=lambda stored: stored.call.started)
    is_launched = all(run.wraps_a_program and (run.command or run.arguments or run.home) for run in runs)
    return Recording(trace, calls, runs if is_launched else [], traces, sorted(refusals, key=lambda mark: mark.started))


def _runs_of(reader: Reader, trace: Trace, refusals: dict[DecisionMark, RunInfo]) -> list[RunInfo]:
    """Return a session's runs in order. A run counts even if a policy stopped its first call."""
    runs: dict[str, tuple[int, RunInfo]] = {}
    for call in trace.calls:
        if call.run not in runs:
            runs[call.run] = call.started, _run_at(reader, trace, call.request_capture) if call.run else RunInfo()
    for decision_mark, run in refusals.items():
        runs.setdefault(run.run, (decision_mark.started, run))
    return [run for _, run in sorted(runs.values(), key=lambda each: each[0])]


def _run_at(reader: Reader, trace: Trace, position: int) -> RunInfo:
    (capture,) = pages_of(reader.database, trace.id)(position, position + 1)
    return getattr(capture, "gateway", RunInfo())


def _refusals_of(reader: Reader, trace: Trace) -> dict[DecisionMark, RunInfo]:
    """Return a session's stops and denials, each with its run."""
    marks = ((mark, Decision.read(mark.data), at) for mark, _, at in trace.events if isinstance(mark, DecisionMark))
    return {mark: _run_at(reader, trace, at) for mark, decision, at in marks if decision.stops or decision.denies}


def _calls_of(reader: Reader, trace: Trace, only_runs: set[str] | None) -> list[RecordedCall]:
    pages, calls = pages_of(reader.database, trace.id), []
    last_ends: dict[object, int] = {}
    for call in trace.calls:
        if only_runs is None or call.run in only_runs:
            name = f"call {call.number}" + ("" if only_runs is None else f" of session {trace.id}")
            sources = [] if call.reply_capture is None else pages(call.reply_capture, call.reply_capture + 1)
            stored = RecordedCall(name, call, sources[0] if sources else None, (trace.id, call.conversation))
            stored.lead = call.started - last_ends.get(stored.conversation, call.started)
            last_ends[stored.conversation] = stored.ended
            calls.append(stored)
    return calls


def check(recording: Recording, *, allows_masks: bool) -> None:
    """Refuse a recording that cannot be played truly."""
    trace = recording.trace
    opening = f"session {trace.id} cannot be replayed"
    if not any(stored.is_playable for stored in recording.calls):
        raise RelayError(f"{opening}: no model call in it was answered. See it with: relay show")
    if any(each.lost_captures for each in (trace, *recording.others)):
        raise RelayError(f"{opening}: part of it was lost, as relay show tells. Record it again.")
    for stored in recording.calls:
        said = stored.call.reply.message
        arguments = " ".join(as_text(tool.arguments) for tool in said.tool_requests)
        asked = (message.text[:200] for message in stored.call.request.history[-1:])
        if any(map(STAND_IN.search, (said.text, arguments, *asked))):
            raise RelayError(f"{opening}: it was recorded with metadata_only. Record it again without that.")
        if stored.is_required and (gap := _gap_in(stored)):
            raise RelayError(f"{opening}: {stored.name} is not whole ({gap}). Record it again, with --route proxy.")
        if stored.is_required and MASK in arguments and not allows_masks:
            raise RelayError(
                f"{stored.name} gives a tool an argument with {MASK} in a secret's place, and the tool would get just "
                "that. To replay it all the same, pass --force."
            )


def _gap_in(stored: RecordedCall) -> str:
    reply, request = stored.call.reply, stored.call.request
    is_stored_whole = isinstance(stored.source, ResponseCapture) and not (stored.source.cut or reply.is_unreadable)
    return ("" if is_stored_whole else reply.incomplete) or ("" if request.history else request.incomplete)

"""The calls and tools that a policy refused in the recording, so that the replay refuses them too."""

from relay.model.decisions import Decision
from relay.model.messages import Request, ToolRequest
from relay.model.spans import DecisionMark
from relay.policy.replay.matching import Cue, Matcher, is_same
from relay.policy.replay.places import Places
from relay.policy.replay.recording import Take
from relay.util.jsonio import as_text


class Refusals:
    """Owns which of the recorded stops have been repeated."""

    def __init__(self, decision_marks: list[DecisionMark], matcher: Matcher, places: Places) -> None:
        self._matcher = matcher
        self._places = places
        self._denials = [each for each in decision_marks if Decision.read(each.data).denies]
        self._stops = {each: self._cue_of(each) for each in decision_marks if Decision.read(each.data).stops}
        self._repeated: set[DecisionMark] = set()

    def _cue_of(self, stop: DecisionMark) -> Cue | None:
        request = stop.refused
        if isinstance(request, Request) and request.history and not request.incomplete:
            return self._matcher.cue_of(request)
        return None

    def stop_of(self, cue: Cue, take: Take | None) -> DecisionMark | None:
        """Finds the stop that a call met. `take` matches the call too, if a later run made it again."""
        stops = [stop for stop in self._stops if self._is_stopped_by(stop, cue, has_take=take is not None)]
        if take:
            stops = [stop for stop in stops if stop not in self._repeated and stop.started < take.call.started]
        return min(stops, key=self._repeated.__contains__, default=None)

    def _is_stopped_by(self, stop: DecisionMark, cue: Cue, *, has_take: bool) -> bool:
        if recorded := self._stops[stop]:
            return recorded.key == cue.key and is_same(recorded.prompts, cue.prompts)
        # The stop came by a hook that did not hold the request, so only its place in time tells.
        return cue.has_tools and not has_take and self.is_due(stop)

    def is_due(self, stop: DecisionMark) -> bool:
        """Tells whether every call before a stop has been made again."""
        return all(take.call.started > stop.started for take in self._matcher.unused())

    def repeat(self, stop: DecisionMark) -> Decision:
        self._repeated.add(stop)
        return Decision.read(stop.data)

    def denial_of(self, tool: ToolRequest) -> Decision | None:
        """Some agents' hooks give a tool call an id of their own, and then its arguments must tell."""
        has_models_id = tool.id in self._matcher.given_ids
        for denial in self._denials:
            denied = denial.refused
            if isinstance(denied, ToolRequest) and (
                denied.id == tool.id if has_models_id else is_same(self._text_of(denied), self._text_of(tool))
            ):
                return Decision.read(denial.data)
        return None

    def _text_of(self, tool: ToolRequest) -> str:
        return self._places.neutral(f"{tool.name}({as_text(tool.arguments)})")

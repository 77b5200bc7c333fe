"""Fills in the history that a provider holds, for a request that only names the reply it continues."""

from dataclasses import replace

from relay.model.messages import Message, Reply, Request
from relay.tracker.spans import Prunable


class Chains:
    """Owns the replies that a later request may continue, each with the whole request that it answered."""

    def __init__(self) -> None:
        self._links: Prunable[tuple[Request, Message]] = Prunable()

    def prune(self, latest: list[Reply]) -> None:
        """Forget all replies but these."""
        self._links.keep_only(lambda link: any(link[1] is reply.message for reply in latest))

    def note(self, request: Request, reply: Reply) -> bool:
        """Keeps a reply if it can be continued, and tells whether it can."""
        if can_be_continued := bool(reply.id) and (reply.can_be_continued or request.is_threaded):
            self._links[reply.id] = request, reply.message
        return can_be_continued

    def whole(self, request: Request) -> Request:
        """Returns the request as the model saw it. It stays partial if the start of its chain was not seen."""
        if request.previous_response not in self._links:
            return request
        earlier, said = self._links[request.previous_response]
        system, opening = _split_system(request)
        earlier_system, earlier_opening = _split_system(earlier)
        if request.is_threaded:  # the thread also holds what the request leaves out of these
            system += earlier_system[len(system) :]
            request = replace(
                request,
                system=(*system, *opening),
                system_blocks=len(system),
                tools=request.tools or earlier.tools,
                cache_seconds=request.cache_seconds or earlier.cache_seconds,
            )
        if earlier.is_partial or earlier.incomplete:
            return request
        return replace(
            request,
            system=(*system, *earlier_opening),
            history=(*earlier.history, said, *opening, *request.history),
            previous_response="",
        )


def _split_system(request: Request) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    """Returns the system prompt proper, and the system messages that open the history."""
    return request.system[: request.system_blocks], request.system[request.system_blocks :]

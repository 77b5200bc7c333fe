"""Counts the values that were masked in a session."""

from collections.abc import Iterator

from relay.model.messages import MASK, digest
from relay.model.spans import ModelCall, Task, ToolCall
from relay.model.trace import Event
from relay.util.jsonio import as_text


class Masks:
    """One line comes many times: in a hook, in a reply, and in later requests. It counts once."""

    def __init__(self) -> None:
        self._counted: set[bytes] = set()

    def new_in(self, event: Event) -> int:
        lines = (line.strip() for text in _texts(event) if MASK in text for line in text.splitlines() if MASK in line)
        new = {key: line.count(MASK) for line in lines if (key := digest(line)) not in self._counted}
        self._counted.update(new)
        return sum(new.values())


def _texts(event: Event) -> Iterator[str]:
    match event.span:
        case Task() as task if event.is_end:
            yield task.answer
        case Task(prompt=prompt) if prompt:
            yield from prompt.texts
        case ModelCall(input=new, reply=reply) if event.is_end:
            yield from (text for each in (*new.system, *new.earlier) for text in each.texts)
            yield from (text for each in new.messages if each.role != "tool" for text in each.texts)
            yield from (*reply.message.texts, reply.message.reasoning)
        case ToolCall(request=request, result=result) if event.is_end:
            yield as_text(request.arguments)
            yield from result.texts if result else ()

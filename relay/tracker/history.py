"""What is new in a request, given that agents resend the whole conversation every time."""

from relay.model.decisions import OWN_WORDS
from relay.model.messages import Message, Request, after_last_reply, digest, history_key
from relay.model.parts import kept_of
from relay.model.spans import Input
from relay.util.structs import Struct, replace


class History(Struct):
    """What one conversation has been seen to hold."""

    seen: set[bytes] = set()
    said: set[bytes] = set()  # digests of replies' texts and tools, which come back as history
    system: frozenset[bytes] = frozenset()
    tools: tuple[bytes, ...] = ()
    length: int = 0
    last: tuple[Message, ...] = ()  # the last request's history, all of which is in `seen`
    is_answered: bool = True

    def branch(self) -> "History":
        """Return a copy for a side call, whose system prompt and tools must not count as the conversation's."""
        return replace(self)

    def note_reply(self, message: Message, *, succeeded: bool) -> None:
        self.said.update(digest(text.strip()) for text in {message.text, *message.texts})
        self.said.update(digest(each) for tool in message.tool_requests for each in (tool.id, tool.signature))
        self.is_answered |= succeeded

    def advance(self, request: Request) -> tuple[Input, list[Message]]:
        """Return the request's new parts up to the model's last reply, and the new messages after it."""
        history, is_first = request.history, not self.seen
        has_prefill = (
            bool(history and history[-1].texts) and history[-1].role == "assistant" and not self._is_echo(history[-1])
        )
        cut = after_last_reply(history[:-1] if has_prefill else history)
        is_retry = not self.is_answered and history_key(history) == history_key(self.last)
        known = kept_of(self.last, history)
        self.last, self.is_answered = history, False
        unseen = [each for each in history[known:cut] if each.key not in self.seen]
        head = [each for each in unseen if not self._is_echo(each)]
        # A person may say the same thing twice, and a tool may give the same result.
        last_user = next((each for each in reversed(history[cut:]) if each.role == "user"), None)
        tail = [
            each
            for each in history[cut:]
            if each.key not in self.seen or (not is_retry and (each is last_user or each.role == "tool"))
        ]
        self.seen.update(each.key for each in (*unseen, *tail))
        self.length = len(history) or self.length
        system = tuple(each for each in request.system if each.key not in self.system)
        self.system = frozenset(each.key for each in request.system) or self.system
        tool_keys = tuple(tool.key for tool in request.tools)
        tools = request.tools if tool_keys and tool_keys != self.tools else None
        self.tools = tool_keys or self.tools
        return Input(system, tools, tuple(head) if is_first else (), () if is_first else tuple(head)), tail

    def _is_echo(self, message: Message) -> bool:
        if message.role != "assistant":
            return False
        text = message.text.strip()
        if text and digest(text) not in self.said and not text.startswith(OWN_WORDS):
            return False
        return all(
            (tool.id and digest(tool.id) in self.said) or digest(tool.signature) in self.said
            for tool in message.tool_requests
        )


def as_injected(message: Message) -> Message:
    return replace(message, injected=True) if message.role == "user" else message


def by_author(tail: list[Message], prompt: str | None, injected_prefixes: tuple[str, ...]) -> list[Message]:
    """Split user messages into what a person typed and what the harness added.

    `prompt` is what hooks say was typed, or "" if nothing more was. Without hooks, only the harness's markers tell.
    """
    result: list[Message] = []
    for message in tail:
        if message.role != "user":
            result.append(message)
            continue
        typed, added = list[str](), list[str]()
        for text in message.texts:
            if prompt is None:
                (added if text.lstrip().startswith(injected_prefixes) else typed).append(text)
            elif prompt and _carries(text, prompt):
                typed.append(prompt)
                added += filter(str.strip, f"\n{text.strip()}\n".split(f"\n{prompt}\n", 1))
                prompt = ""
            else:
                added.append(text)
        owns_media = bool(typed) or prompt != ""
        if added or (message.media and not owns_media):
            result.append(Message("user", tuple(added), media=() if owns_media else message.media, injected=True))
        if typed or (message.media and owns_media) or (message.extras.blocks and not added):
            result.append(Message("user", tuple(typed), media=message.media) if added else message)
    return result


def _carries(text: str, prompt: str) -> bool:
    """Tell whether the text has the prompt on lines of its own. A short one such as "hi" is inside many a reminder."""
    return f"\n{prompt}\n" in f"\n{text.strip()}\n"

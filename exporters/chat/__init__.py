"""A line for each conversation, with `messages` and `tools` as fine-tuning tools read them."""

from collections.abc import Iterable

from relay.spec.output import Export, FormatSpec


class Chat(FormatSpec):
    name = "chat"
    holds_many = True

    def render(self, export: Export) -> Iterable[bytes]:
        from relay.exporters.chat.lines import lines_of

        return lines_of(export)


SPEC = Chat()

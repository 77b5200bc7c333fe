"""The page for one session, as one file."""

from collections.abc import Iterable

from relay.spec.output import Export, FormatSpec


class Html(FormatSpec):
    name = "html"
    suffixes = (".html", ".htm")
    reads_facts = True

    def render(self, export: Export) -> Iterable[bytes]:
        from relay.query.reader import Reader
        from relay.viewer.page import standalone_page

        assert isinstance(export.reader, Reader)
        return [standalone_page(export.reader, export.trace)]


SPEC = Html()

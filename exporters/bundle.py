"""Sessions' masked captures, as one file that `relay import` opens."""

from collections.abc import Iterable

from relay.sources import BUNDLE_SUFFIX
from relay.spec.output import Export, FormatSpec


class Bundle(FormatSpec):
    name = "bundle"
    suffixes = (BUNDLE_SUFFIX,)
    holds_many = True
    is_text = False

    def render(self, export: Export) -> Iterable[bytes]:
        from relay.query.reader import Reader
        from relay.sources.bundles import bundle_of

        assert isinstance(export.reader, Reader)
        return bundle_of(export.reader.database, [export.trace.id, *export.others])


SPEC = Bundle()

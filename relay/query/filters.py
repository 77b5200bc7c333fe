"""A person's choice of sessions, as the store's filter."""

import os
from dataclasses import dataclass

from relay.query.listing import resolve_run
from relay.query.reader import Reader
from relay.store.sessions import Filter
from relay.store.tags import spelled
from relay.util.errors import RelayError
from relay.util.git import repository_root
from relay.util.jsonio import clean


@dataclass
class Choice:
    agent: str | None = None
    project: str | None = None
    since: int | None = None
    until: int | None = None
    run: str | None = None
    tag: str | None = None
    failed: bool = False

    def as_filter(self, reader: Reader) -> Filter:
        spec = reader.registry.agents_by_name.get(self.agent or "")
        if self.project == "":
            raise RelayError("--project is empty. Give a folder, such as ., or a folder's name.")
        return Filter(
            agent=spec.name if spec else self.agent and clean(self.agent),
            project=self.project and _project(self.project),
            since=self.since,
            until=self.until,
            run=None if self.run is None else resolve_run(reader.database, self.run),
            tag=None if self.tag is None else spelled(self.tag),
            has_failures=self.failed,
        )


def _project(given: str) -> str:
    """Return a folder's repository. A bare name is kept, since it may be any project's."""
    is_a_path = "/" in given or given.startswith((".", "~"))
    return (repository_root(os.path.abspath(os.path.expanduser(given))) if is_a_path else "") or given

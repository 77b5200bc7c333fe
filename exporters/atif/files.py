"""Keeps one ATIF file for each session up to date."""

import time
from collections.abc import Iterator
from pathlib import Path

from relay.exporters.atif.document import Document
from relay.model.spans import Segment, Span, Task
from relay.model.trace import Trace
from relay.spec.exporter import Exporter, Feed
from relay.util.files import keep_aside, make_folder, safe_name, write_atomically
from relay.util.jsonio import Json, obj, objects, parse_object

DEFAULT_TEMPLATE = "nemo-relay-atif-{session_id}.json"
_FREE_SECONDS = 0.002
_SHORTEST_REST_SECONDS = 3
_REST_FACTOR = 30  # rewriting a long session takes at most a thirtieth of the time


def holds_all_of(new: Json, old_file: bytes) -> bool:
    """Tell whether a trajectory holds every step of an old file.

    Times and ids are compared, since wording may change.
    """
    old = parse_object(old_file)
    return old is not None and set(_facts(old)) <= set(_facts(new))


def _facts(trajectory: Json) -> Iterator[str]:
    yield f"started {obj(trajectory.get('extra')).get('started_at')}"
    for step in objects(trajectory.get("steps")):
        if step.get("source") == "user" or step.get("llm_call_count"):
            yield f"{step.get('source')} {step.get('timestamp')}"
        for result in objects(obj(step.get("observation")).get("results")):
            if "source_call_id" in result:
                yield f"result {result['source_call_id']}"
    for child in objects(trajectory.get("subagent_trajectories")):
        yield from _facts(child)


def write_images(document: Document, folder: Path) -> None:
    for name, data in document.image_files():
        if not (image := folder / name).exists():
            make_folder(image.parent)
            write_atomically(image, [data])


class AtifFiles(Exporter):
    def feed_for(self, trace: Trace, delivered: int) -> Feed:
        return _Snapshots(self, trace, delivered)

    def write(self, trace: Trace, *, is_first: bool) -> None:
        options, folder = self.destination.options, Path(self.destination.where)
        path = folder / options.get("filename_template", DEFAULT_TEMPLATE).replace("{session_id}", safe_name(trace.id))
        make_folder(folder, ignored_by_git=True)
        make_folder(path.parent, ignored_by_git=True)
        document = Document(trace, options)
        if is_first and path.exists() and not holds_all_of(document.trajectory, path.read_bytes()):
            cause = f"{keep_aside(path)} holds steps that the store lacks, so it was not written over"
            self.health.count("exports kept", cause)
        write_images(document, path.parent)
        write_atomically(path, document.chunks())
        self.note_output(str(path))
        self.health.recover(self.destination.key)


class _Snapshots(Feed):
    def __init__(self, files: AtifFiles, trace: Trace, delivered: int) -> None:
        super().__init__(trace, delivered)
        self._files = files
        self._looked_at = self.delivered
        self._is_due = self._is_urgent = self._has_written = False
        self._rest_until = 0.0

    @property
    def wants_more_time(self) -> bool:
        return self._is_due

    def advance(self, *, final: bool) -> None:
        events = self.trace.events
        ended = [event.span for event in events[self._looked_at :] if event.is_end]
        self._looked_at = len(events)
        if final or any(isinstance(span, Segment) for span in ended):
            self._is_urgent = True
        has_ended_work = self.trace.events_at_turn_end > self.delivered or any(map(_ends_some_work, ended))
        is_worth_writing = self._is_due or self._is_urgent or has_ended_work
        self._is_due = self.pending > 0 and is_worth_writing
        if self._is_due and (self._is_urgent or time.monotonic() >= self._rest_until):
            self._write()
            self.delivered = len(events)
            self._is_due = self._is_urgent = False

    def _write(self) -> None:
        began = time.thread_time()
        self._files.write(self.trace, is_first=not self._has_written)
        self._has_written = True
        if (cost := time.thread_time() - began) > _FREE_SECONDS:
            self._rest_until = time.monotonic() + max(_SHORTEST_REST_SECONDS, _REST_FACTOR * cost)


def _ends_some_work(span: Span) -> bool:
    has_outlived_its_parent = span.parent is not None and span.parent.ended is not None
    return isinstance(span, Task) or has_outlived_its_parent

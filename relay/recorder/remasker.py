"""Applies today's masking and `metadata_only` to captures that were stored under other settings, or by someone else."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from relay.config.settings import Privacy
from relay.indexer.rebuild import BoundedRebuild, Pages
from relay.masking.known_secrets import credentials_in
from relay.model.captures import Attribution, Capture, GapCapture, ResponseCapture, RunInfo, Traffic
from relay.model.spans import Subagent, ToolCall
from relay.prices.pricing import Prices
from relay.recorder.redaction import Redactor, salt_of
from relay.spec.registry import Registry
from relay.store import captures
from relay.store.blobs import DEEPEST
from relay.store.database import Database
from relay.util.lru import Lru
from relay.util.structs import replace

log = logging.getLogger("relay")


class Remasker:
    """Owns a redactor. A capture that is fit already comes back equal."""

    def __init__(self, privacy: Privacy, registry: Registry, salt: bytes) -> None:
        self._registry = registry
        self._prices = Prices({})
        self._omits = privacy.metadata_only
        self._redactor = Redactor(privacy, DEEPEST, registry, salt)
        self._redactor.learn(credentials_in(os.environ))
        self._sanitizer = self._redactor.sanitizer
        self._signatures: Lru[str, str] = Lru(16384)  # of tool calls whose arguments changed, by the former one

    def session_id(self, session: str) -> str:
        return self._sanitizer.id(session)

    def run(self, run: RunInfo) -> RunInfo:
        return self._redactor.run(run)

    def for_session(self, session: str, pages: Pages) -> Callable[[Capture], Capture]:
        """Return a function that masks this session's captures, given in their order."""
        if not self._omits:
            return self._remask
        return partial(self._remask_with_findings, BoundedRebuild(session, self._registry, self._prices.of_call, pages))

    def captures_of(self, database: Database, session: str) -> Iterator[Capture]:
        remask = self.for_session(session, captures.pages_of(database, session))
        return map(remask, captures.read_all(database, session))

    def copy(self, source: Database, sessions: Sequence[str], target: Database) -> None:
        remasked = (capture for session in sessions for capture in self.captures_of(source, session))
        captures.append_in_batches(target, remasked)

    def _remask_with_findings(self, unmasked: BoundedRebuild, capture: Capture) -> Capture:
        """Mask a capture, but first note what only its content tells: failures, and which call began a subagent."""
        failed, spawners = [], {}
        if unmasked.is_large:
            unmasked.tracker.prune()
        for event in unmasked.take(capture):
            match event.span:
                case ToolCall() as tool if event.is_end and tool.error:
                    failed.append(self._sanitizer.id(tool.request.id))
                case Subagent(parent=ToolCall() as tool, found_by="content" | "identifier") as child if (
                    not event.is_end
                ):
                    spawners[self._sanitizer.id(child.agent_id)] = self._sanitizer.id(tool.request.id)
        remasked = self._remask(capture)
        remasked.attribution = replace(remasked.attribution, failed_tools=failed, spawners=spawners or None)
        return remasked

    def _remask(self, capture: Capture) -> Capture:
        """Return the capture masked, or a gap in its place if it cannot be masked."""
        attribution = self._attribution(capture.attribution)
        try:
            remasked = self._redactor.thoroughly(partial(self._redacted_copy, capture))
        except Exception:
            log.debug("cannot mask a capture", exc_info=True)
            remasked = GapCapture(at=capture.at, number=1, what="capture", cause="this relay could not mask it")
            attribution = Attribution(attribution.session, attribution.agent)
        remasked.attribution, remasked.position = attribution, capture.position
        remasked.weight = self._sanitizer.new_bytes
        return remasked

    def _attribution(self, placed: Attribution) -> Attribution:
        clean = self._sanitizer.id
        return replace(
            placed,
            session=clean(placed.session),
            subagent=clean(placed.subagent),
            joins=placed.joins and clean(placed.joins),
            parent=placed.parent and clean(placed.parent),
            spawned_by=self._signatures.get(placed.spawned_by) or placed.spawned_by,
        )

    def _redacted_copy(self, stored: Capture) -> Capture:
        capture = replace(stored)
        self._redactor.redact(capture)
        if isinstance(capture, Traffic) and (text := capture.text) is not None:
            capture.text = None
            self._redactor.keep_body(capture, text.encode("utf-8", "surrogateescape"))
        if isinstance(capture, ResponseCapture) and isinstance(stored, ResponseCapture):
            if (stream := capture.stream) is not None:
                capture.stream = None
                self._redactor.keep_stream(capture, stream.encode("utf-8", "surrogateescape"))
            if capture.body != stored.body:
                self._note_signatures(stored, capture)
        return capture

    def _note_signatures(self, stored: ResponseCapture, remasked: ResponseCapture) -> None:
        """A subagent is tied to its tool call by a hash of that call's arguments, which masking may have changed."""
        codec = self._registry.codecs[stored.api]
        before, after = (codec.reply_of(each).message.tool_requests for each in (stored, remasked))
        for old, new in zip(before, after, strict=False):
            self._signatures.put(old.signature, new.signature)


def remasker_for(store: Path, privacy: Privacy, registry: Registry, *, writes: bool = True) -> Remasker:
    return Remasker(privacy, registry, salt_of(store, creates=writes))

"""Applies masking and `metadata_only` to captures: as they arrive, and again when they come from or leave a store.

The redactor knows which parts of a capture hold content. Its sanitizer cleans the JSON values in those parts.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from relay.apis.base import failure_in_place_of_reply, page_text
from relay.config.settings import Privacy
from relay.masking.metadata_only import Omitter
from relay.masking.secrets import MOST_NAMED, Masker
from relay.model import captures
from relay.model.captures import Capture, ResponseCapture, RunInfo, Traffic
from relay.model.entries import Call, Entry, ToolResult
from relay.recorder.repeats import RepeatParser
from relay.recorder.sanitizer import Sanitizer
from relay.spec.kept import Keep, Layout
from relay.spec.registry import Registry
from relay.util.files import make_folder, write_atomically
from relay.util.jsonio import Json, parse_object
from relay.util.locks import locked_folder
from relay.util.structs import asdict, replace

T = TypeVar("T")
_WITH_HEADERS = (captures.HookCapture, Traffic)
_LABELS_OF_ENTRIES = ("role", "name", "error", "upstream")
_IDS_OF_ENTRIES = ("subagent", "turn", "tool_id", "child", "parent")  # masked as they are in bodies, so that they join


class Redactor:
    """Owns what has been learnt of secrets, and what has been masked with that knowledge."""

    def __init__(self, privacy: Privacy, max_nesting: int, registry: Registry, salt: bytes) -> None:
        self.masks = privacy.mask
        self._registry = registry
        self._masker = Masker(privacy.patterns) if privacy.mask else None
        self._omitter = Omitter(salt, registry.kept, registry.adapters) if privacy.metadata_only else None
        self.sanitizer = Sanitizer(self._masker, max_nesting, salt)
        self.run = lru_cache(maxsize=128)(self._run)
        self._repeats = RepeatParser(self.sanitizer.part)

    def learn(self, values: Iterable[str]) -> None:
        """Mask these credentials from now on."""
        if self._masker and sum(map(self._masker.learn, values)):
            self.sanitizer.forget()  # it was masked without knowing these
            self._repeats.forget()
            self.run.cache_clear()

    def study(self, document: bytes) -> None:
        """Learn the secrets that a document names, and keep nothing else of it."""
        if self._masker and self._masker.study(document.decode(errors="replace")):
            self.run.cache_clear()

    def named_secrets(self) -> list[str] | None:
        """Return the secrets that the captures since `forget_session` have named, or None if there are too many."""
        named = list(self._masker.named) if self._masker else []
        return named if len(named) < MOST_NAMED else None

    def recall(self, named_secrets: Iterable[str]) -> None:
        if self._masker:
            for secret in named_secrets:
                self._masker.discover(secret)

    def forget_session(self) -> None:
        self.sanitizer.forget()
        if self._masker:
            self._masker.forget_named()

    def thoroughly(self, make: Callable[[], T]) -> T:
        """Make one capture. If it names a new secret, make it again, since an earlier part may hold that bare."""
        self.sanitizer.begin()
        discoveries = self._masker and self._masker.discoveries
        made = make()
        if self._masker is None or self._masker.discoveries == discoveries:
            return made
        self.sanitizer.begin_again()
        self._repeats.forget()
        self.run.cache_clear()
        return make()

    def redact(self, capture: Capture) -> None:
        """Redact a capture in place. A body that is not parsed yet must go through one of the `keep_` methods."""
        sanitizer = self.sanitizer
        if isinstance(capture, _WITH_HEADERS):
            sanitizer.note_ids(capture.headers)
            capture.headers = sanitizer.part(capture.headers)
        match capture:
            case captures.HookCapture():
                capture.payload = self._document(capture.payload, self._registry.adapters[capture.agent].shape)
                capture.decisions = [sanitizer.part(each) for each in capture.decisions]
                capture.gateway = self.run(capture.gateway)
            case captures.RequestCapture():
                capture.target, capture.upstream = sanitizer.text(capture.target), sanitizer.text(capture.upstream)
                if capture.body is not None:
                    capture.body = self._request(capture.body, capture.api)
                capture.decisions = [sanitizer.part(each) for each in capture.decisions]
                capture.gateway = self.run(capture.gateway)
            case captures.ResponseCapture():
                capture.broken = sanitizer.text(capture.broken)
                if capture.body is not None:
                    capture.body = self._document(capture.body, self._registry.codecs[capture.api].shape)
            case captures.LogCapture():
                capture.entry = self._entry(capture.entry)
                capture.gateway = self.run(capture.gateway)
            case captures.GapCapture():
                capture.cause = sanitizer.text(capture.cause)
            case captures.CloseCapture():
                pass
            case _:
                raise ValueError("a kind of capture that this version does not know")

    def _run(self, run: RunInfo) -> RunInfo:
        given = asdict(run)
        for name in ("command", "arguments"):
            given[name] = [] if self._omitter else list(given[name])
        given["name"] = "" if self._omitter else run.name  # an agent makes it from what was said
        return RunInfo(**{name: self.sanitizer.whole(value) for name, value in given.items()})

    def _document(self, value: Json, shape: Layout) -> Json:
        """Redact a hook's payload, or a body."""
        redacted: Json = self.sanitizer.envelope(self._omit(value, shape))
        return redacted

    def _request(self, body: Json, api: str) -> Json:
        parts = {self.sanitizer.text(key): self.sanitizer.part(value) for key, value in body.items()}
        return self._request_of(parts, api)

    def _request_of(self, parts: Json, api: str) -> Json:
        """Redact a request whose parts have each been sanitized already."""
        body = self.sanitizer.fields(parts)
        if self._omitter:
            body = self.sanitizer.envelope(self._omitter.omit(body, self._registry.codecs[api].shape))
        return body

    def _entry(self, raw: Entry) -> Entry:
        labels: Json = {
            name: self.sanitizer.text(getattr(raw, name)) for name in _LABELS_OF_ENTRIES if hasattr(raw, name)
        }
        labels |= {name: self.sanitizer.id(value) for name in _IDS_OF_ENTRIES if (value := getattr(raw, name, None))}
        entry = replace(raw, text=self.sanitizer.part(self._omit(raw.text, Keep.STAND_IN)), **labels)
        if isinstance(entry, ToolResult):
            entry.arguments = self.sanitizer.whole(self._omit(entry.arguments, Keep.STAND_IN))
        elif isinstance(entry, Call):
            entry.request = self._request(entry.request, entry.api)
            entry.reply = self._document(entry.reply, self._registry.codecs[entry.api].shape)
        return entry

    def keep_request(self, capture: Traffic, body: bytes) -> None:
        """Give a request its body, without working again on the messages that earlier requests held."""
        if (parts := self._repeats.parse(body)) is None:
            self.keep_body(capture, body)
        else:
            capture.body = self._request_of(parts, capture.api)

    def keep_body(self, capture: Traffic, body: bytes) -> None:
        codec, parsed = self._registry.codecs[capture.api], parse_object(body)
        text = "" if parsed is not None else body.decode("utf-8", "surrogateescape")
        if text and self._omitter:
            parsed = codec.fields_of(capture.headers.get("content-type", ""), text)
        if parsed is not None:
            capture.body = self._document(parsed, codec.shape)
        else:
            self.sanitizer.new_bytes += len(body)
            if self._omitter and _is_unreadable_reply(capture, text):
                text = ""  # a stand-in would be read as a proxy's words, and so as a failure
            capture.text = self.sanitizer.text(self._omit(text, Keep.STAND_IN))

    def keep_stream(self, capture: ResponseCapture, body: bytes) -> None:
        codec, text = self._registry.codecs[capture.api], body.decode("utf-8", "surrogateescape")
        capture.assembly = assembly = codec.assemble(body)
        original = assembly.body
        assembly.body = self.sanitizer.whole(self._omit(original, codec.shape))
        self.sanitizer.new_bytes += len(body)
        if not self._omitter and assembly.body == original and self.sanitizer.is_clean(text):
            capture.stream = text
        else:  # a secret may be split across events, so the events themselves cannot be kept
            capture.body, capture.finished = assembly.body, assembly.finished
            capture.lost, capture.gap = assembly.unreadable_events, assembly.gap

    def _omit(self, value: Any, shape: Layout) -> Any:
        return self._omitter.omit(self.sanitizer.whole(value), shape) if self._omitter else value


def _is_unreadable_reply(capture: Traffic, text: str) -> bool:
    is_successful = isinstance(capture, ResponseCapture) and capture.status == HTTPStatus.OK
    return is_successful and not (page_text(text) or failure_in_place_of_reply(None, text))


def salt_of(store: Path, *, creates: bool = True) -> bytes:
    """Read the store's salt, which is kept so that a resumed session's stand-ins and masked ids stay equal."""
    path, salt = store.with_name("salt"), os.urandom(32)
    with contextlib.suppress(OSError):
        if creates and not path.exists():
            make_folder(path.parent)
            with locked_folder(path.parent):  # two first runs must agree
                if not path.exists():
                    write_atomically(path, [salt])
        return path.read_bytes()
    return salt

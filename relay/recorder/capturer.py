"""Turns raw traffic into captures: decoded, masked, and with each recurring message worked on only once."""

import os
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path

from relay.config.settings import Limits, Privacy, Settings
from relay.masking.headers import credentials, recordable_headers, recordable_target
from relay.model.captures import (
    Attribution,
    Capture,
    CloseCapture,
    HookCapture,
    LogCapture,
    RequestCapture,
    ResponseCapture,
    RunInfo,
)
from relay.model.entries import Call, Entry, Total
from relay.model.messages import digest
from relay.model.raw import Headers, Raw, RawClose, RawEntry, RawHook, RawRequest, RawResponse
from relay.net.addresses import host_and_port, without_credentials
from relay.recorder.redaction import Redactor, salt_of
from relay.recorder.repeats import RepeatParser
from relay.spec.registry import Registry
from relay.util import compression
from relay.util.account import DEMO_VARIABLE, local_account
from relay.util.git import branch_at, repository_at, repository_named_by, repository_root
from relay.util.health import Health
from relay.util.jsonio import Json, label


class Capturer:
    """Owns a run's redactor, and what its earlier requests held."""

    def __init__(
        self, privacy: Privacy, limits: Limits, registry: Registry, health: Health, salt: bytes, run: RunInfo
    ) -> None:
        self.masks = privacy.mask
        self._limits = limits
        self._health = health
        self._registry = registry
        self._kept = registry.kept
        self._client_headers = {
            "user-agent",
            *(name for each in registry.providers for name in each.credential_headers),
        }
        self._redactor = Redactor(privacy, limits.max_nesting, registry, salt)
        self._sanitizer = self._redactor.sanitizer
        self._repeats = RepeatParser(self._sanitizer.part)
        self._root_of = lru_cache(maxsize=64)(repository_root)
        self._repository_at = lru_cache(maxsize=64)(repository_at)
        self._unmasked_run = self._identified(run)
        self._redactor.thoroughly(self._mask_run)

    def _identified(self, run: RunInfo) -> RunInfo:
        (user, host, home), root = local_account(), label(run.git.get("root"))
        run = replace(run, user=user, host=host, home=home)
        run = replace(run, repository=root and self._repository_at(root), branch=label(run.git.get("branch")))
        return replace(run, is_own=DEMO_VARIABLE not in os.environ)

    def _mask_run(self) -> None:
        self.run = self._redactor.run(self._unmasked_run)
        self._run_of_log = lru_cache(maxsize=8)(self._log_run)
        self._run_in = lru_cache(maxsize=64)(self._checkout_run)

    def learn(self, values: Iterable[str]) -> None:
        if self._redactor.learn(values):
            self._forget()

    def study(self, document: bytes) -> None:
        """Learn the secrets that a document names, without capturing it."""
        if self._redactor.study(document.decode(errors="replace")):
            self._mask_run()

    def note_ids(self, fields: Json) -> None:
        self._sanitizer.note_ids(fields)

    def decoded(self, raw: RawRequest) -> bytes:
        return self._decode(raw.body, raw.headers)[0]

    def _forget(self) -> None:
        self._repeats.forget()
        self._mask_run()

    def learn_from(self, raw: Raw) -> None:
        if isinstance(raw, RawRequest):
            self.learn(credentials(raw.headers, raw.target, raw.upstream))
        elif isinstance(raw, RawHook):
            self.learn(credentials(raw.headers))

    def to_capture(self, raw: RawHook | RawEntry | RawRequest | RawResponse | RawClose) -> Capture:
        if isinstance(raw, RawClose):
            return CloseCapture(at=raw.at, reason=raw.reason, attribution=Attribution(raw.session))
        capture = self._redactor.thoroughly(partial(self._capture, raw), self._forget)
        capture.weight = 1000 + self._sanitizer.new_bytes
        for cause in self._sanitizer.cuts:
            self._health.count("cut bodies", cause)
        return capture

    def _capture(self, raw: RawHook | RawEntry | RawRequest | RawResponse) -> Capture:
        if isinstance(raw, RawEntry):
            return self._log(raw)
        headers = recordable_headers(raw.headers, self._kept)
        self._sanitizer.note_ids(headers)
        headers = self._sanitizer.part(headers)
        if isinstance(raw, RawResponse):
            return self._response(raw, headers)
        capture = self._hook(raw, headers) if isinstance(raw, RawHook) else self._request(raw, headers)
        capture.decisions = [self._sanitizer.part(each.storable()) for each in raw.decisions]
        return capture

    def _log(self, raw: RawEntry) -> LogCapture:
        session, entry = self._sanitizer.id(raw.session), self._entry(raw.entry)
        side = entry.side if isinstance(entry, Call) else ""
        attribution = Attribution(session, raw.agent, entry.subagent, "log", side=side)
        run = self._run_of_log(raw.project, raw.version, raw.remote, raw.branch, raw.name)
        return LogCapture(at=entry.at, agent=raw.agent, entry=entry, gateway=run, attribution=attribution)

    def _log_run(self, project: str, version: str, remote: str, branch: str, name: str) -> RunInfo:
        """Return the run as the log describes it. The branch is the log's, since the folder may be on another now."""
        run = self._unmasked_run_in(self._root_of(project), branch)
        repository = repository_named_by(remote) or run.repository
        run = replace(run, project=run.project or project, version=version, repository=repository, name=name)
        return self._redactor.run(run)

    def _checkout_run(self, root: str, branch: str) -> RunInfo:
        return self._redactor.run(self._unmasked_run_in(root, branch))

    def _unmasked_run_in(self, root: str, branch: str) -> RunInfo:
        """Return the run with the folder's repository, which a daemon or an import learns only from a session."""
        run = replace(self._unmasked_run, repository=root and self._repository_at(root), branch=branch)
        return replace(run, git={"root": root}) if root and not run.wraps_a_program else run

    def _entry(self, entry: Entry) -> Entry:
        if isinstance(entry, Call | Total):
            self.learn(credentials([], entry.upstream))
            entry = replace(entry, upstream=without_credentials(entry.upstream))
        return self._redactor.entry(entry)

    def _hook(self, raw: RawHook, headers: dict[str, str]) -> HookCapture:
        adapter = self._registry.adapters[raw.agent]
        payload = self._without_url_credentials(raw.payload, adapter.nested_fields)
        payload = self._redactor.document(payload, adapter.shape)
        root = self._root_of(label(raw.payload.get("cwd")) or self._unmasked_run.project)
        run = self._run_in(root, root and branch_at(root))  # read each time, since the agent may switch branches
        capture = HookCapture(at=raw.at, agent=raw.agent, payload=payload, headers=headers, gateway=run)
        capture.is_beside_log = raw.is_beside_log
        return capture

    def _without_url_credentials(self, fields: Json, nested: tuple[str, ...] = ()) -> Json:
        """Strip the URLs that a hook names, since their query or user part may be a key."""
        safe = dict(fields)
        for key, value in fields.items():
            if key.endswith("_url") and isinstance(value, str) and host_and_port(value):
                self.learn(credentials([], value))
                safe[key] = without_credentials(value)
            elif key in nested and isinstance(value, dict):
                safe[key] = self._without_url_credentials(value)
        return safe

    def _request(self, raw: RawRequest, headers: dict[str, str]) -> RequestCapture:
        body, cut = self._decode(raw.body, raw.headers)
        capture = RequestCapture(
            at=raw.at,
            exchange=raw.exchange,
            api=raw.api,
            headers=headers,
            gateway=self.run,
            target=self._sanitizer.text(recordable_target(raw.target, self._kept)),
            upstream=self._sanitizer.text(without_credentials(raw.upstream)),
            cut=cut,
            client=digest(sorted(value for name, value in raw.headers if name.lower() in self._client_headers)),
        )
        if (parsed := self._repeats.parse(body)) is None:
            self._redactor.keep_body(capture, body)
        else:
            capture.body = self._redactor.request_of(parsed, raw.api)
        return capture

    def _response(self, raw: RawResponse, headers: dict[str, str]) -> ResponseCapture:
        received = b"".join(raw.chunks)
        body, cut = self._decode(received, raw.headers)
        if raw.cut and not raw.is_dropped:
            self._sanitizer.cuts.append(raw.cut)
        capture = ResponseCapture(
            at=raw.at,
            exchange=raw.exchange,
            api=raw.api,
            headers=headers,
            status=raw.status,
            broken=self._sanitizer.text(raw.broken),
            cut=raw.cut or cut,
            is_fetch=raw.is_fetch,
            is_replayed=raw.is_replayed,
        )
        codec = self._registry.codecs[raw.api]
        if not codec.is_stream(body):
            self._redactor.keep_body(capture, body)
            return capture
        if (first := codec.first_output(body)) is not None:
            offset = first if body is received else 0
            capture.first_token_at = raw.arrivals[bisect_right(list(accumulate(map(len, raw.chunks))), offset)]
        self._redactor.keep_stream(capture, body)
        return capture

    def _decode(self, body: bytes, headers: Headers) -> tuple[bytes, str]:
        encoding = ",".join(value for name, value in headers if name.lower() == "content-encoding")
        decoded, fault = compression.decode(body, encoding, self._limits.max_decompressed_bytes)
        if fault:
            self._sanitizer.cuts.append(fault)
        return decoded, fault


def capturer_for(store: Path, settings: Settings, registry: Registry, health: Health, run: RunInfo) -> Capturer:
    return Capturer(settings.privacy, settings.limits, registry, health, salt_of(store), run)

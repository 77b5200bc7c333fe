"""Turns raw traffic into captures: decoded, masked, and with each recurring message worked on only once."""

import os
from bisect import bisect_right
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path

from relay.config.settings import Limits, Privacy, Settings
from relay.masking.headers import credentials, recordable_headers, recordable_target
from relay.model import captures
from relay.model.captures import Attribution, Capture, RunInfo
from relay.model.entries import Call, Total
from relay.model.messages import digest
from relay.model.raw import Headers, Raw, RawClose, RawEntry, RawHook, RawRequest, RawResponse
from relay.net.addresses import host_and_port, without_credentials
from relay.recorder.redaction import Redactor, salt_of
from relay.spec.registry import Registry
from relay.util import compression
from relay.util.account import DEMO_VARIABLE, local_account
from relay.util.git import branch_at, repository_at, repository_named_by, repository_root
from relay.util.health import Health
from relay.util.jsonio import Json, label
from relay.util.structs import replace, to_json


class Capturer:
    """Builds each capture, with what is known of its run and repository, and has its redactor mask it."""

    def __init__(
        self, privacy: Privacy, limits: Limits, registry: Registry, health: Health, salt: bytes, run: RunInfo
    ) -> None:
        self._limits = limits
        self._health = health
        self._registry = registry
        self._kept = registry.kept
        self._client_headers = {
            "user-agent",
            *(name for each in registry.providers for name in each.credential_headers),
        }
        self.redactor = Redactor(privacy, limits.max_nesting, registry, salt)
        self._sanitizer = self.redactor.sanitizer
        self._root_of = lru_cache(maxsize=64)(repository_root)
        self._repository_at = lru_cache(maxsize=64)(repository_at)
        self._run_in = lru_cache(maxsize=64)(self._checkout_run)
        self._run_of_log = lru_cache(maxsize=8)(self._log_run)
        self._unmasked_run = self._identified(run)
        # Its arguments may name secrets, which must be known before the first capture.
        self.run = self.redactor.thoroughly(lambda: self.redactor.run(self._unmasked_run))

    def _identified(self, run: RunInfo) -> RunInfo:
        (user, host, home), root = local_account(), label(run.git.get("root"))
        run = replace(run, user=user, host=host, home=home)
        run = replace(run, repository=root and self._repository_at(root), branch=label(run.git.get("branch")))
        return replace(run, is_own=DEMO_VARIABLE not in os.environ)

    def learn_from(self, raw: Raw) -> None:
        if isinstance(raw, RawRequest):
            self.redactor.learn(credentials(raw.headers, raw.target, raw.upstream))
        elif isinstance(raw, RawHook):
            self.redactor.learn(credentials(raw.headers))

    def to_capture(self, raw: RawHook | RawEntry | RawRequest | RawResponse | RawClose) -> Capture:
        if isinstance(raw, RawClose):
            return captures.CloseCapture(at=raw.at, reason=raw.reason, attribution=Attribution(raw.session))
        capture = self.redactor.thoroughly(partial(self._capture, raw))
        capture.weight = 1000 + self._sanitizer.new_bytes
        for cause in self._sanitizer.cuts:
            self._health.count("cut bodies", cause)
        return capture

    def _capture(self, raw: RawHook | RawEntry | RawRequest | RawResponse) -> Capture:
        if isinstance(raw, RawEntry):
            return self._log(raw)
        headers = recordable_headers(raw.headers, self._kept)
        if isinstance(raw, RawResponse):
            return self._response(raw, headers)
        return self._hook(raw, headers) if isinstance(raw, RawHook) else self._request(raw, headers)

    def _log(self, raw: RawEntry) -> Capture:
        session, entry = self._sanitizer.id(raw.session), raw.entry
        if isinstance(entry, Call | Total):
            self.redactor.learn(credentials([], entry.upstream))
            entry = replace(entry, upstream=without_credentials(entry.upstream))
        run = self._run_of_log(raw.project, raw.version, raw.remote, raw.branch, raw.name)
        capture = captures.LogCapture(at=entry.at, agent=raw.agent, entry=entry, gateway=run)
        self.redactor.redact(capture)
        side = entry.side if isinstance(entry, Call) else ""
        capture.attribution = Attribution(session, raw.agent, capture.entry.subagent, "log", side=side)
        return capture

    def _log_run(self, project: str, version: str, remote: str, branch: str, name: str) -> RunInfo:
        """Return the run as the log describes it. The branch is the log's, since the folder may be on another now."""
        run = self._checkout_run(self._root_of(project), branch)
        repository = repository_named_by(remote) or run.repository
        return replace(run, project=run.project or project, version=version, repository=repository, name=name)

    def _checkout_run(self, root: str, branch: str) -> RunInfo:
        """Return the run with the folder's repository, which a daemon or an import learns only from a session."""
        run = replace(self._unmasked_run, repository=root and self._repository_at(root), branch=branch)
        return replace(run, git={"root": root}) if root and not run.wraps_a_program else run

    def _hook(self, raw: RawHook, headers: dict[str, str]) -> Capture:
        payload = self._without_url_credentials(raw.payload, self._registry.adapters[raw.agent].nested_fields)
        root = self._root_of(label(raw.payload.get("cwd")) or self._unmasked_run.project)
        run = self._run_in(root, root and branch_at(root))  # read each time, since the agent may switch branches
        capture = captures.HookCapture(at=raw.at, agent=raw.agent, payload=payload, headers=headers, gateway=run)
        capture.is_beside_log = raw.is_beside_log
        capture.decisions = list(map(to_json, raw.decisions))
        self.redactor.redact(capture)
        return capture

    def _without_url_credentials(self, fields: Json, nested: tuple[str, ...] = ()) -> Json:
        """Strip the URLs that a hook names, since their query or user part may be a key."""
        safe = dict(fields)
        for key, value in fields.items():
            if key.endswith("_url") and isinstance(value, str) and host_and_port(value):
                self.redactor.learn(credentials([], value))
                safe[key] = without_credentials(value)
            elif key in nested and isinstance(value, dict):
                safe[key] = self._without_url_credentials(value)
        return safe

    def _request(self, raw: RawRequest, headers: dict[str, str]) -> Capture:
        body, cut = self.decompress(raw.body, raw.headers)
        capture = captures.RequestCapture(
            at=raw.at,
            exchange=raw.exchange,
            api=raw.api,
            headers=headers,
            gateway=self._unmasked_run,
            target=recordable_target(raw.target, self._kept),
            upstream=without_credentials(raw.upstream),
            decisions=list(map(to_json, raw.decisions)),
            cut=cut,
            client=digest(sorted(value for name, value in raw.headers if name.lower() in self._client_headers)),
        )
        self.redactor.redact(capture)
        self.redactor.keep_request(capture, body)
        return capture

    def _response(self, raw: RawResponse, headers: dict[str, str]) -> Capture:
        received = b"".join(raw.chunks)
        body, cut = self.decompress(received, raw.headers)
        if raw.cut and not raw.is_dropped:
            self._sanitizer.cuts.append(raw.cut)
        capture = captures.ResponseCapture(
            at=raw.at,
            exchange=raw.exchange,
            api=raw.api,
            headers=headers,
            status=raw.status,
            broken=raw.broken,
            cut=raw.cut or cut,
            is_fetch=raw.is_fetch,
            is_replayed=raw.is_replayed,
        )
        self.redactor.redact(capture)
        codec = self._registry.codecs[raw.api]
        if not codec.is_stream(body):
            self.redactor.keep_body(capture, body)
            return capture
        if (first := codec.first_output(body)) is not None:
            offset = first if body is received else 0
            capture.first_token_at = raw.arrivals[bisect_right(list(accumulate(map(len, raw.chunks))), offset)]
        self.redactor.keep_stream(capture, body)
        return capture

    def decompress(self, body: bytes, headers: Headers) -> tuple[bytes, str]:
        """Return the plain body, and why it is not whole if it is not."""
        encoding = ",".join(value for name, value in headers if name.lower() == "content-encoding")
        decoded, fault = compression.decode(body, encoding, self._limits.max_decompressed_bytes)
        if fault:
            self._sanitizer.cuts.append(fault)
        return decoded, fault


def capturer_for(store: Path, settings: Settings, registry: Registry, health: Health, run: RunInfo) -> Capturer:
    return Capturer(settings.privacy, settings.limits, registry, health, salt_of(store), run)

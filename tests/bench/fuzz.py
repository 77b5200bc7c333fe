"""Coverage-guided fuzzing of the SSE framing, the codecs and the hook adapters, on through the tracker and exporters.

An input is one byte that picks its kind, then a body. The fixtures are the seeds. Pass libFuzzer's own flags.
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

from relay.model.money import Pricing
from support.playback import api_of

with atheris.instrument_imports(include=["relay"]):
    from relay.config.settings import Limits, Privacy
    from relay.exporters.atif import Document
    from relay.exporters.atof import Stream
    from relay.exporters.otlp.openinference import span_of
    from relay.exporters.otlp.spans import is_span
    from relay.gateway.server import parse_hook
    from relay.model.captures import Attribution, RunInfo
    from relay.model.raw import RawClose, RawHook, RawRequest, RawResponse
    from relay.recorder.capturer import Capturer
    from relay.tracker.decode import decode_capture
    from relay.tracker.tracker import Tracker
    from relay.util.health import Health
    from relay.util.jsonio import dumps
    from relay.wrapper.registry import REGISTRY

    ADAPTERS, CODECS = REGISTRY.adapters, REGISTRY.codecs

from support.playback import SESSIONS, STREAMS, rows_of

KINDS = [
    *((side, api) for side in ("request", "response") for api in CODECS),
    *(("hook", agent.name) for agent in REGISTRY.agents),
]
HEALTH = Health()
ODD_VALUES = [
    b"null",
    b"true",
    b"-1",
    b"1e999",
    b"9" * 30,
    b'""',
    b'"\\ud800"',
    b"[]",
    b"{}",
    b"[null]",
    b"[{}]",
    b'"[1"',
]


def raws(data):
    (side, name), body = KINDS[data[0] % len(KINDS)], data[1:]
    if side != "hook":
        request = RawRequest(1, "x", name, "/", "http://127.0.0.1", [], body if side == "request" else b"{}")
        return [request, RawResponse("x", name, 2, 200, [], [body], [2])]
    try:
        return [RawHook(1, name, [], parse_hook(body, REGISTRY.agents_by_name[name]), 0)]
    except ValueError:  # the gateway answers 400
        return []


def check(data):
    capturer = Capturer(Privacy(), Limits(), REGISTRY, HEALTH, b"", RunInfo())
    tracker = Tracker("s", ADAPTERS, lambda _: Pricing())
    for capture in map(capturer.to_capture, [*raws(data or b"\0"), RawClose(3, "s", "shutdown")]):
        decoded = decode_capture(capture, REGISTRY)
        capture.attribution = Attribution("s", decoded.origin.agent, decoded.origin.subagent)
        tracker.feed(decoded)
    trace, stream = tracker.trace, Stream(tracker.trace, {})
    assert not tracker.is_open
    json.loads(b"".join(Document(trace, {}).chunks()))
    for event in trace.events:
        dumps(stream.render(event))
        if is_span(event):
            span_of(trace, event.span, full_payloads=False)


def mutate(data, max_size, seed):
    """Flipped bytes seldom leave JSON valid, so half the time one value is swapped for a value of another type."""
    places = [index for index in range(len(data)) if data[index : index + 2] == b'":']
    if seed % 2 or not places:
        return atheris.Mutate(data, max_size)
    at = places[seed // 2 % len(places)] + 2
    return (data[:at] + ODD_VALUES[seed // 997 % len(ODD_VALUES)] + b',"was":' + data[at:])[:max_size]


def shortened(value):
    if isinstance(value, dict):
        return {key: shortened(item) for key, item in value.items() if key != "parameters"}
    return (
        [shortened(item) for item in value[-3:]]
        if isinstance(value, list)
        else value[:300]
        if isinstance(value, str)
        else value
    )


def seeds():
    for row in (*STREAMS.values(), *(row for name in SESSIONS for row in rows_of(name)[:60])):
        if "payload" in row:
            yield (
                ("hook", next(each.name for each in REGISTRY.agents if row["agent"] in (each.name, each.command))),
                dumps(shortened(row["payload"])),
            )
        elif api := api_of(row.get("path", "")):
            yield ("request", api), dumps(shortened(row.get("body") or row["request"]))
            yield ("response", api), row["response"].encode()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, (kind, body) in enumerate(seeds()):
            (Path(corpus) / str(number)).write_bytes(bytes([KINDS.index(kind)]) + body)
        atheris.Setup(
            [*sys.argv, "-max_len=8192", "-seed=1", f"-artifact_prefix={tempfile.gettempdir()}/", corpus],
            check,
            custom_mutator=mutate,
        )
        atheris.Fuzz()

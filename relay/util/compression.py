"""Decodes the recorded copy of a body, within a size limit."""

import sys
import zlib
from collections.abc import Callable, Iterator

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["decode", "zstd"]

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_STEP = 1 << 20


def decode(body: bytes, content_encoding: str, limit: int) -> tuple[bytes, str]:
    """Return the decoded bytes, and what is wrong with them. A broken stream gives what came before the break."""
    encodings = [name for part in content_encoding.lower().split(",") if (name := part.strip()) not in ("", "identity")]
    encodings = encodings or [name for magic, name in _MAGIC.items() if body.startswith(magic)]
    for encoding in reversed(encodings if body else []):
        if encoding not in _DECODERS:
            return body, f"unknown content encoding {encoding}"
        decoded = bytearray()
        try:
            for part in _DECODERS[encoding](body):
                decoded += part
                if len(decoded) > limit:
                    return bytes(decoded[:limit]), f"cut at {limit} decompressed bytes"
        except Exception:  # each library has an error type of its own
            return bytes(decoded) or body, f"broken {encoding} data"
        body = bytes(decoded)
    return body, ""


def _inflate(body: bytes) -> Iterator[bytes]:
    has_header = body[:2] == b"\x1f\x8b" or (body[0] & 15 == 8 and int.from_bytes(body[:2]) % 31 == 0)
    while body:
        decoder = zlib.decompressobj(47 if has_header else -15)
        while not decoder.eof and (part := decoder.decompress(body, _STEP)):
            yield part
            body = decoder.unconsumed_tail
        body = decoder.unused_data


def _unzstd(body: bytes) -> Iterator[bytes]:
    while body:
        decoder = zstd.ZstdDecompressor()
        yield decoder.decompress(body, _STEP)
        while not (decoder.eof or decoder.needs_input):
            yield decoder.decompress(b"", _STEP)
        body = decoder.unused_data


def _unbrotli(body: bytes) -> Iterator[bytes]:
    import brotli

    decoder = brotli.Decompressor()
    yield decoder.process(body, output_buffer_limit=_STEP)
    while not decoder.is_finished() and (part := decoder.process(b"", output_buffer_limit=_STEP)):
        yield part


_DECODERS: dict[str, Callable[[bytes], Iterator[bytes]]] = {
    "gzip": _inflate,
    "x-gzip": _inflate,
    "deflate": _inflate,
    "zstd": _unzstd,
    "br": _unbrotli,
}

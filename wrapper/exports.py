"""Exports a stored session, with the same options as the live exporter, so that the two are equal."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from relay.config.settings import Settings
from relay.model.destination import Destination
from relay.net.addresses import host_and_port, without_credentials
from relay.query.reader import Reader
from relay.recorder.remasker import remasker_for
from relay.spec.output import Export, FormatSpec
from relay.store.database import Database
from relay.util.errors import RelayError
from relay.util.files import keep_aside, make_folder, safe_name, write_atomically
from relay.util.jsonio import dumps
from relay.util.structs import replace
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal
from relay.wrapper.store import catch_up


def _destination(spec: FormatSpec, settings: Settings, endpoint: str | None = None) -> Destination:
    """Return the given URL with the configured options, and the configured credentials if they are for its host."""
    given = spec.destination_at(endpoint, os.environ)
    configured = [each for each in settings.destinations if each.kind in spec.kinds]
    at_host = [each for each in configured if endpoint and host_and_port(each.where) == host_and_port(given.where)]
    if at_host:
        known = next((each for each in at_host if each.where == given.where), at_host[0])
        headers = known.secrets.get("headers", {})
        return Destination.at_url(given.kind, _with_login_of(known.url, given.url), known.options, headers)
    options = configured[0].options if configured else settings.export_options
    return replace(given, options=given.options | {key: value for key, value in options.items() if key != "transport"})


def _with_login_of(known: str, url: str) -> str:
    parts = urlsplit(url)
    return url if "@" in parts.netloc else parts._replace(netloc=urlsplit(known).netloc).geturl()


def format_for(output: Path | None) -> FormatSpec:
    """Choose a format by the output's extension, or else the first format."""
    suffix, formats = output.suffix.lower() if output else "", list(REGISTRY.formats.values())
    return next((spec for spec in formats if suffix in spec.suffixes), formats[0])


@contextlib.contextmanager
def _remasked(reader: Reader, settings: Settings, sessions: list[str]) -> Iterator[tuple[Reader, list[str]]]:
    """Give a reader of these sessions alone, as today's settings let them leave the store, with their ids there.

    Whatever leaves is made from this copy, so no format can forget to mask.
    """
    remasker = remasker_for(reader.database.path, settings.privacy, REGISTRY)
    with contextlib.closing(Database.temporary()) as copy:
        remasker.copy(reader.database, sessions, copy)
        yield Reader(copy, reader.prices, REGISTRY), list(map(remasker.session_id, sessions))


def write(spec: FormatSpec, reader: Reader, settings: Settings, sessions: list[str], output: Path | None) -> None:
    if output:
        make_folder(output.absolute().parent)
    own_file = output if output and not _is_device(output) else None
    options, suffix = _destination(spec, settings).options, output.suffix.lower() if output else ""

    def size_unmasked() -> int:
        whole = Export(reader.trace(sessions[0]), options, None, suffix, reader, lambda _: None, sessions[1:])
        return sum(map(len, spec.render(whole)))

    with _remasked(reader, settings, sessions) as (copy, ids):
        if spec.reads_facts:
            catch_up(copy.database, for_search=False)
        chunks = spec.render(Export(copy.trace(ids[0]), options, own_file, suffix, copy, terminal.warn, ids[1:]))
        if own_file:
            _replace(own_file, ids[0], list(chunks), size_unmasked)
        else:
            _stream(spec, chunks, output)


def _stream(spec: FormatSpec, chunks: Iterable[bytes], device: Path | None) -> None:
    with device.open("wb") if device else open(sys.stdout.fileno(), "wb", closefd=False) as file:
        if file.isatty() and not spec.is_text:
            raise RelayError(f"a {spec.name} is not text. Write it to a file with: -o NAME{spec.suffixes[0]}")
        for chunk in chunks:
            file.write(terminal.inert_json(chunk.decode()).encode() if file.isatty() else chunk)


def write_each(spec: FormatSpec, reader: Reader, settings: Settings, sessions: list[str], folder: Path | None) -> None:
    if folder is None or (not folder.is_dir() and (folder.exists() or folder.suffix)):
        raise RelayError(f"{spec.name} holds one session. Name a folder with -o, or use --format bundle or chat.")
    remasker = remasker_for(reader.database.path, settings.privacy, REGISTRY)
    for session in sessions:
        name = safe_name(remasker.session_id(session)) + (*spec.suffixes, ".json")[0]
        write(spec, reader, settings, [session], folder / name)
    terminal.say(f"wrote {terminal.plural(len(sessions), 'file')} in {folder}.")


def _replace(path: Path, session: str, chunks: list[bytes], size_unmasked: Callable[[], int]) -> None:
    """Write the file, and set aside an older export that holds what the store has lost.

    An export that is longer only because it was masked less is overwritten.
    """
    size = path.stat().st_size if path.exists() else 0
    if size > sum(map(len, chunks)) and dumps(session) in path.read_bytes() and size > size_unmasked():
        terminal.warn(f"{path} held a longer export of this session. That is now {keep_aside(path)}.")
    write_atomically(path, chunks)


def _is_device(path: Path) -> bool:
    return path.exists() and (not path.is_file() or path.is_symlink())


def send(spec: FormatSpec, reader: Reader, settings: Settings, session: str, endpoint: str) -> str:
    """Send a session to an endpoint, and return what was sent."""
    if not host_and_port(endpoint):
        raise RelayError("--endpoint takes an http:// or https:// URL.")
    with _remasked(reader, settings, [session]) as (copy, ids):
        trace = copy.trace(ids[0])
    try:
        return spec.send(trace, _destination(spec, settings, endpoint))
    except OSError as error:
        raise RelayError(
            f"cannot send to {without_credentials(endpoint)}: {error}. Is the backend running there?"
        ) from None

"""Talks to people: data on stdout, messages on stderr, and recorded text never as a terminal command."""

import contextlib
import logging
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, TypeVar

import click

from relay.util.jsonio import dumps
from relay.util.text import plural as plural

T = TypeVar("T")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Turn control characters into visible escapes."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def one_line(text: str, width: int) -> str:
    line = inert(" ".join(text[: 4 * width].split()))
    return line if len(line) <= width and len(text) <= 4 * width else f"{line[: width - 1]}…"


def paint(text: str, **style: Any) -> str:
    """Style a text. click leaves the colour out again where the stream is no terminal."""
    return text if os.environ.get("NO_COLOR") or not text else click.style(text, **style)


def faint(*parts: str) -> str:
    return paint(inert(" · ".join(filter(None, parts))), dim=True)


def say(*messages: str) -> None:
    for message in messages:
        click.echo(f"{paint('relay:', dim=True)} {inert(message)}", err=True)


def warn(*messages: str) -> None:
    for message in messages:
        click.echo(f"{paint('relay: warning:', fg='yellow')} {inert(message)}", err=True)


def fail(message: str) -> None:
    click.echo(f"{paint('relay: error:', fg='red')} {inert(message)}", err=True)


class Progress:
    """Says how a wait goes, once it is long enough to wonder about, and every few seconds from then."""

    def __init__(self, after: float) -> None:
        self._due = time.monotonic() + after

    def say(self, message: str) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + 3
            with contextlib.suppress(OSError):  # the terminal may be gone, and the work must go on
                say(message)


class ProgressBar:
    """Shows how a wait goes on a terminal, once it is long enough to wonder about."""

    def __init__(self, label: str, after: float = 0.5) -> None:
        self._label = f"relay: {label}"
        self._due = time.monotonic() + after
        self._bar: Any = None

    def show(self, done: int, total: int) -> None:
        if not self._bar and done < total and time.monotonic() >= self._due and sys.stderr.isatty():
            self._bar = click.progressbar(length=total, label=self._label, show_pos=True, file=sys.stderr)
        if self._bar:
            with contextlib.suppress(OSError):  # the terminal may be gone, and the work must go on
                self._bar.length = total
                self._bar.update(done - self._bar.pos)

    def close(self) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.render_finish()
        self._bar = None


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def inert_json(text: str) -> str:
    """Escape the control characters that JSON itself does not, which are all but C0."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_json(value: object) -> None:
    click.echo(inert_json(dumps(value, indent=True).decode()))


def print_result(result: T, lines_of: Callable[[T], Iterable[str]], *, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        click.echo("\n".join(lines_of(result)))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table. A heading that starts with ">" aligns its column to the right."""
    table = [[heading.lstrip(">") for heading in headings], *([inert(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        cells = zip(headings, row, widths, strict=True)
        line = "  ".join(
            cell.rjust(width) if heading[:1] == ">" else cell.ljust(width) for heading, cell, width in cells
        )
        click.echo(line.rstrip() if number else paint(line.rstrip(), bold=True))


def dollars(amount: float, *, beside: float = 0) -> str:
    """Format an amount with as many decimals as the largest that it stands `beside`."""
    decimals = 2 if max(amount, beside) >= 1 else 4
    smallest = 10**-decimals
    return f"<${smallest:.{decimals}f}" if 0 < amount < smallest / 2 else f"${amount:,.{decimals}f}"


def tokens(number: int | None) -> str:
    return "?" if number is None else f"{number:,}"


def local_time(stamp: str, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromisoformat(stamp).astimezone().strftime(pattern)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "running"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def first_few(names: Sequence[str], most: int = 5) -> str:
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


class LogHandler(logging.Handler):
    """Holds its messages back while an agent has the terminal."""

    held: deque[logging.LogRecord] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.held is not None:
            self.held.append(record)
            return
        with contextlib.suppress(OSError):  # stderr is on the full disk too
            (warn if record.levelno >= logging.WARNING else say)(self.format(record))


LOG = LogHandler()

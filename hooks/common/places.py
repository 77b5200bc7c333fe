"""Glances at a log, without loading its reader."""

import os

from relay.spec.places import LogFile

GLANCE_BYTES = 1 << 16


def start_of(file: LogFile) -> bytes:
    """Return a file's first bytes, or none if it cannot be read."""
    try:
        with open(os.open(file.path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as opened:
            return opened.read(GLANCE_BYTES) or b""
    except OSError:
        return b""

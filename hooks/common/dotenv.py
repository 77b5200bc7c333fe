"""Reads `.env` files, to learn what a program may take from them."""

import io
import logging
import re
from pathlib import Path

from relay.util.files import decode_text

_LARGEST = 1 << 20
_WITH_A_COLON = re.compile(r"^([ \t]*\w+): ", re.MULTILINE)  # as the loaders of Node and Ruby take it


def read_dotenv(path: Path) -> dict[str, str]:
    """Empty if there is no such file. A pipe is not opened, since reading it would take what the program is to get."""
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST:
            return {}
        data = path.read_bytes()
    except OSError:
        return {}
    from dotenv import dotenv_values

    try:
        text = decode_text(data)
    except ValueError:
        text = data.decode("latin-1")  # the names and URLs are still there to be seen
    logging.getLogger("dotenv").setLevel(logging.ERROR)  # a bad line is the program's to complain of
    text = _WITH_A_COLON.sub(r"\1=", text)
    written = dotenv_values(stream=io.StringIO(text, newline=None), interpolate=False)
    expanded = dotenv_values(stream=io.StringIO(text, newline=None))
    values = {name: expanded[name] or value for name, value in written.items()}  # the program may know more variables
    return {name: value.strip() for name, value in values.items() if value and value.strip()}

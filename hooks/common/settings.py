"""Finds and reads agents' settings: options on the command line, `.env` files, and config files."""

import io
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from relay.util.files import decode_text
from relay.util.jsonio import Json, obj, parse_object

_LARGEST = 1 << 20
_WITH_A_COLON = re.compile(r"^([ \t]*\w+): ", re.MULTILINE)  # as the loaders of Node and Ruby take it

_SAMPLES = (".example", ".sample", ".template", ".dist")
_NOT_ITS_CODE = ("node_modules", "venv", "vendor", "__pycache__", "examples", "tests")
_FOLDERS_BELOW = 500

Dotenvs = dict[Path, dict[str, str]]

_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])", re.DOTALL)


def option_values(arguments: Sequence[str], *names: str) -> Iterator[tuple[slice, str]]:
    """Yield each use of an option before any `--`, as the slice of arguments that it takes up, and its value."""
    index = 0
    while index < len(arguments) and arguments[index] != "--":
        argument = arguments[index]
        name, equals, value = argument.partition("=")
        if argument in names and index + 1 < len(arguments):
            yield slice(index, index + 2), arguments[index + 1]
            index += 1
        elif name in names and equals:
            yield slice(index, index + 1), value
        elif argument[:2] in names and len(argument) > 2:
            yield slice(index, index + 1), argument[2:]
        index += 1


def last_value(arguments: Sequence[str], *names: str) -> str | None:
    return next(reversed([value for _, value in option_values(arguments, *names)]), None)


def read_dotenv(path: Path) -> dict[str, str]:
    """Return a file's variables, or none if it is absent. A pipe is not opened: that would take the program's input."""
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


def read_dotenvs(argv: Sequence[str] = ()) -> Dotenvs:
    """Return the variables at each place where this command, or one that it starts, may look."""
    return {path: read_dotenv(path) for path in _paths(list(argv))}


def _paths(argv: list[str]) -> Iterator[Path]:
    """Yield the places where loaders look: the current folder, beside the code, and each folder above."""
    yield from (Path(value).absolute() for _, value in option_values(argv, "--env-file", "--env-file-if-exists"))
    here = Path.cwd()
    starts = [here, *filter(None, map(_folder_of_code, argv[:20]))]
    for folder in dict.fromkeys(folder for start in starts for folder in (start, *start.parents)):
        yield folder / ".env"
        if folder in starts:
            yield from (path for path in sorted(folder.glob(".env.*")) if path.suffix not in _SAMPLES)
    yield from (folder / ".env" for folder in _folders_below(here))


def shadowed_for_tools(
    variable: str, known: Dotenvs, names: Sequence[str] = (".env",), *, only_below: bool = False
) -> str:
    """Explain how this variable of ours could send the calls of an agent's tools astray, or return ""."""
    here = Path.cwd()
    folders = [*([] if only_below else [here]), *_folders_below(here)]
    for path in (folder / name for folder in folders for name in names):
        if variable in (known[path] if path in known else read_dotenv(path)):
            return f"{path} sets {variable}, and the programs that the agent runs would get relay's instead"
    return ""


def _folder_of_code(word: str) -> Path | None:
    """Return the folder of a script, or of a module as in `python -m app.main` and `uvicorn app.main:app`."""
    module = word.partition(":")[0].replace(".", "/")
    found = next(filter(os.path.isfile, (word, f"{module}.py", f"{module}/__main__.py")), None)
    return Path(os.path.abspath(found)).parent if found else None


def _folders_below(folder: Path) -> list[Path]:
    """List the first two levels of a project's folders."""
    if folder in (Path.home(), Path("/")):  # these hold other projects
        return []
    children = _subfolders(folder)
    return list(islice(chain(children, chain.from_iterable(map(_subfolders, children))), _FOLDERS_BELOW))


def _subfolders(folder: Path) -> list[Path]:
    _, names, _ = next(os.walk(folder), ("", [], []))
    return [folder / name for name in sorted(names) if not name.startswith(".") and name not in _NOT_ITS_CODE]


def parse_jsonc(text: str) -> Json | None:
    """Parse JSON that may have comments and trailing commas."""
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(lambda found: found[1] or " ", text)
    return parse_object(text)


def read_settings(path: Path, parse: Callable[[str], Json | None] = parse_object) -> Json:
    """Return a file's settings, or none if it is absent or broken, which is the agent's to complain of."""
    try:
        return parse(decode_text(path.read_bytes())) or {}
    except (OSError, ValueError):
        return {}


def read_jsonc(path: Path) -> Json:
    return read_settings(path, parse_jsonc) if os.path.isfile(path) else {}


def merged(layers: Iterable[Json]) -> Json:
    """Merge settings. Later layers win, key by key at every depth."""
    whole: Json = {}
    for layer in layers:
        for key, value in layer.items():
            whole[key] = merged([obj(whole.get(key)), value]) if isinstance(value, dict) else value
    return whole


def value_at(settings: Any, *keys: str) -> Any:
    """Return the value under nested keys, or None if a table on the way is missing."""
    for key in keys:
        settings = obj(settings).get(key)
    return settings

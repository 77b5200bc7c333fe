"""Finds options on an agent's command line, and builds the command of the hook that guards its tools."""

from collections.abc import Iterator, Sequence

# Agents run the tool when its hook times out, so this is longer than `hook-forward --deny-on-failure` waits.
GUARD_SECONDS = 60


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


def guard_command(forwarder: str) -> str:
    """Return a shell command that denies the tool on any failure, even if relay cannot be started."""
    return f"{forwarder} --deny-on-failure || exit 2"

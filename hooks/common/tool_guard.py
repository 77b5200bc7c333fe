"""The command of the hook before a tool call, for a policy under which no tool may run unchecked."""

# Agents run the tool when its hook times out, so this is longer than `hook-forward --deny-on-failure` waits.
GUARD_SECONDS = 60


def guard_command(forwarder: str) -> str:
    """Return a shell command that denies the tool on any failure, even if relay cannot be started."""
    return f"{forwarder} --deny-on-failure || exit 2"

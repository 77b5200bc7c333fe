"""Starts the `relay` executable. Hooks take a short cut past the command line's imports."""

import os
import sys


def _open_closed_streams() -> None:
    """Open closed standard streams, whose numbers a socket would take.

    They close on exec, so an agent finds them closed.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: SIM115


def main() -> None:
    _open_closed_streams()
    if sys.argv[1:2] == ["hook-forward"]:
        from relay.hooks.forward import main as forward

        code = forward(sys.argv[2:])
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)  # the agent is waiting, and there is nothing to tear down
    import gc

    # At Python's 700, looking for cycles takes a good part of loading and of rebuilding. Full passes must stay about
    # as frequent as they were, since only they free a session that has left memory.
    gc.set_threshold(10_000, 1, 2)
    from relay.wrapper.cli import cli

    cli(prog_name="relay")

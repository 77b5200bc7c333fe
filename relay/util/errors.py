"""The one error that reaches users as a message rather than a traceback."""


class RelayError(Exception):
    """Says what happened, where, and what to do next."""

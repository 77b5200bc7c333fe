"""The ways in which a backend does not take a request. Any other OSError is an outage, and is retried."""


class BusyError(OSError):
    """It may take the same request later. `wait` is the seconds that it asked for, if it did."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


class SlowError(BusyError):
    """It ran out of time, which a smaller request might not."""


class RefusedError(OSError):
    """It takes nothing until somebody mends the key, the project or the address."""


class RejectedError(OSError):
    """It will not take this request. That may be for one item in it, or for something that all requests share."""


class TooLargeError(RejectedError):
    pass


class BrokenError(RejectedError):
    """It failed on this request, and may have kept a part of it."""

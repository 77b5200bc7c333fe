"""Runs the agent in our own process group, so that the terminal treats it as it would without us."""

import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from relay.util.errors import RelayError

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
_TO_END = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)


class Child:
    def __init__(self) -> None:
        """Catch the signals that would end this process, so that whatever is set up afterwards gets cleaned up."""
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self.on_impatience: Callable[[], None] = lambda: None  # a signal to end has come after the agent's own end
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if our parent ignored it, the agent's exit code would be lost
        for number in (*_PASSED_ON, *_FROM_KEYBOARD):
            if signal.getsignal(number) != signal.SIG_IGN:  # under nohup, say; the agent inherits that
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _: object) -> None:
        if self._process is None:
            self._early.append(number)
        elif self._process.returncode is not None:
            if number in _TO_END:
                self.on_impatience()
        elif number in _PASSED_ON or not _is_in_foreground():
            with contextlib.suppress(ProcessLookupError):  # in the foreground, the terminal has already told it
                os.kill(self._process.pid, number)

    def start(self, argv: Sequence[str], environment: Mapping[str, str]) -> int:
        """Start the agent, and return its process id."""
        self._process = _spawn(argv, environment)
        for number in self._early:
            os.kill(self._process.pid, number)
        return self._process.pid

    def terminate(self) -> None:
        """Ask the agent to end. Any thread may call this."""
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGTERM)

    def wait(self) -> int:
        """Return the exit code, or the negated signal. When the agent stops we stop too, since the shell watches us."""
        assert self._process
        pid = self._process.pid
        status = os.waitpid(pid, os.WUNTRACED)[1]
        while os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            changed = 0
            if os.WIFSTOPPED(status) and (os.WSTOPSIG(status) != signal.SIGSTOP or _is_in_foreground()):
                handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTSTP)
                signal.signal(signal.SIGTSTP, handler)
                changed, status = os.waitpid(pid, os.WUNTRACED | os.WCONTINUED | os.WNOHANG)
                if not changed:  # we were woken, and it was not
                    os.kill(pid, signal.SIGCONT)
            if not changed:
                status = os.waitpid(pid, os.WUNTRACED)[1]
        self._process.returncode = os.waitstatus_to_exitcode(status)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # the agent may not have handed the terminal back
        return self._process.returncode


def _spawn(argv: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    try:
        # Python's own descriptors close on exec anyway; those that we inherited are the agent's.
        return subprocess.Popen(argv, env=environment, close_fds=False)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line, which a shell would have run itself
            return _spawn(["/bin/sh", "-c", 'exec "$0" "$@"', *argv], environment)
        raise RelayError(f"cannot start {argv[0]}: {error.strerror}. Check it, and its #! line.") from None


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def exit_like(code: int) -> NoReturn:
    """Exit as the agent did, since a shell tells death by a signal from an exit code, and stops a script on it."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code if code >= 0 else 128 - code)  # all is saved, and tearing the interpreter down takes 0.1 s

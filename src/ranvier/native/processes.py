"""Runs another program as if it were this one: with its files, its signals and its exit status."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

# What stops or continues a job reaches the whole group, and a fault is this process's own.
_FORWARDED = "SIGHUP SIGINT SIGQUIT SIGTERM SIGUSR1 SIGUSR2 SIGALRM SIGWINCH"
# Python ignores these as it starts, and a program would inherit that.
_IGNORED_BY_PYTHON = "SIGPIPE SIGXFSZ"


def become(
    program: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    afterwards: Callable[[], None] | None = None,
) -> NoReturn:
    """End as the program ends. With something to do `afterwards`, it runs as a child."""
    if sys.platform == "win32":
        _become_on_windows(program, arguments, environment, afterwards)
    elif afterwards is None:
        for number in _signals(_IGNORED_BY_PYTHON):
            signal.signal(number, signal.SIG_DFL)
        os.execve(program, list(arguments), environment)
    else:
        status = _wait_for(program, arguments, environment)
        afterwards()
        _end_with(status)


def _signals(names: str) -> set[signal.Signals]:
    return {signal.Signals[name] for name in names.split()}


def _become_on_windows(
    program: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    afterwards: Callable[[], None] | None,
) -> NoReturn:
    """It has no `exec`, and its console sends Ctrl-C and Ctrl-Break to the child too."""
    import subprocess

    for number in _signals("SIGINT SIGBREAK"):
        signal.signal(number, lambda *details: None)
    status = subprocess.call([program, *arguments[1:]], env=environment, close_fds=False)
    if afterwards:
        afterwards()
    # A status has 32 bits, which `exit` takes as a signed number.
    sys.exit(status - (status >> 31 << 32))


if sys.platform != "win32":

    def _wait_for(program: str, arguments: Sequence[str], environment: Mapping[str, str]) -> int:
        """Its exit status, or the negative of the signal that ended it."""
        awaited = _signals(_FORWARDED) | {signal.SIGCHLD}
        # Where it is ignored, as it may have been inherited, no signal and no status arrive.
        signal.signal(signal.SIGCHLD, lambda *details: None)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        defaults = _signals(_IGNORED_BY_PYTHON)
        child = os.posix_spawn(
            program, list(arguments), environment, setsigmask=mask, setsigdef=defaults
        )
        while True:
            number, is_from_terminal = _next_signal(awaited)
            if number == signal.SIGCHLD:
                ended, status = os.waitpid(child, os.WNOHANG)
                if ended:
                    return os.waitstatus_to_exitcode(status)
            elif not is_from_terminal:
                os.kill(child, number)

    def _next_signal(awaited: set[signal.Signals]) -> tuple[int, bool]:
        """And whether a key sent it, in which case the child has it already."""
        keys = signal.SIGINT, signal.SIGQUIT
        if sys.platform == "darwin":
            number = signal.sigwait(awaited)
            return number, number in keys and sys.stdin is not None and sys.stdin.isatty()
        else:  # noqa: RET505 (a type checker takes one branch)
            found = signal.sigwaitinfo(awaited)
            return found.si_signo, found.si_signo in keys and found.si_code > 0

    def _end_with(status: int) -> NoReturn:
        if status < 0:
            import resource

            # The child's core is the one that tells something.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if -status != signal.SIGKILL:
                signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
            signal.raise_signal(-status)
        sys.exit(status)

"""Measures a start in a process of its own, where nothing is imported or compiled yet."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ranvier.graph.errors import DeviceError, Error
from ranvier.graph.types import Array
from ranvier.native.systems import system
from ranvier.tools import notices
from ranvier.tools.subject import Subject


class Start(NamedTuple):
    """Compiling includes reading the file. The memory is that of the whole process."""

    compile_seconds: float
    first_run_seconds: float
    peak_resident_bytes: int


@contextmanager
def empty_cache() -> Iterator[None]:
    """Use a new compile cache, here and in child processes."""
    before = os.environ.get("RANVIER_CACHE")
    folder = tempfile.TemporaryDirectory(prefix="ranvier-", ignore_cleanup_errors=True)
    with folder as os.environ["RANVIER_CACHE"]:
        try:
            yield
        finally:
            del os.environ["RANVIER_CACHE"]
            if before is not None:
                os.environ["RANVIER_CACHE"] = before


def start(subject: Subject, inputs: Sequence[Array]) -> Start:
    # A copy has the settings only, without the model that this process has loaded.
    request = pickle.dumps((replace(subject), inputs))
    command = [sys.executable, "-P", "-c", f"import {__name__} as this; this.serve()"]
    # In a session of its own, it is ended by this process and not by Ctrl-C, so it ends quietly.
    done = subprocess.run(command, input=request, stdout=subprocess.PIPE, start_new_session=True)
    if done.returncode:
        raise DeviceError(f"a new process ended with status {done.returncode}", where=subject.path)
    answer: Start | Error = pickle.loads(done.stdout)
    if isinstance(answer, Error):
        raise answer
    return answer


def serve() -> None:
    subject, inputs = pickle.load(sys.stdin.buffer)
    # Whatever a device prints must not mix with the answer.
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)
        try:
            started = time.perf_counter()
            compiled = subject.compile()
            ready = time.perf_counter()
            with notices.compiling(compiled.name):
                compiled.run(*inputs)
                finished = time.perf_counter()
            peak = system.peak_resident_bytes()
            pickle.dump(Start(ready - started, finished - ready, peak), reply)
        except Error as error:
            pickle.dump(error, reply)

"""Compiles in other processes, since Python and llvmlite each do one thing at a time.

This process writes the modules while helpers compile them, and so need never load LLVM. They are
fresh interpreters: forking a process with threads is unsafe, and `multiprocessing` would run the
user's `__main__` again. Nothing depends on a helper: this process compiles whatever they leave.
"""

from __future__ import annotations

import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ranvier.backends.llvm import helper
from ranvier.backends.llvm.codegen.machine import Machine
from ranvier.graph.forks import unforked
from ranvier.graph.interruptions import tolerating
from ranvier.native.systems import system

# LLVM takes two or three times as long over a module as Python does, so more would stand idle.
_MOST_HELPERS = 4
# Helpers that give nothing for this long are taken to be stuck.
_PATIENCE_SECONDS = 10.0
_HELPER = f"""
import gc, sys
gc.disable()
folder, *sys.path = sys.argv[1:]
import {helper.__name__} as helper
helper.serve(helper.Path(folder))
"""


class Crew:
    """Leaving its `with` block dismisses the helpers."""

    def __init__(self, threads: int = 1) -> None:
        # A model's threads already allow for a container's ration of the processors.
        self._size = min(_MOST_HELPERS, max(threads, 2), system.processors())
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._folder: Path | None = None
        self._submitted = 0

    def __enter__(self) -> Crew:
        return self

    def __exit__(self, *details: object) -> None:
        self._dismiss()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def hire(self, most: int = _MOST_HELPERS) -> None:
        """Start the helpers, which get ready while this process works out what the kernels are."""
        # A program that embeds Python may give its own path, and must not be started again.
        if self._folder or not Path(sys.executable or "").name.startswith("python"):
            return
        with tolerating(OSError):
            self._folder = Path(tempfile.mkdtemp(prefix="ranvier-"))
            command = [sys.executable, "-P", "-c", _HELPER, str(self._folder), *sys.path]
            silent = subprocess.DEVNULL
            for _ in range(min(most, self._size)):
                self._helpers.append(
                    subprocess.Popen(command, stdin=subprocess.PIPE, stdout=silent, stderr=silent)
                )

    def submit(self, machine: Machine, module: str) -> Callable[[], bytes]:
        """Start to compile the module. The function that is returned waits for its object."""
        if self._folder and self._helpers:
            with tolerating(OSError):
                number = self._submitted
                job = pickle.dumps((machine, module))
                helper.publish(helper.module_path(self._folder, number), job)
                self._submitted += 1
                path = helper.object_path(self._folder, number)
                return lambda: self._await(path) or _compile_here(machine, module)
        return partial(_compile_here, machine, module)

    def _await(self, path: Path) -> bytes | None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not path.exists():
            are_alive = self._helpers and all(each.poll() is None for each in self._helpers)
            if not are_alive or time.monotonic() > deadline:
                self._dismiss()
                return None
            time.sleep(helper.POLL_SECONDS)
        # The helper may not have finished renaming it.
        with open(system.open_to_read(path), "rb") as file:
            return file.read()

    def _dismiss(self) -> None:
        for each in self._helpers:
            each.kill()
        while self._helpers:
            self._helpers.pop().communicate()


def _compile_here(machine: Machine, module: str) -> bytes:
    with unforked:
        from ranvier.backends.llvm.codegen.compiler import compile_for

    return compile_for(machine, [module])

"""Compiles kernels in several processes, since Python and llvmlite each do one thing at a time.

Helpers are fresh interpreters: forking a process with threads is unsafe, and `multiprocessing`
would run the user's `__main__` again. All go down one list in a private folder, and claim a kernel
by creating its file. Nothing depends on a helper: this process compiles whatever they leave.
"""

from __future__ import annotations

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ranvier.backends.llvm.codegen.compiler import compile_object
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.family import Family
from ranvier.native.systems import system

# Each holds its own LLVM, and what is left to share beyond this is less than its start.
_MOST_HELPERS = 3
# This process compiles about half as many in the time that a helper takes to start.
_KERNELS_PER_HELPER = 24
# After this long, a kernel that a helper has claimed is compiled here too.
_PATIENCE_SECONDS = 1.0
_HELPER = f"""
import gc, sys
gc.disable()
folder, *sys.path = sys.argv[1:]
import {__package__}.launches, {__name__} as crew
crew.serve(folder)
"""


class Crew(ExitStack):
    """Leaving its `with` block dismisses the helpers."""

    def __init__(self, threads: int = 1) -> None:
        super().__init__()
        # A model's threads already allow for a container's ration of the processors.
        self._most_helpers = min(_MOST_HELPERS, max(threads - 1, 1), system.processors() - 1)
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._folder: Path | None = None

    def hire(self, count: int = _MOST_HELPERS) -> None:
        """Start helpers, which get ready while this process works out what the kernels are."""
        count = min(count, self._most_helpers) - len(self._helpers)
        # A program that embeds Python may give its own path, and must not be started again.
        if count <= 0 or not Path(sys.executable or "").name.startswith("python"):
            return
        with suppress(OSError):
            if self._folder is None:
                folder = tempfile.TemporaryDirectory(prefix="ranvier-", ignore_cleanup_errors=True)
                self._folder = Path(self.enter_context(folder))
            for _ in range(count):
                helper = subprocess.Popen(
                    [sys.executable, "-P", "-c", _HELPER, self._folder, *sys.path],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                )
                self.enter_context(helper)
                self.callback(helper.kill)
                self._helpers.append(helper)

    def compile(self, target: Target, kernels: Sequence[Family]) -> Iterator[tuple[Family, bytes]]:
        """The helpers start at once, and this process joins them when the result is iterated."""
        self.hire(len(kernels) // _KERNELS_PER_HELPER)
        if self._folder is not None and kernels:
            with suppress(OSError):
                (self._folder / "kernels").write_bytes(pickle.dumps((target, kernels)))
                for helper in self._helpers:
                    assert helper.stdin is not None
                    helper.stdin.close()
        return self._gather(target, kernels)

    def _gather(self, target: Target, kernels: Sequence[Family]) -> Iterator[tuple[Family, bytes]]:
        claimed = []
        for kernel in kernels:
            if self._folder is None or _claim(self._folder / kernel.name):
                yield kernel, _compile(target, kernel)
            else:
                claimed.append((kernel, self._folder / f"{kernel.name}.o"))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for kernel, path in claimed:
            while not path.exists() and time.monotonic() < deadline:
                time.sleep(0.001)
            yield kernel, _read(path) if path.exists() else _compile(target, kernel)


def serve(folder: str) -> None:
    """A helper's life. Its input ends when the list is ready, or when its parent dies."""
    sys.stdin.buffer.read()
    target, kernels = pickle.loads(Path(folder, "kernels").read_bytes())
    gc.freeze()
    for kernel in kernels:
        if _claim(path := Path(folder, kernel.name)):
            path.write_bytes(_compile(target, kernel))
            path.replace(path.with_suffix(".o"))
            gc.collect()


def _claim(path: Path) -> bool:
    """A folder that cannot be written leaves all the work to whoever asks."""
    try:
        path.with_suffix(".claimed").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def _read(path: Path) -> bytes:
    """The helper may not have finished renaming it."""
    with open(system.open_to_read(path), "rb") as file:
        return file.read()


def _compile(target: Target, kernel: Family) -> bytes:
    return compile_object(target, [kernel.generate(target)])

"""The check at first use: a tiny model must give known bits, on two threads.

It goes through all that depends on the system: executable memory, the calling convention, the
clock, and starting and waking a worker. The cache remembers that it passed.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from ranvier.devices.protocol import Control, Options
from ranvier.graph.forks import unforked
from ranvier.graph.types import Array, TensorType, i32
from ranvier.native import cache
from ranvier.native.frame import MAILBOX_WORDS, MailboxWord, PoolWord, Slot
from ranvier.native.host import features
from ranvier.native.systems import system

if TYPE_CHECKING:
    from ranvier.devices.cpu.executable import CpuExecutable

_KIND, _NAME = "check", "ranvier"
# Enough to be worth a second thread.
_LENGTH = 1 << 17
_FACTOR = 16_777_619
# The caller does a late worker's share itself, so on a busy machine the worker may never get one.
_MOST_RUNS = 16


def failure(targets: Sequence[str]) -> str | None:
    """Why generated code cannot be trusted here. `targets` has the device's own first."""
    target = targets[0]
    passed = cache.key("passed", target, system.release(), sorted(features()))
    if cache.load(passed, _KIND):
        return None
    stored = (cache.load(_key_ahead(name), _KIND) for name in targets)
    executable = cast("CpuExecutable | None", next(filter(None, stored), None))
    if executable is None and os.environ.get("RANVIER_COMPILE", "").strip():
        # Either the cache's plans come with no check, or there are none and that is the error.
        return None
    if not _gives_known_bits(executable or _compiled(target)):
        return f"code for {target} gave wrong results in a test: try a lower RANVIER_TARGET"
    if executable is None:
        cache.store(passed, _KIND, _NAME, True)
    return None


def store_ahead(target: str) -> None:
    """Put the check's code in the cache, for machines that will not compile."""
    cache.store(_key_ahead(target), _KIND, _NAME, _compiled(target))


def _key_ahead(target: str) -> str:
    return cache.key(_KIND, system.architecture, target)


def _compiled(target: str) -> CpuExecutable:
    with unforked:
        from ranvier.backends.llvm.crew import Crew

    with Crew() as crew:
        # A helper loads LLVM while the back end is imported, and a large model never needs it here.
        if "ranvier.devices.cpu.compile" not in sys.modules:
            crew.hire(1)
        with unforked:
            from ranvier.devices.cpu.compile import compile_graph
            from ranvier.graph.builder import Builder
            from ranvier.ops.tensor import Tensor

        builder = Builder()
        x = Tensor(builder, builder.input(TensorType(i32, (_LENGTH,))))
        graph = builder.finish([(x * _FACTOR + x).value])
        return compile_graph(target, graph, Options(2, False), crew)


def _gives_known_bits(executable: CpuExecutable) -> bool:
    """With a pool of its own, so that a program that wants one thread is not left with two."""
    with unforked:
        from ranvier.native import pool

    x = np.arange(_LENGTH, dtype=i32)
    expected: Array = x * (_FACTOR + 1)
    result, words = np.empty_like(x), pool.shared_words(2 * MAILBOX_WORDS)
    workspace = executable.workspace(Control())
    assert executable.image.worker_offset is not None
    pool.keep_for_good(executable.code)
    words[PoolWord.WORKER] = executable.code.address + executable.image.worker_offset
    workspace.words[Slot.POOL] = ctypes.addressof(words)
    call = workspace.bind([x], [result], {})
    try:
        for _ in range(_MOST_RUNS):
            result[:] = 0
            if call.launch() or (result != expected).any():
                return False
            if words[MAILBOX_WORDS + MailboxWord.NANOSECONDS]:
                break
    finally:
        pool.dismiss_worker(ctypes.addressof(words) + 8 * MAILBOX_WORDS)
    return True

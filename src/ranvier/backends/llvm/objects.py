"""Compiles kernels one at a time, and remembers them so that models share them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ranvier.backends.llvm.codegen.compiler import compile_object
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.family import Family

_MOST_REMEMBERED_KERNELS = 2048
_SWITCH_SECONDS = 1e-4
_objects: dict[tuple[str, str], bytes] = {}


def compile_kernels(target: Target, kernels: Sequence[Family]) -> list[bytes]:
    if len(_objects) > _MOST_REMEMBERED_KERNELS:
        _objects.clear()
    found = {kernel.name: _objects.get((target.name, kernel.name)) for kernel in kernels}
    # LLVM runs without the GIL, so it compiles one kernel while Python writes the next.
    with _prompt_switching(), ThreadPoolExecutor(1) as llvm:
        pending = {
            k.name: llvm.submit(compile_object, target, [k.generate(target)])
            for k in kernels
            if not found[k.name]
        }
    objects = {name: known or pending[name].result() for name, known in found.items()}
    _objects.update({(target.name, name): code for name, code in objects.items()})
    return list(objects.values())


@contextmanager
def _prompt_switching() -> Iterator[None]:
    """Each call into LLVM ends in a wait for the GIL, by default longer than most calls take."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    try:
        yield
    finally:
        if before > 2 * _SWITCH_SECONDS:
            sys.setswitchinterval(before)

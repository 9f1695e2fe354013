"""Compiles each kernel once. Models share the objects, in this process and through the cache."""

from __future__ import annotations

from collections.abc import Sequence

import llvmlite

from ranvier.backends.llvm.codegen.machine import Machine
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.crew import Crew
from ranvier.backends.llvm.family import Family
from ranvier.native import cache

_MOST_REMEMBERED_OBJECTS = 2048
# Fewer are compiled in about the time that a helper takes to start.
_MANY_KERNELS = 24
_KIND = "kernel"
_objects: dict[str, bytes] = {}


def compile_step(target: Target, entry: str, kernels: Sequence[Family], crew: Crew) -> list[bytes]:
    """The objects of an entry's module and of its kernels."""
    names = [f"entry_{cache.digest(entry.encode())}", *(kernel.name for kernel in kernels)]
    found = {name: _recall(target, name) for name in names}
    missing = [kernel for kernel in kernels if not found[kernel.name]]
    if len(missing) >= _MANY_KERNELS:
        crew.hire()
    pending = {}
    if not found[names[0]]:
        pending[names[0]] = crew.submit(Machine.of(target, quick=True), entry)
    for kernel in missing:
        pending[kernel.name] = crew.submit(Machine.of(target), kernel.generate(target))
    objects = {}
    for name, known in found.items():
        objects[name] = code = known or pending[name]()
        if not known:
            cache.store(_key(target, name), _KIND, name.partition("_")[0], code)
    if len(_objects) > _MOST_REMEMBERED_OBJECTS:
        _objects.clear()
    _objects.update({_key(target, name): code for name, code in objects.items()})
    return [*objects.values()]


def _recall(target: Target, name: str) -> bytes | None:
    key = _key(target, name)
    found = _objects.get(key) or cache.load(key, _KIND)
    return found if isinstance(found, bytes) else None


def _key(target: Target, name: str) -> str:
    convention = type(target.convention).__name__
    return cache.key(llvmlite.__version__, target.triple, convention, target.name, name)

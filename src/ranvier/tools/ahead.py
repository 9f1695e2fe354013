"""Compiles a model into a folder that serves as the cache of other machines."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranvier.devices.cpu import CpuDevice, check
from ranvier.graph import dims
from ranvier.graph.dims import Expr
from ranvier.graph.errors import Error, InputError, ShapeError, UnsupportedError
from ranvier.graph.source import Port
from ranvier.model import internals
from ranvier.native import cache
from ranvier.native.host import targets_of_this_architecture
from ranvier.native.systems import system
from ranvier.runtime.compiled import CompiledModel
from ranvier.runtime.plans.shelf import THREADS_AHEAD
from ranvier.tools import notices
from ranvier.tools.subject import Subject

# Open extents of 1, and batches, may need plans of their own. These are the first and the others.
_PROBES = ((1, 1), (1, 64), (3, 64))
# Kernels are in the plans already, and digests go by this machine's inodes.
_KEPT = ("plan", "summary", "weights", "check")
_UNLIMITED_MEGABYTES = 1 << 40


class Ahead(NamedTuple):
    folder: Path
    targets: list[str]
    signatures: list[str]
    nbytes: int


def compile_ahead(subject: Subject, targets: Sequence[str], folder: Path) -> Ahead:
    """Add the model to the folder, with plans for its declared inputs and for the given shapes."""
    known, targets = targets_of_this_architecture(), list(targets or [CpuDevice().target])
    if unknown := [target for target in targets if target not in known]:
        remedy = f"choose from {', '.join(known)}"
        raise InputError(f"there is no target {unknown[0]!r}", where="--target", remedy=remedy)
    is_new = not folder.exists()
    with _caching_in(folder):
        entries = [replace(subject, shapes=(), signature=name) for name in _signatures(subject)]
        for entry in [*entries, subject] if subject.shapes else entries:
            with notices.compiling(entry.model.name):
                for target, threads in product(targets, THREADS_AHEAD):
                    _compile(
                        entry, target, threads, needs_a_plan=entry is subject or not subject.shapes
                    )
        for target in targets:
            check.store_ahead(target)
        nbytes = _publish()
    if is_new:
        folder.chmod(0o755)
    return Ahead(folder, targets, [entry.signature for entry in entries if entry.signature], nbytes)


def _signatures(subject: Subject) -> list[str | None]:
    if subject.signature:
        return [subject.signature]
    return [None, *getattr(internals.source(subject.model), "signatures", ())]


def _compile(subject: Subject, target: str, threads: int, needs_a_plan: bool) -> None:
    def compiled(ports: Sequence[Port]) -> CompiledModel:
        shapes = {i: port.shape for i, port in enumerate(ports) if port.shape is not None}
        devices, precision = [CpuDevice(target)], subject.precision
        return internals.compile_with(
            subject.model, shapes, devices=devices, threads=threads, precision=precision, ahead=True
        )

    model, given = subject.model, subject.ports
    declared = compiled(model.inputs)
    if subject.shapes:
        # A program may name the shapes as it compiles, resize as LiteRT does, or just run them.
        compiled(given)
        compiled(list(map(_resized, model.inputs, given)))
        if all(
            port.shape is not None and dims.static_shape(port.shape) is not None for port in given
        ):
            _plan(declared, given, 0, 0)
            return
    if internals.has_plan(declared):
        for first, others in _PROBES:
            with suppress(ShapeError, UnsupportedError):
                _plan(declared, given, first, others)
    elif needs_a_plan:
        raise InputError(
            "no one plan serves all of its inputs, so each shape needs its own",
            where=model.name,
            remedy="run this command with --shape for each shape that will be used",
        )


def _resized(declared: Port, given: Port) -> Port:
    if declared.shape is None or given.shape is None or len(declared.shape) != len(given.shape):
        return given
    pairs = zip(declared.shape, given.shape, strict=True)
    return given._replace(shape=tuple(old if isinstance(old, Expr) else new for old, new in pairs))


def _plan(compiled: CompiledModel, ports: Sequence[Port], first: int, others: int) -> None:
    """Have the plan made for inputs whose open extents are these."""
    arrays = []
    for port in ports:
        extents = enumerate(port.shape or ())
        shape = [
            dim if isinstance(dim, int) else others if axis else first for axis, dim in extents
        ]
        arrays.append(np.broadcast_to(np.zeros((), port.dtype), shape))
    internals.plan(compiled, arrays)


def _publish() -> int:
    """Leave what other machines need, for any user to read. Gives its size."""
    entries = cache.entries()
    if not any(entry.kind == "plan" for entry in entries):
        raise Error("nothing could be written", where=cache.directory(), remedy="check the folder")
    for entry in entries:
        if entry.kind in _KEPT:
            system.publish(entry.path)
        else:
            entry.path.unlink()
    return sum(entry.nbytes for entry in entries if entry.kind in _KEPT)


@contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    settings = {"RANVIER_CACHE": str(folder), "RANVIER_CACHE_MB": str(_UNLIMITED_MEGABYTES)}
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)

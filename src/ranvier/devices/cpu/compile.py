"""Compiles a graph for this processor, one kernel at a time so that models share them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from ranvier import ops
from ranvier.codegen.compiler import compile_object
from ranvier.codegen.target import Target
from ranvier.codegen.targets import target_named
from ranvier.devices.cpu.executable import CpuExecutable, Output, Probe
from ranvier.devices.protocol import Options
from ranvier.graph.errors import DeviceError
from ranvier.graph.ir import Graph
from ranvier.kernels.entry import ENTRY, EntryOptions
from ranvier.kernels.family import Family
from ranvier.kernels.parallel import WORKER, generate_pool
from ranvier.kernels.program import build_program
from ranvier.kernels.schedule import Storage
from ranvier.native.host import architecture
from ranvier.native.linker import LinkError, link
from ranvier.native.pool import MOST_THREADS
from ranvier.rewrites.batch import per_item

_MOST_REMEMBERED_KERNELS = 2048
_SWITCH_SECONDS = 1e-4
_objects: dict[tuple[str, str], bytes] = {}


def compile_graph(target_name: str, graph: Graph, options: Options) -> CpuExecutable:
    target, threads = target_named(target_name, architecture()), min(options.threads, MOST_THREADS)
    # An image is work enough, and taken alone it has fixed sizes and stays in cache.
    if any(isinstance(node.op, ops.Conv2d | ops.DepthwiseConv2d) for node in graph.nodes):
        graph = per_item(graph) or graph
    program = build_program(target, graph, EntryOptions(threads, options.profile))
    entry = program.entry
    objects = [
        compile_object(target, [entry.module], quick=True),
        *_compile_kernels(target, program.kernels),
    ]
    try:
        image = link([*objects, _compile_pool(target)] if threads > 1 else objects)
    except LinkError as error:
        raise DeviceError(str(error), remedy="report this, and use the reference device") from None
    outputs = (
        Output(value.type, buffer.place if buffer.storage is Storage.GROWING else None)
        for value, buffer in zip(graph.outputs, program.outputs, strict=True)
    )
    probes = (
        Probe(
            launch.kernel.name.partition("_")[0],
            launch.origins,
            launch.multiply_accumulates,
            launch.bytes_moved,
        )
        for launch in (entry.launches if options.profile else ())
    )
    return CpuExecutable(
        code=image.code,
        entry_offset=image.offsets[ENTRY],
        worker_offset=image.offsets.get(WORKER, 0),
        threads=threads,
        constants=program.layout.constants,
        arena_bytes=program.layout.arena_bytes,
        growing_buffers=program.layout.growing_buffers,
        free_symbols=graph.free_symbols,
        symbols=entry.symbols,
        outputs=tuple(outputs),
        failures=tuple(entry.failures),
        probes=tuple(probes),
    )


def _compile_kernels(target: Target, kernels: Sequence[Family]) -> list[bytes]:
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


@cache
def _compile_pool(target: Target) -> bytes:
    return compile_object(target, generate_pool(target))

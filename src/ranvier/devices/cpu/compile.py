"""Compiles a graph for this processor."""

from __future__ import annotations

from functools import cache

from ranvier import ops
from ranvier.backends.llvm.codegen.compiler import compile_object
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.emit import emit_listing
from ranvier.backends.llvm.entry import ENTRY, EntryOptions
from ranvier.backends.llvm.objects import compile_kernels
from ranvier.backends.llvm.parallel import WORKER, generate_pool
from ranvier.devices.cpu.executable import CpuExecutable, Output, Probe
from ranvier.devices.protocol import Options
from ranvier.graph.errors import DeviceError
from ranvier.graph.ir import Graph
from ranvier.native.host import architecture
from ranvier.native.linker import LinkError, link
from ranvier.native.pool import MOST_THREADS
from ranvier.rewrites.batch import per_item
from ranvier.schedule.statements import Storage


def compile_graph(target_name: str, graph: Graph, options: Options) -> CpuExecutable:
    target, threads = target_named(target_name, architecture()), min(options.threads, MOST_THREADS)
    # An image is work enough, and taken alone it has fixed sizes and stays in cache.
    if any(isinstance(node.op, ops.Conv2d | ops.DepthwiseConv2d) for node in graph.nodes):
        graph = per_item(graph) or graph
    listing = emit_listing(target, graph, EntryOptions(threads, options.profile))
    entry = listing.entry
    objects = [
        compile_object(target, [entry.module], quick=True),
        *compile_kernels(target, listing.kernels),
    ]
    try:
        image = link([*objects, _compile_pool(target)] if threads > 1 else objects)
    except LinkError as error:
        raise DeviceError(str(error), remedy="report this, and use the reference device") from None
    outputs = (
        Output(value.type, buffer.place if buffer.storage is Storage.GROWING else None)
        for value, buffer in zip(graph.outputs, listing.schedule.outputs, strict=True)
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
        constants=listing.schedule.layout.constants,
        arena_bytes=listing.schedule.layout.arena_bytes,
        growing_buffers=listing.schedule.layout.growing_buffers,
        free_symbols=graph.free_symbols,
        symbols=entry.symbols,
        outputs=tuple(outputs),
        failures=tuple(entry.failures),
        probes=tuple(probes),
        in_place=listing.schedule.in_place,
    )


@cache
def _compile_pool(target: Target) -> bytes:
    return compile_object(target, generate_pool(target))

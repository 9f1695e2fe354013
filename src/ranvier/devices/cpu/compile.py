"""Compiles a graph for this processor."""

from __future__ import annotations

from functools import cache

from ranvier import ops
from ranvier.backends.llvm.codegen.target import Target, Tuning
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.crew import Crew
from ranvier.backends.llvm.emit import emit_image
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.devices.cpu.executable import CpuExecutable
from ranvier.devices.protocol import Options
from ranvier.graph.errors import DeviceError
from ranvier.graph.ir import Graph
from ranvier.native.host import architecture
from ranvier.native.linker import LinkError
from ranvier.native.pool import MOST_THREADS
from ranvier.native.processor import processor_for
from ranvier.native.systems import system
from ranvier.rewrites.batch import per_item


def compile_graph(
    target_name: str, graph: Graph, options: Options, crew: Crew | None = None
) -> CpuExecutable:
    processor, threads = processor_for(target_name), min(options.threads, MOST_THREADS)
    tuning = Tuning(
        processor.cache_bytes,
        rounds_products=options.precision == "fast" and processor.favours_halves,
        crosses_products=processor.has_spare_adders,
        prefetches_near=processor.has_deep_queue,
    )
    target = _tuned(target_name, tuning)
    # An image is work enough, and taken alone it has fixed sizes and stays in cache.
    if any(isinstance(node.op, ops.Conv2d | ops.DepthwiseConv2d) for node in graph.nodes):
        graph = per_item(graph) or graph
    try:
        entry_options = EntryOptions(threads, options.profile, has_store=True)
        image, _ = emit_image(target, graph, entry_options, crew=crew)
    except LinkError as error:
        raise DeviceError(str(error), remedy="report this, and use the reference device") from None
    return CpuExecutable(image)


@cache
def _tuned(name: str, tuning: Tuning) -> Target:
    plain = target_named(name, architecture())
    return type(plain)(plain.triple, tuning, system.convention)

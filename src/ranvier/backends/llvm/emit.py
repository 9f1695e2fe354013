"""Takes a graph through lowering and scheduling to an image."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import NamedTuple

from ranvier.backends.llvm import builtin, heap
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.crew import Crew
from ranvier.backends.llvm.entry import ENTRY, WATCH, Entry, EntryOptions, generate_entry
from ranvier.backends.llvm.family import Family, generalised
from ranvier.backends.llvm.launches import Launch, Launcher
from ranvier.backends.llvm.lowering import lower_for
from ranvier.backends.llvm.objects import compile_step
from ranvier.backends.llvm.parallel import SHARE_OUT, WORKER
from ranvier.backends.llvm.rules import FusionRules
from ranvier.graph.deferred import array_of
from ranvier.graph.ir import Graph
from ranvier.native.frame import MOST_KEPT_BYTES
from ranvier.native.image import HeapFunctions, Image, Output, Probe
from ranvier.native.linker import link
from ranvier.native.weights import weight
from ranvier.schedule.backend import Backend
from ranvier.schedule.scheduler import Schedule, schedule
from ranvier.schedule.statements import Storage

# A graph with this many products has enough kernels to start helpers before they are known.
_MANY_PRODUCTS = 16


class Listing(NamedTuple):
    """A step, short of machine code."""

    schedule: Schedule
    entry: Entry
    # Each distinct kernel once. `generate` gives its module.
    kernels: list[Family]


def emit_listing(
    target: Target, graph: Graph, options: EntryOptions, *, pipelines: bool = True
) -> Listing:
    # Repeated layers share one kernel, which then works out its name and its symbols once.
    tasks = partial(Launcher, target, options.threads, cache(generalised))
    threads = options.threads if pipelines else 0
    backend = Backend(FusionRules(), tasks, threads, options.has_store, target.tuning.cache_bytes)
    scheduled = schedule(backend, lower_for(target, graph))
    entry = generate_entry(target, graph, scheduled, options)
    layout = scheduled.layout
    roots = [k for launch in entry.launches for k in (launch.kernel, *launch.functions.values())]
    if options.hosted:
        roots += WATCH, builtin.RUN_STEP, builtin.COPY_INTO, builtin.COPY_OF
        if any(buffer.storage is Storage.GROWING for buffer in scheduled.outputs):
            roots.append(builtin.TAKE)
        if options.threads > 1:
            roots += SHARE_OUT, WORKER
        if layout.growing_buffers or layout.arena_bytes > MOST_KEPT_BYTES:
            roots.append(heap.RUN)
    kernels = {kernel.name: kernel for root in roots for kernel in _with_callees(root)}
    return Listing(scheduled, entry, [*kernels.values()])


def emit_image(
    target: Target,
    graph: Graph,
    options: EntryOptions,
    *,
    pipelines: bool = True,
    crew: Crew | None = None,
) -> tuple[Image, Listing]:
    with nullcontext(crew) if crew else Crew(options.threads) as crew:
        if sum(node.multiply_accumulates != 0 for node in graph.nodes) >= _MANY_PRODUCTS:
            crew.hire()
        listing = scheduled, entry, kernels = emit_listing(
            target, graph, options, pipelines=pipelines
        )
        code, offsets = link(compile_step(target, entry.module, kernels, crew))
    borrowing = (offsets[f.name] for f in (heap.RUN, heap.GROW, heap.RELEASE, heap.SETTLE))
    outputs = (
        Output(value.type, buffer.place if buffer.storage is Storage.GROWING else None)
        for value, buffer in zip(graph.outputs, scheduled.outputs, strict=True)
    )
    image = Image(
        code=code,
        entry_offset=offsets[ENTRY],
        builtins=builtin.offsets_in(offsets) if options.hosted else None,
        worker_offset=offsets.get(WORKER.name),
        heap=HeapFunctions(*borrowing) if heap.RUN.name in offsets else None,
        constants=scheduled.layout.constants,
        weights=tuple(
            weight(key, data.nbytes, partial(array_of, data))
            for key, data in scheduled.layout.weights.items()
        ),
        arena_bytes=scheduled.layout.arena_bytes,
        growing_buffers=scheduled.layout.growing_buffers,
        free_symbols=graph.free_symbols,
        symbols=entry.symbols,
        outputs=tuple(outputs),
        failures=tuple(entry.failures),
        probes=tuple(map(_probe, entry.launches)) if options.profile else (),
        in_place=scheduled.in_place,
    )
    return image, listing


def _probe(launch: Launch) -> Probe:
    family = launch.kernel.name.partition("_")[0]
    return Probe(family, launch.origins, launch.multiply_accumulates, launch.bytes_moved)


def _with_callees(kernel: Family) -> Iterator[Family]:
    yield kernel
    for callee in kernel.callees:
        yield from _with_callees(callee)

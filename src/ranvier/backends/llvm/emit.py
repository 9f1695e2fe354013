"""Takes a graph through lowering and scheduling to the code of a step."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.entry import WATCH, Entry, EntryOptions, generate_entry
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.launches import Launcher
from ranvier.backends.llvm.lowering import lower_for
from ranvier.backends.llvm.rules import FusionRules
from ranvier.graph.ir import Graph
from ranvier.schedule.backend import Backend
from ranvier.schedule.scheduler import Schedule, schedule


class Listing(NamedTuple):
    """A step, short of machine code."""

    schedule: Schedule
    entry: Entry
    # Each distinct kernel once. `generate` gives its module.
    kernels: list[Family]


def emit_listing(
    target: Target, graph: Graph, options: EntryOptions, *, pipelines: bool = True
) -> Listing:
    tasks = partial(Launcher, target, options.threads)
    backend = Backend(FusionRules(), tasks, options.threads if pipelines else 0)
    scheduled = schedule(backend, lower_for(target, graph))
    entry = generate_entry(target, graph, scheduled, options)
    kernels = {k.name: k for launch in entry.launches for k in _with_callees(launch.kernel)}
    if options.hosted:
        kernels[WATCH.name] = WATCH
    return Listing(scheduled, entry, [*kernels.values()])


def _with_callees(kernel: Family) -> Iterator[Family]:
    yield kernel
    for callee in kernel.callees:
        yield from _with_callees(callee)

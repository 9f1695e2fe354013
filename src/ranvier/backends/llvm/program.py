"""A graph as everything that a device needs to run it, short of machine code."""

from __future__ import annotations

from typing import NamedTuple

from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.entry import WATCH, Entry, EntryOptions, generate_entry
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.lowering import lower_for
from ranvier.graph.ir import Graph
from ranvier.schedule.arena import Layout, lay_out
from ranvier.schedule.pipelining import form_pipelines
from ranvier.schedule.scheduler import plan
from ranvier.schedule.statements import Buffer


class Program(NamedTuple):
    entry: Entry
    # Each distinct kernel once. `generate` gives its module.
    kernels: list[Family]
    layout: Layout
    outputs: list[Buffer]


def build_program(
    target: Target, graph: Graph, options: EntryOptions, *, pipelines: bool = True
) -> Program:
    block, outputs = plan(target, lower_for(target, graph), options.threads)
    if pipelines:
        form_pipelines(block, options.threads)
    layout = lay_out(block, outputs)
    tensors = len(graph.inputs) + len(graph.outputs)
    entry = generate_entry(
        target, block, tensors, graph.free_symbols, layout.growing_buffers, options
    )
    launched = (launch.kernel for launch in entry.launches)
    kernels = {k.name: k for kernel in launched for k in (kernel, *kernel.callees)}
    if options.hosted:
        kernels[WATCH.name] = WATCH
    return Program(entry, [*kernels.values()], layout, outputs)

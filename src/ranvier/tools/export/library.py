"""A graph as one object file that needs nothing else: its kernels, its weights and a C function.

The caller's arena has the step's own arena at its end. If the model has state, a word and two
copies of the state come first. A run reads one copy and writes the other, so a failed run changes
nothing. The word says which is current, or is zero while the initial state in the weights is.
A generator that the model does not seed then starts from the caller's seed, which follows the word.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from ranvier.backends.llvm.codegen.compiler import compile_library
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Vec
from ranvier.backends.llvm.emit import Listing, emit_listing
from ranvier.backends.llvm.entry import ENTRY, EntryOptions
from ranvier.devices.cpu import CpuDevice
from ranvier.devices.hexagon.support import refusal as dsp_refusal
from ranvier.devices.protocol import Refusal
from ranvier.graph.dims import typical
from ranvier.graph.errors import Error, LimitError, UnsupportedError
from ranvier.graph.facts import Requirement
from ranvier.graph.ir import Graph, Node
from ranvier.graph.op import Op
from ranvier.graph.types import u8, u64
from ranvier.native.elf import read_object
from ranvier.native.frame import SLACK, Slot, Status
from ranvier.native.image import Failure
from ranvier.schedule.arena import ALIGNMENT
from ranvier.tools.export.machines import Machine

# Code must reach the weights with 32-bit offsets, and a DSP's addresses have no more.
_MOST_BYTES = 1 << 30
_WEIGHTS = "ranvier_weights"
_OWN_STATUSES = "ok", "a buffer is not aligned"
_MISALIGNED = 1
SEED_OFFSET = 8
# Keeps the counters of neighbouring seeds far apart.
_SEED_STRIDE = 0x9E3779B97F4A7C15


class Library(NamedTuple):
    code: bytes
    function: str
    arena_bytes: int
    # How much of the arena's start says where the state is, and holds it.
    state_bytes: int
    takes_a_seed: bool
    # What each status that the function returns means.
    statuses: list[str]


def build_library(
    machine: Machine, graph: Graph, function: str, *, expands_weights: bool = True
) -> Library:
    for node in graph.walk():
        if refusal := next(_refusals(machine, node), None):
            raise UnsupportedError(
                f"export for {machine.architecture} needs {refusal.needs}, not {refusal.found}",
                where=node.origin,
                remedy=refusal.remedy or "run the model from Python, or leave this operator out",
            )
    target = _target(machine, expands_weights)
    listing = emit_listing(target, graph, EntryOptions(hosted=False), pipelines=not machine.is_dsp)
    assert not listing.schedule.layout.growing_buffers
    states = [_padded(state.initial.nbytes) for state in graph.state]
    state_bytes = ALIGNMENT + 2 * sum(states) if states else 0
    arena_bytes = state_bytes + listing.schedule.layout.arena_bytes
    needed = sum(states) + listing.schedule.layout.constants.nbytes
    if machine.is_dsp:
        needed += arena_bytes + sum(typical(v.type.nbytes) for v in graph.inputs + graph.outputs)
    if needed > _MOST_BYTES:
        raise LimitError(f"the model needs {needed:,} bytes, and export allows {_MOST_BYTES:,}")
    initial = (state.initial.tobytes() for state in graph.state)
    weights = b"".join(data.ljust(_padded(len(data)), b"\0") for data in initial)
    weights += listing.schedule.layout.constants.tobytes()
    k = Kernel(target, function, integers=2)
    _emit_run(k, graph, listing, states, needs_alignment=machine.is_dsp)
    modules = [
        str(k.finish()),
        listing.entry.module,
        *(kernel.generate(target) for kernel in listing.kernels),
        _data_module(weights),
        _flags_module(machine.protections),
    ]
    code = compile_library(target, modules, public=function)
    if missing := [s.name for s in read_object(code).symbols if s.is_global and not s.section]:
        cause = f"the generated code would need {missing[0]} from a library"
        raise UnsupportedError(cause, remedy="report this, and run the model from Python")
    statuses = [*_OWN_STATUSES, *map(_describe, listing.entry.failures)]
    takes_a_seed = any(state.is_random for state in graph.state)
    return Library(code, function, arena_bytes, state_bytes, takes_a_seed, statuses)


@cache
def _target(machine: Machine, expands_weights: bool) -> Target:
    target = copy.copy(machine.target)
    target.tuning = target.tuning._replace(expands_weights=expands_weights)
    return target


def _refusals(machine: Machine, node: Node[Op]) -> Iterator[Refusal]:
    verdict = dsp_refusal(node) if machine.is_dsp else CpuDevice().assess(node)
    if isinstance(verdict, Refusal):
        yield verdict
    for value in node.outputs:
        if not value.type.is_static:
            yield Refusal("sizes that do not depend on data, for it has no heap", str(value.type))


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT + SLACK


def _emit_run(
    k: Kernel, graph: Graph, listing: Listing, states: Sequence[int], *, needs_alignment: bool
) -> None:
    """`run(arena, inputs, outputs)`. `states` has the bytes that each state tensor takes."""
    arena, weights, size = k.words.as_word(), k.function(_WEIGHTS).as_word(), sum(states)
    inputs, outputs = (
        [(k.pointer(array).of(k.word) + i).load() for i in range(len(values) - len(states))]
        for array, values in zip(k.integers, (graph.inputs, graph.outputs), strict=True)
    )
    for address in (arena, *inputs, *outputs) if needs_alignment else ():
        with k.when((address & ALIGNMENT - 1).compare("!=", 0)):
            k.leave(_MISALIGNED)
    if states:
        current = k.words.of(u8).load().cast(k.word)
        following = current.compare("==", 1).select(current.like(2), 1)

        def state_copy(number: Vec) -> Vec:
            return arena + number.compare("==", 1).select(number.like(ALIGNMENT), ALIGNMENT + size)

        source = current.compare("==", 0).select(weights, state_copy(current))
        destination = state_copy(following)
        offsets = accumulate(states[:-1], initial=0)
        for number, (state, offset) in enumerate(zip(graph.state, offsets, strict=True)):
            if state.is_random:
                # A first run writes the first copy, so the second is free to hold its counter.
                counter = (
                    state_copy(current.compare("==", 0).select(current.like(2), current)) + offset
                )
                with k.when(current.compare("==", 0)):
                    seed = k.pointer(arena + SEED_OFFSET).of(u64).load()
                    k.pointer(counter).of(u64).store(seed * _SEED_STRIDE + (number << 48))
            inputs.append(counter if state.is_random else source + offset)
            outputs.append(destination + offset)
    tensors = inputs + outputs
    frame = k.stack(k.word, Slot.FIRST_TENSOR + len(tensors) + len(listing.entry.symbols))
    (frame + Slot.CONSTANTS).store(weights + size)
    (frame + Slot.ARENA).store(arena + (ALIGNMENT + 2 * size if states else 0))
    for slot, address in enumerate(tensors, Slot.FIRST_TENSOR):
        (frame + slot).store(address)
    status = k.call(k.function(ENTRY), frame)
    with k.when(status.compare("!=", Status.OK)):
        k.leave(status + (len(_OWN_STATUSES) - Status.FIRST_FAILURE))
    if states:
        k.words.of(u8).store(following.cast(u8))


def _data_module(data: bytes) -> str:
    escaped = "\\" + data.hex("\\")
    return f'@{_WEIGHTS} = hidden constant [{len(data)} x i8] c"{escaped}", align {ALIGNMENT}'


def _flags_module(flags: Sequence[str]) -> str:
    nodes = [f'!{{i32 8, !"{flag}", i32 1}}' for flag in flags]
    listed = ", ".join(f"!{number}" for number in range(len(nodes)))
    lines = (f"!{number} = {node}" for number, node in enumerate(nodes))
    return "\n".join([f"!llvm.module.flags = !{{{listed}}}", *lines])


def _describe(failure: Failure) -> str:
    if isinstance(failure, Requirement):
        return f"{failure.origin}: {failure.because}"
    return f"{failure.where}: {failure.cause}" if isinstance(failure, Error) else str(failure)

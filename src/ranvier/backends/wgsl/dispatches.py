"""Chooses the shader for each task of a schedule, and says what its shaders can fuse."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ranvier import ops
from ranvier.backends.wgsl import arithmetic
from ranvier.backends.wgsl.builder import WORD, Kernel
from ranvier.backends.wgsl.families.attention import attention
from ranvier.backends.wgsl.families.factors import problem_of
from ranvier.backends.wgsl.families.gemm import gemm
from ranvier.backends.wgsl.families.loop import loop, stencil
from ranvier.backends.wgsl.families.reduce import reduce, rows
from ranvier.backends.wgsl.families.sequential import sequential
from ranvier.backends.wgsl.families.teams import Team
from ranvier.backends.wgsl.machine_ops import Gemm
from ranvier.backends.wgsl.memory import is_multiple
from ranvier.backends.wgsl.operands import GraphSlots, Slots
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import Error
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.origin import Origin
from ranvier.graph.types import boolean, i64, u8, u16, u32
from ranvier.schedule.backend import Operands
from ranvier.schedule.expression import Expression, Load
from ranvier.schedule.fusion import Group
from ranvier.schedule.statements import Address, Move, Task, WriteSizes
from ranvier.schedule.views import View

_STENCILS = ops.Pool2d, ops.DepthwiseConv2d
_REDUCTIONS = ops.Reduce, ops.ArgReduce
_ROWS = ops.Softmax, ops.LogSoftmax, ops.Normalize


class FusionRules:
    def is_anchor(self, op: Op) -> bool:
        return self.reads_rows(op) or isinstance(op, (ops.BlockMatMul, *_REDUCTIONS))

    def reads_rows(self, op: Op) -> bool:
        return isinstance(op, (Gemm, ops.Attention, *_STENCILS, *_ROWS))

    def is_free(self, op: Op) -> bool:
        return False

    def may_fuse(self, anchor: Node[Op], node: Node[Op]) -> bool:
        return True

    def may_write(self, part: View) -> bool:
        return True


@dataclass(eq=False, kw_only=True)
class Shaded(Task):
    kernels: list[Kernel]


class Dispatcher:
    def __init__(self, operands: Operands) -> None:
        self._slots = GraphSlots(operands)

    def group(self, group: Group, destination: View) -> Task:
        slots, anchor = self._slots, group.anchor
        expression = slots.expression(group, destination)
        nodes = [*reversed(group.nodes)]
        if anchor is None:
            return self._task([loop(slots, expression, group.result.shape)], nodes, group.result)
        if isinstance(anchor.op, _REDUCTIONS):
            kernels = [reduce(slots, anchor, expression)]
            before = reversed(slots.fusion.prologues[anchor].nodes)
            return self._task(kernels, [*before, anchor, *nodes], group.result)
        if isinstance(anchor.op, Gemm | ops.BlockMatMul):
            kernels = gemm(slots, problem_of(slots, anchor, expression))
        elif isinstance(anchor.op, ops.Attention):
            kernels = [attention(slots, anchor, expression)]
        else:
            family = stencil if isinstance(anchor.op, _STENCILS) else rows
            kernels = [family(slots, anchor, expression)]
        return self._task(kernels, [anchor, *nodes], group.result)

    def copy(self, source: View, destination: View, origin: Origin) -> Task:
        assert destination.base is not None
        slots, dtype, size = self._slots, destination.base.dtype, dims.product(destination.shape)
        read, written = (slots.access(view, dtype) for view in (source, destination))
        kernel = loop(slots, Expression((Load(read),), written), destination.shape)
        return _simple(slots, kernel, (origin,), size, 2 * size * dtype.itemsize)

    def lone(self, node: Node[Op]) -> Task:
        task = self._task([sequential(self._slots, node)], [node], node.outputs[0])
        if isinstance(node.op, ops.Scatter):
            task.size = node.inputs[2].type.size
        return task

    def _task(self, kernels: list[Kernel], nodes: list[Node[Op]], result: Value) -> Task:
        made = {value for node in nodes for value in node.outputs}
        read = {value for node in nodes for value in node.inputs} - made
        return Shaded(
            kernels=kernels,
            addresses=self._slots.addresses,
            origins=tuple(dict.fromkeys(node.origin for node in nodes)),
            size=result.type.size,
            multiply_accumulates=_total(node.multiply_accumulates for node in nodes),
            bytes_moved=_total(value.type.nbytes for value in (*read, result)),
        )


def moving(move: Move) -> Shaded:
    slots, dtype, run = Slots(), move.dtype, move.run
    if not move.fills and dtype == u8:
        counts = run, move.source.offset, move.destination.offset
        dtype = next(t for t in (u32, u16, u8) if all(is_multiple(n, t.itemsize) for n in counts))
        run = run // dtype.itemsize
    source = slots.at(move.source, dtype, (0, 0) if move.fills else (move.pitch, 1))
    destination = slots.at(move.destination, dtype, (move.pitch, 1))
    kernel = loop(slots, Expression((Load(source),), destination), (move.runs, run))
    size = move.runs * run
    return _simple(slots, kernel, (move.origin,), size, (2 - move.fills) * size * dtype.itemsize)


def writing(sizes: WriteSizes) -> Shaded:
    slots, team = Slots(), Team("sizes", 1)
    shader, vector = team.shader, slots.at(sizes.address, sizes.dtype, (1,))
    with team.leading():
        for position, size in enumerate(sizes.contents):
            low, high = (shader.constant(part, WORD) for part in (size, size // 2**32))
            value = arithmetic.cast(shader.vector([low, high]), i64, sizes.dtype)
            slots.memory(shader).store(vector, {0: shader.constant(position)}, value)
    return _simple(slots, shader.finish(), (), len(sizes.contents), 0)


def checking(flag: Address, error: Error) -> Shaded:
    slots, shader = Slots(), Team("check", 1).shader
    shader.fail_unless(slots.memory(shader).load(slots.at(flag, boolean, ()), {}), error)
    return _simple(slots, shader.finish(), (), 1, 0)


def _simple(
    slots: Slots, kernel: Kernel, origins: tuple[Origin, ...], size: Dim, bytes_moved: Dim
) -> Shaded:
    return Shaded(
        kernels=[kernel],
        addresses=slots.addresses,
        origins=origins,
        size=size,
        bytes_moved=bytes_moved,
    )


def _total(counts: Iterable[Dim]) -> Dim:
    total: Dim = 0
    for count in counts:
        total = total + count
    return total

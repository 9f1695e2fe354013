"""A team for each result of a reduction, and for each row of a softmax or a normalization."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ranvier import ops
from ranvier.backends.wgsl import arithmetic
from ranvier.backends.wgsl.builder import BOOL, FLOAT, INT, Kernel, Val
from ranvier.backends.wgsl.families.teams import Team, members_for
from ranvier.backends.wgsl.memory import unravel
from ranvier.backends.wgsl.operands import GraphSlots
from ranvier.graph import dims
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import DType, f32, i32
from ranvier.ops.reduction import Combiner, identity
from ranvier.schedule.expression import Expression
from ranvier.schedule.views import coalesce

# Where results lie side by side, a workgroup keeps room for enough of them to read whole lines.
_MOST_SPREAD_MEMBERS = 8


def reduce(slots: GraphSlots, node: Node[Op], epilogue: Expression) -> Kernel:
    op, x = node.op, node.inputs[0]
    assert isinstance(op, ops.Reduce | ops.ArgReduce)
    axes = sorted(op.axes) if isinstance(op, ops.Reduce) else [op.axis]
    prologue = slots.expression(slots.fusion.prologues[node])
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    kept = coalesce(x.shape, prologue.layouts + epilogue.layouts, others)
    reduced = coalesce(x.shape, prologue.layouts, axes)
    length = dims.product(reduced.values())
    is_close = max(reduced, default=-1) > max(kept, default=-1)
    members = members_for(length) if is_close else members_for(length, _MOST_SPREAD_MEMBERS)
    team = Team("reduce", node.output.type.size, members, is_close=is_close)
    shader, memory, at = team.shader, slots.memory(team.shader), unravel(team.item, kept)

    def element(position: Val) -> Val:
        (value,) = memory.evaluate(prologue, at | unravel(position, reduced))
        return value.to(INT) if value.type == BOOL else value

    # Booleans are pooled as 0 and 1.
    dtype = i32 if arithmetic.register(x.dtype) == BOOL else x.dtype
    if isinstance(op, ops.Reduce):
        start = identity(op.combine, x.dtype)
        total = _fold(team, length, element, op.combine, dtype, start)
        result = arithmetic.cast(total, dtype, x.dtype) if dtype != x.dtype else total
    else:
        result = _find_extreme(team, length, element, op, dtype)
    with team.leading():
        memory.evaluate(epilogue, at, None, [result])
    return shader.finish()


def rows(slots: GraphSlots, node: Node[Op], epilogue: Expression) -> Kernel:
    op, x = node.op, node.inputs[0]
    source, last, length = slots.read(x), len(x.shape) - 1, x.shape[-1]
    outer = coalesce(x.shape, [source.strides, *epilogue.layouts], range(last))
    team = Team("rows", dims.product(outer.values()), members_for(length))
    shader, memory, at = team.shader, slots.memory(team.shader), unravel(team.item, outer)

    def element(position: Val) -> Val:
        return memory.load(source, at | {last: position})

    if isinstance(op, ops.Normalize):
        finish = _normalization(team, length, element, op)
    elif isinstance(op, ops.Softmax):
        finish = _softmax(team, length, element)
    else:
        finish = _log_softmax(team, length, element)
    with shader.when(team.is_active), team.share(length) as position:
        memory.evaluate(epilogue, at | {last: position}, None, [finish(element(position))])
    return shader.finish()


Function = Callable[[Val], Val]


def _fold(
    team: Team,
    length: dims.Dim,
    element: Function,
    combine: Combiner = "add",
    dtype: DType = f32,
    start: float = 0,
) -> Val:
    total = team.shader.variable(arithmetic.number(team.shader, start, dtype))
    with team.share(length) as position:
        total.set(arithmetic.binary(combine, total, element(position), dtype))
    return team.total(total, combine, dtype)


def _find_extreme(
    team: Team, length: dims.Dim, element: Function, op: ops.ArgReduce, dtype: DType
) -> Val:
    def better(a: Sequence[Val], b: Sequence[Val]) -> list[Val]:
        a_wins, b_wins = (
            arithmetic.beats(">" if op.combine == "max" else "<", x[0], y[0], dtype)
            for x, y in ((a, b), (b, a))
        )
        keeps = a_wins | (~b_wins & (a[1] < b[1]))
        return [x.where(keeps, y) for x, y in zip(a, b, strict=True)]

    first = team.shader.constant(0)
    best = team.shader.variable(element(first)), team.shader.variable(first)
    with team.share(length) as position:
        for variable, value in zip(best, better(best, (element(position), position)), strict=True):
            variable.set(value)
    return team.pool(best, better)[1]


def _normalization(team: Team, length: dims.Dim, element: Function, op: ops.Normalize) -> Function:
    shader = team.shader
    mean = _fold(team, length, element) / length if op.centres else shader.constant(0, FLOAT)

    def square(position: Val) -> Val:
        centred = element(position) - mean
        return centred * centred

    deviation = shader.call("float_sqrt", _fold(team, length, square) / length + op.epsilon)
    factor = shader.call("exact_div", deviation.like(1), deviation)
    return lambda x: (x - mean) * factor


def _softmax(team: Team, length: dims.Dim, element: Function) -> Function:
    call = team.shader.call
    peak = _fold(team, length, element, "max", start=identity("max", f32))
    total = _fold(team, length, lambda position: call("softmax_weight", element(position), peak))
    factor = call("exact_div", total.like(1), total)
    return lambda x: call("softmax_weight", x, peak) * factor


def _log_softmax(team: Team, length: dims.Dim, element: Function) -> Function:
    call = team.shader.call
    peak = _fold(team, length, element, "max", start=identity("max", f32))
    total = _fold(team, length, lambda position: call("softmax_weight", element(position), peak))
    logarithm = call("float_log", total)
    return lambda x: x - peak - logarithm

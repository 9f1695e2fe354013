"""Running totals, scatters and rankings: a thread for each line, which it walks in order."""

from __future__ import annotations

from ranvier import ops
from ranvier.backends.wgsl import arithmetic
from ranvier.backends.wgsl.builder import INT, Kernel
from ranvier.backends.wgsl.families.teams import Team
from ranvier.backends.wgsl.memory import unravel
from ranvier.backends.wgsl.operands import GraphSlots
from ranvier.graph import dims
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.ops.reduction import identity


def sequential(slots: GraphSlots, node: Node[Op]) -> Kernel:
    match node.op:
        case ops.Accumulate():
            return _accumulate(slots, node, node.op)
        case ops.Scatter():
            return _scatter(slots, node, node.op)
        case ops.TopK():
            return _rank(slots, node, node.op)
    raise AssertionError(node)


def _accumulate(slots: GraphSlots, node: Node[Op], op: ops.Accumulate) -> Kernel:
    x = node.inputs[0]
    lines = {axis: extent for axis, extent in enumerate(x.shape) if axis != op.axis}
    team = Team("accumulate", dims.product(lines.values()))
    shader, memory, line = team.shader, slots.memory(team.shader), unravel(team.item, lines)
    total = shader.variable(arithmetic.number(shader, identity(op.combine, x.dtype), x.dtype))
    with team.leading(), shader.loop(x.shape[op.axis]) as position:
        at = line | {op.axis: position}
        total.set(arithmetic.binary(op.combine, total, memory.load(slots.read(x), at), x.dtype))
        memory.store(slots.whole(node.output), at, total)
    return shader.finish()


def _scatter(slots: GraphSlots, node: Node[Op], op: ops.Scatter) -> Kernel:
    x, indices, updates = node.inputs
    columns, result, rows = (
        dict([*enumerate(x.shape)][1:]),
        slots.whole(node.output),
        slots.read(indices),
    )
    slots.blame(rows, node.origin)
    team = Team("scatter", dims.product(columns.values()))
    shader, memory, column = team.shader, slots.memory(team.shader), unravel(team.item, columns)
    with team.leading(), shader.loop(indices.shape[0]) as number:
        at = column | {0: memory.checked(rows, {0: number}, x.shape[0])}
        value = memory.load(slots.read(updates), column | {0: number})
        if op.combine != "replace":
            value = arithmetic.binary(op.combine, memory.reload(result, at), value, x.dtype)
        memory.store(result, at, value)
    return shader.finish()


def _rank(slots: GraphSlots, node: Node[Op], op: ops.TopK) -> Kernel:
    """Each element counts those that come before it, which tells it its place."""
    x = node.inputs[0]
    team, source, last = Team("rank", x.type.size), slots.read(x), len(x.shape) - 1
    shader, memory = team.shader, slots.memory(team.shader)
    at = unravel(team.item, dict(enumerate(x.shape)))
    own, place = memory.load(source, at), shader.variable(shader.constant(0))
    with shader.loop(x.shape[last]) as position:
        other = memory.load(source, at | {last: position})
        is_earlier = (position < at[last]) & ~arithmetic.beats(">", own, other, x.dtype)
        place.set(place + (is_earlier | arithmetic.beats(">", other, own, x.dtype)).to(INT))
    with shader.when(team.is_active & (place < op.k)):
        for result, value in zip(node.outputs, (own, at[last]), strict=True):
            memory.store(slots.whole(result), at | {last: place}, value)
    return shader.finish()

"""A thread for each element or quad: chains, copies, pools and depthwise convolutions."""

from __future__ import annotations

from ranvier import ops
from ranvier.backends.wgsl import arithmetic
from ranvier.backends.wgsl.builder import Kernel, Val
from ranvier.backends.wgsl.families.teams import Team
from ranvier.backends.wgsl.memory import QUAD, Point, is_multiple, unravel
from ranvier.backends.wgsl.operands import GraphSlots, Slots
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.reduction import identity
from ranvier.schedule.expression import Expression
from ranvier.schedule.views import coalesce


def loop(slots: Slots, expression: Expression, shape: Shape) -> Kernel:
    extents = coalesce(shape, expression.layouts, range(len(shape)))
    team, at, axis = _spread("loop", extents)
    with team.leading():
        slots.memory(team.shader).evaluate(expression, at, axis)
    return team.shader.finish()


def stencil(slots: GraphSlots, node: Node[Op], epilogue: Expression) -> Kernel:
    op, x, dtype = node.op, node.inputs[0], node.output.dtype
    assert isinstance(op, ops.Pool2d | ops.DepthwiseConv2d)
    team, at, axis = _spread("stencil", dict(enumerate(node.output.shape)))
    shader, memory = team.shader, slots.memory(team.shader)
    height, width = op.size if isinstance(op, ops.Pool2d) else node.inputs[1].shape[:2]
    combine = op.combine if isinstance(op, ops.Pool2d) else "add"

    def centred(value: Val, operand: int, zero_point: int) -> Val:
        wide = arithmetic.cast(value, node.inputs[operand].dtype, dtype)
        return arithmetic.binary("sub", wide, wide.like(zero_point), dtype) if zero_point else wide

    with team.leading():
        start = arithmetic.number(shader, identity(combine, dtype), dtype)
        totals = [shader.variable(start) for _ in range(1 if axis is None else QUAD)]
        with shader.loop(height * width) as tap:
            row, column = tap // width, tap % width
            pixel, is_inside = pixel_under(op.window, x.shape, at, row, column)
            terms = memory.load_lanes(slots.read(x), pixel | {3: at[3]}, axis)
            if isinstance(op, ops.DepthwiseConv2d):
                terms = [centred(term, 0, op.input_zero_point) for term in terms]
            terms = [term.where(is_inside, start) for term in terms]
            if isinstance(op, ops.DepthwiseConv2d):
                place, along = {0: row, 1: column, 2: at[3]}, None if axis is None else 2
                stored = memory.load_lanes(slots.read(node.inputs[1]), place, along)
                weights = [centred(weight, 1, op.weight_zero_point) for weight in stored]
                pairs = zip(terms, weights, strict=True)
                terms = [arithmetic.binary("mul", a, b, dtype) for a, b in pairs]
            for total, term in zip(totals, terms, strict=True):
                total.set(arithmetic.binary(combine, total, term, dtype))
        memory.evaluate(epilogue, at, axis, totals)
    return shader.finish()


def pixel_under(
    window: ops.Window, image: Shape, at: Point, row: Val, column: Val
) -> tuple[Point, Val | None]:
    """Where a tap of the window at this output lies, and if there is padding whether it is real."""
    pixel = {0: at[0]}
    for axis, tap in enumerate((row, column)):
        reached = at[axis + 1] * window.stride[axis] + tap * window.dilation[axis]
        pixel[axis + 1] = reached - window.padding[axis][0]
    if window.padding == NO_PADDING:
        return pixel, None
    is_inside = (pixel[1] >= 0) & (pixel[1] < image[1]) & (pixel[2] >= 0) & (pixel[2] < image[2])
    return pixel | {axis: pixel[axis].where(is_inside, 0) for axis in (1, 2)}, is_inside


def _spread(family: str, extents: dict[int, Dim]) -> tuple[Team, Point, int | None]:
    """Each thread's point, and the axis along which it takes a quad, if it does."""
    last = max(extents, default=None)
    axis = last if last is not None and is_multiple(extents[last], QUAD) else None
    steps = extents if axis is None else extents | {axis: extents[axis] // QUAD}
    team = Team(family, dims.product(steps.values()))
    at = unravel(team.item, steps)
    return team, at if axis is None else at | {axis: at[axis] * QUAD}, axis

"""Matrix products, convolutions and block-quantized products as one problem.

Each is a stack of (rows, depth) times (depth, columns). They differ only in how a quad of depth
is fetched, so a convolution never stores its windows and blocks are unpacked as they are loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ranvier import ops
from ranvier.backends.wgsl import arithmetic
from ranvier.backends.wgsl.builder import FLOAT, Val
from ranvier.backends.wgsl.families.dots import ByteDot, Dot, Factor
from ranvier.backends.wgsl.families.loop import pixel_under
from ranvier.backends.wgsl.machine_ops import Gemm, as_signed, takes_bytes
from ranvier.backends.wgsl.memory import QUAD, Memory, Point, is_multiple, unravel
from ranvier.backends.wgsl.operands import GraphSlots
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import f32, u16, u32
from ranvier.schedule.expression import Access, Expression
from ranvier.schedule.views import coalesce

# Gives the quad with a number, for one row or column.
Fetch = Callable[[Val], Val]


class Problem:
    """The result's leading axes count the stack's `matrices`, and the next ones its `rows`."""

    dot: Dot
    depth: Dim
    # Whether a column's weights lie side by side in memory.
    is_depth_last = True

    def __init__(self, node: Node[Op], epilogue: Expression, stacked_axes: int = 0) -> None:
        self.epilogue, self._shape = epilogue, node.output.shape
        self._last = len(self._shape) - 1
        self._stack = dict(enumerate(self._shape[:stacked_axes]))
        self._row_axes = range(stacked_axes, self._last)
        self.matrices = dims.product(self._stack.values())
        self.rows = dims.product(self._shape[stacked_axes:-1])
        self.columns = self._shape[-1]

    @property
    def quads(self) -> Dim:
        return dims.ceil_divide(self.depth, QUAD)

    def left(self, memory: Memory, matrix: Val, row: Val) -> Fetch:
        raise NotImplementedError

    def right(self, memory: Memory, matrix: Val, column: Val) -> Fetch:
        raise NotImplementedError

    def finish(self, memory: Memory, matrix: Val, row: Val, column: Val, sums: list[Val]) -> None:
        """Run the epilogue on a quad of sums, or on one."""
        at = self._row(matrix, row, self.epilogue.layouts) | {self._last: column}
        memory.evaluate(self.epilogue, at, self._last if len(sums) == QUAD else None, sums)

    def _row(self, matrix: Val, row: Val, layouts: Sequence[dims.Shape]) -> Point:
        rows = coalesce(self._shape, layouts, self._row_axes)
        return unravel(matrix, self._stack) | unravel(row, rows)

    def _along(self, memory: Memory, factor: Factor, at: Point, axis: int) -> Fetch:
        """For a factor whose depth is one axis."""

        def element(position: Val) -> Val:
            return self.dot.element(memory.load(factor.access, at | {axis: position}), factor)

        if is_multiple(self.depth, QUAD):
            return lambda quad: self.dot.load_quad(memory, factor, at | {axis: quad * QUAD}, axis)
        return self._one_by_one(element)

    def _one_by_one(self, element: Callable[[Val], Val]) -> Fetch:
        """The last quad is filled up with zeros."""

        def fetch(quad: Val) -> Val:
            positions = [quad * QUAD + lane for lane in range(QUAD)]
            inside = (element(at.builtin("min", self.depth - 1)) for at in positions)
            pairs = zip(inside, positions, strict=True)
            return self.dot.quad([value.where(at < self.depth, 0) for value, at in pairs])

        return fetch


class MatrixProduct(Problem):
    def __init__(self, slots: GraphSlots, node: Node[Op], op: Gemm, epilogue: Expression) -> None:
        (x, weights), product, shape = node.inputs, op.product, node.output.shape
        own = weights.shape[-3 if op.layout == "packed" else -2 :]
        is_matrices = isinstance(product, ops.MatMul)
        is_stack = is_matrices and dims.product(weights.shape[: -len(own)]) != 1
        super().__init__(node, epilogue, len(shape) - 2 if is_stack else 0)
        self._op, self.depth, self.is_depth_last = op, op.depth, op.layout == "depth_last"
        self.dot = Dot(node.output.dtype)
        if takes_bytes(product, x.dtype, weights.dtype):
            self.dot = ByteDot(as_signed(product.weight_zero_point, weights.dtype))
        shapes = ((*shape[:-1], op.depth), (*shape[:-2], *own)) if is_matrices else (None, None)
        self._x = Factor(slots.read(x, shapes[0]), product.input_zero_point)
        self._weights = Factor(slots.read(weights, shapes[1]), product.weight_zero_point)

    def left(self, memory: Memory, matrix: Val, row: Val) -> Fetch:
        at = self._row(matrix, row, [self._x.access.strides])
        return self._along(memory, self._x, at, self._last)

    def right(self, memory: Memory, matrix: Val, column: Val) -> Fetch:
        weights, at = self._weights, unravel(matrix, self._stack)
        last = len(weights.access.strides) - 1
        if self._op.layout == "columns_last":
            return self._along(memory, weights, at | {last: column}, last - 1)
        at |= {last - 1: column}
        if self._op.layout == "depth_last":
            return self._along(memory, weights, at, last)
        at |= {last: column.like(0)}
        return lambda quad: self.dot.load_quad(memory, weights, at | {last - 2: quad}, last)


class Convolution(MatrixProduct):
    """A matrix for each group, and a row for each pixel."""

    def __init__(self, slots: GraphSlots, node: Node[Op], op: Gemm, epilogue: Expression) -> None:
        super().__init__(slots, node, op, epilogue)
        assert isinstance(op.product, ops.Conv2d)
        self._image, self._window = node.inputs[0].shape, op.product.window
        self.matrices = groups = op.product.groups
        self.columns, self._channels = self.columns // groups, self._image[3] // groups
        self._stack = {0: groups}

    def left(self, memory: Memory, matrix: Val, row: Val) -> Fetch:
        dot, x, at = self.dot, self._x, unravel(row, dict(enumerate(self._shape[:3])))
        height, width = self._op.window_size

        def locate(position: Val) -> tuple[Point, Val | None]:
            tap = unravel(position, {0: height, 1: width, 2: self._channels})
            pixel, is_inside = pixel_under(self._window, self._image, at, tap[0], tap[1])
            return pixel | {3: matrix * self._channels + tap[2]}, is_inside

        def element(position: Val) -> Val:
            pixel, is_inside = locate(position)
            return dot.element(memory.load(x.access, pixel), x).where(is_inside, dot.padding(x))

        def fetch(quad: Val) -> Val:
            pixel, is_inside = locate(quad * QUAD)
            padding = dot.filled(memory.shader, dot.padding(x))
            return dot.load_quad(memory, x, pixel, 3).where(is_inside, padding)

        return fetch if is_multiple(self._channels, QUAD) else self._one_by_one(element)

    def finish(self, memory: Memory, matrix: Val, row: Val, column: Val, sums: list[Val]) -> None:
        pixels = coalesce(self._shape, self.epilogue.layouts, range(3))
        at = unravel(row, pixels) | {3: matrix * self.columns + column}
        memory.evaluate(self.epilogue, at, 3 if len(sums) == QUAD else None, sums)


class BlockProduct(Problem):
    def __init__(self, slots: GraphSlots, node: Node[Op], epilogue: Expression) -> None:
        super().__init__(node, epilogue)
        assert isinstance(node.op, ops.BlockMatMul)
        self._op, self.dot, self.depth = node.op, Dot(f32), node.inputs[0].shape[-1]
        self._x, self._codes, *self._tables = map(slots.read, node.inputs)
        self._column_bytes = dims.product(node.inputs[1].shape[1:])

    def left(self, memory: Memory, matrix: Val, row: Val) -> Fetch:
        at = self._row(matrix, row, [self._x.strides])
        return self._along(memory, Factor(self._x), at, self._last)

    def right(self, memory: Memory, matrix: Val, column: Val) -> Fetch:
        op, codes = self._op, self._codes

        def weights(position: Val, count: int) -> list[Val]:
            """Neighbours within one block, whose codes are one load."""
            at = {0: column, 1: position // op.block}
            scale, *zeros = (
                arithmetic.cast(memory.load(table, at), table.dtype, f32) for table in self._tables
            )
            dtype = {16: u16, 32: u32}.get(count * op.bits, codes.dtype)
            unit, first = 8 * dtype.itemsize, position * op.bits
            run = Access(codes.slot, dtype, (self._column_bytes // dtype.itemsize, 1))
            bits = memory.load(run, {0: column, 1: first // unit}) >> first % unit
            fields = ((bits >> lane * op.bits) & (1 << op.bits) - 1 for lane in range(count))
            return [(x.to(FLOAT) - (zeros[0] if zeros else op.midpoint)) * scale for x in fields]

        if is_multiple(op.block, QUAD) and is_multiple(self.depth, QUAD):
            return lambda quad: self.dot.quad(weights(quad * QUAD, QUAD))
        return self._one_by_one(lambda position: weights(position, 1)[0])


def problem_of(slots: GraphSlots, node: Node[Op], epilogue: Expression) -> Problem:
    if not isinstance(node.op, Gemm):
        return BlockProduct(slots, node, epilogue)
    kind = Convolution if isinstance(node.op.product, ops.Conv2d) else MatrixProduct
    return kind(slots, node, node.op, epilogue)

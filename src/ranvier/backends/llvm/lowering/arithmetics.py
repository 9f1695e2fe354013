"""The arithmetics in which a product can be done, and the choice among them.

An arithmetic says how both operands are stored, which instruction multiplies them, and what
becomes of the sums. How the products are arranged is a separate choice: see `layers`.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.dots import CrossedDot, Dot
from ranvier.backends.llvm.codegen.quads import SEGMENT_BYTES
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.lowering.dynamic import is_difference_of_bytes
from ranvier.backends.llvm.lowering.followers import follower
from ranvier.backends.llvm.lowering.requantizing import find_requantization
from ranvier.backends.llvm.machine_ops import Rebias, Rescale
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array, DType, f16, f32, i8, i16, i32, i64, integer_range, is_float
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor

# A corner this wide settles it for nearly all weights that were never halves.
_SAMPLED_EXTENT = 16
# With less depth or fewer columns, finding and removing the surplus costs what crossing saves.
_LEAST_CROSSED_EXTENT = 64


class Form(NamedTuple):
    """An input is stored as `x + offset`, with `fill` in its border."""

    storage: DType
    offset: int = 0
    fill: float = 0


@dataclass(frozen=True, eq=False)
class Arithmetic:
    target: Target
    dot: Dot
    form: Form
    # The product, and then the nodes that its kernel does too.
    nodes: tuple[Node[Op], ...]
    # A row of bias by output channel, and any further rows that finish the sums.
    parameters: Array | None = field(repr=False)

    @property
    def rescale(self) -> Rescale | None:
        """What the kernel does to its sums after the bias."""
        return None

    @property
    def is_lifted(self) -> bool:
        """Whether the weights are stored higher than they are: see `families.surplus`."""
        return False

    def stored(self, weights: Tensor) -> Tensor:
        """The weights as the instruction takes them."""
        raise NotImplementedError

    def stored_narrow(self, weights: Tensor) -> Tensor:
        """The same in the fewest bytes that hold them exactly, for the kernel to widen."""
        return self.stored(weights)

    def crossed(self, weights: Tensor) -> Arithmetic:
        """With a `CrossedDot` for these (..., runs, run, columns), where that is exact and pays."""
        return self

    def has_room(self, input_gain: int, weight_gain: int, sum_gain: int) -> bool:
        """Whether a transform may make the operands and the sums this many times larger."""
        return False

    def column_order(self, columns: int, vectors: int) -> Array:
        """The column in each place of each panel."""
        width = vectors * self.target.lanes(self.dot.sums)
        return np.arange(columns + -columns % width).reshape(-1, width)


@dataclass(frozen=True, eq=False)
class Floats(Arithmetic):
    @classmethod
    def of(cls, target: Target, graph: Graph, product: Node[ops.Product]) -> Floats:
        sums = product.output.dtype
        nodes, bias = _with_bias(graph, product)
        parameters = bias[None] if bias is not None else None
        dot = Dot(sums, sums, sums, flushes=product.op.may_flush)
        return cls(target, dot, Form(sums), nodes, parameters)

    def stored(self, weights: Tensor) -> Tensor:
        return weights

    def stored_narrow(self, weights: Tensor) -> Tensor:
        if not weights.value.is_constant or weights.dtype != f32 or not self.target.converts_halves:
            return weights
        corner = weights
        for axis, extent in enumerate(concrete(weights.shape)):
            corner = corner.slice(axis, 0, min(extent, _SAMPLED_EXTENT))
        return weights.cast(f16) if _are_halves(corner) and _are_halves(weights) else weights

    def has_room(self, input_gain: int, weight_gain: int, sum_gain: int) -> bool:
        return self.dot.sums == f32


class Bounds(NamedTuple):
    """The least and greatest of each operand, less its zero point."""

    inputs: tuple[int, int]
    weights: tuple[int, int]
    # The largest magnitude of each channel's sum, if that is known.
    sums: Array | None


@dataclass(frozen=True, eq=False)
class Integers(Arithmetic):
    weight_zero_point: int
    bounds: Bounds
    # What a stored zero that is not 0 adds to each channel's sum, and the bias takes away.
    excess: Array | int
    # What is added to the weights, less their zero point, to make them fit the instruction.
    lift: int

    @classmethod
    def of(cls, target: Target, graph: Graph, product: Node[ops.Product]) -> Integers:
        op, sums, weights = product.op, product.output.dtype, _by_channel(product)
        bounds = _bounds(product, weights)
        dot, zero, lift = _choose_dot(target, product, bounds, has_bias=weights is not None)
        form = Form(dot.inputs, zero - op.input_zero_point, zero)
        nodes, bias = _with_bias(graph, product) if dot.sums == sums else ((product,), None)
        excess: Array | int = 0
        if zero and weights is not None:
            excess = (zero * weights.sum(1, dtype=i64)).astype(dot.sums)
            bias = np.asarray(-excess if bias is None else bias - excess)
        parameters = bias[None] if bias is not None else None
        if lift and weights is not None:
            zeros = np.zeros(len(weights), i32)
            parameters = np.vstack([zeros if bias is None else bias, zeros + lift])
        zero_point = op.weight_zero_point
        return cls(target, dot, form, nodes, parameters, zero_point, bounds, excess, lift)

    @property
    def is_lifted(self) -> bool:
        return self.lift != 0

    def stored(self, weights: Tensor) -> Tensor:
        return weights.apply(Rebias(self.dot.weights, self.lift - self.weight_zero_point))

    def stored_narrow(self, weights: Tensor) -> Tensor:
        data, (low, high) = weights.constant, integer_range(i8)
        if data is None or not data.size or self.lift:
            return self.stored(weights)
        least, most = (int(end) - self.weight_zero_point for end in (data.min(), data.max()))
        dtype = i8 if low <= least and most <= high else self.dot.weights
        return weights.apply(Rebias(dtype, -self.weight_zero_point))

    def crossed(self, weights: Tensor) -> Integers:
        adds_apart = self.dot == Dot(i16, i16, i32, group=2, temporaries=1)
        has_room = sum(max(map(abs, ends)) for ends in self.bounds[:2]) < 1 << 15
        is_plain = weights.is_constant and weights.rank == 3
        if not (self.target.tuning.crosses_products and adds_apart and has_room and is_plain):
            return self
        runs, run, columns = concrete(weights.shape)
        if run % 4 or min(runs * run, columns) < _LEAST_CROSSED_EXTENT:
            return self
        data = self.stored(weights).constant
        assert data is not None
        dot = CrossedDot(i16, i16, i32, group=4, temporaries=2, lanes=self.target.lanes(i32))
        rows = np.zeros((1, columns), i32) if self.parameters is None else self.parameters.copy()
        rows[0] -= dot.surplus_of_columns(data.reshape(-1, columns))
        return replace(self, dot=dot, parameters=rows)

    def in_16_bits(self) -> Integers | None:
        """The same product on operands that are stored less their zero points."""
        if self.dot.inputs.itemsize != 1:
            return self
        dot = next((dot for dot in self.target.matrix_dots if dot.inputs == i16), None)
        if dot is None:
            return None
        rows = self.parameters
        if rows is not None:
            rows = np.vstack([rows[0] + self.excess, rows[1 : len(rows) - self.is_lifted]])
        form = Form(i16, self.form.offset - int(self.form.fill))
        return replace(self, dot=dot, form=form, parameters=rows, excess=0, lift=0)

    def has_room(self, input_gain: int, weight_gain: int, sum_gain: int) -> bool:
        inputs, weights, sums = self.bounds
        # Bytes have no room, and wider products are too slow to be worth it.
        if sums is None or self.dot.inputs.itemsize != 2 or self.nodes[0].output.dtype != i32:
            return False
        largest = max(input_gain * max(map(abs, inputs)), weight_gain * max(map(abs, weights)))
        return largest < 1 << 15 and sum_gain * int(sums.max()) < 1 << 31


@dataclass(frozen=True, eq=False)
class RescaledIntegers(Integers):
    """The kernel requantizes its own sums, a pair of vectors at a time: see `families.rescale`."""

    plan: Rescale

    @classmethod
    def improve(cls, graph: Graph, plain: Integers) -> RescaledIntegers | None:
        sums, last, reach = plain.nodes[0].output, plain.nodes[-1].output, plain.bounds.sums
        is_paired = plain.dot.inputs != plain.dot.sums == sums.dtype
        if not is_paired or reach is None:
            return None
        bias = np.zeros(len(reach), i32) if plain.parameters is None else plain.parameters[0]
        real_bias = (bias + plain.excess).astype(i64)
        found = find_requantization(plain.target, graph, last, real_bias, reach)
        if found is None:
            return None
        nodes, plan, rows = found
        rows[0] -= plain.excess
        if plain.parameters is not None:
            rows = np.vstack([rows, plain.parameters[1:]])
        return cls(**vars(replace(plain, nodes=(*plain.nodes, *nodes), parameters=rows)), plan=plan)

    @property
    def rescale(self) -> Rescale:
        return self.plan

    def column_order(self, columns: int, vectors: int) -> Array:
        """Such that rescaled pairs come out in order."""
        order, lanes = super().column_order(columns, vectors), self.target.lanes(self.dot.sums)
        for first in range(0, (vectors - 1) * lanes, 2 * lanes):
            pairs = order[:, first : first + 2 * lanes]
            is_pair = pairs[:, lanes] < columns
            pairs[is_pair] = pairs[is_pair][:, self.target.pair_order(lanes)]
        return order


def choose_arithmetic(target: Target, graph: Graph, product: Node[ops.Product]) -> Arithmetic:
    if is_float(product.output.dtype):
        return Floats.of(target, graph, product)
    integers = Integers.of(target, graph, product)
    return RescaledIntegers.improve(graph, integers) or integers


def constant_channels(product: Node[Op]) -> int:
    """The output channels, if each has constant weights for the whole input; otherwise 0."""
    op, weights = product.op, product.inputs[1]
    is_grouped = isinstance(op, ops.Conv2d) and op.groups > 1
    is_stack = isinstance(op, ops.MatMul) and any(extent != 1 for extent in weights.shape[:-2])
    if not weights.is_constant or weights.type.size == 0 or is_grouped or is_stack:
        return 0
    channels = product.output.shape[-1]
    assert isinstance(channels, int)
    return channels


def _are_halves(weights: Tensor) -> bool:
    data = weights.constant
    with np.errstate(over="ignore"):
        return data is not None and np.array_equal(data.astype(f16), data)


def _by_channel(product: Node[ops.Product]) -> Array | None:
    """Constant integer weights, less their zero point, as a row per output channel."""
    channels, weights = constant_channels(product), product.inputs[1].constant
    if not channels or weights is None:
        return None
    is_by_row = isinstance(product.op, ops.Conv2d)
    rows = weights.reshape(channels, -1) if is_by_row else weights.reshape(-1, channels).T
    return np.asarray(rows.astype(f"i{min(2 * rows.itemsize, 8)}") - product.op.weight_zero_point)


def _bounds(product: Node[ops.Product], weights: Array | None) -> Bounds:
    op, x = product.op, product.inputs[0]
    low, high = _input_range(x, op.input_zero_point)
    if weights is None:
        least, most = (end - op.weight_zero_point for end in integer_range(product.inputs[1].dtype))
        return Bounds((low, high), (least, most), None)
    is_narrow = x.dtype.itemsize <= 2 and weights.dtype.itemsize <= 4
    sums = np.abs(weights).sum(1, dtype=i64) * max(-low, high) if is_narrow else None
    return Bounds((low, high), (int(weights.min()), int(weights.max())), sums)


def _input_range(x: Value, zero_point: int) -> tuple[int, int]:
    """Bounds on `x - zero_point`, which take in the zero that pads it."""
    low, high = integer_range(x.dtype)
    if is_difference_of_bytes(x):
        low, high = -255, 255
    cast = x.produced_by(ops.Cast)
    clamp = cast.inputs[0].produced_by(ops.Clamp) if cast else None
    # A NaN passes the clamp and becomes 0.
    if clamp and clamp.output.dtype == f32 and low <= clamp.op.low <= 0 <= clamp.op.high <= high:
        low, high = map(int, np.array([clamp.op.low, clamp.op.high], f32))
    return min(low - zero_point, 0), max(high - zero_point, 0)


def _choose_dot(
    target: Target, product: Node[ops.Product], bounds: Bounds, *, has_bias: bool
) -> tuple[Dot, int, int]:
    """The fastest of the target's dots that holds both operands, and what is added to each."""
    sums, (least, most) = product.output.dtype, bounds.inputs
    is_depthwise = isinstance(product.op, ops.DepthwiseConv2d)
    dots = _depthwise_dots(target, product.inputs[1]) if is_depthwise else target.matrix_dots
    sums_fit = sums == i32 or (bounds.sums is not None and bounds.sums.max() < 1 << 31)
    for dot in dots if sums_fit else ():
        low, high = integer_range(dot.inputs)
        # Where zero cannot be stored as 0, the bias makes up for it.
        zero = 0 if low <= least and most <= high else low - least
        holds_inputs = most + zero <= high and (zero == 0 or has_bias)
        low, high = dot.weight_range or integer_range(dot.weights)
        lift = max(low - bounds.weights[0], min(high - bounds.weights[1], 0))
        may_lift = has_bias and dot.weights == i8 and target.shuffles_freely and not is_depthwise
        holds_lift = lift == 0 or (may_lift and low <= lift <= high)
        if holds_inputs and holds_lift and bounds.weights[1] + lift <= high:
            return dot, zero, lift
    return Dot(sums, sums, sums), 0, 0


def _depthwise_dots(target: Target, weights: Value) -> tuple[Dot, ...]:
    """Four taps to a group pay where they are a column, which neighbouring pixels share."""
    height, width, channels, _ = concrete(weights.shape)
    has_columns = height == 3 and width <= 3 and channels >= SEGMENT_BYTES
    return tuple(dot for dot in target.depthwise_dots if dot.group < 4 or has_columns)


def _with_bias(graph: Graph, product: Node[Op]) -> tuple[tuple[Node[Op], ...], Array | None]:
    """The product and the node that adds a constant to each channel, if any; and the constants."""
    channels = constant_channels(product)
    found = follower(graph, product.output, channels) if channels else None
    if found and found[0].op == ops.Binary("add") and found[1]:
        node, (bias,) = found
        return (product, node), bias
    return (product,), None

"""A value together with its builder, so that lowerings and rewrites read like NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Expr, Shape
from ranvier.graph.errors import ShapeError
from ranvier.graph.ir import Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array, DType, Quantization, TensorType, i32, is_integer
from ranvier.ops.elementwise import BinaryFunction, Relation, UnaryFunction
from ranvier.ops.movement import PadMode
from ranvier.ops.reduction import Combiner

Operand: TypeAlias = "Tensor | Array | Expr | float"


@dataclass(frozen=True, eq=False)
class Tensor:
    """Numbers and arrays beside a tensor take its element type. Axes may be negative.

    Moving elements keeps the quantization; arithmetic works on the stored numbers and drops it.
    """

    builder: Builder
    value: Value
    quantization: Quantization | None = None

    # Makes NumPy defer to our reflected operators.
    __array_ufunc__ = None

    @property
    def type(self) -> TensorType:
        return self.builder.resolve(self.value.type)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.value.type.rank

    @property
    def is_constant(self) -> bool:
        return self.value.is_constant

    @property
    def constant(self) -> Array | None:
        return self.value.constant

    def quantized_as(self, quantization: Quantization | None) -> Tensor:
        return Tensor(self.builder, self.value, quantization)

    def axis(self, axis: int) -> int:
        """The axis counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise ShapeError(f"an operand of type {self.type} has no axis {axis}")
        return int(axis) % self.rank

    def like(self, data: Operand, dtype: DType | None = None) -> Tensor:
        """A number, an array or a dimension as a tensor of this graph, by default of this type."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(data, Tensor):
            return data
        if isinstance(data, Expr):
            return Tensor(self.builder, self.builder.sizes([data], shape=())).cast(dtype)
        array = np.asarray(data)
        if is_integer(array.dtype) and is_integer(dtype) and (array.astype(dtype) != array).any():
            raise ShapeError(f"{data} does not fit {dtype}")
        with np.errstate(all="ignore"):
            return Tensor(self.builder, self.builder.constant(array.astype(dtype, copy=False)))

    def apply(self, op: Op, *others: Operand) -> Tensor:
        """The operator's result, with this tensor as its first operand."""
        (result,) = self.apply_many(op, *others)
        return result

    def apply_many(self, op: Op, *others: Operand) -> tuple[Tensor, ...]:
        results = self.builder.add_many(op, self.value, *(self.like(o).value for o in others))
        return tuple(Tensor(self.builder, value) for value in results)

    def unary(self, function: UnaryFunction) -> Tensor:
        return self.apply(ops.Unary(function))

    def binary(self, function: BinaryFunction, other: Operand) -> Tensor:
        return self.apply(ops.Binary(function), other)

    def compare(self, relation: Relation, other: Operand) -> Tensor:
        return self.apply(ops.Compare(relation), other)

    def where(self, condition: Tensor, otherwise: Operand) -> Tensor:
        """This tensor where the condition holds, and `otherwise` elsewhere."""
        return condition.apply(ops.Select(), self, self.like(otherwise))

    def cast(self, dtype: DType) -> Tensor:
        return self.quantized_as(None) if dtype == self.dtype else self.apply(ops.Cast(dtype))

    def clamp(self, low: float = -np.inf, high: float = np.inf) -> Tensor:
        return self._moved(ops.Clamp(low, high))

    def __add__(self, other: Operand) -> Tensor:
        return self.binary("add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.binary("sub", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self.binary("mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.binary("div", other)

    def __and__(self, other: Operand) -> Tensor:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Tensor:
        return self.binary("or", other)

    def __lshift__(self, other: Operand) -> Tensor:
        return self.binary("shift_left", other)

    def __rshift__(self, other: Operand) -> Tensor:
        return self.binary("shift_right", other)

    def __radd__(self, other: float) -> Tensor:
        return self + other

    def __rmul__(self, other: float) -> Tensor:
        return self * other

    def __rsub__(self, other: float) -> Tensor:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Tensor:
        return self.like(other) / self

    def __neg__(self) -> Tensor:
        return self.unary("neg")

    def __invert__(self) -> Tensor:
        return self.unary("not")

    def reduce(self, combine: Combiner, axes: Sequence[int], keep: bool = True) -> Tensor:
        reduced = tuple(sorted({self.axis(axis) for axis in axes}))
        result = self.apply(ops.Reduce(combine, reduced)) if reduced else self.quantized_as(None)
        return result if keep else result.squeeze(*reduced)

    def reshape(self, *shape: Dim) -> Tensor:
        """One extent may be -1."""
        shape = tuple(dim if isinstance(dim, Expr) else int(dim) for dim in shape)
        if shape.count(-1) == 1:
            rest = dims.product(dim for dim in shape if dim != -1)
            free = dims.floor_divide(self.type.size, rest)
            shape = tuple(free if dim == -1 else dim for dim in shape)
        return self if shape == self.shape else self._moved(ops.Reshape(shape))

    def squeeze(self, *axes: int) -> Tensor:
        dropped = {self.axis(axis) for axis in axes}
        for axis in dropped:
            because = "only an extent of 1 can be removed"
            self.builder.facts.equal(self.shape[axis], 1, because=because)
        return self.reshape(*(dim for axis, dim in enumerate(self.shape) if axis not in dropped))

    def unsqueeze(self, axis: int) -> Tensor:
        if not -self.rank - 1 <= axis <= self.rank:
            raise ShapeError(f"cannot add axis {axis} to {self.type}")
        axis %= self.rank + 1
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def transpose(self, *permutation: int) -> Tensor:
        order = tuple(map(self.axis, permutation))
        return self if order == tuple(range(self.rank)) else self._moved(ops.Transpose(order))

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(*order)

    def broadcast_to(self, *shape: Dim) -> Tensor:
        return self if shape == self.shape else self._moved(ops.BroadcastTo(shape))

    def slice(self, axis: int, start: Dim, size: Dim, step: int = 1) -> Tensor:
        axis = self.axis(axis)
        if (start, size, step) == (0, self.shape[axis], 1):
            return self
        starts = tuple(start if i == axis else 0 for i in range(self.rank))
        steps = tuple(step if i == axis else 1 for i in range(self.rank))
        return self._moved(ops.Slice(starts, self.type.with_extent(axis, size).shape, steps))

    def flip(self, axis: int) -> Tensor:
        extent = self.shape[self.axis(axis)]
        return self.slice(axis, extent - 1, extent, -1)

    def pad(
        self, widths: Sequence[tuple[Dim, Dim]], fill: Operand = 0, mode: PadMode = "constant"
    ) -> Tensor:
        if len(widths) == self.rank and all(pair == (0, 0) for pair in widths):
            return self
        return self._moved(ops.Pad(tuple(widths), mode), fill)

    def concat(self, others: Sequence[Tensor], axis: int) -> Tensor:
        return self._moved(ops.Concat(self.axis(axis)), *others)

    def gather(self, indices: Tensor | Array, axis: int, batch_dims: int = 0) -> Tensor:
        return self._moved(ops.Gather(self.axis(axis), batch_dims), self.like(indices, i32))

    def iota(self, size: Dim, dtype: DType = i32) -> Tensor:
        """0 to `size - 1`, in this tensor's graph."""
        return Tensor(self.builder, self.builder.add(ops.Iota(size, dtype)))

    def _moved(self, op: Op, *others: Operand) -> Tensor:
        return self.apply(op, *others).quantized_as(self.quantization)

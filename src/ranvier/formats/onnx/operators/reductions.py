"""Operators that combine or rank elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.operator import OnnxOperator, lowers_arithmetic
from ranvier.formats.recipes import elementary, indexing, reduction, wide_integers
from ranvier.formats.recipes.elementary import widened
from ranvier.graph import dims
from ranvier.graph.types import f64, i64, is_float, u64
from ranvier.ops.tensor import Tensor

Axes = Sequence[int]


def _length(x: Tensor, axes: Axes) -> Tensor:
    if is_float(x.dtype):
        return (x * x).reduce("add", axes).unary("sqrt")
    return wide_integers.length(x, axes)


def _log_sum(x: Tensor, axes: Axes) -> Tensor:
    if is_float(x.dtype):
        return x.reduce("add", axes).unary("log")
    # The wrapped sum is exact where it fits, even if large terms cancel.
    estimate, wrapped = x.cast(f64).reduce("add", axes), x.cast(i64).reduce("add", axes)
    fits = estimate.unary("abs").compare("<", 2.0**62)
    return wrapped.cast(f64).where(fits, estimate).unary("log")


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    largest = x.reduce("max", axes)
    if is_float(x.dtype):
        shift = largest.where(elementary.is_finite(largest), 0)
        return (x - shift).unary("exp").reduce("add", axes).unary("log") + shift
    gaps = (largest.cast(u64) - x.cast(u64)).cast(f64)
    excess = (-gaps).unary("exp").reduce("add", axes).unary("log").clamp(0)
    floor = largest + excess.cast(x.dtype)
    # Truncating takes a negative result up.
    rounds_up = floor.compare("<", 0) & excess.compare(">", 0)
    return floor + rounds_up.cast(x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda x, axes: x.unary("abs").reduce("add", axes),
    "ReduceL2": _length,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMean": reduction.plain_mean,
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceProd": lambda x, axes: x.reduce("mul", axes),
    "ReduceSum": lambda x, axes: x.reduce("add", axes),
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("add", axes),
}


@lowers_arithmetic(*_REDUCTIONS)
def reduce(op: OnnxOperator) -> Tensor:
    x, axes = op[0], op.axes(1)
    if not op.flag("noop_with_empty_axes") and not axes:
        axes = list(range(x.rank))
    result = _REDUCTIONS[op.name](widened(x), axes).cast(x.dtype)
    return result if op.flag("keepdims", True) else result.squeeze(*axes)


@lowers_arithmetic("ArgMax", "ArgMin")
def find_extreme(op: OnnxOperator) -> Tensor:
    x, axis = op[0], op[0].axis(op.integer("axis", 0))
    search = ops.ArgReduce("max" if op.name == "ArgMax" else "min", axis)
    if op.flag("select_last_index"):
        found = x.like(x.shape[axis] - 1, i64) - x.flip(axis).apply(search).cast(i64)
    else:
        found = x.apply(search).cast(i64)
    return found if op.flag("keepdims", True) else found.squeeze(axis)


@lowers_arithmetic("TopK", no_effect=["sorted"])
def top(op: OnnxOperator) -> list[Tensor]:
    axis, k = op.integer("axis", -1), sizes.read_one(op.listed("k", 1) or op[1])
    rows = op[0].move_axis(axis, -1)
    if op.flag("largest", True):
        values, order = rows.apply_many(ops.TopK(k))
    else:
        order = indexing.ascending_order(rows, k)
        values = rows.gather(order, -1, rows.rank - 1)
    return [values.move_axis(-1, axis), order.cast(i64).move_axis(-1, axis)]


@lowers_arithmetic("CumSum", "CumProd")
def accumulate(op: OnnxOperator) -> Tensor:
    axis = op.static_integer(1, "the axis")
    options = {name: op.flag(name) for name in ("exclusive", "reverse")}
    return reduction.accumulate("add" if op.name == "CumSum" else "mul", op[0], axis, **options)


def _hardmax(x: Tensor) -> Tensor:
    best = x.apply(ops.ArgReduce("max", x.rank - 1))
    return best.compare("==", indexing.positions(x, -1)).cast(x.dtype)


_ON_ROWS: dict[str, Callable[[Tensor], Tensor]] = {
    "Hardmax": _hardmax,
    "LogSoftmax": elementary.log_softmax,
    "Softmax": lambda x: x.apply(ops.Softmax()),
}


@lowers_arithmetic(*_ON_ROWS)
def on_rows(op: OnnxOperator) -> Tensor:
    x, function = op[0], _ON_ROWS[op.name]
    if op.opset >= 13:
        axis = op.integer("axis", -1)
        return function(x.move_axis(axis, -1)).move_axis(-1, axis)
    return function(merge_from(x, op.integer("axis", 1))).reshape(*x.shape)


def merge_from(x: Tensor, axis: int) -> Tensor:
    """The tensor with this axis and all later ones as one."""
    axis = x.axis(axis)
    return x.reshape(*x.shape[:axis], dims.product(x.shape[axis:]))


def norm(x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The p-norm, where `total` does the summing."""
    if p == 2:
        return total(x * x).unary("sqrt")
    if p == 1:
        return total(x.unary("abs"))
    return total(x.unary("abs").binary("pow", p)).binary("pow", 1 / p if p else math.inf)

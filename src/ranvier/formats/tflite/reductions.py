"""Operators that combine or rank elements along axes."""

from __future__ import annotations

from typing import Literal

import numpy as np

from ranvier import ops
from ranvier.formats.recipes import indexing, reduction
from ranvier.formats.tflite.operator import NUMBERS, TfliteOperator, builtin
from ranvier.graph.types import f32, f64, i32, is_float
from ranvier.ops.reduction import Combiner, identity
from ranvier.ops.tensor import Tensor

_ARITHMETIC = {"MEAN": reduction.mean, "SUM": reduction.total, "REDUCE_PROD": reduction.product}
_EXTREMES: dict[str, Literal["max", "min"]] = {
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
    "ARG_MAX": "max",
    "ARG_MIN": "min",
}
_SEGMENTS: dict[str, Combiner] = {
    "UNSORTED_SEGMENT_SUM": "add",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
}


def _axes(op: TfliteOperator) -> list[int]:
    """A scalar has nothing to reduce, whichever axes are named."""
    if op.input(0).rank:
        return op.static_integers(1, "the axes")
    op.no_effect(1)
    return []


@builtin(*_ARITHMETIC, options="Reducer", types=NUMBERS)
def arithmetic_reduction(op: TfliteOperator) -> Tensor:
    return _ARITHMETIC[op.name](op.input(0), _axes(op), op.options.keep_dims, op.output)


@builtin("REDUCE_MAX", "REDUCE_MIN", options="Reducer", types=NUMBERS)
@builtin("REDUCE_ANY", "REDUCE_ALL", options="Reducer", types="bool")
def extreme(op: TfliteOperator) -> Tensor:
    return op.input(0).reduce(_EXTREMES[op.name], _axes(op), op.options.keep_dims)


@builtin("ARG_MAX", options="ArgMax", types=f"{NUMBERS}, bool", no_effect=["output_type"])
@builtin("ARG_MIN", options="ArgMin", types=f"{NUMBERS}, bool", no_effect=["output_type"])
def position_of_extreme(op: TfliteOperator) -> Tensor:
    axis = op.static_integer(1, "the axis")
    return reduction.arg_extreme(_EXTREMES[op.name], op.input(0), axis, op.output.dtype)


@builtin("CUMSUM", options="Cumsum", types="float32, int32, int64")
def cumulative_sum(op: TfliteOperator) -> Tensor:
    x, axis, options = op.input(0), op.static_integer(1, "the axis"), op.options
    return reduction.accumulate(
        "add", x, axis, exclusive=options.exclusive, reverse=options.reverse
    )


@builtin("TOPK_V2", types=NUMBERS)
def top_k(op: TfliteOperator) -> list[Tensor]:
    values, positions = op.input(0).apply_many(ops.TopK(*op.sizes(1, count=1, low=0)))
    return [values, positions.cast(op.result(1).dtype)]


@builtin("UNIQUE", options="Unique", types=NUMBERS, no_effect=["idx_out_type"])
def unique(op: TfliteOperator) -> list[Tensor]:
    op.input(0).type.expect_rank(1)
    found = indexing.unique(op.input(0))
    return [found.values, found.inverse.cast(op.result(1).dtype)]


@builtin("BUCKETIZE", options="Bucketize", types="float32, float64, int32, int64")
def bucketize(op: TfliteOperator) -> Tensor:
    """How many of the boundaries each element has reached."""
    x = op.input(0).cast(f64 if op.input(0).dtype == f64 else f32).unsqueeze(-1)
    is_reached = ~x.compare("<", np.array(op.options.boundaries))
    return is_reached.cast(i32).reduce("add", [-1], keep=False)


@builtin("SEGMENT_SUM", types="float32, int32")
def segment_sum(op: TfliteOperator) -> Tensor:
    segments = op.input(1)
    highest = segments.reduce("max", [0]).clamp(low=-1)
    (count,) = segments.builder.read_sizes((highest.reshape(1) + 1).value, low=0)
    return indexing.segment_reduce(op.input(0), segments, count, "add", 0)


@builtin(*_SEGMENTS, types="float32, int32")
def unsorted_segments(op: TfliteOperator) -> Tensor:
    x, combine, (count,) = op.input(0), _SEGMENTS[op.name], op.sizes(2, count=1, low=0)
    initial = identity(combine, x.dtype)
    if is_float(x.dtype):
        # An empty segment gives the largest finite number, not infinity.
        initial = float(np.nan_to_num(f32.type(initial)))
    return indexing.segment_reduce(x, op.input(1), count, combine, initial)

"""Reductions, ranking and normalization."""

from __future__ import annotations

from typing import Literal

from ranvier import ops
from ranvier.formats.nnapi.codes import OperationType as Op
from ranvier.formats.nnapi.elementwise import from_zero_to_one
from ranvier.formats.nnapi.operator import NnapiOperator, operation
from ranvier.formats.nnapi.signature import (
    BOOLEANS,
    FLAG,
    FLOATS,
    IMAGE,
    INT,
    INTS,
    NUMBERS,
    REAL,
    REALS,
    SAME,
    UP_TO_4D,
    Types,
    trailing,
)
from ranvier.formats.recipes import normalization, reduction, softmax
from ranvier.ops.reduction import Combiner
from ranvier.ops.tensor import Tensor

_AXIS = {"axis": INT}
_RESPONSE = ("bias", "alpha", "beta")


def _reduce(code: Op, types: Types, combine: Combiner) -> None:
    @operation(code, types, {"input": UP_TO_4D, "axes": INTS, "keep_dims": FLAG})
    def lower(op: NnapiOperator) -> Tensor:
        x = op.tensor("input")
        result = x.reduce(combine, op.integers("axes"), op.flag("keep_dims"))
        return result.quantized_as(x.quantization)


_reduce(Op.REDUCE_ALL, BOOLEANS, "min")
_reduce(Op.REDUCE_ANY, BOOLEANS, "max")
_reduce(Op.REDUCE_MAX, REALS, "max")
_reduce(Op.REDUCE_MIN, REALS, "min")
_reduce(Op.REDUCE_PROD, FLOATS, "mul")
_reduce(Op.REDUCE_SUM, FLOATS, "add")


@operation(Op.MEAN, REALS, {"input": UP_TO_4D, "axes": INTS, "keep_dims": INT})
def mean(op: NnapiOperator) -> Tensor:
    keep = op.integer("keep_dims") > 0
    return reduction.mean(op.tensor("input"), op.integers("axes"), keep, op.output)


def _arg_extreme(code: Op, combine: Literal["max", "min"]) -> None:
    @operation(code, NUMBERS, {"input": SAME} | _AXIS, {"indices": INTS})
    def lower(op: NnapiOperator) -> Tensor:
        return reduction.arg_extreme(combine, op.tensor("input"), op.integer("axis"))


_arg_extreme(Op.ARGMAX, "max")
_arg_extreme(Op.ARGMIN, "min")


@operation(Op.TOPK_V2, NUMBERS, {"input": SAME, "k": INT}, {"values": SAME, "indices": INTS})
def top_k(op: NnapiOperator) -> tuple[Tensor, Tensor]:
    """Of equal elements, NNAPI puts the later first."""
    x = op.tensor("input")
    values, from_the_end = x.flip(-1).apply_many(ops.TopK(op.positive("k")))
    return values.quantized_as(x.quantization), -from_the_end + (x.shape[-1] - 1)


def _beta(op: NnapiOperator) -> float:
    beta = op.real("beta")
    op.require(beta > 0, because=f"beta must be positive, but is {beta:g}")
    return beta


@operation(Op.SOFTMAX, REALS, trailing({"input": UP_TO_4D, "beta": REAL}, _AXIS))
def softmax_along_axis(op: NnapiOperator) -> Tensor:
    x = op.tensor("input")
    return softmax.softmax(x, from_zero_to_one(x), _beta(op), op.integer("axis", default=-1))


@operation(Op.LOG_SOFTMAX, FLOATS, {"input": SAME, "beta": REAL} | _AXIS)
def log_softmax(op: NnapiOperator) -> Tensor:
    return softmax.log_softmax(op.tensor("input"), op.output, _beta(op), op.integer("axis"))


@operation(Op.L2_NORMALIZATION, REALS, trailing({"input": UP_TO_4D}, _AXIS))
def l2_normalization(op: NnapiOperator) -> Tensor:
    return normalization.l2_normalize(op.tensor("input"), op.integer("axis", default=-1))


@operation(
    Op.LOCAL_RESPONSE_NORMALIZATION,
    FLOATS,
    trailing({"input": UP_TO_4D, "radius": INT} | dict.fromkeys(_RESPONSE, REAL), _AXIS),
)
def local_response_normalization(op: NnapiOperator) -> Tensor:
    x, axis, radius = op.tensor("input"), op.integer("axis", default=-1), op.integer("radius")
    response = {name: op.real(name) for name in _RESPONSE}
    return normalization.local_response_normalize(x, axis, radius=radius, **response)


@operation(
    Op.INSTANCE_NORMALIZATION,
    FLOATS,
    {"input": IMAGE, "gamma": REAL, "beta": REAL, "epsilon": REAL, "nchw": FLAG},
)
def instance_normalization(op: NnapiOperator) -> Tensor:
    x = op.image()
    batch, height, width, channels = x.shape
    planes = x.reshape(batch, height * width, channels).transpose(0, 2, 1)
    normal = planes.apply(ops.Normalize(op.real("epsilon"))).transpose(0, 2, 1).reshape(*x.shape)
    return op.in_layout(normal * op.tensor("gamma") + op.tensor("beta"))

"""Reductions, ranking and normalization."""

from __future__ import annotations

from typing import Literal

from ranvier import ops
from ranvier.formats.nnapi.call import Call
from ranvier.formats.nnapi.codes import OperationType as Op
from ranvier.formats.nnapi.elementwise import from_zero_to_one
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
    operation,
    trailing,
)
from ranvier.formats.recipes import normalization, reduction, softmax
from ranvier.ops.reduction import Combiner
from ranvier.ops.tensor import Tensor

_AXIS = {"axis": INT}
_RESPONSE = ("bias", "alpha", "beta")


def _reduce(code: Op, types: Types, combine: Combiner) -> None:
    @operation(code, types, {"input": UP_TO_4D, "axes": INTS, "keep_dims": FLAG})
    def lower(call: Call) -> Tensor:
        x = call.tensor("input")
        result = x.reduce(combine, call.integers("axes"), call.flag("keep_dims"))
        return result.quantized_as(x.quantization)


_reduce(Op.REDUCE_ALL, BOOLEANS, "min")
_reduce(Op.REDUCE_ANY, BOOLEANS, "max")
_reduce(Op.REDUCE_MAX, REALS, "max")
_reduce(Op.REDUCE_MIN, REALS, "min")
_reduce(Op.REDUCE_PROD, FLOATS, "mul")
_reduce(Op.REDUCE_SUM, FLOATS, "add")


@operation(Op.MEAN, REALS, {"input": UP_TO_4D, "axes": INTS, "keep_dims": INT})
def mean(call: Call) -> Tensor:
    keep = call.integer("keep_dims") > 0
    return reduction.mean(call.tensor("input"), call.integers("axes"), keep, call.output)


def _arg_extreme(code: Op, combine: Literal["max", "min"]) -> None:
    @operation(code, NUMBERS, {"input": SAME} | _AXIS, {"indices": INTS})
    def lower(call: Call) -> Tensor:
        return reduction.arg_extreme(combine, call.tensor("input"), call.integer("axis"))


_arg_extreme(Op.ARGMAX, "max")
_arg_extreme(Op.ARGMIN, "min")


@operation(Op.TOPK_V2, NUMBERS, {"input": SAME, "k": INT}, {"values": SAME, "indices": INTS})
def top_k(call: Call) -> tuple[Tensor, Tensor]:
    """Of equal elements, NNAPI puts the later first."""
    x = call.tensor("input")
    values, from_the_end = x.flip(-1).apply_many(ops.TopK(call.positive("k")))
    return values.quantized_as(x.quantization), -from_the_end + (x.shape[-1] - 1)


def _beta(call: Call) -> float:
    beta = call.real("beta")
    call.require(beta > 0, f"beta must be positive, but is {beta:g}")
    return beta


@operation(Op.SOFTMAX, REALS, trailing({"input": UP_TO_4D, "beta": REAL}, _AXIS))
def softmax_along_axis(call: Call) -> Tensor:
    x = call.tensor("input")
    return softmax.softmax(x, from_zero_to_one(x), _beta(call), call.integer("axis", default=-1))


@operation(Op.LOG_SOFTMAX, FLOATS, {"input": SAME, "beta": REAL} | _AXIS)
def log_softmax(call: Call) -> Tensor:
    return softmax.log_softmax(call.tensor("input"), call.output, _beta(call), call.integer("axis"))


@operation(Op.L2_NORMALIZATION, REALS, trailing({"input": UP_TO_4D}, _AXIS))
def l2_normalization(call: Call) -> Tensor:
    return normalization.l2_normalize(call.tensor("input"), call.integer("axis", default=-1))


@operation(
    Op.LOCAL_RESPONSE_NORMALIZATION,
    FLOATS,
    trailing({"input": UP_TO_4D, "radius": INT} | dict.fromkeys(_RESPONSE, REAL), _AXIS),
)
def local_response_normalization(call: Call) -> Tensor:
    x, axis, radius = call.tensor("input"), call.integer("axis", default=-1), call.integer("radius")
    response = {name: call.real(name) for name in _RESPONSE}
    return normalization.local_response_normalize(x, axis, radius=radius, **response)


@operation(
    Op.INSTANCE_NORMALIZATION,
    FLOATS,
    {"input": IMAGE, "gamma": REAL, "beta": REAL, "epsilon": REAL, "nchw": FLAG},
)
def instance_normalization(call: Call) -> Tensor:
    x = call.image()
    batch, height, width, channels = x.shape
    planes = x.reshape(batch, height * width, channels).transpose(0, 2, 1)
    normal = planes.apply(ops.Normalize(call.real("epsilon"))).transpose(0, 2, 1).reshape(*x.shape)
    return call.in_layout(normal * call.tensor("gamma") + call.tensor("beta"))

"""Arithmetic, activations, comparison and conversion."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ranvier.formats.nnapi.codes import OperandType
from ranvier.formats.nnapi.codes import OperationType as Op
from ranvier.formats.nnapi.operator import NnapiOperator, operation
from ranvier.formats.nnapi.signature import (
    BOOLEANS,
    FLOATS,
    INT,
    INTEGERS,
    MASK,
    NUMBERS,
    PER_CHANNEL,
    QUANTIZED,
    REAL,
    REALS,
    SAME,
    UP_TO_4D,
    Kind,
    Types,
    one_of,
)
from ranvier.formats.recipes import activations, arithmetic, elementary, quantization
from ranvier.formats.recipes.quantization import (
    RELU,
    RELU1,
    RELU6,
    UNBOUNDED,
    Bounds,
    Encoding,
    activate,
    dequantize,
    is_quantized,
)
from ranvier.graph.types import Quantization, i32, integer_range, u8
from ranvier.ops.elementwise import Relation
from ranvier.ops.tensor import Tensor

_Fused = Callable[[Tensor, Tensor, Encoding, Bounds], Tensor]
_PAIR = {"a": SAME, "b": SAME}
_CASTABLE: Types = (*FLOATS, *INTEGERS, OperandType.TENSOR_QUANT8_ASYMM)
_COPYABLE: Types = (
    OperandType.TENSOR_BOOL8,
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED,
    OperandType.TENSOR_QUANT8_SYMM,
    OperandType.TENSOR_QUANT16_ASYMM,
    OperandType.TENSOR_QUANT16_SYMM,
)


def _fused(code: Op, types: Types, function: _Fused) -> None:
    @operation(code, types, {"a": UP_TO_4D, "b": UP_TO_4D, "activation": INT})
    def lower(op: NnapiOperator) -> Tensor:
        a, b, activation = op.tensor("a"), op.tensor("b"), op.activation
        op.require(
            a.dtype != i32 or activation == UNBOUNDED, because="int32 takes no fused activation"
        )
        return function(a, b, op.output, activation)


def _divide(a: Tensor, b: Tensor, output: Encoding, activation: Bounds) -> Tensor:
    if a.dtype == i32:
        return a.binary("floor_div", b)
    return arithmetic.divide(a, b, output, activation)


_fused(Op.ADD, NUMBERS, arithmetic.add)
_fused(Op.SUB, NUMBERS, arithmetic.subtract)
_fused(Op.MUL, NUMBERS, arithmetic.multiply)
_fused(Op.DIV, FLOATS + INTEGERS, _divide)


def _binary(code: Op, types: Types, function: Callable[[Tensor, Tensor, Encoding], Tensor]) -> None:
    @operation(code, types, _PAIR)
    def lower(op: NnapiOperator) -> Tensor:
        return function(op.tensor("a"), op.tensor("b"), op.output)


_binary(Op.MAXIMUM, NUMBERS, partial(arithmetic.extreme, "max"))
_binary(Op.MINIMUM, NUMBERS, partial(arithmetic.extreme, "min"))
_binary(Op.PRELU, REALS, arithmetic.prelu)
_binary(Op.POW, FLOATS, lambda base, exponent, _: base.binary("pow", exponent))
_binary(Op.LOGICAL_AND, BOOLEANS, lambda a, b, _: a & b)
_binary(Op.LOGICAL_OR, BOOLEANS, lambda a, b, _: a | b)


def _comparison(code: Op, relation: Relation) -> None:
    @operation(code, BOOLEANS + NUMBERS, _PAIR, {"output": MASK})
    def lower(op: NnapiOperator) -> Tensor:
        a, b = (dequantize(x) if is_quantized(x) else x for x in map(op.tensor, _PAIR))
        return a.compare(relation, b)


_comparison(Op.EQUAL, "==")
_comparison(Op.NOT_EQUAL, "!=")
_comparison(Op.LESS, "<")
_comparison(Op.LESS_EQUAL, "<=")
_comparison(Op.GREATER, ">")
_comparison(Op.GREATER_EQUAL, ">=")


def _unary(code: Op, types: Types, function: Callable[[Tensor], Tensor], kind: Kind = SAME) -> None:
    @operation(code, types, {"input": kind})
    def lower(op: NnapiOperator) -> Tensor:
        return function(op.tensor("input"))


def from_zero_to_one(x: Tensor) -> Encoding:
    """How a probability is stored in the type of `x`."""
    if not is_quantized(x):
        return Encoding(x.dtype)
    return Encoding(x.dtype, Quantization.per_tensor(1 / 256, integer_range(x.dtype)[0]))


def _tanh(x: Tensor) -> Tensor:
    unit = Quantization.per_tensor(1 / 128, 128 if x.dtype == u8 else 0)
    return activations.tanh(x, Encoding(x.dtype, unit if is_quantized(x) else None))


_unary(Op.ABS, FLOATS + INTEGERS, lambda x: x.unary("abs"))
_unary(Op.NEG, FLOATS + INTEGERS, lambda x: -x)
_unary(Op.EXP, FLOATS, lambda x: x.unary("exp"))
_unary(Op.LOG, FLOATS, lambda x: x.unary("log"))
_unary(Op.SIN, FLOATS, lambda x: x.unary("sin"))
_unary(Op.SQRT, FLOATS, lambda x: x.unary("sqrt"))
_unary(Op.RSQRT, FLOATS, elementary.rsqrt)
_unary(Op.FLOOR, FLOATS, lambda x: x.unary("floor"), UP_TO_4D)
_unary(Op.LOGICAL_NOT, BOOLEANS, lambda x: ~x)
_unary(Op.RELU, REALS, lambda x: activate(x, RELU), UP_TO_4D)
_unary(Op.RELU1, REALS, lambda x: activate(x, RELU1), UP_TO_4D)
_unary(Op.RELU6, REALS, lambda x: activate(x, RELU6), UP_TO_4D)
_unary(Op.LOGISTIC, REALS, lambda x: activations.logistic(x, from_zero_to_one(x)), UP_TO_4D)
_unary(Op.TANH, REALS, _tanh, UP_TO_4D)


@operation(Op.HARD_SWISH, REALS, {"input": SAME})
def hard_swish(op: NnapiOperator) -> Tensor:
    return activations.hard_swish(op.tensor("input"), op.output)


@operation(Op.ELU, FLOATS, {"input": SAME, "alpha": REAL})
def elu(op: NnapiOperator) -> Tensor:
    return elementary.elu(op.tensor("input"), op.real("alpha"))


@operation(Op.SELECT, NUMBERS, {"condition": MASK, **_PAIR})
def select(op: NnapiOperator) -> Tensor:
    condition, sides = op.tensor("condition"), []
    for x in map(op.tensor, _PAIR):
        op.builder.facts.same_shape(x.shape, condition.shape, because="the shapes must agree")
        sides.append(quantization.requantize(x, op.output) if is_quantized(x) else x)
    return sides[0].where(condition, sides[1])


@operation(Op.QUANTIZE, FLOATS, {"input": SAME}, {"output": one_of(*QUANTIZED)})
def quantize(op: NnapiOperator) -> Tensor:
    return quantization.quantize(op.tensor("input"), op.output)


@operation(
    Op.DEQUANTIZE,
    (*QUANTIZED, *PER_CHANNEL, OperandType.TENSOR_QUANT8_SYMM),
    {"input": UP_TO_4D},
    {"output": one_of(*FLOATS)},
)
def dequantize_input(op: NnapiOperator) -> Tensor:
    return dequantize(op.tensor("input"))


@operation(
    Op.CAST,
    _CASTABLE + _COPYABLE,
    {"input": SAME},
    {"output": Kind(lambda own: _CASTABLE if own in _CASTABLE else (own,))},
)
def cast(op: NnapiOperator) -> Tensor:
    """Of the stored numbers, whatever their scale."""
    x, dtype = op.tensor("input"), op.output.dtype
    return (x.clamp(*integer_range(u8)) if dtype == u8 else x).cast(dtype)

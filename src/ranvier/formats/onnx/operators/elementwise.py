"""Arithmetic, logic and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.operator import OnnxOperator, lowers, lowers_arithmetic
from ranvier.formats.recipes import elementary
from ranvier.formats.recipes.elementary import widened
from ranvier.graph.types import f64, i64, is_float, is_integer, u64
from ranvier.ops.elementwise import BinaryFunction, Relation, UnaryFunction
from ranvier.ops.tensor import Tensor

_UNARY: dict[str, UnaryFunction] = {
    "Abs": "abs", "BitwiseNot": "not", "Ceil": "ceil", "Cos": "cos", "Erf": "erf", "Exp": "exp",
    "Expm1": "expm1", "Floor": "floor", "Log": "log", "Neg": "neg", "Not": "not",
    "Round": "round_even", "Sigmoid": "sigmoid", "Sign": "sign", "Sin": "sin", "Sqrt": "sqrt",
    "Tanh": "tanh",
}  # fmt: skip
_FOLDS: dict[str, BinaryFunction] = {
    "Add": "add", "And": "and", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor",
    "Max": "max", "Min": "min", "Mul": "mul", "Or": "or", "Sub": "sub", "Sum": "add", "Xor": "xor",
}  # fmt: skip
_RELATIONS: dict[str, Relation] = {
    "Equal": "==", "Greater": ">", "GreaterOrEqual": ">=", "Less": "<", "LessOrEqual": "<=",
}  # fmt: skip
_COMPOSED: dict[str, Callable[[Tensor], Tensor]] = {
    "Acos": elementary.acos,
    "Acosh": elementary.acosh,
    "Asin": elementary.asin,
    "Asinh": elementary.asinh,
    "Atan": elementary.atan,
    "Atanh": elementary.atanh,
    "Cosh": elementary.cosh,
    "IsNaN": elementary.is_nan,
    "Log1p": elementary.log1p,
    "Sinh": elementary.sinh,
    "Softplus": elementary.softplus,
    "Tan": elementary.tan,
}
# From here on only the powers of 0, 1 and -1 fit an integer, and only the parity matters to them.
_LARGEST_EXPONENT = 64


@lowers_arithmetic(*_UNARY)
def unary(op: OnnxOperator) -> Tensor:
    return op[0].unary(_UNARY[op.name])


@lowers_arithmetic(*_COMPOSED)
def composed(op: OnnxOperator) -> Tensor:
    return _COMPOSED[op.name](op[0])


@lowers_arithmetic(*_FOLDS)
def fold(op: OnnxOperator) -> Tensor:
    return functools.reduce(lambda a, b: a.binary(_FOLDS[op.name], b), op)


@lowers_arithmetic("Mean")
def mean(op: OnnxOperator) -> Tensor:
    return (op.lower_as("Sum", *map(widened, op)) / op.operand_count).cast(op[0].dtype)


@lowers_arithmetic(*_RELATIONS)
def compare(op: OnnxOperator) -> Tensor:
    a, b = op[0], op[1]
    if op.name == "Equal" and a.shape == b.shape and (left := sizes.known(a)):
        # PyTorch's `expand` asks whether each extent is -1.
        right = sizes.known(b) or []
        if set(right) == {-1} and all(d == -1 or sizes.is_natural(a.builder, d) for d in left):
            return op.constant([dim == -1 for dim in left]).reshape(*a.shape)
    return a.compare(_RELATIONS[op.name], b)


@lowers_arithmetic("Div")
def divide(op: OnnxOperator) -> Tensor:
    return op[0].binary("floor_div" if _are_extents(op) else "div", op[1])


@lowers_arithmetic("Mod")
def modulo(op: OnnxOperator) -> Tensor:
    truncates = op.flag("fmod") and not _are_extents(op)
    return op[0].binary("rem" if truncates else "floor_mod", op[1])


def _are_extents(op: OnnxOperator) -> bool:
    """Whether both operands are sizes that cannot be negative, so that rounding down is right."""
    contents = [sizes.known(operand) or [-1] for operand in op]
    return all(sizes.is_natural(op.builder, dim) for each in contents for dim in each)


@lowers_arithmetic("Pow")
def power(op: OnnxOperator) -> Tensor:
    x, exponent = op[0], op[1]
    if exponent.constant is not None and exponent.type.size == 1 and exponent.rank <= x.rank:
        match exponent.constant.item():
            case 2:
                return x * x
            case 3 if x.dtype.itemsize >= 4:
                return x * x * x
    return _integer_power(x, exponent) if is_integer(x.dtype) else _float_power(x, exponent)


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    if is_float(exponent.dtype):
        # Truncating would turn the last bit of a float power into a whole step.
        whole = exponent.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).cast(x.dtype)
        real = x.cast(f64).binary("pow", exponent.cast(f64)).cast(x.dtype)
        is_whole = whole.cast(exponent.dtype).compare("==", exponent)
        return x.binary("pow", whole).where(is_whole, real)
    if not np.can_cast(exponent.dtype, x.dtype):
        small = exponent.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        exponent = small + (small.binary("xor", exponent) & 1)
    return x.binary("pow", exponent.cast(x.dtype))


def _float_power(x: Tensor, exponent: Tensor) -> Tensor:
    base = widened(x)
    rounded = exponent.cast(base.dtype)
    is_exact = np.can_cast(widened(exponent).dtype, base.dtype) and exponent.dtype not in (i64, u64)
    if exponent.constant is not None and rounded.constant is not None:
        is_exact = exponent.constant.tolist() == rounded.constant.tolist()
    if is_exact:
        return base.binary("pow", rounded).cast(x.dtype)
    if is_float(exponent.dtype):
        return base.cast(f64).binary("pow", exponent.cast(f64)).cast(x.dtype)
    # A large odd exponent rounds to an even one, so the sign is worked out apart.
    size = base.unary("abs").binary("pow", rounded)
    has_minus = base.compare("<", 0) | (1 / base).compare("<", 0)
    return (-size).where(has_minus & (exponent & 1).compare("!=", 0), size).cast(x.dtype)


@lowers_arithmetic("BitShift")
def shift(op: OnnxOperator) -> Tensor:
    x, count, bits = op[0], op[1], 8 * op[0].dtype.itemsize
    inside = count.compare(">=", 0) & count.compare("<", bits)
    if op.choice("direction", "LEFT", "RIGHT") == "LEFT":
        return (x << count).where(inside, 0)
    return (x >> count).where(inside, x >> bits - 1 if x.dtype.kind == "i" else 0)


@lowers_arithmetic("Reciprocal")
def reciprocal(op: OnnxOperator) -> Tensor:
    return 1 / op[0]


# Its result depends on the range of the type, and so does Clip's.
@lowers("IsInf")
def is_infinite(op: OnnxOperator) -> Tensor:
    x = widened(op[0])
    above = x.compare("==", math.inf) & op.flag("detect_positive", True)
    return above | (x.compare("==", -math.inf) & op.flag("detect_negative", True))


@lowers_arithmetic("Where")
def where(op: OnnxOperator) -> Tensor:
    return op[1].where(op[0], op[2])


@lowers("Clip")
def clip(op: OnnxOperator) -> Tensor:
    x, low, high = op[0], op.listed("min", 1), op.listed("max", 2)
    # A missing bound is the largest finite number, so an infinity is clipped too.
    largest = float(ml_dtypes.finfo(x.dtype).max) if is_float(x.dtype) else math.inf
    least = -largest if low is None else _number(low)
    most = largest if high is None else _number(high)
    if least is not None and most is not None and least <= most:
        return x.clamp(least, most)
    x = x.clamp(-largest) if low is None else x.binary("max", low.reshape().cast(x.dtype))
    return x.clamp(high=largest) if high is None else x.binary("min", high.reshape().cast(x.dtype))


def _number(x: Tensor) -> float | None:
    scalar = x.reshape().constant
    return None if scalar is None else scalar.item()


@lowers_arithmetic("Relu")
def relu(op: OnnxOperator) -> Tensor:
    return op[0].clamp(0)


@lowers_arithmetic("PRelu")
def parametric_relu(op: OnnxOperator) -> Tensor:
    x = op[0]
    return (x * op[1]).where(x.compare("<", 0), x)


def widening(
    function: Callable[[OnnxOperator, Tensor], Tensor],
) -> Callable[[OnnxOperator], Tensor]:
    """A lowering that computes narrow floats as float32."""
    return lambda op: function(op, widened(op[0])).cast(op[0].dtype)


@lowers_arithmetic("LeakyRelu")
@widening
def leaky_relu(op: OnnxOperator, x: Tensor) -> Tensor:
    return (x * op.real("alpha", 0.01)).where(x.compare("<", 0), x)


@lowers_arithmetic("ThresholdedRelu")
@widening
def thresholded_relu(op: OnnxOperator, x: Tensor) -> Tensor:
    return x.where(x.compare(">", op.real("alpha", 1)), 0)


@lowers_arithmetic("Shrink")
def shrink(op: OnnxOperator) -> Tensor:
    """The standard's function for this truncates the parameters, and negates unsigned ones."""
    x = widened(op[0]) if is_float(op[0].dtype) else op[0].cast(f64)
    limit, bias = op.real("lambd", 0.5), op.real("bias", 0)
    if is_integer(op[0].dtype) and bias.is_integer():
        # Not through floats, which cannot hold every integer.
        exact, step = op[0], x.like(bias).cast(i64).cast(op[0].dtype)
        raised, lowered = exact + step, exact - step
    else:
        raised, lowered = x + bias, x - bias
    shrunk = raised.where(x.compare("<", -limit), lowered.where(x.compare(">", limit), 0))
    return shrunk.cast(op[0].dtype)


@lowers_arithmetic("Elu")
@widening
def elu(op: OnnxOperator, x: Tensor) -> Tensor:
    return elementary.elu(x, op.real("alpha", 1))


@lowers_arithmetic("Selu")
@widening
def selu(op: OnnxOperator, x: Tensor) -> Tensor:
    return elementary.elu(x, op.real("alpha", 1.6732632)) * op.real("gamma", 1.050701)


@lowers_arithmetic("Celu")
@widening
def celu(op: OnnxOperator, x: Tensor) -> Tensor:
    alpha = op.real("alpha", 1)
    return x.clamp(0) + ((x / alpha).unary("expm1") * alpha).clamp(high=0)


@lowers_arithmetic("HardSigmoid")
@widening
def hard_sigmoid(op: OnnxOperator, x: Tensor) -> Tensor:
    return (x * op.real("alpha", 0.2) + op.real("beta", 0.5)).clamp(0, 1)


@lowers_arithmetic("HardSwish")
@widening
def hard_swish(op: OnnxOperator, x: Tensor) -> Tensor:
    return x * (x * (1 / 6) + 0.5).clamp(0, 1)


@lowers_arithmetic("Swish")
@widening
def swish(op: OnnxOperator, x: Tensor) -> Tensor:
    return x * (x * op.real("alpha", 1)).unary("sigmoid")


@lowers_arithmetic("Softsign")
@widening
def softsign(op: OnnxOperator, x: Tensor) -> Tensor:
    return x / (x.unary("abs") + 1)


@lowers_arithmetic("Gelu", "com.microsoft.Gelu")
def gelu(op: OnnxOperator) -> Tensor:
    approximate = op.choice("approximate", "none", "tanh") == "tanh"
    return elementary.gelu(op[0], approximate=approximate)

"""Arithmetic, logic and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.call import Call, lowers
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


@lowers(*_UNARY)
def unary(call: Call) -> Tensor:
    return call[0].unary(_UNARY[call.name])


@lowers(*_COMPOSED)
def composed(call: Call) -> Tensor:
    return _COMPOSED[call.name](call[0])


@lowers(*_FOLDS)
def fold(call: Call) -> Tensor:
    return functools.reduce(lambda a, b: a.binary(_FOLDS[call.name], b), call)


@lowers("Mean")
def mean(call: Call) -> Tensor:
    return (call.lower_as("Sum", *map(widened, call)) / len(call.operands)).cast(call[0].dtype)


@lowers(*_RELATIONS)
def compare(call: Call) -> Tensor:
    a, b = call[0], call[1]
    if call.name == "Equal" and a.shape == b.shape and (left := sizes.known(a)):
        # PyTorch's `expand` asks whether each extent is -1.
        right = sizes.known(b) or []
        if set(right) == {-1} and all(d == -1 or sizes.is_natural(a.builder, d) for d in left):
            return call.constant([dim == -1 for dim in left]).reshape(*a.shape)
    return a.compare(_RELATIONS[call.name], b)


@lowers("Div")
def divide(call: Call) -> Tensor:
    return call[0].binary("floor_div" if _are_extents(call) else "div", call[1])


@lowers("Mod")
def modulo(call: Call) -> Tensor:
    truncates = call.flag("fmod") and not _are_extents(call)
    return call[0].binary("rem" if truncates else "floor_mod", call[1])


def _are_extents(call: Call) -> bool:
    """Whether both operands are sizes that cannot be negative, so that rounding down is right."""
    contents = [sizes.known(operand) or [-1] for operand in call]
    return all(sizes.is_natural(call.builder, dim) for each in contents for dim in each)


@lowers("Pow")
def power(call: Call) -> Tensor:
    x, exponent = call[0], call[1]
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


@lowers("BitShift")
def shift(call: Call) -> Tensor:
    x, count, bits = call[0], call[1], 8 * call[0].dtype.itemsize
    inside = count.compare(">=", 0) & count.compare("<", bits)
    if call.choice("direction", "LEFT", "RIGHT") == "LEFT":
        return (x << count).where(inside, 0)
    return (x >> count).where(inside, x >> bits - 1 if x.dtype.kind == "i" else 0)


@lowers("Reciprocal")
def reciprocal(call: Call) -> Tensor:
    return 1 / call[0]


@lowers("IsInf")
def is_infinite(call: Call) -> Tensor:
    x = widened(call[0])
    above = x.compare("==", math.inf) & call.flag("detect_positive", True)
    return above | (x.compare("==", -math.inf) & call.flag("detect_negative", True))


@lowers("Where")
def where(call: Call) -> Tensor:
    return call[1].where(call[0], call[2])


@lowers("Clip")
def clip(call: Call) -> Tensor:
    x, low, high = call[0], call.listed("min", 1), call.listed("max", 2)
    least = -math.inf if low is None else _number(low)
    most = math.inf if high is None else _number(high)
    if least is not None and most is not None and least <= most:
        return x.clamp(least, most)
    if low is not None:
        x = x.binary("max", low.reshape().cast(x.dtype))
    return x if high is None else x.binary("min", high.reshape().cast(x.dtype))


def _number(x: Tensor) -> float | None:
    return None if x.constant is None else x.constant.item()


@lowers("Relu")
def relu(call: Call) -> Tensor:
    return call[0].clamp(0)


@lowers("PRelu")
def parametric_relu(call: Call) -> Tensor:
    x = call[0]
    return (x * call[1]).where(x.compare("<", 0), x)


def widening(function: Callable[[Call, Tensor], Tensor]) -> Callable[[Call], Tensor]:
    """A lowering that computes narrow floats as float32."""
    return lambda call: function(call, widened(call[0])).cast(call[0].dtype)


@lowers("LeakyRelu")
@widening
def leaky_relu(call: Call, x: Tensor) -> Tensor:
    return (x * call.real("alpha", 0.01)).where(x.compare("<", 0), x)


@lowers("ThresholdedRelu")
@widening
def thresholded_relu(call: Call, x: Tensor) -> Tensor:
    return x.where(x.compare(">", call.real("alpha", 1)), 0)


@lowers("Shrink")
def shrink(call: Call) -> Tensor:
    """The standard's function for this truncates the parameters, and negates unsigned ones."""
    x = widened(call[0]) if is_float(call[0].dtype) else call[0].cast(f64)
    limit, bias = call.real("lambd", 0.5), call.real("bias", 0)
    if is_integer(call[0].dtype) and bias.is_integer():
        # Not through floats, which cannot hold every integer.
        exact, step = call[0], x.like(bias).cast(i64).cast(call[0].dtype)
        raised, lowered = exact + step, exact - step
    else:
        raised, lowered = x + bias, x - bias
    shrunk = raised.where(x.compare("<", -limit), lowered.where(x.compare(">", limit), 0))
    return shrunk.cast(call[0].dtype)


@lowers("Elu")
@widening
def elu(call: Call, x: Tensor) -> Tensor:
    return elementary.elu(x, call.real("alpha", 1))


@lowers("Selu")
@widening
def selu(call: Call, x: Tensor) -> Tensor:
    return elementary.elu(x, call.real("alpha", 1.6732632)) * call.real("gamma", 1.050701)


@lowers("Celu")
@widening
def celu(call: Call, x: Tensor) -> Tensor:
    alpha = call.real("alpha", 1)
    return x.clamp(0) + ((x / alpha).unary("expm1") * alpha).clamp(high=0)


@lowers("HardSigmoid")
@widening
def hard_sigmoid(call: Call, x: Tensor) -> Tensor:
    return (x * call.real("alpha", 0.2) + call.real("beta", 0.5)).clamp(0, 1)


@lowers("HardSwish")
@widening
def hard_swish(call: Call, x: Tensor) -> Tensor:
    return x * (x * (1 / 6) + 0.5).clamp(0, 1)


@lowers("Swish")
@widening
def swish(call: Call, x: Tensor) -> Tensor:
    return x * (x * call.real("alpha", 1)).unary("sigmoid")


@lowers("Softsign")
@widening
def softsign(call: Call, x: Tensor) -> Tensor:
    return x / (x.unary("abs") + 1)


@lowers("Gelu", "com.microsoft.Gelu")
def gelu(call: Call) -> Tensor:
    approximate = call.choice("approximate", "none", "tanh") == "tanh"
    return elementary.gelu(call[0], approximate=approximate)

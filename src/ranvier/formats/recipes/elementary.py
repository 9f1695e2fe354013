"""Float functions composed from the core's, in forms that stay accurate near zero and infinity."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from ranvier import ops
from ranvier.graph.types import f32, is_float
from ranvier.ops.tensor import Tensor

Parameters = ParamSpec("Parameters")

# Past this, `x * x + 1` is `x * x` even in float64, and the square may overflow.
_HUGE = 2.0**28
# A fit of (asin(x) / x - 1) / x**2 in x * x, up to a half, for float32.
_ARCSINE = 0.166667539, 0.0749524161, 0.0454771213, 0.0241474816, 0.042218783


def widened(x: Tensor) -> Tensor:
    """A float narrower than float32 as float32; anything else as it is."""
    return x.cast(f32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def rounded_once(
    function: Callable[Concatenate[Tensor, Parameters], Tensor],
) -> Callable[Concatenate[Tensor, Parameters], Tensor]:
    """Make a function compute narrow floats as float32."""

    @functools.wraps(function)
    def wrapper(x: Tensor, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Tensor:
        return function(widened(x), *args, **kwargs).cast(x.dtype)

    return wrapper


def is_nan(x: Tensor) -> Tensor:
    return x.compare("!=", x)


def is_finite(x: Tensor) -> Tensor:
    return widened(x).unary("abs").compare("<", math.inf)


@rounded_once
def rsqrt(x: Tensor) -> Tensor:
    return 1 / x.unary("sqrt")


@rounded_once
def log1p(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of `1 + x`."""
    whole = x + 1
    corrected = whole.unary("log") * (x / (whole - 1))
    return x.where(whole.compare("==", 1) | x.compare("==", math.inf), corrected)


@rounded_once
def tan(x: Tensor) -> Tensor:
    return x.unary("sin") / x.unary("cos")


@rounded_once
def asin(x: Tensor) -> Tensor:
    if x.dtype != f32:
        return x.binary("atan2", _other_side(x))
    is_steep, angle = _reduced_arcsine(x)
    return (x.unary("sign") * (math.pi / 2) - angle * 2).where(is_steep, angle)


@rounded_once
def acos(x: Tensor) -> Tensor:
    if x.dtype != f32:
        return _other_side(x).binary("atan2", x)
    is_steep, angle = _reduced_arcsine(x)
    half_turn = x.like(math.pi).where(x.compare("<", 0), 0)
    return (half_turn + angle * 2).where(is_steep, math.pi / 2 - angle)


def atan(x: Tensor) -> Tensor:
    return x.binary("atan2", 1)


@rounded_once
def sinh(x: Tensor) -> Tensor:
    """`2 sinh(x/2) cosh(x/2)`, which overflows only where the result does."""
    growth = (x.unary("abs") * 0.5).unary("expm1")
    power = growth + 1
    half_sinh = growth * (0.5 + 0.5 / power)
    return x.unary("sign") * half_sinh * (power + 1 / power)


@rounded_once
def cosh(x: Tensor) -> Tensor:
    root = (x.unary("abs") * 0.5).unary("exp")
    return root * 0.5 * root + 0.5 / root / root


@rounded_once
def asinh(x: Tensor) -> Tensor:
    size = x.unary("abs")
    square = size * size
    moderate = log1p(size + square / (1 + (square + 1).unary("sqrt")))
    return x.unary("sign") * _log_of_double(size).where(size.compare(">", _HUGE), moderate)


@rounded_once
def acosh(x: Tensor) -> Tensor:
    excess = x - 1
    moderate = log1p(excess + excess.unary("sqrt") * (x + 1).unary("sqrt"))
    return _log_of_double(x).where(x.compare(">", _HUGE), moderate)


@rounded_once
def atanh(x: Tensor) -> Tensor:
    size = x.unary("abs")
    return x.unary("sign") * 0.5 * log1p(2 * size / (1 - size))


@rounded_once
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    if approximate:
        # (1 + tanh(y)) / 2 is sigmoid(2 * y).
        rate = 2 * math.sqrt(2 / math.pi)
        return x * (x * (x * x * (0.044715 * rate) + rate)).unary("sigmoid")
    return x * 0.5 * ((x * math.sqrt(0.5)).unary("erf") + 1)


@rounded_once
def softplus(x: Tensor) -> Tensor:
    return x.binary("max", 0) + log1p((-x.unary("abs")).unary("exp"))


@rounded_once
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return (x.unary("expm1") * alpha).where(x.compare("<", 0), x)


@rounded_once
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The largest term's 1 is kept out of the sum, which would round the small ones away."""
    if x.axis(axis) == x.rank - 1:
        return x.apply(ops.LogSoftmax())
    shifted = x - x.reduce("max", [axis])
    is_largest = shifted.compare("==", 0)
    ties = is_largest.cast(x.dtype).reduce("add", [axis]) - 1
    return shifted - log1p(shifted.unary("exp").where(~is_largest, 0).reduce("add", [axis]) + ties)


def _other_side(x: Tensor) -> Tensor:
    """`sqrt(1 - x * x)`, without cancellation near 1."""
    return ((1 - x) * (1 + x)).unary("sqrt")


def _reduced_arcsine(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whether `|x|` is over a half, and if so half of `acos(|x|)` with its sign, else `asin(x)`."""
    size = x.unary("abs")
    is_steep = size.compare(">", 0.5)
    square = ((1 - size) * 0.5).where(is_steep, x * x)
    root = square.unary("sqrt")
    sine = (-root).where(x.compare("<", 0), root).where(is_steep, x)
    tail = square * _ARCSINE[-1]
    for coefficient in reversed(_ARCSINE[:-1]):
        tail = (tail + coefficient) * square
    return is_steep, sine + sine * tail


def _log_of_double(x: Tensor) -> Tensor:
    return x.unary("log") + math.log(2)

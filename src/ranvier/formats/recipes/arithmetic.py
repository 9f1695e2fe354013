"""Arithmetic on two tensors that broadcast: floats, plain integers or quantized integers."""

from __future__ import annotations

from typing import Literal

from ranvier.formats.recipes import fixed_point
from ranvier.formats.recipes.quantization import (
    UNBOUNDED,
    Bounds,
    Encoding,
    activate,
    affine,
    centered,
    is_quantized,
    multiply_shift,
    requantize,
    rescale,
    split_multiplier,
)
from ranvier.ops.elementwise import Relation
from ranvier.ops.tensor import Tensor


def add(a: Tensor, b: Tensor, output: Encoding, activation: Bounds = UNBOUNDED) -> Tensor:
    return _sum("add", a, b, output, activation)


def subtract(a: Tensor, b: Tensor, output: Encoding, activation: Bounds = UNBOUNDED) -> Tensor:
    return _sum("sub", a, b, output, activation)


def _sum(
    function: Literal["add", "sub"], a: Tensor, b: Tensor, output: Encoding, activation: Bounds
) -> Tensor:
    if not is_quantized(a):
        return activate(a.binary(function, b), activation)
    headroom = 20 if a.dtype.itemsize == 1 else 15
    left, right, scale = _on_one_scale(a, b, headroom)
    return rescale(left.binary(function, right), scale / affine(output)[0], output, activation)


def _on_one_scale(a: Tensor, b: Tensor, headroom: int) -> tuple[Tensor, Tensor, float]:
    """Both as int32 with `headroom` more bits of precision, and the scale that they share."""
    common = 2 * max(affine(a)[0], affine(b)[0])
    left, right = (rescale(centered(x) << headroom, affine(x)[0] / common) for x in (a, b))
    return left, right, common / (1 << headroom)


def multiply(a: Tensor, b: Tensor, output: Encoding, activation: Bounds = UNBOUNDED) -> Tensor:
    if not is_quantized(a):
        return activate(a * b, activation)
    real = affine(a)[0] * affine(b)[0] / affine(output)[0]
    return rescale(centered(a) * centered(b), real, output, activation)


def divide(a: Tensor, b: Tensor, output: Encoding, activation: Bounds = UNBOUNDED) -> Tensor:
    """Plain integers truncate."""
    if not is_quantized(a):
        return activate(a / b, activation)
    multiplier, shift = split_multiplier(affine(a)[0] / (affine(b)[0] * affine(output)[0]))
    divisor = centered(b)
    dividend = centered(a) * divisor.unary("sign")
    inverse, exponent = fixed_point.reciprocal(divisor.unary("abs"), integer_bits=31)
    headroom = dividend.binary("xor", dividend >> 31).unary("clz") - 1
    quotient = fixed_point.multiply(dividend << headroom, inverse)
    total_shift = exponent + headroom + shift
    # A longer shift than Requantize takes would leave nothing.
    quotient = quotient.where(total_shift.compare("<=", 62), 0)
    return multiply_shift(quotient, quotient.like(multiplier), total_shift, output, activation)


def squared_difference(a: Tensor, b: Tensor, output: Encoding) -> Tensor:
    if not is_quantized(a):
        difference = a - b
        return difference * difference
    left, right, scale = _on_one_scale(a, b, headroom=7 if a.dtype.itemsize == 1 else 0)
    difference = left - right
    return rescale(difference * difference, scale * scale / affine(output)[0], output)


def extreme(function: Literal["max", "min"], a: Tensor, b: Tensor, output: Encoding) -> Tensor:
    if is_quantized(a):
        a, b = requantize(a, output), requantize(b, output)
    return a.binary(function, b).quantized_as(output.quantization)


def compare(relation: Relation, a: Tensor, b: Tensor) -> Tensor:
    """Quantized operands are first rounded to steps of 1/256, as the reference kernels do."""
    if is_quantized(a) and is_quantized(b):
        a, b = (rescale(centered(x) << 8, affine(x)[0]) for x in (a, b))
    return a.compare(relation, b)


def prelu(x: Tensor, alpha: Tensor, output: Encoding) -> Tensor:
    if not is_quantized(x):
        return x.where(x.compare(">=", 0), x * alpha)
    scale, output_scale, steps = affine(x)[0], affine(output)[0], centered(x)
    above = rescale(steps, scale / output_scale, output)
    slope = scale * affine(alpha)[0] / output_scale
    below = rescale(steps * centered(alpha), slope, output)
    return above.where(steps.compare(">=", 0), below).quantized_as(output.quantization)

"""Arithmetic on two tensors that broadcast: floats, plain integers or quantized integers."""

from __future__ import annotations

from typing import Literal

from ranvier.formats.lowering.quantization import (
    UNBOUNDED,
    Bounds,
    Encoding,
    activate,
    affine,
    centered,
    is_quantized,
    rescale,
    single,
)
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
    real = single(single(affine(a)[0] * affine(b)[0]) / affine(output)[0])
    return rescale(centered(a) * centered(b), real, output, activation)

"""Fourier transforms and the mel filter bank. A last axis of 2 holds real and imaginary parts."""

from __future__ import annotations

import math

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.operator import ANY_RANK, OnnxOperator, at_least, lowers
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.indexing import positions
from ranvier.formats.recipes.movement import pad_axis, stack
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import ShapeError, UndecidedError
from ranvier.graph.types import f32, f64
from ranvier.ops.tensor import Tensor


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(x.shape[-1], Expr):
        raise UndecidedError(
            f"whether a signal is real or complex must be known, but it is {x.type}"
        )
    if x.shape[-1] not in (1, 2):
        raise ShapeError(f"a signal's last extent must be 1 or 2, but it is {x.type}")
    real = x.slice(-1, 0, 1).squeeze(-1)
    if x.shape[-1] == 1:
        return real, x.like(0).broadcast_to(*real.shape)
    return real, x.slice(-1, 1, 1).squeeze(-1)


def _with_length(x: Tensor, length: Dim) -> Tensor:
    """The signal cut, or padded with zeros, along its last axis but one."""
    missing = dims.maximum(length - x.shape[-2], 0)
    return pad_axis(x, -2, 0, missing).slice(-2, 0, length)


def _forward(x: Tensor, one_sided: bool) -> Tensor:
    real, imaginary = _parts(x)
    spectrum = stack(real.apply_many(ops.Fourier(), imaginary), -1)
    return spectrum.slice(-2, 0, x.shape[-2] // 2 + 1) if one_sided else spectrum


@lowers("DFT", ranks=[at_least(2)])
def fourier(op: OnnxOperator) -> Tensor:
    axis = op.integer("axis", 1 if op.opset < 20 else -2)
    axis = op.static_integer(2, "the axis") if op.optional(2) else axis
    x = widened(op[0]).move_axis(axis, -2)
    inverse, one_sided = op.flag("inverse"), op.flag("onesided")
    length = 2 * (x.shape[-2] - 1) if inverse and one_sided else x.shape[-2]
    length = sizes.read_one(op[1]) if op.optional(1) else length
    x = _with_length(x, length)
    if not inverse:
        return _forward(x, one_sided).move_axis(-2, axis).cast(op[0].dtype)
    if one_sided:
        # Each bin also stands for its mirror image, which adds the same real part.
        twice = positions(x, -2) * 2
        own = twice.compare("==", 0) | twice.compare("==", length)
        x = x.where(own, (x * 2).where(twice.compare("<", length), 0))
    real, imaginary = _parts(x)
    imaginary, real = imaginary.apply_many(ops.Fourier(), real)
    result = real.unsqueeze(-1) if one_sided else stack([real, imaginary], -1)
    return (result / length).move_axis(-2, axis).cast(op[0].dtype)


@lowers("STFT", ranks=[(2, 3), ANY_RANK, 1])
def short_time_fourier(op: OnnxOperator) -> Tensor:
    x, step, window = widened(op[0]), sizes.read_one(op[1], 1), op.optional(2)
    x = x.unsqueeze(-1) if x.rank == 2 else x
    length = window.type.size if window else sizes.read_one(op[3], 1)
    if window and op.has(3):
        op.builder.facts.equal(sizes.read_one(op[3], 1), length, because="a window fills a frame")
    starts = x.iota((x.shape[1] - length) // step + 1) * step
    frames = x.gather(starts.unsqueeze(1) + x.iota(length), 1)
    frames = frames * widened(window).unsqueeze(1) if window else frames
    return _forward(frames, op.flag("onesided", True)).cast(op[0].dtype)


@lowers("MelWeightMatrix")
def mel_filters(op: OnnxOperator) -> Tensor:
    bands, length = sizes.read_one(op[0]), sizes.read_one(op[1])
    rate, low, high = (op[position].reshape().cast(f64) for position in (2, 3, 4))
    low, high = ((hertz / 700 + 1).unary("log") * (2595 / math.log(10)) for hertz in (low, high))
    mels = rate.iota(bands + 2).cast(f64) * ((high - low) / (bands + 2)) + low
    hertz = 700 * (mels.like(10).binary("pow", mels / 2595) - 1)
    # From here on all numbers are whole but for one quotient, so float32 rounds only once.
    dtype = op.dtype("output_datatype", f32)
    edges = (hertz * (length + 1) / rate).unary("floor").cast(f32 if dtype == f32 else f64)
    left, centre, right = (edges.slice(0, start, bands) for start in range(3))
    bins = rate.iota(length // 2 + 1).cast(edges.dtype).unsqueeze(1)
    rises = bins.compare("<", centre)
    slopes = (bins - left).where(rises, right - bins) / (centre - left).where(rises, right - centre)
    weights = slopes.clamp(0).where(bins.compare("!=", centre), 1)
    return weights.cast(dtype)

"""Complex numbers, Fourier transforms and the custom operators of audio front ends."""

from __future__ import annotations

import math

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.movement import pad_axis
from ranvier.formats.tflite.frame import Complex
from ranvier.formats.tflite.operator import FLOAT, TfliteOperator, builtin, custom
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ModelError, ShapeError, UndecidedError
from ranvier.graph.types import Array, f64
from ranvier.ops.tensor import Tensor

_LONGEST_WINDOW = 1 << 20
_MOST_BANDS = 1 << 10
_LEAST_BAND_ENERGY = 1e-12
# A Hadamard transform is done in factors of at most this size.
_HADAMARD_FACTOR = 64


@builtin("REAL", "IMAG", "COMPLEX_ABS", types="complex64, complex128")
def part(op: TfliteOperator) -> Tensor:
    z = op.held(0)
    if not isinstance(z, Complex):
        raise ShapeError(f"the operand must be complex, not {op.declared(0).type}")
    if op.name == "COMPLEX_ABS":
        return _power(z).unary("sqrt")
    return z.real if op.name == "REAL" else z.imaginary


def _power(z: Complex) -> Tensor:
    return z.real * z.real + z.imaginary * z.imaginary


def _fitted(x: Tensor, axis: int, length: Dim) -> Tensor:
    """Cut, or extended with zeros, to a length."""
    kept = dims.minimum(x.shape[x.axis(axis)], length)
    return pad_axis(x.slice(axis, 0, kept), axis, 0, length - kept)


def _half_spectrum(x: Tensor) -> Complex:
    """The transform of real rows, less the half that mirrors the other."""
    parts = x.apply_many(ops.Fourier(), x.like(0).broadcast_to(*x.shape))
    return Complex(*(part.slice(-1, 0, x.shape[-1] // 2 + 1) for part in parts))


@builtin("RFFT2D", types=FLOAT)
def real_fft_2d(op: TfliteOperator) -> Complex:
    height, width = op.sizes(1, count=2, low=1)
    rows = _half_spectrum(_fitted(_fitted(op.input(0), -2, height), -1, width))
    if height == 1:
        return rows
    real, imaginary = (part.move_axis(-2, -1) for part in rows)
    return Complex(*(part.move_axis(-1, -2) for part in real.apply_many(ops.Fourier(), imaginary)))


@custom("AudioSpectrogram", types=FLOAT)
def audio_spectrogram(op: TfliteOperator) -> Tensor:
    """From (samples, channels) to (channels, frames, frequencies), under a Hann window."""
    x = op.input(0)
    samples, _ = x.type.expect_rank(2)
    size = op.count("window_size", _LONGEST_WINDOW, least=2)
    stride = op.count("stride", _LONGEST_WINDOW)
    count = dims.maximum((samples - size) // stride + 1, 0)
    frames = x.transpose(1, 0).gather(x.iota(count).unsqueeze(1) * stride + x.iota(size), axis=1)
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(size) / size)
    power = _power(_half_spectrum(_fitted(frames * hann, -1, 1 << (size - 1).bit_length())))
    return power if op.number("magnitude_squared") else power.unary("sqrt")


@custom("Mfcc", types=FLOAT)
def mel_cepstrum(op: TfliteOperator) -> Tensor:
    """From a spectrogram of squared magnitudes to the cosine transform of its mel bands."""
    power, rate = op.input(0), op.static_integer(1, "the sample rate")
    bins = power.type.expect_rank(3)[2]
    bands = op.count("filterbank_channel_count", _MOST_BANDS)
    coefficients = op.count("dct_coefficient_count", bands)
    low = op.count("lower_frequency_limit", rate, least=0)
    high = op.count("upper_frequency_limit", rate, least=low + 1)
    if not isinstance(bins, int):
        raise UndecidedError(f"mel bands need a fixed number of frequencies, not {bins}")
    if not 2 <= bins <= _LONGEST_WINDOW // 16:
        raise ShapeError(f"mel bands cannot be made from {bins} frequencies")
    places = power.like(_mel_places(bins, rate, bands, low, high), f64).unsqueeze(1)
    triangles = (1 - (places - power.iota(bands, f64)).unary("abs")).clamp(low=0)
    energies = power.unary("sqrt").apply(ops.MatMul(), triangles.cast(power.dtype))
    angles = np.outer(np.arange(bands) + 0.5, np.arange(coefficients)) * np.pi / bands
    logarithms = energies.clamp(low=_LEAST_BAND_ENERGY).unary("log")
    return logarithms.apply(ops.MatMul(), math.sqrt(2 / bands) * np.cos(angles))


def _mel_places(bins: int, rate: int, bands: int, low: int, high: int) -> Array:
    """Where each frequency lies among bands that are evenly spaced in mels, or far from all."""
    numbers, spacing = np.arange(bins), rate / 2 / (bins - 1)
    mels, (first, last) = (np.log1p(np.asarray(f) / 700) for f in (numbers * spacing, (low, high)))
    places = (mels - first) / (last - first) * (bands + 1) - 1
    is_used = (numbers >= int(1.5 + low / spacing)) & (numbers <= int(high / spacing))
    return np.where(is_used, places, -1)


# The quantizer writes ones as the vector of signs, and LiteRT never applies it.
@custom("aeq.hadamard_rotation", types=FLOAT, no_effect=["random_binary_vector"])
def hadamard_rotation(op: TfliteOperator) -> Tensor:
    """The orthonormal Walsh-Hadamard transform of each run of `hadamard_size` elements."""
    x, size = op.input(0), op.count("hadamard_size", _LONGEST_WINDOW)
    if size & (size - 1):
        raise ModelError(f"its option hadamard_size must be a power of two, not {size}")
    result, done = x, 1
    while done < size:
        factor = min(size // done, _HADAMARD_FACTOR)
        parities = [[(i & j).bit_count() for j in range(factor)] for i in range(factor)]
        signs = (-1.0) ** np.array(parities) / math.sqrt(factor)
        # Each pass transforms the fastest digit of the index, then makes it the slowest.
        digits = result.reshape(-1, size // factor, factor).apply(ops.MatMul(), signs)
        result, done = digits.transpose(0, 2, 1), done * factor
    return result.reshape(*x.shape)

"""The range of pixels that a model takes, where its input's type or its first steps show it."""

from __future__ import annotations

import re

import numpy as np

from ranvier.graph.source import Port
from ranvier.graph.types import Array, integer_range, is_integer
from ranvier.tools.media.preparation import (
    CAFFE,
    CENTRED,
    IMAGENET,
    PLAIN,
    UNIT,
    Normalization,
    Preparation,
)
from ranvier.tools.quantized import is_quantized

_QUANTIZED = "from the input's quantization"
_ARITHMETIC = "from the arithmetic that the model begins with"
_SHIFTED = Normalization((128.0,), (1.0,))
_CLIP = Normalization((122.771, 116.746, 104.094), (68.5, 66.632, 70.323))
_MNIST = Normalization((33.3285,), (78.5655,))
_USUAL = (PLAIN, UNIT, CENTRED, _SHIFTED, IMAGENET, _CLIP, CAFFE, _MNIST)
# How far the ends of a calibrated range may be from a usual one, as a part of its width.
_SLACK = 0.02
# A quantized input that holds real values this large was calibrated on plain pixels.
_PLAIN_PIXEL = 100
# TensorFlow's graphs scale pixels to -1..1 themselves, and converters cut them off after that.
_CUT_AFTER_CENTRING = re.compile(r"((.*/)?sub(_\d+)?|normalized_input_image_tensor)(:0)?")


def from_type(port: Port, channels: int) -> Preparation:
    if not is_integer(port.dtype):
        return Preparation()
    if not is_quantized(port):
        stored = _SHIFTED if port.dtype == np.int8 else PLAIN
        return Preparation(stored.because(f"from the input's type, {port.dtype}"))
    low, high = _real_range(port)
    if port.dtype.itemsize > 1 and low < 0:
        # Wide types are symmetric whatever they hold, so 0..1 and -1..1 look the same.
        return Preparation(PLAIN.because(_QUANTIZED) if 200 < high < 260 else None)
    found = from_calibration(low, high, channels)
    # Where a step is as good as one level of a pixel, rounding could only lose levels.
    if found.pixels and port.dtype.itemsize == 1 and len(found.pixels.mean) == 1:
        spanning = _spanning(port)
        is_close = abs(spanning.std[0] / found.pixels.std[0] - 1) < 0.005
        if is_close and abs(spanning.mean[0] - found.pixels.mean[0]) <= 1:
            return Preparation(spanning.because(_QUANTIZED))
    return found


def from_calibration(low: float, high: float, channels: int) -> Preparation:
    """For an input whose quantization holds the real values from `low` to `high`."""
    for usual in _USUAL:
        if len(usual.mean) not in (1, channels):
            continue
        ends = (np.array([[0], [255]]) - usual.mean) / usual.std
        least, largest = ends.min(), ends.max()
        slack = _SLACK * (largest - least)
        # The pictures of a calibration often have no pure white.
        shortfall = 0.2 * largest if least == 0 else slack
        if abs(low - least) <= slack and -slack <= largest - high <= shortfall:
            return Preparation(usual.because(_QUANTIZED), bgr=usual is CAFFE or None)
    return Preparation()


def from_arithmetic(gain: Array, offset: Array, reverses: bool) -> Preparation:
    """For a model that begins with `x * gain + offset`, by channel, after reversing them or not.

    Such a step brings pixels to about zero and about unit size, which shows where they were.
    """
    centre, spread = -offset / gain, 1 / np.abs(gain)
    shrinks_bytes = _within(spread, 12, 300) and _within(centre, -1, 170)
    centres_bytes = _within(centre, 80, 150) and _within(spread, 0.9, 300)
    centres_fractions = _within(centre, 0.1, 0.65) and _within(spread, 0.15, 1)
    makes_bytes = _within(gain, 254, 256) and _within(centre, 0, 0.65)
    if shrinks_bytes or centres_bytes:
        found = PLAIN
    elif centres_fractions or makes_bytes:
        found = UNIT
    elif _within(gain, 127, 128) and _within(offset, 127, 128):
        found = CENTRED
    else:
        return Preparation()
    # ImageNet's means show the order of the colours.
    is_bgr = len(centre) == 3 and bool(np.allclose(centre * found.std[0], CAFFE.mean, atol=2))
    return Preparation(found.because(_ARITHMETIC), bgr=(is_bgr and not reverses) or None)


def from_cut(port: Port) -> Preparation:
    if not _CUT_AFTER_CENTRING.fullmatch(port.name):
        return Preparation()
    return Preparation(CENTRED.because("the input is named as the result of TensorFlow's centring"))


def guessed(port: Port) -> Normalization:
    """For a measurement, where any plausible picture will do."""
    if is_integer(port.dtype) and port.dtype.itemsize == 1:
        found = _spanning(port)
    elif is_quantized(port):
        found = PLAIN if _real_range(port)[1] > _PLAIN_PIXEL else CENTRED
    else:
        found = PLAIN if is_integer(port.dtype) else CENTRED
    return found.because("assumed")


def _spanning(port: Port) -> Normalization:
    """Black is the least value of an 8-bit type, and white the largest."""
    least = integer_range(port.dtype)[0]
    if port.quantization is None:
        return Normalization((float(-least),), (1.0,))
    scale, zero_point = port.quantization.scale, port.quantization.zero_point
    return Normalization((float(zero_point - least),), (1 / scale,))


def _real_range(port: Port) -> tuple[float, float]:
    assert port.quantization is not None
    scale, zero_point = port.quantization.scale, port.quantization.zero_point
    low, high = integer_range(port.dtype)
    return (low - zero_point) * scale, (high - zero_point) * scale


def _within(values: Array, low: float, high: float) -> bool:
    return bool(((values >= low) & (values <= high)).all())

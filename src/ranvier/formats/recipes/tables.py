"""Quantized functions of one tensor, as LiteRT's reference kernels tabulate them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable

import numpy as np

from ranvier.formats.recipes.quantization import Encoding, affine, dequantize, single, tabulate
from ranvier.graph.types import Array, DType, f32, i16, i32, integer_range, is_float
from ranvier.native.systems import system
from ranvier.ops.elementwise import round_away
from ranvier.ops.tensor import Tensor

Function = Callable[[Tensor], Tensor]

# A 16-bit function is a line through each of 512 segments of 128 values.
_SEGMENTS = 512
_SEGMENT_BITS = 7

# LiteRT's logistic function at steps of 1/24, out of 65,536. Its entries were tuned for
# interpolation, so no formula gives them.
_LOGISTIC = (
    32768, 33451, 34133, 34813, 35493, 36169, 36843, 37513, 38180, 38841, 39498, 40149, 40794,
    41432, 42064, 42688, 43304, 43912, 44511, 45102, 45683, 46255, 46817, 47369, 47911, 48443,
    48964, 49475, 49975, 50464, 50942, 51409, 51865, 52311, 52745, 53169, 53581, 53983, 54374,
    54755, 55125, 55485, 55834, 56174, 56503, 56823, 57133, 57433, 57724, 58007, 58280, 58544,
    58800, 59048, 59288, 59519, 59743, 59959, 60168, 60370, 60565, 60753, 60935, 61110, 61279,
    61441, 61599, 61750, 61896, 62036, 62172, 62302, 62428, 62549, 62666, 62778, 62886, 62990,
    63090, 63186, 63279, 63368, 63454, 63536, 63615, 63691, 63765, 63835, 63903, 63968, 64030,
    64090, 64148, 64204, 64257, 64308, 64357, 64405, 64450, 64494, 64536, 64576, 64614, 64652,
    64687, 64721, 64754, 64786, 64816, 64845, 64873, 64900, 64926, 64950, 64974, 64997, 65019,
    65039, 65060, 65079, 65097, 65115, 65132, 65149, 65164, 65179, 65194, 65208, 65221, 65234,
    65246, 65258, 65269, 65280, 65291, 65301, 65310, 65319, 65328, 65337, 65345, 65352, 65360,
    65367, 65374, 65381, 65387, 65393, 65399, 65404, 65410, 65415, 65420, 65425, 65429, 65433,
    65438, 65442, 65445, 65449, 65453, 65456, 65459, 65462, 65465, 65468, 65471, 65474, 65476,
    65479, 65481, 65483, 65485, 65488, 65489, 65491, 65493, 65495, 65497, 65498, 65500, 65501,
    65503, 65504, 65505, 65507, 65508, 65509, 65510, 65511, 65512, 65513, 65514, 65515, 65516,
    65517, 65517, 65518, 65519, 65520, 65520, 65521, 65522, 65522, 65523, 65523, 65524, 65524,
    65525, 65525, 65526, 65526, 65526, 65527, 65527, 65528, 65528, 65528, 65529, 65529, 65529,
    65529, 65530, 65530, 65530, 65530, 65531, 65531, 65531, 65531, 65531, 65532, 65532, 65532,
    65532, 65532, 65532, 65533, 65533, 65533, 65533, 65533, 65533, 65533, 65533, 65534, 65534,
    65534, 65534, 65534, 65534, 65534, 65534, 65534, 65534, 65535,
)  # fmt: skip


def through_floats(x: Tensor, function: Function, output: Encoding) -> Tensor:
    """A function of floats, applied to floats or to the reals that a quantized tensor holds."""
    if is_float(x.dtype):
        return function(x)
    if x.dtype == i16:
        knots = fit(x, function, affine(x), affine(output)[0], f32)
        return tabulate(x, lambda v: interpolate(v, knots)).quantized_as(output.quantization)
    scale, zero_point = affine(output)

    def stored(values: Tensor) -> Tensor:
        steps = (function(dequantize(values)) * single(1 / scale)).unary("round_away")
        return (steps + zero_point).cast(output.dtype).quantized_as(output.quantization)

    return tabulate(x, stored)


def by_c_library(name: str, x: Tensor) -> Tensor:
    """A function of a float32 constant. LiteRT calls this library, whose last bit is its own."""
    assert x.constant is not None
    function = system.libc[name]
    function.argtypes, function.restype = [ctypes.c_float], ctypes.c_float
    return x.like(np.array([function(real) for real in x.constant.tolist()]))


def fit(
    like: Tensor, function: Function, domain: tuple[float, int], scale: float, precision: DType
) -> Array:
    """The ends of the segments of an int16 function, from a domain's scale and zero point.

    Each is moved by half of the error that the line makes in the middle of its segment.
    """
    least, most = integer_range(i16)
    # Each has an axis, as NumPy 1 would take a scalar times an int to float64.
    input_scale, output_scale = np.array([[domain[0]], [scale]], precision)
    first, last = input_scale * (least - domain[1]), input_scale * (most - domain[1])
    step = (last - first) / _SEGMENTS
    per_unit = float(most - least + 1) / (output_scale * most - output_scale * least)

    def steps(points: Array) -> Array:
        values = function(like.like(points, precision)).constant
        assert values is not None
        return np.asarray(values * per_unit)

    with np.errstate(all="ignore"):
        points = first + np.arange(_SEGMENTS + 1, dtype=precision) * step
        exact = steps(points)
        starts = round_away(exact[:-1])
        errors = round_away((exact[1:] + starts) / 2) - round_away(steps(points[:-1] + step / 2))
        knots = np.append(starts - round_away(errors / 2), round_away(steps(last)))
        return np.asarray(np.clip(np.nan_to_num(knots), least, most), i16)


def interpolate(x: Tensor, knots: Array) -> Tensor:
    """The int16 function that `fit` made, at integers in the range of int16."""
    wide = x.cast(i32)
    segment, offset = (wide >> _SEGMENT_BITS) + _SEGMENTS // 2, wide & (1 << _SEGMENT_BITS) - 1
    base, slope = (wide.like(part).gather(segment, 0) for part in (knots, np.diff(knots)))
    return (base + (slope * offset + (1 << _SEGMENT_BITS - 1) >> _SEGMENT_BITS)).cast(i16)


def logistic16(x: Tensor) -> Tensor:
    """The logistic function of a symmetric int16 tensor, in steps of 2**-15."""
    argument = _argument(x, whole_shifts=(0,))
    upper = _logistic_of_magnitude(argument, fraction_bits=9, limit=0x7FFF << 10)
    result = upper.where(argument.compare(">=", 0), (1 << 25) - 1 - upper)
    return (result + (1 << 9) >> 10).cast(i16)


def tanh16(x: Tensor) -> Tensor:
    """`2 * logistic(2 * x) - 1` of a symmetric int16 tensor, in steps of 2**-15."""
    argument = _argument(x, whole_shifts=(0, 1))
    upper = _logistic_of_magnitude(argument, fraction_bits=8, limit=0xFFFF << 8) - (1 << 23)
    result = upper.where(argument.compare(">=", 0), -1 - upper)
    return (result + (1 << 7) >> 8).cast(i16)


def power_of_two(scale: float) -> int | None:
    """The exponent, if the scale is a power of two or very nearly."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def _argument(x: Tensor, whole_shifts: tuple[int, ...]) -> Tensor:
    """The real value in steps of 1 / (3 * 4096)."""
    scale, _ = affine(x)
    exponent = power_of_two(scale)
    if exponent is not None and exponent + 12 in whole_shifts:
        return x.cast(i32) * (3 << exponent + 12)
    multiplier, shift = scale * 3 * 4096, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    return x.cast(i32) * int(min(multiplier, 1 << 16)) + (1 << shift >> 1) >> shift


def _logistic_of_magnitude(argument: Tensor, fraction_bits: int, limit: int) -> Tensor:
    magnitude, last = argument.unary("abs"), len(_LOGISTIC) - 1
    place = (magnitude >> fraction_bits).clamp(0, last)
    rises = np.diff(_LOGISTIC, append=_LOGISTIC[last])
    base, slope = (argument.like(np.array(part)).gather(place, 0) for part in (_LOGISTIC, rises))
    line = (base << fraction_bits) + (magnitude & (1 << fraction_bits) - 1) * slope
    return line.where(place.compare("<", last), limit)

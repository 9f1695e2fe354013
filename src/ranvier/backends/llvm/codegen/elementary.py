"""Elementary functions on vectors of float32 or float64, with no call to a library.

The float32 forms are within these units in the last place of the true value: `exp` and `log` 2,
`expm1`, `sigmoid` and `tanh` 4, `erf` 6. The others work in float64 and round once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ranvier.backends.llvm.codegen.angles import reduce_large
from ranvier.backends.llvm.codegen.values import Vec
from ranvier.graph.types import DType, f32, f64, i32, i64

# Each constant is split so that a whole multiple of the first parts is exact.
_LN2 = {f32: (0.693359375, -2.1219444005469e-4), f64: (0.6931471803691238, 1.9082149292705877e-10)}
# The same with no negative part, so that it can scale an infinity.
_POSITIVE_LN2 = _LN2 | {f32: (0.693145751953125, 1.42860682030942e-6)}
_PI = (3.141592502593994, 1.5099578831723193e-07, 1.0780605716316238e-14)
# From here on, the multiples of those parts of pi are no longer exact.
_LARGE_ANGLE = 2.0**29
# Minimax fits in x * x: erf(x) / x as a ratio up to 2.5, then (1 - erf(x)) ** (-1 / 16) up to 4.
_ERF_TOP = (1.128379143, 0.3259882439, 0.06426999558, 7.841863256e-3, 1.478495942e-4)
_ERF_BOTTOM = (1.0, 0.6222320188, 0.1643742796, 0.02331248281, 1.669717336e-3)
_ERF_TAIL = (1.047450493, 0.0807152998, 1.390730542e-3, 9.292843461e-5)
# (exp(r) - 1 - r) / r**2 for |r| up to ln(2) / 2: a fit for float32, the series for float64.
_EXP_TAIL = {
    f32: (0.499999981, 0.166665432, 0.0416672018, 0.00836658059, 0.00138825102),
    f64: tuple(1 / math.factorial(n) for n in range(2, 14)),
}
# sin(x) / x in x * x, up to pi / 2: a fit for results in float32, the series for float64.
_SINE = {
    f32: (1.0, -0.16666659513, 8.33306520324e-3, -1.98095212753e-4, 2.60558985723e-6),
    f64: tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(12)),
}
# A fit of atan(x) / x in x * x, up to 1, for results in float32.
_ARCTANGENT = (
    1.0, -0.333332990864, 0.199985482012, -0.142642407886, 0.10952181091, -0.0840343662672,
    0.0579573591269, -0.0311776126052, 0.0109144807901, -1.79359384138e-3,
)  # fmt: skip
# The series of log2((1 + s) / (1 - s)) / s in s * s, and of 2 ** r, for powers of float32.
_LOG2 = tuple(2 / math.log(2) / (2 * n + 1) for n in range(7))
_EXP2 = tuple(math.log(2) ** n / math.factorial(n) for n in range(9))
_BEYOND_FLOAT32 = 160


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """The coefficients start with the constant term."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def exp(x: Vec) -> Vec:
    reach = 104 if x.dtype == f32 else 746
    octaves, rest = _split_exp(x.clamp(-reach, reach))
    return x.k.target.scale_by_power_of_two(_small_expm1(rest) + 1, octaves.whole)


def exp_of_negative(x: Vec) -> Vec:
    """`exp` for arguments that are not positive; results below the normal range become zero."""
    octaves, rest = _split_exp(x.maximum((np.finfo(x.dtype).minexp - 1) * math.log(2)))
    power = octaves.power_of_two
    return _small_expm1(rest).multiply_add(power, power)


def expm1(x: Vec) -> Vec:
    """Half the result is worked out, since the whole power of two may overflow before it does."""
    octaves, rest = _split_exp(x.clamp(-40, (np.finfo(x.dtype).maxexp + 0.25) * math.log(2)))
    half_power = octaves.half_power_of_two
    is_tiny = abs(x) < float(np.finfo(x.dtype).eps) / 4
    return is_tiny.select(x, _small_expm1(rest).multiply_add(half_power, half_power - 0.5) * 2)


def sigmoid(x: Vec) -> Vec:
    """`1 / (1 + exp(-x))`, with `exp` as a ratio, so that one division serves both."""
    # At these bounds the power of two is infinity and zero.
    reach = np.finfo(x.dtype).maxexp * math.log(2)
    octaves, rest = _split_exp(x.clamp(-reach, reach - math.log(2)), sign=-1)
    even, odd = _exp_ratio(rest)
    rising, falling = rest.multiply_add(odd, even), (-rest).multiply_add(odd, even)
    return rising / octaves.power_of_two.multiply_add(falling, rising)


def tanh(x: Vec) -> Vec:
    """`(exp(2x) - 1) / (exp(2x) + 1)`, with `exp` as a ratio, so that one division serves both."""
    size = abs(x).minimum(20)
    octaves = _Nearest(size, 2 / math.log(2))
    # Where one part of log(2) leaves an error, the curve is too flat to show it.
    rest = octaves.real.multiply_add(-math.log(2) / 2, size)
    even, odd = _exp_ratio(rest, rate=2)
    rise = rest * odd
    top = (octaves.half_power_of_two - 0.5).multiply_add(even + rise, rise)
    return _signed_like(top / (top + (even - rise)), x)


def erf(x: Vec) -> Vec:
    """For float32 only. The tails are rounded correctly, because GELU adds 1 and sees every bit."""
    size = abs(x).minimum(4)
    square, is_tail = size * size, size > 2.5
    tail = polynomial(square, _ERF_TAIL)
    for _ in range(4):
        tail = tail * tail
    top = is_tail.select(1, size * polynomial(square, _ERF_TOP))
    ratio = top / is_tail.select(tail, polynomial(square, _ERF_BOTTOM))
    return _signed_like(is_tail.select(1 - ratio, ratio), x)


def log(x: Vec) -> Vec:
    octaves, fraction = _split_log(x)
    # log(1 + f) = 2 atanh(s) = f - s f + s**3 * series, where s = f / (2 + f).
    s = fraction / (fraction + 2)
    terms = 4 if x.dtype == f32 else 11
    series = polynomial(s * s, [2 / (2 * n + 3) for n in range(terms)])
    high, low = _POSITIVE_LN2[x.dtype]
    small = s.multiply_add((s * s).multiply_add(series, -fraction), octaves * low)
    return octaves.multiply_add(high, small + fraction)


def _split_log(x: Vec) -> tuple[Vec, Vec]:
    """`n` and a small `f` such that `x = 2**n * (1 + f)`. Both are exact."""
    k, info, whole = x.k, np.finfo(x.dtype), _integer(x.dtype)
    is_usual = (x >= float(info.smallest_normal)) & (x < math.inf)
    normal, correction = k.variable(x), k.variable(x.like(0))
    with k.when(k.target.any(~is_usual)):
        is_subnormal = (x > 0) & (x < float(info.smallest_normal))
        normal.value = is_usual.select(x, is_subnormal.select(x * 2.0**60, 1))
        special = x.compare("==", 0).select(-math.inf, (x < 0).select(math.nan, x))
        # Infinity or NaN octaves carry through to the result.
        correction.value = is_usual.select(0, is_subnormal.select(-60, special))
    bits = normal.value.bitcast(whole)
    exponent = bits - x.like(math.sqrt(0.5)).bitcast(whole) >> info.nmant
    fraction = (bits - (exponent << info.nmant)).bitcast(x.dtype) - 1
    return exponent.cast(i32).cast(x.dtype) + correction.value, fraction


def sin(x: Vec) -> Vec:
    return _sine(x, quarter_turns=0)


def cos(x: Vec) -> Vec:
    return _sine(x, quarter_turns=1)


def power(x: Vec, y: Vec) -> Vec:
    target = x.k.target
    size = _power_of_float32(abs(x), y) if x.dtype == f32 else exp(y * log(abs(x)))
    size = abs(x).compare("==", 1).select(y.is_nan().select(y, 1), size)
    is_whole = target.round(y, "trunc").compare("==", y)
    if x.dtype == f64:
        # With no wider type to round from, only multiplying keeps 3 ** 6 a whole number.
        size = (is_whole & (y > 0) & (y < 64)).select(_small_power(abs(x), y), size)
    is_odd = is_whole & target.round(y * 0.5, "trunc").compare("!=", y * 0.5)
    result = is_odd.select(size.generic("copysign", x), size)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return (y.compare("==", 0) | x.compare("==", 1)).select(1, result)


def atan2(rise: Vec, run: Vec) -> Vec:
    steep = abs(rise) > abs(run)
    small, large = steep.select(abs(run), abs(rise)), steep.select(abs(rise), abs(run))
    # Two zeros lie along the axis, and two infinities on the diagonal.
    is_equal = small.compare("==", large)
    top = is_equal.select(large.compare("==", 0).select(small, 1), small)
    slope = top.cast(f64) / is_equal.select(1, large).cast(f64)
    series: Sequence[float] = _ARCTANGENT
    if rise.dtype == f64:
        # Halving the angle twice brings the series within reach.
        for _ in range(2):
            slope = slope / (slope.multiply_add(slope, 1).generic("sqrt") + 1)
        series = [4 * (-1) ** n / (2 * n + 1) for n in range(12)]
    angle = slope * polynomial(slope * slope, series)
    angle = steep.select(math.pi / 2 - angle, angle)
    angle = (run.bitcast(_integer(run.dtype)) < 0).select(math.pi - angle, angle)
    return angle.cast(rise.dtype).generic("copysign", rise)


def remainder(a: Vec, b: Vec) -> Vec:
    """C's `fmod` for float32: long division in float64, where 24 bits at a time are exact."""
    k = a.k
    rest, divisor = k.variable(abs(a).cast(f64)), abs(b).cast(f64)
    is_long = k.target.any(abs(a) >= abs(b) * 2.0**24)
    step = k.variable(is_long.select(divisor * 2.0**264, divisor))
    with k.loop(0, k.symbol(is_long.select(k.index(12), 1)), runs=True):
        quotient = k.target.round(rest.value / step.value, "trunc")
        reduced = rest.value - quotient * step.value
        rest.value = quotient.compare("==", 0).select(rest.value, reduced)
        step.value = step.value * 2.0**-24
    return rest.value.cast(f32).generic("copysign", a)


def _signed_like(size: Vec, model: Vec) -> Vec:
    """`copysign` for a size that is not negative, which takes one instruction less."""
    whole = _integer(size.dtype)
    return (size.bitcast(whole) | model.bitcast(whole) & 1 << size.bits - 1).bitcast(size.dtype)


def _in_two_chains(x: Vec, coefficients: Sequence[float]) -> Vec:
    """A long `polynomial`, whose even and odd terms do not wait for each other."""
    even, odd = (polynomial(x * x, coefficients[parity::2]) for parity in (0, 1))
    return odd.multiply_add(x, even)


def _power_of_float32(x: Vec, y: Vec) -> Vec:
    """`2 ** (y * log2(x))` in float64, with only as many terms as float32 can show."""
    octaves, fraction = (part.cast(f64) for part in _split_log(x))
    s = fraction / (fraction + 2)
    log2 = s.multiply_add(_in_two_chains(s * s, _LOG2), octaves)
    exponent = (y.cast(f64) * log2).clamp(-_BEYOND_FLOAT32, _BEYOND_FLOAT32)
    whole = _Nearest(exponent, 1)
    return (_in_two_chains(exponent - whole.real, _EXP2) * whole.power_of_two).cast(f32)


def _small_power(x: Vec, exponent: Vec) -> Vec:
    bits, result = exponent.is_nan().select(0, exponent.clamp(0, 63)).cast(i32), x.like(1)
    for bit in range(6):
        result, x = (bits & 1 << bit).compare("!=", 0).select(result * x, result), x * x
    return result


def _integer(dtype: DType) -> DType:
    return i32 if dtype == f32 else i64


class _Nearest:
    """`x * factor` rounded to a whole number."""

    def __init__(self, x: Vec, factor: float) -> None:
        self._info = np.finfo(x.dtype)
        # Adding this pushes the fraction out, and leaves an exponent's field in the low bits.
        self._magic = x.like(1.5 * 2.0**self._info.nmant + self._info.maxexp - 1)
        self._shifted = x.multiply_add(factor, self._magic)
        self.real = self._shifted - self._magic

    @property
    def whole(self) -> Vec:
        dtype = _integer(self.real.dtype)
        return self._shifted.bitcast(dtype) - self._magic.bitcast(dtype)

    @property
    def power_of_two(self) -> Vec:
        dtype = self.real.dtype
        return (self._shifted.bitcast(_integer(dtype)) << self._info.nmant).bitcast(dtype)

    @property
    def half_power_of_two(self) -> Vec:
        dtype = self.real.dtype
        return (self._shifted.bitcast(_integer(dtype)) - 1 << self._info.nmant).bitcast(dtype)


def _split_exp(x: Vec, sign: int = 1) -> tuple[_Nearest, Vec]:
    """`n` and a small `r` such that `x = sign * n * log(2) + r`."""
    octaves = _Nearest(x, sign / math.log(2))
    for part in _LN2[x.dtype]:
        x = octaves.real.multiply_add(-sign * part, x)
    return octaves, x


def _small_expm1(r: Vec) -> Vec:
    return (r * r).multiply_add(polynomial(r, _EXP_TAIL[r.dtype]), r)


def _exp_ratio(r: Vec, rate: int = 1) -> tuple[Vec, Vec]:
    """Padé's `even` and `odd`, such that `exp(rate * r) = (even + r * odd) / (even - r * odd)`."""
    order = 3 if r.dtype == f32 else 6
    terms = [rate**n * math.comb(order, n) / math.perm(2 * order, n) for n in range(order + 1)]
    return polynomial(r * r, terms[::2]), polynomial(r * r, terms[1::2])


def _sine(angle: Vec, quarter_turns: int) -> Vec:
    """`sin(angle + quarter_turns * pi / 2)`."""
    k, wide = angle.k, angle.cast(f64)
    half_turns, x = _Nearest(wide + math.pi / 2 if quarter_turns else wide, 1 / math.pi), wide
    multiple = half_turns.real - 0.5 if quarter_turns else half_turns.real
    for part in _PI:
        x = multiple.multiply_add(-part, x)
    reduced = k.variable((x.bitcast(i64) ^ half_turns.whole << 63).bitcast(f64))
    is_large = abs(angle) >= _LARGE_ANGLE
    with k.when(k.target.any(is_large)):
        exact = (abs(angle) < math.inf).select(
            reduce_large(wide, quarter_turns, angle.dtype), math.nan
        )
        reduced.value = is_large.select(exact, reduced.value)
    x = reduced.value
    return (x * polynomial(x * x, _SINE[angle.dtype])).cast(angle.dtype)

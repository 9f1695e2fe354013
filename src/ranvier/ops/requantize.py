"""Scaling integers by a real number, with each format's exact rounding."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import numpy as np

from ranvier.graph.facts import Facts
from ranvier.graph.types import Array, DType, TensorType, f64, i32, i64, integer_range, is_integer
from ranvier.ops.elementwise import Elementwise, round_away


class Rounding(Enum):
    """How `x * multiplier / 2**shift` becomes an integer."""

    # Add a half to the 64-bit product and shift once.
    SINGLE = "single"
    # gemmlowp: round to the product's high half, then shift, rounding half away from zero.
    DOUBLE = "double"
    # TOSA's DOUBLE_ROUND: SINGLE, with a further 2**30 away from zero if the shift is over 31.
    TOSA_DOUBLE = "tosa_double"
    # The multiplier is a float64, the shift is unused, and halves round away from zero.
    REAL = "real"


@dataclass(frozen=True)
class Requantize(Elementwise):
    """`saturate(round(x * multiplier / 2**shift) + zero_point)`.

    `x` is int32, or int64 for SINGLE and REAL. `multiplier` and `shift` are int32, and the shift
    is held to 0..62. `bounds` narrows the saturation: a following clamp folds into it.
    """

    rounding: Rounding
    dtype: DType
    zero_point: int = 0
    bounds: tuple[int, int] | None = None

    @property
    def range(self) -> tuple[int, int]:
        return self.bounds or integer_range(self.dtype)

    def infer(
        self, facts: Facts, x: TensorType, multiplier: TensorType, shift: TensorType
    ) -> TensorType:
        x.expect_dtype(i32, *([i64] if self.rounding in (Rounding.SINGLE, Rounding.REAL) else []))
        multiplier.expect_dtype(f64 if self.rounding is Rounding.REAL else i32)
        shift.expect_dtype(i32)
        fits = is_integer(self.dtype) and (self.dtype.itemsize < 4 or self.dtype == i32)
        facts.require(fits, because=f"cannot requantize to {self.dtype}")
        least, most = integer_range(self.dtype)
        facts.require(
            least <= self.zero_point <= most,
            because=f"the zero point {self.zero_point} does not fit {self.dtype}",
        )
        return TensorType(self.dtype, facts.broadcast(x.shape, multiplier.shape, shift.shape))

    def reference(self, x: Array, multiplier: Array, shift: Array) -> Array:
        multiplier, shift = np.broadcast_arrays(multiplier, np.clip(shift, 0, 62).astype(i64))
        if self.rounding is Rounding.REAL:
            scaled = round_away(np.nan_to_num(x.astype(f64) * multiplier))
        elif self.rounding is Rounding.DOUBLE:
            raised = (x.astype(i64) << np.maximum(31 - shift, 0)).astype(i32)
            half = _high_half(raised, multiplier)
            scaled = _shift_away_from_zero(half, np.maximum(shift - 31, 0))
        else:
            nudge = (1 << shift) >> 1
            if self.rounding is Rounding.TOSA_DOUBLE:
                nudge = nudge + np.where(shift > 31, np.where(x >= 0, 1 << 30, -(1 << 30)), 0)
            scaled = (x.astype(i64) * multiplier.astype(i64) + nudge) >> shift
        low, high = self.range
        inside = np.minimum(np.maximum(scaled, low - self.zero_point), high - self.zero_point)
        return np.asarray(inside + self.zero_point).astype(self.dtype)


def _high_half(a: Array, b: Array) -> Array:
    """gemmlowp's saturating, rounding, doubling high multiply."""
    return np.asarray(np.minimum((a.astype(i64) * b.astype(i64) + (1 << 30)) >> 31, (1 << 31) - 1))


def _shift_away_from_zero(x: Array, shift: Array) -> Array:
    """gemmlowp's rounding divide by a power of two."""
    return np.asarray(np.sign(x) * ((np.abs(x) + ((1 << shift) >> 1)) >> shift))

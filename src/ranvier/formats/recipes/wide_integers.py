"""Means and lengths of integers, exact although the sums on the way pass 64 bits.

A number is split into 32-bit halves, and each half is summed apart. That has room for 2^31 terms.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ranvier.graph.dims import Dim
from ranvier.graph.types import f64, i64, integer_range, u64
from ranvier.ops.tensor import Tensor

_LOW_HALF = (1 << 32) - 1


def mean(x: Tensor, axes: Sequence[int], count: Dim) -> Tensor:
    """The mean, truncated. The axes stay."""
    if x.dtype.itemsize < 8:
        return (x.cast(i64).reduce("add", axes) / count).cast(x.dtype)
    high, low = (half.reduce("add", axes) for half in (x >> 32, x & _LOW_HALF))
    # Long division, in two digits.
    rest = (high.binary("floor_mod", count).cast(u64) << 32) + low.cast(u64)
    floor = (high.binary("floor_div", count) << 32) + (rest / count).cast(x.dtype)
    rounds_up = floor.compare("<", 0) & rest.binary("rem", count).compare("!=", 0)
    return floor + rounds_up.cast(x.dtype)


def length(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The square root of the sum of squares, truncated and saturated. The axes stay."""
    # The least integer is its own negation, but has the right bits as an unsigned one.
    sizes = (x.cast(i64).unary("abs") if x.dtype.kind == "i" else x).cast(u64)
    total, real = _square(sizes).total(axes), x.cast(f64)
    estimate = (real * real).reduce("add", axes).unary("sqrt")
    # One step of Newton's method comes within 1 of the root.
    root = estimate.cast(u64)
    step = total.minus(_square(root)) / (2 * estimate).clamp(1)
    root = root + step.unary("round_even").cast(i64).cast(u64)
    root = root - total.minus(_square(root)).compare("<", 0).cast(u64)
    most = integer_range(x.dtype)[1]
    has_wrapped = estimate.compare(">", 0.75 * most) & root.compare("<", most // 2)
    overflows = estimate.compare(">", 1.5 * most) | has_wrapped
    return root.clamp(high=most).where(~overflows, root.like(most)).cast(x.dtype)


class _Wide(NamedTuple):
    """`high * 2^64 + low`, in two uint64."""

    high: Tensor
    low: Tensor

    def total(self, axes: Sequence[int]) -> _Wide:
        bottom = (self.low & _LOW_HALF).reduce("add", axes)
        middle = (self.low >> 32).reduce("add", axes) + (bottom >> 32)
        high = self.high.reduce("add", axes) + (middle >> 32)
        return _Wide(high, (middle << 32) | (bottom & _LOW_HALF))

    def minus(self, other: _Wide) -> Tensor:
        """The difference as a float64, which has the right sign however small it is."""
        low = (self.low - other.low).cast(i64)
        carry = low.compare("<", 0).cast(u64) - self.low.compare("<", other.low).cast(u64)
        return (self.high - other.high + carry).cast(i64).cast(f64) * 2.0**64 + low.cast(f64)


def _square(x: Tensor) -> _Wide:
    high, low = x >> 32, x & _LOW_HALF
    carried = (high * low + (low * low >> 33)) >> 31
    return _Wide(high * high + carried, x * x)

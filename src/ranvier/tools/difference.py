"""How far one tensor is from another."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ranvier.graph.strings import STRING_KINDS, Vocabulary
from ranvier.graph.types import Array
from ranvier.tools.units import several

FLOAT_TOLERANCE = 1e-4
# For the outputs of a network whose precision is "fast".
FAST_TOLERANCE = 3e-3


class Difference(NamedTuple):
    """`largest` is the largest absolute error; `relative` is that over the largest expected
    magnitude. Both are infinite if the shapes differ, or a NaN or an infinity is misplaced."""

    largest: float
    relative: float
    rms: float
    unequal: int
    integers: bool

    def within(self, tolerance: float | None = None) -> bool:
        """With no tolerance, integers must be equal and floats within `FLOAT_TOLERANCE`."""
        if tolerance is None:
            return self.unequal == 0 if self.integers else self.relative <= FLOAT_TOLERANCE
        return self.relative <= tolerance

    def __str__(self) -> str:
        if not self.unequal:
            return "equal"
        if math.isinf(self.largest):
            return "another shape, or a NaN or an infinity"
        if self.integers:
            return several(int(self.largest), "step")
        return f"{self.relative:.1e}"


EQUAL = Difference(0.0, 0.0, 0.0, 0, integers=False)


def difference(found: Array, expected: Array) -> Difference:
    if found.dtype.kind in STRING_KINDS and expected.dtype.kind in STRING_KINDS:
        words = Vocabulary(tuple({*found.ravel().tolist(), *expected.ravel().tolist()}))
        found, expected = words.encode(found), words.encode(expected)
    integers = found.dtype.kind in "biu" and expected.dtype.kind in "biu"
    if found.shape != expected.shape:
        return Difference(math.inf, math.inf, math.inf, max(expected.size, 1), integers)
    wide = np.complex128 if "c" in (found.dtype.kind, expected.dtype.kind) else np.float64
    a, b = found.astype(wide).ravel(), expected.astype(wide).ravel()
    # Integers are compared as they are: float64 cannot tell neighbouring int64 values apart.
    same = (found == expected).ravel() if integers else (a == b) | (np.isnan(a) & np.isnan(b))
    if same.all():
        return EQUAL._replace(integers=integers)
    with np.errstate(all="ignore"):
        errors = np.abs(a[~same] - b[~same])
        errors[np.isnan(errors)] = np.inf
        if integers:
            errors = np.maximum(errors, 1)
        rms = math.sqrt(float(np.square(errors).sum()) / same.size)
    largest = float(errors.max())
    scale = magnitude(b)
    relative = largest / scale if scale else math.inf
    return Difference(largest, relative, rms, errors.size, integers)


def magnitude(x: Array) -> float:
    """That of the largest finite element."""
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def worst(found: list[Array], expected: list[Array]) -> Difference:
    """The difference of the output that is furthest off."""
    if len(found) != len(expected):
        return Difference(math.inf, math.inf, math.inf, 1, integers=False)
    pairs = zip(found, expected, strict=True)
    differences = [difference(np.asarray(a), np.asarray(b)) for a, b in pairs]
    return max(differences, key=lambda d: (not d.within(), d.relative), default=EQUAL)

"""Float weights as 16-bit integers, with all else that `families.normed` needs of them.

Each input channel is first balanced: its weights are divided by their usual size, by which the
kernel multiplies the input. So a feature is as large as its effect, and one that is huge only
because its weights are tiny does not drown the others. Each column is then scaled to one Euclidean
norm and rounded. What rounding lost is kept as a bfloat16, in pages that are read only to do a sum
again in floats. The two halves take the room of the float that they replace.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.facts import Facts
from ranvier.graph.op import Op
from ranvier.graph.types import Array, TensorType, f32, i32, u32
from ranvier.ops.movement import concrete

# No sum exceeds the product of two norms, which stays under 2**31 with what rounding adds to them.
# An input's norm also bounds its elements, so the kernel need not look for the largest.
INPUT_NORM, WEIGHT_NORM = 32_700, 65_000
# A sum's error is about 21,000, whatever its operands. One below this has under six good bits.
FAINT = 1 << 20
# The error grows as the root of the depth, and is about half of bfloat16's here.
MOST_DEPTH = 1 << 14
STEPS_TOGETHER = 4
_PITCH_GRANULE = 32
_HEADER_WORDS = 16
_LARGEST = 32_767
_NEGLIGIBLE = 1e-30
_BALANCING_ROUNDS = 2
_WEIGHTS_AT_ONCE = 1 << 16


def steps_of(depth: Dim) -> Dim:
    """A step is a pair of weights from each column."""
    return dims.ceil_divide(depth, 2 * STEPS_TOGETHER) * STEPS_TOGETHER


def pitch_of(depth: Dim) -> Dim:
    """The elements that a row of the input takes, with the zeros that fill its last vector."""
    return dims.ceil_divide(depth, _PITCH_GRANULE) * _PITCH_GRANULE


class Layout(NamedTuple):
    """Where the parts of a stack of matrices lie, in 32-bit words. Each part has all matrices."""

    matrices: int
    depth: int
    columns: int
    width: int

    @property
    def panels(self) -> int:
        return -(-self.columns // self.width)

    @property
    def panel_words(self) -> int:
        (steps,) = concrete((steps_of(self.depth),))
        return steps * self.width

    def integers(self, matrix: Dim, panel: Dim) -> Dim:
        """(steps, width) pairs."""
        return (matrix * self.panels + panel) * self.panel_words

    def remainders(self, matrix: Dim, panel: Dim) -> Dim:
        return self.integers(self.matrices + matrix, panel)

    def scales(self, matrix: Dim, panel: Dim) -> Dim:
        """What 1 stands for in each column, and then the sum below which each is faint."""
        return self.remainders(self.matrices, 0) + (matrix * self.panels + panel) * 2 * self.width

    def header(self, matrix: Dim) -> Dim:
        """One word, which is 1 if every weight is finite."""
        return self.scales(self.matrices, 0) + matrix * (_HEADER_WORDS + pitch_of(self.depth))

    def balances(self, matrix: Dim) -> Dim:
        return self.header(matrix) + _HEADER_WORDS

    @property
    def words(self) -> Dim:
        return self.header(self.matrices)


@dataclass(frozen=True)
class PackNormed(Op):
    """(matrices, depth, columns) of float32 as the words of a `Layout`."""

    layout: Layout

    def infer(self, facts: Facts, weights: TensorType) -> TensorType:
        return TensorType(i32, (1, 1, 1, self.layout.words))

    def reference(self, weights: Array) -> Array:
        packed = np.zeros(concrete((self.layout.words,)), i32)
        for number, matrix in enumerate(weights):
            self._pack(packed, number, matrix)
        return packed.reshape(1, 1, 1, -1)

    def _pack(self, packed: Array, number: int, matrix: Array) -> None:
        layout, (depth, columns), width = self.layout, matrix.shape, self.layout.width
        is_finite = bool(np.isfinite(matrix).all())
        balances = balance(matrix if is_finite else _finite_part(matrix))
        if not is_finite:
            balances[balances == 0] = 1
        _part(packed, layout.header(number), 1)[:] = is_finite
        _part(packed, layout.balances(number), depth)[:] = balances.view(i32)
        divisors = np.where(balances > 0, balances, f32.type(1))[:, None]
        at_once = max(_WEIGHTS_AT_ONCE // (depth * width), 1)
        for first in range(0, layout.panels, at_once):
            panels = min(at_once, layout.panels - first)
            some = matrix[:, first * width : min((first + panels) * width, columns)]
            block = np.zeros((2 * layout.panel_words // width, panels * width), f32)
            np.divide(some, divisors, out=block[:depth, : some.shape[1]])
            integers, remainders, scales = _rounded(block, is_finite)
            faint = np.where(scales > 0, FAINT, 0).astype(i32)
            for start, rows in (
                (layout.integers(number, first), integers),
                (layout.remainders(number, first), remainders),
                (layout.scales(number, first), np.stack([scales.view(i32), faint])),
            ):
                by_panel = _part(packed, start, rows.size).reshape(panels, -1, width)
                by_panel[...] = rows.reshape(-1, panels, width).swapaxes(0, 1)


def balance(matrix: Array) -> Array:
    """The usual size of each row's weights, when all columns count alike.

    None is over its row's largest weight, so a balanced input overflows only where a product does.
    """
    sizes = np.abs(matrix)
    share = np.full(matrix.shape[1], 1 / matrix.shape[1], f32)
    means = rows = np.einsum("ij,j->i", sizes, share)
    for _ in range(_BALANCING_ROUNDS):
        columns = np.einsum("ij,i->j", sizes, _reciprocal(rows))
        rows = np.einsum("ij,j->i", sizes, share * _reciprocal(columns))
    is_known = (rows > _NEGLIGIBLE) & np.isfinite(rows)
    if not is_known.any():
        return np.asarray(means)
    return np.where(is_known, rows * (means[is_known] / rows[is_known]).min(), means)


def _rounded(block: Array, is_finite: bool) -> tuple[Array, Array, Array]:
    """Pairs of integers, pairs of their remainders, and what 1 stands for in each column."""
    finite = block if is_finite else _finite_part(block)
    peaks = np.maximum(finite.max(0), -finite.min(0))
    peaks[peaks == 0] = 0 if is_finite else 1
    units = finite / np.where(peaks > 0, peaks, f32.type(1))
    norms = np.sqrt(np.einsum("ij,ij->j", units, units))
    gains = WEIGHT_NORM / np.maximum(norms, f32.type(WEIGHT_NORM / _LARGEST))
    units *= gains
    nearest = np.rint(units)
    units -= nearest
    if not is_finite:
        units[np.isinf(block)], units[np.isnan(block)] = block[np.isinf(block)], np.nan
    remainders = (units.view(u32) + 0x8000 >> 16).view(i32)
    return _paired(nearest.astype(i32)), _paired(remainders), peaks / gains


def _paired(halves: Array) -> Array:
    return np.asarray(halves[::2] & 0xFFFF | halves[1::2] << 16)


def _reciprocal(x: Array) -> Array:
    return np.divide(1, x, out=np.zeros_like(x), where=x > _NEGLIGIBLE)


def _finite_part(x: Array) -> Array:
    return np.nan_to_num(x, nan=0, posinf=0, neginf=0)


def _part(packed: Array, start: Dim, count: int) -> Array:
    assert isinstance(start, int)
    return packed[start : start + count]

"""Float weights scaled to one norm, with all else that `families.normed` needs of them.

Each input channel is first balanced: its weights are divided by their usual size, by which the
kernel multiplies the input. So a feature is as large as its effect, and one that is huge only
because its weights are tiny does not drown the others. Each column is then scaled to one Euclidean
norm.

The weights are rounded to 16-bit integers, and what that lost is kept as a bfloat16, in pages that
are read only to do a sum again in floats. The two halves take the room of the float.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.facts import Facts
from ranvier.graph.op import Op
from ranvier.graph.types import Array, TensorType, f32, i32, u32
from ranvier.ops.movement import concrete

# No sum exceeds the product of two norms, which stays under 2**31 with what rounding adds to them.
# An input's norm also bounds its elements, so the kernel need not look for the largest.
INPUT_NORM, WEIGHT_NORM = 32_700, 65_000
# A sum's error is about 21,000 whatever its operands, so one below this has under 6 good bits.
_FAINT = 1 << 20
# The error of integers grows as the root of the depth, and is about half of bfloat16's here.
MOST_DEPTH = 1 << 14
# A step is a pair of integers from each column. Where a product `crosses`, it takes these steps of
# each turn two at a time.
STEPS_PER_TURN = 8
CROSSED_STEPS = (0, 1), (2, 3), (4, 5)
# Memory delivers a third more from several places at once, so each has its share of every turn.
STREAMS = 4
STEPS_PER_STREAM = STEPS_PER_TURN // STREAMS
# Keeps the streams from falling in the same sets of a cache.
_STAGGER_WORDS = 17 * 16
_PITCH_GRANULE = 32
_HEADER_WORDS = 16
_COLUMN_ROWS = 3
_LARGEST = 32_767
_NEGLIGIBLE = 1e-30
_BALANCING_ROUNDS = 2
_WEIGHTS_AT_ONCE = 1 << 16


def steps_of(depth: Dim, dot: Dot) -> Dim:
    return dims.ceil_divide(depth, dot.group * STEPS_PER_TURN) * STEPS_PER_TURN


def pitch_of(depth: Dim) -> Dim:
    """The elements that a row of the input takes, with the zeros that fill its last vector."""
    return dims.ceil_divide(depth, _PITCH_GRANULE) * _PITCH_GRANULE


def step_offset(turn: Dim, step: Dim, width: int, gap: Dim) -> Dim:
    """The words from a panel's start to a step of one of its turns. Streams are `gap` apart."""
    stream, within = step // STEPS_PER_STREAM, step % STEPS_PER_STREAM
    return stream * gap + (turn * STEPS_PER_STREAM + within) * width


class Method(NamedTuple):
    """How scaled operands are multiplied: see `families.normed_tile`."""

    dot: Dot
    crosses: bool


class Layout(NamedTuple):
    """Where the parts of a stack of matrices lie, in 32-bit words. Each part has all matrices."""

    method: Method
    matrices: int
    depth: int
    columns: int
    width: int

    @property
    def panels(self) -> int:
        return -(-self.columns // self.width)

    @property
    def steps(self) -> int:
        (steps,) = concrete((steps_of(self.depth, self.method.dot),))
        return steps

    @property
    def panel_words(self) -> int:
        return self.steps * self.width

    @property
    def gap(self) -> int:
        return self.matrices * self.panels * self.panel_words // STREAMS + _STAGGER_WORDS

    def panel(self, matrix: Dim, panel: Dim) -> Dim:
        """Its start in the first stream."""
        return (matrix * self.panels + panel) * (self.panel_words // STREAMS)

    def remainders(self, matrix: Dim, panel: Dim) -> Dim:
        return STREAMS * self.gap + self.panel(matrix, panel)

    def scales(self, matrix: Dim, panel: Dim) -> Dim:
        """What 1 stands for in each column; the sum below which it is faint; its crossed start."""
        before = 2 * STREAMS * self.gap
        return before + (matrix * self.panels + panel) * _COLUMN_ROWS * self.width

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
        method, is_finite = layout.method, bool(np.isfinite(matrix).all())
        balances = balance(matrix if is_finite else _finite_part(matrix))
        if not is_finite:
            balances[balances == 0] = 1
        _part(packed, layout.header(number), 1)[:] = is_finite
        _part(packed, layout.balances(number), depth)[:] = balances.view(i32)
        divisors = np.where(balances == 0, f32.type(1), balances)[:, None]
        at_once = max(_WEIGHTS_AT_ONCE // (depth * width), 1)
        for first in range(0, layout.panels, at_once):
            panels = min(at_once, layout.panels - first)
            some = matrix[:, first * width : min((first + panels) * width, columns)]
            block = np.zeros((layout.steps * method.dot.group, panels * width), f32)
            np.divide(some, divisors, out=block[:depth, : some.shape[1]])
            scales, *parts = _in_integers(method, block, is_finite)
            _put_panels(packed, layout.scales(number, first), scales, width)
            for place, words in zip((layout.panel, layout.remainders), parts, strict=True):
                turns = words.reshape(-1, STREAMS, STEPS_PER_STREAM, panels * width)
                for stream in range(STREAMS):
                    start = place(number, first) + stream * layout.gap
                    _put_panels(packed, start, turns[:, stream], width)


def _put_panels(packed: Array, start: Dim, rows: Array, width: int) -> None:
    """Store all the rows of each `width` columns together."""
    by_panel = np.moveaxis(rows.reshape(*rows.shape[:-1], -1, width), -2, 0)
    _part(packed, start, rows.size).reshape(by_panel.shape)[...] = by_panel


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


def _in_integers(method: Method, block: Array, is_finite: bool) -> list[Array]:
    """The words of the scales, of the weights and of their remainders."""
    units = block if is_finite else _finite_part(block)
    peaks, norms = _peaks_and_norms(units, is_finite)
    # Crossing adds a weight to an input.
    largest = _LARGEST // 2 if method.crosses else _LARGEST
    gains = WEIGHT_NORM / np.maximum(norms, f32.type(WEIGHT_NORM / largest))
    units *= gains
    nearest = np.rint(units)
    units -= nearest
    if not is_finite:
        units[np.isinf(block)], units[np.isnan(block)] = block[np.isinf(block)], np.nan
    integers, remainders = nearest.astype(i32), (units.view(u32) + 0x8000 >> 16).view(i32)
    faint = np.where(peaks > 0, _FAINT, 0).astype(i32)
    scales = (peaks / gains).view(i32), faint, _crossed_start(integers)
    return [np.stack(scales), _paired(integers), _paired(remainders)]


def _peaks_and_norms(block: Array, may_be_zero: bool) -> tuple[Array, Array]:
    """Each column's largest magnitude, by which it is divided in place, and its norm after that."""
    peaks = np.maximum(block.max(0), -block.min(0))
    peaks[peaks == 0] = 0 if may_be_zero else 1
    block /= np.where(peaks > 0, peaks, f32.type(1))
    return peaks, np.sqrt(np.einsum("ij,ij->j", block, block))


def _crossed_start(block: Array) -> Array:
    """Takes away the products of weights with each other."""
    turns = block.reshape(-1, STEPS_PER_TURN, 2, block.shape[1])
    products = (np.einsum("tgj,tgj->j", turns[:, a], turns[:, b]) for a, b in CROSSED_STEPS)
    return np.asarray(-sum(products))


def _paired(halves: Array) -> Array:
    return np.asarray(halves[::2] & 0xFFFF | halves[1::2] << 16)


def _reciprocal(x: Array) -> Array:
    return np.divide(1, x, out=np.zeros_like(x), where=x > _NEGLIGIBLE)


def _finite_part(x: Array) -> Array:
    return np.nan_to_num(x, nan=0, posinf=0, neginf=0)


def _part(packed: Array, start: Dim, count: int) -> Array:
    assert isinstance(start, int)
    return packed[start : start + count]

"""Which float products `precision="fast"` does in 16-bit integers, and in what tiles."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.families.normed_tile import MOST_ROWS
from ranvier.backends.llvm.lowering.arithmetics import Arithmetic, Floats, constant_channels
from ranvier.backends.llvm.machine_ops import NormedGemm
from ranvier.backends.llvm.normed_weights import MOST_DEPTH, Layout, PackNormed
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import f32, i16
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor

# The cycles that it takes to round a vector of the input, to finish one of sums, and for a row.
_PER_INPUT, _PER_RESULT, _PER_ROW = 3, 2.5, 14
_SEPARATE_ADD_COST = 1.25
_LEAST_GAIN = 1.1
# Narrower layers may be folded, which fills their vectors.
_LEAST_VECTORS = 2
_MOST_VECTORS = 5
_SAMPLED_COLUMNS = 32
# Trained weights spread over a third to a tenth of the depth.
_LEAST_SPREAD = 1 / 24


@dataclass(frozen=True, eq=False)
class NormedFloats(Floats):
    """The kernel rounds rows of floats, and multiplies them with `integers`."""

    integers: Dot

    @classmethod
    def improve(cls, plain: Arithmetic) -> NormedFloats | None:
        product, dots = plain.nodes[0], plain.target.matrix_dots
        integers = next((dot for dot in dots if (dot.inputs, dot.group) == (i16, 2)), None)
        is_dense = isinstance(product.op, ops.Conv2d | ops.MatMul)
        if not integers or not is_dense or plain.dot.sums != f32 or not constant_channels(product):
            return None
        normed = cls(**vars(plain), integers=integers)
        size, columns = concrete((product.inputs[1].type.size, constant_channels(product)))
        return normed if normed.pays(size // columns, columns) and _is_spread(product) else None

    def pays(self, depth: int, columns: int) -> bool:
        fits = depth <= MOST_DEPTH and columns >= _LEAST_VECTORS * self.target.lanes(f32)
        before, after = (row_cycles(way, depth, columns) for way in (in_floats(self), self))
        return fits and before >= _LEAST_GAIN * after

    def product(self, weights: Tensor, rows: Dim, depth_axes: int) -> tuple[NormedGemm, Tensor]:
        """The operator and its packed weights, for (matrices, depth, columns)."""
        (matrices, depth, columns), lanes = concrete(weights.shape), self.target.lanes(f32)
        height, vectors = self._tile(rows, -(-columns // lanes))
        layout = Layout(matrices, depth, columns, vectors * lanes)
        op = NormedGemm(
            *(self.dot, columns, depth_axes, height, vectors),
            cache_bytes=self.target.tuning.cache_bytes,
            integers=self.integers,
            layout=layout,
        )
        return op, weights.apply(PackNormed(layout))

    def _tile(self, rows: Dim, total_vectors: int) -> tuple[int, int]:
        """The last panel is computed whole, and the last rows take a lower tile."""
        dot, tallest = self.integers, max(min(dims.range_of(rows)[1], MOST_ROWS), 1)

        def cycles(tile: tuple[int, int]) -> float:
            height, vectors = tile
            return -(-total_vectors // vectors) * dot.step_cycles(height, vectors) / height

        tiles = [
            (height, vectors)
            for vectors in range(1, _MOST_VECTORS + 1)
            for height in range(1, tallest + 1)
            if dot.registers(height, vectors) <= self.target.registers
        ]
        return min(tiles, key=cycles)


def in_floats(arithmetic: Floats) -> Floats:
    return Floats(**{field.name: getattr(arithmetic, field.name) for field in fields(Floats)})


def row_cycles(arithmetic: Arithmetic, depth: int, columns: int) -> float:
    """What each row of a float product costs."""
    lanes = arithmetic.target.lanes(f32)
    vectors = -(-columns // lanes)
    plain = depth * vectors / 2
    if not isinstance(arithmetic, NormedFloats):
        return plain
    products = plain / 2 * (_SEPARATE_ADD_COST if arithmetic.integers.temporaries else 1)
    return products + _PER_INPUT * depth / lanes + _PER_RESULT * vectors + _PER_ROW


def _is_spread(product: Node[Op]) -> bool:
    """Whether columns read much of the depth, as those of a bank of filters do not.

    A column that reads a few features gains nothing from the rest of a row's norm but its error.
    """
    weights, columns = product.inputs[1].constant, constant_channels(product)
    assert weights is not None
    is_by_row = isinstance(product.op, ops.Conv2d)
    by_column = weights if is_by_row else np.moveaxis(weights, -1, 0)
    sample = by_column[:: max(columns // _SAMPLED_COLUMNS, 1)].astype(float)
    squares = np.square(sample.reshape(len(sample), -1))
    with np.errstate(all="ignore"):
        # Neither a column's scale nor a feature's matters, as both are balanced away.
        squares = np.nan_to_num(squares / squares.sum(1, keepdims=True))
        squares = np.nan_to_num(squares / squares.sum(0))
        features = squares.sum(1) ** 2 / np.square(squares).sum(1)
    return bool((features < _LEAST_SPREAD * squares.shape[1]).mean() <= 0.25)

"""Which float products are done in 16-bit integers, how, and in what tiles."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.target import Tuning
from ranvier.backends.llvm.families.normed_tile import MOST_ROWS
from ranvier.backends.llvm.lowering.arithmetics import Arithmetic, Floats, constant_channels
from ranvier.backends.llvm.machine_ops import NormedGemm
from ranvier.backends.llvm.normed_weights import MOST_DEPTH, Layout, Method, PackNormed, steps_of
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import Array, f32, i16
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor

# The cycles that it takes to scale a vector of the input, to finish one of sums, and for a row.
_PER_INPUT, _PER_RESULT, _PER_ROW = 5, 5, 10
_SEPARATE_ADD_COST = 1.25
_CROSSED_COST = 0.72
_LEAST_GAIN = 1.08
# Narrower layers may be folded, which fills their vectors.
_LEAST_VECTORS = 2
_MOST_VECTORS = 5
_SAMPLED_COLUMNS = 32
# Trained weights spread over a third to a tenth of the depth.
_LEAST_SPREAD = 1 / 24
_DEAD_COLUMN = 1e-4


@dataclass(frozen=True, eq=False)
class NormedFloats(Floats):
    method: Method

    @classmethod
    def improve(cls, plain: Arithmetic) -> NormedFloats | None:
        product, method = plain.nodes[0], _best_method(plain)
        is_dense = isinstance(product.op, ops.Conv2d | ops.MatMul)
        if not method or not is_dense or plain.dot.sums != f32 or not constant_channels(product):
            return None
        normed = cls(**vars(plain), method=method)
        size, columns = concrete((product.inputs[1].type.size, constant_channels(product)))
        if not normed.pays(size // columns, columns):
            return None
        sample = _some_columns(product)
        return normed if _is_spread(sample) and _is_alive(sample) else None

    def pays(self, depth: int, columns: int) -> bool:
        fits = depth <= MOST_DEPTH and columns >= _LEAST_VECTORS * self.target.lanes(f32)
        before, after = (row_cycles(way, depth, columns) for way in (in_floats(self), self))
        return fits and before >= _LEAST_GAIN * after

    def product(self, weights: Tensor, rows: Dim, depth_axes: int) -> tuple[NormedGemm, Tensor]:
        """The operator and its packed weights, for (matrices, depth, columns)."""
        (matrices, depth, columns), lanes = concrete(weights.shape), self.target.lanes(f32)
        height, vectors = self._tile(rows, -(-columns // lanes))
        layout = Layout(self.method, matrices, depth, columns, vectors * lanes)
        cache_bytes = self.target.tuning.cache_bytes
        shape = columns, depth_axes, height, vectors
        op = NormedGemm(self.dot, *shape, cache_bytes=cache_bytes, layout=layout)
        return op, weights.apply(PackNormed(layout))

    def _tile(self, rows: Dim, total_vectors: int) -> tuple[int, int]:
        """The last panel is computed whole, and the last rows take a lower tile."""
        (dot, crosses), tallest = self.method, max(min(dims.range_of(rows)[1], MOST_ROWS), 1)

        def cycles(tile: tuple[int, int]) -> float:
            height, vectors = tile
            step = dot.step_cycles(height, vectors)
            if crosses:
                step = max(height * vectors * _CROSSED_COST, height + vectors) / 2 + 0.4 * vectors
            return -(-total_vectors // vectors) * step / height

        def registers(height: int, vectors: int) -> int:
            # Crossing holds two steps of both operands, their two sums, and two to spare.
            return (height + 2) * vectors + 6 if crosses else dot.registers(height, vectors)

        tiles = [
            (height, vectors)
            for vectors in range(1, _MOST_VECTORS + 1)
            for height in range(1, tallest + 1)
            if registers(height, vectors) <= self.target.registers
        ]
        return min(tiles, key=cycles)


def _best_method(plain: Arithmetic) -> Method | None:
    tuning, dots = plain.target.tuning, plain.target.matrix_dots
    halves = next((dot for dot in dots if (dot.inputs, dot.group) == (i16, 2)), None)
    return Method(halves, _crosses(tuning, halves)) if tuning.rounds_products and halves else None


def _crosses(tuning: Tuning, dot: Dot) -> bool:
    """Where the adders already sum the products, it gains too little to give up a bit for."""
    return tuning.crosses_products and not dot.temporaries


def in_floats(arithmetic: Floats) -> Floats:
    return Floats(**{field.name: getattr(arithmetic, field.name) for field in fields(Floats)})


def row_cycles(arithmetic: Arithmetic, depth: int, columns: int) -> float:
    """What each row of a float product costs."""
    lanes = arithmetic.target.lanes(f32)
    vectors = -(-columns // lanes)
    plain = depth * vectors / 2
    if not isinstance(arithmetic, NormedFloats):
        return plain
    dot, crosses = arithmetic.method
    (steps,) = concrete((steps_of(depth, dot),))
    cost = _CROSSED_COST if crosses else _SEPARATE_ADD_COST if dot.temporaries else 1
    products = steps * vectors / 2 * cost
    return products + _PER_INPUT * depth / lanes + _PER_RESULT * vectors + _PER_ROW


def _some_columns(product: Node[Op]) -> Array:
    """The weights of a few output channels, as a row for each."""
    weights, columns = product.inputs[1].constant, constant_channels(product)
    assert weights is not None
    by_column = weights if isinstance(product.op, ops.Conv2d) else np.moveaxis(weights, -1, 0)
    sample = by_column[:: max(columns // _SAMPLED_COLUMNS, 1)]
    return sample.astype(float).reshape(len(sample), -1)


def _is_alive(sample: Array) -> bool:
    """Weight decay may leave most columns next to zero, and their sums would be done twice."""
    sizes = np.abs(sample).max(1)
    return not np.median(sizes) < _DEAD_COLUMN * sizes.max()


def _is_spread(sample: Array) -> bool:
    """Whether columns read much of the depth, as those of a bank of filters do not.

    A column that reads a few features gains nothing from the rest of a row's norm but its error.
    """
    squares = np.square(sample)
    with np.errstate(all="ignore"):
        # Neither a column's scale nor a feature's matters, as both are balanced away.
        squares = np.nan_to_num(squares / squares.sum(1, keepdims=True))
        squares = np.nan_to_num(squares / squares.sum(0))
        features = squares.sum(1) ** 2 / np.square(squares).sum(1)
    return bool((features < _LEAST_SPREAD * squares.shape[1]).mean() <= 0.25)

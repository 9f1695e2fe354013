"""Operators that exist only between lowering for a target and generating its code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.normed_weights import Layout
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.facts import Facts
from ranvier.graph.types import Array, DType, TensorType
from ranvier.schedule.views import MachineOp

# A float weight that stands for no product at all, where a real 0 times infinity is NaN.
FILLER = -0.0


@dataclass(frozen=True)
class Rebias(ops.Elementwise):
    """`x + offset` as another integer type, which is known to hold it."""

    dtype: DType
    offset: int

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        return x.with_dtype(self.dtype)

    def reference(self, x: Array) -> Array:
        return np.asarray(x.astype(int) + self.offset).astype(self.dtype)


@dataclass(frozen=True)
class ShrinkingRequantize(ops.Requantize):
    """A `Requantize` known to have no negative multiplier, and shifts from 32 to 62."""


class Rescale(NamedTuple):
    """A requantization that a product does itself: see `families.rescale`."""

    dtype: DType
    zero_point: int
    low: int
    high: int
    method: Literal["ratio", "line", "split"]
    # Whether negative sums need their own rounding.
    signed: bool = False

    @property
    def rounds_down(self) -> bool:
        return self.method != "ratio"

    @property
    def rows(self) -> int:
        """How many parameters each channel has, its bias included."""
        return {"ratio": 2, "line": 3, "split": 4}[self.method]


@dataclass(frozen=True)
class Gemm(MachineOp):
    """Sums of products over the last `depth_axes` axes of the input, for each of `columns`.

    The weights are (..., panels, runs, steps, panel width * group); their leading axes broadcast
    against the input's. A run is the input's last axis. The optional third operand is
    (panels, rows, panel width): the bias, then the parameters of `rescale`.
    """

    dot: Dot
    columns: Dim
    depth_axes: int
    # A tile is this many rows by this many vectors.
    rows: int
    vectors: int
    rescale: Rescale | None = None
    # Whether some weights are `FILLER`.
    has_fillers: bool = False
    # The cache that its blocks should fit.
    cache_bytes: int = 512 << 10
    # Whether the weights are stored higher than they are, by what a last row of parameters says.
    is_lifted: bool = False

    def infer(self, facts: Facts, x: TensorType, weights: TensorType, *_: TensorType) -> TensorType:
        shape = facts.broadcast(x.shape[: -self.depth_axes], weights.shape[:-4])
        dtype = self.rescale.dtype if self.rescale else self.dot.sums
        return TensorType(dtype, (*shape, self.columns))


@dataclass(frozen=True, kw_only=True)
class NormedGemm(Gemm):
    """A float `Gemm` that scales its operands first: see `families.normed`."""

    layout: Layout


@dataclass(frozen=True)
class Winograd(MachineOp):
    """A 3×3 convolution of an image that is padded to give whole patches.

    The other operands are the transformed weights, packed for `product`, and rows of the bias and
    the parameters of `rescale`. Floats have their plain weights last. It takes `block` patches at a
    time.
    """

    product: Gemm
    # The height and width of a patch.
    side: int
    block: int
    # The result's height, width and channels.
    size: Shape
    rescale: Rescale | None = None

    def infer(self, facts: Facts, x: TensorType, *_: TensorType) -> TensorType:
        dtype = self.rescale.dtype if self.rescale else self.product.dot.sums
        return TensorType(dtype, (x.shape[0], *self.size))


@dataclass(frozen=True)
class Stencil(MachineOp):
    """Combines the taps of `Windows` channel by channel: a depthwise convolution, or a pool.

    A vector holds `piece` channels of each of `fold` neighbouring pixels. With a `dot`, the second
    operand has the weights, and an optional third the bias and the parameters of `rescale`.
    """

    combine: Dot | Literal["max", "add"]
    piece: int
    fold: int
    rescale: Rescale | None = None

    def infer(self, facts: Facts, x: TensorType, *_: TensorType) -> TensorType:
        sums = self.combine.sums if isinstance(self.combine, Dot) else x.dtype
        return TensorType(self.rescale.dtype if self.rescale else sums, (*x.shape[:3], x.shape[5]))

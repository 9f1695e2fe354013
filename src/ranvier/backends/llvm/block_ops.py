"""What a product with weights in blocks becomes: packed weights, staged rows, and their sums."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ranvier.backends.llvm.codegen.block_dots import BlockDot
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.facts import Facts
from ranvier.graph.op import Op
from ranvier.graph.types import Array, DType, TensorType, f32, is_float, u8, u32
from ranvier.schedule.views import MachineOp

# Rows are multiplied this many at a time. Their sums stay in the first cache.
BAND = 64


class Panels(NamedTuple):
    """The layout of packed weights: (panels, blocks, bytes), for panels of `width` columns.

    A block's bytes are `words` words of codes, then a scale, then any zero point, each for all the
    columns. uint16 scales are the upper halves of float32 ones.
    """

    width: int
    words: int
    scales: DType
    zero_points: DType | None

    @property
    def scales_at(self) -> int:
        return self.words * self.width * u32.itemsize

    @property
    def zero_points_at(self) -> int:
        return self.scales_at + self.width * self.scales.itemsize

    @property
    def block_bytes(self) -> int:
        size = 0 if self.zero_points is None else self.zero_points.itemsize
        return self.zero_points_at + self.width * size


@dataclass(frozen=True)
class PackBlocks(Op):
    """The constant operands of a `BlockMatMul` as panels. It has no kernel, and is only folded."""

    panels: Panels

    def infer(self, facts: Facts, codes: TensorType, *_: TensorType) -> TensorType:
        count = dims.ceil_divide(codes.shape[0], self.panels.width)
        return TensorType(u8, (count, codes.shape[1], self.panels.block_bytes))

    def reference(self, codes: Array, scales: Array, *zero_points: Array) -> Array:
        (columns, blocks, _), width = codes.shape, self.panels.width
        if not is_float(self.panels.scales):
            scales = scales.view(u32) >> 16
        tables = (table[..., None] for table in (scales.astype(self.panels.scales), *zero_points))
        packed = np.zeros((-(-columns // width), blocks, self.panels.block_bytes), u8)
        whole, start = columns // width, 0
        for part in (np.ascontiguousarray(codes).view(u32), *tables):
            count = part.shape[2]
            room = packed[..., start : start + count * width * part.itemsize]
            start += room.shape[2]
            place = room.view(part.dtype).reshape(-1, blocks, count, width)
            by_panel = part[: whole * width].reshape(whole, width, blocks, count)
            place[:whole] = by_panel.transpose(0, 2, 3, 1)
            place[whole:, ..., : columns % width] = part[whole * width :].transpose(1, 2, 0)
        return packed


@dataclass(frozen=True)
class StageRows(Op):
    """Rows of whole blocks as a product reads them: by band, then by run of depth, then by row.

    Each record has a run's inputs in the order of the `dot`. After integers come their sum times
    `-centre` as int32, which takes out the weights' zero point, and their float32 step.
    """

    dot: BlockDot
    block: int
    run_length: int
    centre: int

    @property
    def input_bytes(self) -> int:
        return self.run_length * self.dot.inputs.itemsize

    @property
    def record_bytes(self) -> int:
        return self.input_bytes + (0 if self.dot.inputs == f32 else 8)

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        runs = x.shape[-1] // self.run_length
        return TensorType(u8, (dims.product(x.shape[:-1]) * runs * self.record_bytes,))

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        """Too much ever to be folded. It is pure only so that products of one input share it."""
        return 1 << 62


@dataclass(frozen=True)
class BlockGemm(MachineOp):
    """Staged rows times packed weights."""

    rows: StageRows
    panels: Panels
    shape: Shape

    def infer(self, facts: Facts, x: TensorType, weights: TensorType) -> TensorType:
        return TensorType(f32, self.shape)

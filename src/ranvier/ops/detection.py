"""Non-maximum suppression."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranvier.graph.dims import Dim
from ranvier.graph.facts import Facts
from ranvier.graph.op import PYTHON_STEP, Op
from ranvier.graph.types import Array, TensorType, f32, i32
from ranvier.ops.movement import concrete


def overlaps(boxes: Array, chosen: int | np.intp) -> Array:
    """Each box's intersection over union with the chosen one."""
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    starts = np.maximum(boxes[:, :2], boxes[chosen, :2])
    sides = np.minimum(boxes[:, 2:], boxes[chosen, 2:]) - starts
    shared = np.maximum(sides[:, 0], 0) * np.maximum(sides[:, 1], 0)
    solid = (areas > 0) & (areas[chosen] > 0)
    return np.where(solid, shared / (areas[chosen] + areas - shared), 0)


@dataclass(frozen=True)
class Suppress(Op):
    """Greedily keep up to `limit` boxes for each row of scores.

    Operands are boxes (count, 4) as (top, left, bottom, right), scores (rows, count), and the
    scalar overlap threshold. A score of minus infinity or NaN is no candidate. The best remaining
    box is kept, the earliest among equals, and drops those whose intersection over union with it
    is above the threshold. A box without area overlaps nothing.

    The result is the int32 indices (rows, limit) of the kept boxes, best first, then -1s.
    """

    limit: Dim

    def infer(
        self, facts: Facts, boxes: TensorType, scores: TensorType, threshold: TensorType
    ) -> TensorType:
        for operand in (boxes, scores, threshold):
            operand.expect_dtype(f32)
        threshold.expect_rank(0)
        rows, count = scores.expect_rank(2)
        facts.same_shape(boxes.shape, (count, 4), because="each score needs a box of four numbers")
        return TensorType(i32, (rows, self.limit))

    def reference(self, boxes: Array, scores: Array, threshold: Array) -> Array:
        kept = np.full((len(scores), *concrete((self.limit,))), -1, i32)
        for row, remaining in zip(kept, np.where(scores > -np.inf, scores, -np.inf), strict=True):
            for place in range(len(row)):
                if not (remaining > -np.inf).any():
                    break
                best = row[place] = remaining.argmax()
                remaining[overlaps(boxes, best) > threshold] = remaining[best] = -np.inf
        return kept

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        boxes, *_, kept = operands_and_results
        return kept.size * (boxes.size + PYTHON_STEP)

"""Non-maximum suppression."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ranvier.graph.dims import Dim
from ranvier.graph.facts import Facts
from ranvier.graph.op import PYTHON_STEP, Op
from ranvier.graph.types import Array, TensorType, f32, i32
from ranvier.ops.movement import concrete

Decay = Literal["hard", "linear", "gaussian"]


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


@dataclass(frozen=True)
class SoftSuppress(Op):
    """Like `Suppress`, but a kept box lowers the scores of the others in its group.

    Operands are boxes (rows, count, 4), scores (rows, count), each box's int32 group, and the
    scalars `reach`, `cut` and `floor`. A Gaussian decay multiplies a score by
    `exp(reach * overlap ** 2)`. The others leave it alone below an overlap of `reach`, and then
    multiply it by `1 - overlap` or by zero. A box drops out at an overlap of `cut`, or when its
    score falls below `floor`, which must be above minus infinity.

    The results (rows, limit) are the kept boxes, then -1s, and their scores, then zeros.
    """

    decay: Decay
    limit: Dim

    def infer(
        self,
        facts: Facts,
        boxes: TensorType,
        scores: TensorType,
        groups: TensorType,
        *scalars: TensorType,
    ) -> tuple[TensorType, TensorType]:
        for operand in (boxes, scores, *scalars):
            operand.expect_dtype(f32)
        for scalar in scalars:
            scalar.expect_rank(0)
        groups.expect_dtype(i32)
        rows, count = scores.expect_rank(2)
        facts.same_shape(boxes.shape, (rows, count, 4), because="each score needs a box")
        facts.same_shape(groups.shape, (count,), because="each box needs a group")
        return TensorType(i32, (rows, self.limit)), TensorType(f32, (rows, self.limit))

    def reference(
        self, boxes: Array, scores: Array, groups: Array, reach: Array, cut: Array, floor: Array
    ) -> tuple[Array, Array]:
        kept = np.full((len(scores), *concrete((self.limit,))), -1, i32)
        kept_scores = np.zeros(kept.shape, f32)
        for row, remaining in enumerate(np.where(scores > -np.inf, scores, -np.inf)):
            for place in range(kept.shape[1]):
                if not (remaining > -np.inf).any():
                    break
                best = kept[row, place] = remaining.argmax()
                kept_scores[row, place], remaining[best] = remaining[best], -np.inf
                overlap = overlaps(boxes[row], best)
                lowered = remaining * self._weights(overlap, reach)
                lowered[~((overlap < cut) & (lowered >= floor))] = -np.inf
                np.copyto(remaining, lowered, where=groups == groups[best])
        return kept, kept_scores

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        boxes, *_, kept = operands_and_results
        return kept.size * (4 * boxes.shape[1] + PYTHON_STEP)

    def _weights(self, overlap: Array, reach: Array) -> Array:
        if self.decay == "gaussian":
            return np.asarray(np.exp(overlap * reach * overlap))
        return np.where(overlap < reach, 1, 1 - overlap if self.decay == "linear" else f32.type(0))

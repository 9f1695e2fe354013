"""Operators of two-stage detectors, whose loops depend on each box. They have only a reference.

Boxes are (left, top, right, bottom).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import DataError
from ranvier.graph.facts import Facts
from ranvier.graph.limits import MAX_TENSOR_BYTES
from ranvier.graph.op import Context, Op
from ranvier.graph.types import Array, TensorType, f32, i32
from ranvier.ops.detection import overlaps
from ranvier.ops.elementwise import round_away


@dataclass(frozen=True)
class RegionOp(Op):
    """Resample each box of a float32 NHWC image to `size`, which is (rows, columns).

    Operands are the images, boxes (count, 4) in pixels, and the int32 image of each box.
    """

    size: tuple[int, int]

    def infer(
        self, facts: Facts, images: TensorType, boxes: TensorType, owners: TensorType
    ) -> TensorType:
        _, height, width, channels = images.expect_rank(4)
        images.expect_dtype(f32)
        boxes.expect_dtype(f32)
        owners.expect_dtype(i32)
        (count,) = owners.expect_rank(1)
        facts.same_shape(boxes.shape, (count, 4), because="each box needs a batch index")
        facts.require(height >= 1, width >= 1, because="the image cannot be empty")
        return images.with_shape(count, *self.size, channels)

    def reference(self, images: Array, boxes: Array, owners: Array) -> Array:
        count, height, width, channels = images.shape
        if not ((owners >= 0) & (owners < count)).all():
            raise DataError(f"a box's batch index is not one of the {count} images")
        starts, ends = boxes[:, :2], boxes[:, 2:]
        if not ((starts >= 0) & (starts <= ends) & (ends <= (width, height))).all():
            raise DataError("a box is inside out, or lies outside the image")
        result = np.empty((len(boxes), *self.size, channels), f32)
        for i, (left, top, right, bottom) in enumerate(boxes):
            rows = self.resample(images[owners[i]], top, bottom, axis=0)
            result[i] = self.resample(rows.swapaxes(0, 1), left, right, axis=1).swapaxes(0, 1)
        return result

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        # The boxes' contents decide it, so it has no bound that the types could give.
        return MAX_TENSOR_BYTES

    def resample(self, lines: Array, start: np.float32, end: np.float32, axis: int) -> Array:
        """Resample along the first axis of `lines`, which is `axis` of the image."""
        raise NotImplementedError


@dataclass(frozen=True)
class RoiAlign(RegionOp):
    """Each bin is the mean of a grid of bilinear samples. A count of 0 takes one per pixel."""

    samples: tuple[int, int]

    def resample(self, lines: Array, start: np.float32, end: np.float32, axis: int) -> Array:
        bins, last = self.size[axis], len(lines) - 1
        step = np.maximum(end - start, 1) / np.float32(bins)
        samples = self.samples[axis] or math.ceil(step)
        gap = step / np.float32(samples)
        firsts = step * np.arange(bins, dtype=f32) + start + gap / 2
        total = np.zeros((bins, *lines.shape[1:]))
        for sample in range(samples):
            places = np.minimum(firsts + gap * sample, last)
            before = places.astype(np.intp)
            share = (places - before)[:, None, None]
            total += lines[before] * (1 - share) + lines[np.minimum(before + 1, last)] * share
        return total / samples


@dataclass(frozen=True)
class RoiPool(RegionOp):
    """Each bin is the largest of the whole pixels that it touches, or zero if there are none."""

    def resample(self, lines: Array, start: np.float32, end: np.float32, axis: int) -> Array:
        first, last = round_away(np.array([start, end]))
        bins = self.size[axis]
        edges = (last - first + 1) / np.float32(bins) * np.arange(bins + 1, dtype=f32) + first
        result = np.zeros((bins, *lines.shape[1:]), f32)
        for i in range(bins):
            touched = lines[math.floor(edges[i]) : math.ceil(edges[i + 1])]
            if len(touched):
                result[i] = touched.max(axis=0)
        return result


@dataclass(frozen=True)
class SoftSuppress(Op):
    """Suppression that lowers the scores of overlapping boxes, for each image and class.

    Operands are scores (boxes, classes), where minus infinity is no candidate, boxes
    (boxes, classes, 4), and each box's image, in runs. A score that falls below `floor` drops out,
    and an image keeps its best `limit`. The results are the flat positions of the kept scores and
    their new values, by image, then class, then score. Their number binds `count`.
    """

    decay: Literal["hard", "linear", "gaussian"]
    # The overlap from which a score decays, or for the Gaussian its sigma.
    reach: float
    floor: float
    limit: int | None
    count: Expr

    @property
    def binds(self) -> tuple[Expr, ...]:
        return (self.count,)

    def infer(
        self, facts: Facts, scores: TensorType, boxes: TensorType, owners: TensorType
    ) -> tuple[TensorType, TensorType]:
        count, classes = scores.expect_rank(2)
        scores.expect_dtype(f32)
        boxes.expect_dtype(f32)
        facts.same_shape(boxes.shape, (count, classes, 4), because="each score needs a box")
        facts.same_shape(owners.shape, (count,), because="each box needs a batch index")
        return TensorType(i32, (self.count,)), TensorType(f32, (self.count,))

    def run(self, context: Context, *arrays: Array) -> tuple[Array, ...]:
        scores, boxes, owners = arrays
        classes, kept = scores.shape[1], []
        for rows in np.split(np.arange(len(owners)), np.flatnonzero(np.diff(owners)) + 1):
            found = [
                (score, label, rows[row] * classes + label)
                for label in range(classes)
                for row, score in self._survivors(scores[rows, label], boxes[rows, label])
            ]
            best = sorted(found, key=lambda entry: -entry[0])[: self.limit]
            kept += sorted(best, key=lambda entry: entry[1])
        context.sizes[str(self.count)] = len(kept)
        positions = np.array([position for _, _, position in kept], i32)
        return positions, np.array([score for score, _, _ in kept], f32)

    def _survivors(self, scores: Array, boxes: Array) -> list[tuple[int, float]]:
        survivors: list[tuple[int, float]] = []
        rows = np.flatnonzero(scores > -np.inf)
        remaining = scores[rows]
        while len(rows) and len(survivors) != self.limit:
            best = remaining.argmax()
            survivors.append((rows[best], remaining[best]))
            remaining = remaining * self._weights(overlaps(boxes[rows], best))
            stays = (remaining >= self.floor) & (rows != rows[best])
            rows, remaining = rows[stays], remaining[stays]
        return survivors

    def _weights(self, overlap: Array) -> Array:
        if self.decay == "gaussian":
            return np.asarray(np.exp(-overlap * overlap / self.reach))
        decayed = 1 - overlap if self.decay == "linear" else np.zeros_like(overlap)
        return np.where(overlap < self.reach, 1, decayed)

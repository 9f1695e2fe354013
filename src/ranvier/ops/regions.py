"""Operators of two-stage detectors, whose loops depend on each box.

Boxes are (left, top, right, bottom).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ranvier.graph.dims import Dim
from ranvier.graph.errors import DataError
from ranvier.graph.facts import Facts
from ranvier.graph.limits import MAX_TENSOR_BYTES
from ranvier.graph.op import Op
from ranvier.graph.types import Array, TensorType, f32, i32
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
        step = np.maximum(end - start, np.float32(1)) / np.float32(bins)
        samples = self.samples[axis] or math.ceil(step)
        gap = step / np.float32(samples)
        firsts = step * np.arange(bins, dtype=f32) + start + gap / np.float32(2)
        total = np.zeros((bins, *lines.shape[1:]))
        for sample in range(samples):
            places = np.minimum(firsts + gap * np.float32(sample), last)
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
        step = (last - first + np.float32(1)) / np.float32(bins)
        edges = step * np.arange(bins + 1, dtype=f32) + first
        result = np.zeros((bins, *lines.shape[1:]), f32)
        for i in range(bins):
            touched = lines[math.floor(edges[i]) : math.ceil(edges[i + 1])]
            if len(touched):
                result[i] = touched.max(axis=0)
        return result

"""Detections, from TFLite's post-processing or from the raw output of a YOLO."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranvier.graph.types import Array
from ranvier.tools.media.findings import Detection, label_of
from ranvier.tools.media.geometry import Frame
from ranvier.tools.media.points import SIX_PEOPLE

_MOST_OVERLAP = 0.45
_MOST_CANDIDATES, _MOST_BOXES = 10_000, 300
_STRIDES = (8, 16, 32)
_COCO_CLASSES = 80
_BODY_POINTS = (17, 3)
# Coordinates up to this are fractions of the input, and larger ones are its pixels.
_LARGEST_FRACTION = 4
# A quantized score may pass 0 or 1 by a step.
_SLACK = 0.02


class Boxes(NamedTuple):
    """`corners` has (left, top, right, bottom), and `points` has (x, y, score) for each point of
    each box, all as fractions of the input. `classes` is their number, if the output shows it."""

    corners: Array
    scores: Array
    numbers: Array
    classes: int | None = None
    points: Array | None = None

    def taken(self, rows: Array | slice) -> Boxes:
        points = None if self.points is None else self.points[rows]
        return Boxes(
            self.corners[rows], self.scores[rows], self.numbers[rows], self.classes, points
        )

    def above(self, threshold: float) -> Boxes:
        """The best first."""
        rows = np.flatnonzero((self.scores >= threshold) & np.isfinite(self.corners).all(axis=1))
        return self.taken(rows[np.argsort(-self.scores[rows], kind="stable")])


def post_processed(outputs: Sequence[Array]) -> Boxes | None:
    """For the four outputs of TFLite's detection post-processing, in any order."""
    if len(outputs) != 4:
        return None
    count, first, second, boxes = sorted(outputs, key=np.ndim)
    if count.shape != (1,) or not boxes.shape == (*first.shape, 4) == (*second.shape, 4):
        return None
    classes, scores = (first, second) if _are_numbers(first) else (second, first)
    if classes.shape[:-1] != (1,) or not _are_numbers(classes) or not _are_numbers(count):
        return None
    found = Boxes(boxes[0][:, [1, 0, 3, 2]], scores[0], classes[0].astype(int))
    return found.taken(np.arange(min(int(count[0]), scores.size)))


def yolo(
    outputs: Sequence[Array],
    frame: Frame,
    threshold: float,
    *,
    classes: int,
    keypoints: tuple[int, ...],
    is_certain: bool,
) -> Boxes | None:
    """`classes` is the number of labels, or 0. `is_certain` says that this is a detector."""
    x = next((x[0] for x in outputs if x.ndim == 3 and len(x) == 1), None)
    if x is None or not x.size or (not is_certain and sum(x.ndim == 3 for x in outputs) > 1):
        return None
    # A segmenting model adds a weight for each of the masks in its second output.
    masks = [min(x.shape[1:]) if 32 not in x.shape else 32 for x in outputs if x.ndim == 4]
    weights = masks[0] if len(masks) == 1 else 0

    def fits_classes(rows: Array) -> bool:
        return rows.shape[1] - 4 - (classes or _COCO_CLASSES) in (0, 1)

    def likelihood(rows: Array) -> tuple[bool, bool, int]:
        """That these are the boxes, and not their parts."""
        cells = len(_cells(frame.input))
        return len(rows) in (cells, 3 * cells), fits_classes(rows), len(rows)

    for rows in sorted([x.T, x], key=likelihood, reverse=True):
        is_turned = rows is not x
        count, width = rows.shape
        rows = rows[np.isfinite(rows).all(axis=1)]
        if width < 5 or not len(rows):
            continue
        is_pixels = rows[:, :4].max() > _LARGEST_FRACTION
        is_likely = fits_classes(rows) or (count > 4 * width and (1, *x.shape) != SIX_PEOPLE)
        if not (is_certain or is_pixels or is_likely):
            continue
        size = np.array(frame.input) if is_pixels else np.ones(2)
        if not is_turned and _is_finished(rows):
            return Boxes(rows[:, :4] / np.tile(size, 2), rows[:, 4], rows[:, 5].astype(int))
        is_body = width == 5 + math.prod(_BODY_POINTS) and not _are_scores(rows[:, 5:])
        layout = keypoints or (_BODY_POINTS if is_body else (0, 3))
        end = width - weights - math.prod(layout)
        if end < 5 or not _are_scores(rows[:, 4:end]):
            continue
        is_on_grid = len(rows) == len(_cells(frame.input)) and rows[:, 2:4].min() < -_SLACK
        if is_on_grid and not is_turned:
            rows, size = _from_grid(rows, frame), np.array(frame.input)
        elif rows[:, 2:4].min() < -_SLACK * size.max():
            continue
        scores = rows[:, 4:end]
        if end > 5 and (is_on_grid or _has_objectness(count, end, is_turned, classes, frame)):
            scores = scores[:, 1:] * scores[:, :1]
        centres, halves = rows[:, :2] / size, rows[:, 2:4] / size / 2
        corners = np.hstack([centres - halves, centres + halves])
        points = _points(rows[:, end : width - weights], layout, frame) if layout[0] else None
        found = Boxes(corners, scores.max(axis=1), scores.argmax(axis=1), scores.shape[1], points)
        return _suppressed(found.above(threshold))
    return None


def placed(found: Boxes, labels: Sequence[str], frame: Frame | None) -> list[Detection]:
    """With no picture, the places are the model's own numbers."""
    ends = (0, frame.picture * 2) if frame else (-np.inf, np.inf)
    frame = frame or Frame.whole(1, 1)
    width, height = frame.picture
    detections = []
    rows = found.corners.tolist(), found.scores.tolist(), found.numbers.tolist()
    for corners, score, number in zip(*rows, strict=True):
        edges = left, top, right, bottom = *frame.place(*corners[:2]), *frame.place(*corners[2:])
        box = [top / height, left / width, bottom / height, right / width]
        pixels = np.clip(edges, *ends).round(2).tolist()
        detections.append(Detection(number, label_of(labels, number), score, box, pixels))
    return detections


def _is_finished(rows: Array) -> bool:
    """Models that suppress for themselves give two corners, a score and a class."""
    if rows.shape[1] != 6 or not _are_numbers(rows[:, 5]) or not _are_scores(rows[:, 4]):
        return False
    return bool((rows[:, 2:4] >= rows[:, :2])[rows[:, 4] > _SLACK].all())


def _has_objectness(count: int, width: int, is_turned: bool, classes: int, frame: Frame) -> bool:
    """Up to YOLOv7, a box has a score of its own, and a row, and each cell has three boxes."""
    cells = len(_cells(frame.input))
    if count == 3 * cells or (count == cells and is_turned):
        return count > cells
    if classes in (width - 4, width - 5):
        return classes == width - 5
    if width - 5 == _COCO_CLASSES:
        return True
    return not is_turned and count > 3 * cells


@functools.lru_cache(maxsize=1)
def _cells(size: tuple[int, int]) -> Array:
    """The column, row and stride of each cell of the usual three grids."""
    width, height = size
    grids = []
    for stride in _STRIDES:
        row, column = np.indices((-(-height // stride), -(-width // stride))).reshape(2, -1)
        grids.append(np.stack([column, row, np.full_like(row, stride)], axis=1))
    return np.concatenate(grids)


def _from_grid(rows: Array, frame: Frame) -> Array:
    """YOLOX gives each centre from its cell, and the logarithm of each size, in strides."""
    cells = _cells(frame.input)
    centres, sizes = rows[:, :2] + cells[:, :2], np.exp(np.minimum(rows[:, 2:4], 20))
    return np.hstack([centres * cells[:, 2:], sizes * cells[:, 2:], rows[:, 4:]])


def _points(columns: Array, layout: tuple[int, ...], frame: Frame) -> Array:
    points = np.ones((len(columns), layout[0], 3))
    points[..., : layout[1]] = columns.reshape(-1, *layout)[..., :3]
    if points[..., :2].max() > _LARGEST_FRACTION:
        points[..., :2] /= frame.input
    return points


def _suppressed(found: Boxes) -> Boxes:
    """Of boxes of one class that overlap, only the best is kept."""
    corners, kept = found.corners, list[int]()
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    left = np.arange(min(len(corners), _MOST_CANDIDATES))
    while len(left) and len(kept) < _MOST_BOXES:
        best, left = left[0], left[1:]
        kept.append(best)
        starts = np.maximum(corners[left, :2], corners[best, :2])
        ends = np.minimum(corners[left, 2:], corners[best, 2:])
        shared = np.maximum(ends - starts, 0).prod(axis=1)
        overlaps = shared > _MOST_OVERLAP * (areas[left] + areas[best] - shared)
        left = left[~overlaps | (found.numbers[left] != found.numbers[best])]
    return found.taken(np.array(kept, int))


def _are_scores(x: Array) -> bool:
    return bool(x.min() >= -_SLACK and x.max() <= 1 + _SLACK)


def _are_numbers(x: Array) -> bool:
    return bool((np.isfinite(x) & (x >= 0) & (x == np.round(x))).all())

"""Decoding boxes and choosing among them. Boxes are (top, left, bottom, right)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.indexing import gather_elements
from ranvier.formats.recipes.quantization import dequantize
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import f32, f64, i32
from ranvier.ops.tensor import Tensor

NO_SCORE = -math.inf


class Thresholds(NamedTuple):
    """A box needs at least `score`, and may share at most `overlap` with a better one."""

    score: float
    overlap: float


class Detections(NamedTuple):
    """A fixed number of places, best first. Those that are not `found` hold zeros."""

    boxes: Tensor
    classes: Tensor
    scores: Tensor
    found: Tensor


def halves(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The first two numbers of each box, and the next two."""
    return boxes.slice(-1, 0, 2), boxes.slice(-1, 2, 2)


def count_true(flags: Tensor) -> Tensor:
    return flags.cast(i32).reduce("add", range(flags.rank), keep=False)


def just_below(threshold: Tensor) -> Tensor:
    """What an overlap is above exactly when it is at least this float32."""
    previous = (threshold.apply(ops.Bitcast(i32)) - 1).apply(ops.Bitcast(f32))
    return previous.where(threshold.compare(">", 0), -1)


def decode_boxes(encodings: Tensor, anchors: Tensor, scales: Sequence[float]) -> Tensor:
    """Boxes from offsets (count, 4 or more) to anchors (count, 4), as (y, x, height, width)."""
    count, _ = encodings.type.expect_rank(2)
    anchors.builder.facts.same_shape(anchors.shape, (count, 4), because="each box needs an anchor")
    offsets = dequantize(encodings.slice(1, 0, 4)).cast(f64) / np.asarray(scales, f32)
    (move, growth), (centre, size) = halves(offsets), halves(dequantize(anchors).cast(f64))
    middle = (move * size + centre).cast(f32)
    reach = (growth.unary("exp") * 0.5 * size).cast(f32)
    return (middle - reach).concat([middle + reach], 1)


def detect_best_classes(
    boxes: Tensor, scores: Tensor, thresholds: Thresholds, limit: int, classes: Dim
) -> Detections:
    """Suppress by each box's best score, then list its best `classes`: (limit, classes) places.

    Scores are (boxes, classes). They may be quantized, and only those needed are converted.
    """
    best = dequantize(scores.reduce("max", [1], keep=False).quantized_as(scores.quantization))
    kept = _suppress(boxes, best.unsqueeze(0), thresholds, limit).reshape(limit)
    rows = kept.clamp(low=0)
    top_scores, top_classes = dequantize(scores.gather(rows, 0)).apply_many(ops.TopK(classes))
    found = kept.compare(">=", 0).unsqueeze(1).broadcast_to(limit, classes)
    top_boxes = boxes.gather(rows, 0).unsqueeze(1)
    return _blanked(Detections(top_boxes, top_classes, top_scores, found))


def detect_each_class(
    boxes: Tensor, scores: Tensor, thresholds: Thresholds, limit: int, limit_per_class: int
) -> Detections:
    """Suppress within each class, then keep the best of all: (limit,) places."""
    by_class, each = dequantize(scores).transpose(1, 0), min(limit_per_class, limit)
    kept = _suppress(boxes, by_class, thresholds, each)
    rows = kept.clamp(low=0)
    kept_scores = gather_elements(by_class, rows, 1).where(kept.compare(">=", 0), NO_SCORE)
    spare = [(0, dims.maximum(limit - kept.type.size, 0))]
    top_scores, places = kept_scores.reshape(-1).pad(spare, NO_SCORE).apply_many(ops.TopK(limit))
    top_boxes = boxes.gather(rows.reshape(-1).pad(spare).gather(places, 0), 0)
    found = top_scores.compare(">", NO_SCORE)
    return _blanked(Detections(top_boxes, places / each, top_scores, found))


def _suppress(boxes: Tensor, scores: Tensor, thresholds: Thresholds, limit: int) -> Tensor:
    candidates = scores.where(scores.compare(">=", thresholds.score), NO_SCORE)
    return boxes.apply(ops.Suppress(limit), candidates, thresholds.overlap)


def _blanked(detections: Detections) -> Detections:
    boxes, classes, scores, found = detections
    boxes = boxes.where(found.unsqueeze(-1), 0)
    return Detections(boxes, classes.where(found, 0), scores.where(found, 0), found)


def suppress(
    boxes: Tensor,
    scores: Tensor,
    limit: Dim,
    *,
    overlap: Tensor,
    floor: Tensor,
    sigma: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The positions of the best boxes, then -1s, and their scores, then zeros.

    Corners may come in either order. A box needs a score above `floor`, and goes if it shares at
    least `overlap` with a better one. With a positive `sigma`, lesser overlaps lower its score.
    """
    (count,) = scores.type.expect_rank(1)
    boxes.builder.facts.same_shape(boxes.shape, (count, 4), because="each score needs a box")
    one, other = halves(boxes)
    boxes = one.binary("min", other).concat([one.binary("max", other)], 1)
    candidates = scores.where(scores.compare(">", floor), NO_SCORE)
    if sigma is None or (sigma.constant is not None and not sigma.constant.any()):
        kept = boxes.apply(ops.Suppress(limit), candidates.unsqueeze(0), just_below(overlap))
        return kept.reshape(limit), scores.pad([(1, 0)]).gather(kept.reshape(limit) + 1, 0)
    steepness = (-0.5 / sigma).where(sigma.compare(">", 0), 0)
    one_group = scores.like(0, i32).broadcast_to(count)
    operands = candidates.unsqueeze(0), one_group, steepness, overlap, _just_above(floor)
    kept, kept_scores = boxes.unsqueeze(0).apply_many(
        ops.SoftSuppress("gaussian", limit), *operands
    )
    return kept.reshape(limit), kept_scores.reshape(limit)


def _just_above(threshold: Tensor) -> Tensor:
    """What a score is at least exactly when it is above this float32."""
    bits = (threshold + 0.0).apply(ops.Bitcast(i32))
    return (bits + 1).where(bits.compare(">=", 0), bits - 1).apply(ops.Bitcast(f32))

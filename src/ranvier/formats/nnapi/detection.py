"""Proposing, refining and choosing boxes, and pooling the regions inside them.

Quantized operands are worked on as floats. Boxes are (left, top, right, bottom), except in
DETECTION_POSTPROCESSING.
"""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.formats.nnapi.codes import OperandType
from ranvier.formats.nnapi.codes import OperationType as Op
from ranvier.formats.nnapi.operator import NnapiOperator, operation
from ranvier.formats.nnapi.signature import (
    FLAG,
    FLOATS,
    IMAGE,
    INT,
    INTS,
    QUANTIZED,
    REAL,
    REALS,
    SAME,
    Kind,
    same_unless_quantized,
)
from ranvier.formats.recipes import detection
from ranvier.formats.recipes.control import scan
from ranvier.formats.recipes.detection import NO_SCORE, halves
from ranvier.formats.recipes.indexing import ascending_order, check, gather_elements, true_positions
from ranvier.formats.recipes.quantization import dequantize, is_quantized, quantize
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.types import f16, f32, i32
from ranvier.ops.detection import Decay
from ranvier.ops.tensor import Tensor

_BOXES = same_unless_quantized(OperandType.TENSOR_QUANT16_ASYMM)
_STRIDES = {"height_stride": REAL, "width_stride": REAL}
_REGIONS = {"input": IMAGE, "boxes": _BOXES, "batches": INTS}
_REGIONS |= {"output_height": INT, "output_width": INT} | _STRIDES
_DECAYS: tuple[Decay, ...] = ("hard", "linear", "gaussian")
_MOST_SAMPLES = 4096
# A keypoint moves at most this many pixels from the hottest one.
_FARTHEST_REFINEMENT = 1.5


def _real(op: NnapiOperator, name: str, shape: Shape | None = None) -> Tensor:
    x = dequantize(op.tensor(name))
    if shape is not None:
        op.builder.facts.same_shape(x.shape, shape, because=f"{name} must fit the other inputs")
    return x


def _stored(op: NnapiOperator, *results: Tensor) -> list[Tensor]:
    encodings = map(op.result, range(len(results)))
    pairs = zip(results, encodings, strict=True)
    return [quantize(x, output) if is_quantized(output) else x for x, output in pairs]


def _check_order(boxes: Tensor) -> None:
    start, end = halves(boxes)
    check(start.compare("<=", end), "a box ends before it starts")


def _transformed(boxes: Tensor, deltas: Tensor, image_sizes: Tensor) -> Tensor:
    """Move and scale boxes, and clip them to images whose sizes are (height, width)."""
    _check_order(boxes)
    (start, end), (move, growth) = halves(boxes), halves(deltas)
    size = end - start
    middle, reach = (start + end) / 2 + move * size, growth.unary("exp") * size / 2
    start, end = (
        corner.clamp(low=0).binary("min", image_sizes.flip(-1))
        for corner in (middle - reach, middle + reach)
    )
    return start.concat([end], -1)


@operation(
    Op.AXIS_ALIGNED_BBOX_TRANSFORM,
    (*FLOATS, OperandType.TENSOR_QUANT16_ASYMM),
    {
        "boxes": SAME.of_rank(2),
        "deltas": Kind(lambda own: (own,) if own in FLOATS else QUANTIZED).of_rank(2),
        "batches": INTS,
        "image_sizes": SAME.of_rank(2),
    },
)
def transform_boxes(op: NnapiOperator) -> list[Tensor]:
    deltas, image_sizes = _real(op, "deltas"), _real(op, "image_sizes")
    count, width = deltas.shape
    op.require(dims.equals(image_sizes.shape[1], 2), because="an image has a height and a width")
    limits = image_sizes.gather(op.vector("batches"), 0).reshape(count, 1, 2)
    boxes = _real(op, "boxes", (count, 4)).unsqueeze(1)
    moved = _transformed(boxes, deltas.reshape(count, width // 4, 4), limits)
    return _stored(op, moved.reshape(count, width))


@operation(
    Op.BOX_WITH_NMS_LIMIT,
    REALS,
    {"scores": SAME.of_rank(2), "boxes": _BOXES, "batches": INTS, "score_threshold": REAL}
    | {"limit": INT, "kernel": INT, "overlap_threshold": REAL, "sigma": REAL, "floor": REAL},
    {"scores": SAME, "boxes": _BOXES, "classes": INTS, "batches": INTS},
)
def suppress_boxes(op: NnapiOperator) -> list[Tensor]:
    scores, batches = _real(op, "scores"), op.vector("batches")
    (count, classes), kernel, limit = scores.shape, op.integer("kernel"), op.integer("limit")
    op.require(classes >= 2, because="there must be a class besides the background")
    op.require(
        0 <= kernel < len(_DECAYS), because=f"{kernel} is not the code of a suppression kernel"
    )
    boxes = _real(op, "boxes", (count, 4 * classes)).reshape(count, classes, 4)
    _check_order(boxes)
    decay, is_object = _DECAYS[kernel], scores.iota(classes).compare(">", 0)
    reach = op.real("sigma" if decay == "gaussian" else "overlap_threshold")
    op.no_effect("overlap_threshold" if decay == "gaussian" else "sigma")
    reach = (-1 / reach if reach else -np.inf) if decay == "gaussian" else reach
    is_candidate = is_object & scores.compare(">", op.tensor("score_threshold"))
    candidates, images = scores.where(is_candidate, NO_SCORE).transpose(1, 0), _runs(batches)
    floor = max(op.real("floor"), float(np.finfo(f32).min))
    rows, kept_scores = boxes.transpose(1, 0, 2).apply_many(
        ops.SoftSuppress(decay, count), candidates, images, reach, np.inf, floor
    )
    found = true_positions(rows.compare(">=", 0))
    rows, kept_scores = (
        each.reshape(classes * count).gather(found, 0) for each in (rows, kept_scores)
    )
    chosen = _best_of_each(kept_scores, images.gather(rows, 0), limit)
    labels, rows = found.gather(chosen, 0) / dims.maximum(count, 1), rows.gather(chosen, 0)
    kept_boxes = boxes.reshape(count * classes, 4).gather(rows * classes + labels, 0)
    return [
        *_stored(op, kept_scores.gather(chosen, 0), kept_boxes),
        labels,
        batches.gather(rows, 0),
    ]


def _starts_run(x: Tensor) -> Tensor:
    """Whether each element but the first differs from the one before."""
    return x.compare("!=", x.gather((x.iota(x.shape[0]) - 1).binary("max", 0), 0))


def _runs(x: Tensor) -> Tensor:
    return _starts_run(x).cast(i32).apply(ops.Accumulate("add", 0))


def _best_of_each(scores: Tensor, images: Tensor, limit: int) -> Tensor:
    """The positions of each image's best scores, by image and then in their own order."""
    chosen = scores.iota(scores.shape[0])
    if limit >= 0:
        _, order = scores.apply_many(ops.TopK(scores.shape[0]))
        order = order.gather(ascending_order(images.gather(order, 0)), 0)
        firsts = chosen.where(_starts_run(images.gather(order, 0)), 0).apply(
            ops.Accumulate("max", 0)
        )
        ranks = chosen.apply(ops.Scatter(), order, chosen - firsts)
        chosen = true_positions(ranks.compare("<", limit))
    return chosen.gather(ascending_order(images.gather(chosen, 0)), 0)


def _at_most(op: NnapiOperator, name: str, count: Dim) -> Dim:
    limit = op.integer(name)
    return dims.minimum(count, limit) if limit > 0 else count


@operation(
    Op.GENERATE_PROPOSALS,
    REALS,
    {"scores": IMAGE, "deltas": IMAGE}
    | {"anchors": same_unless_quantized(OperandType.TENSOR_QUANT16_SYMM), "image_sizes": _BOXES}
    | _STRIDES
    | {"limit_before": INT, "limit_after": INT, "overlap_threshold": REAL, "least_size": REAL}
    | {"nchw": FLAG},
    {"scores": SAME, "boxes": _BOXES, "batches": INTS},
)
def generate_proposals(op: NnapiOperator) -> list[Tensor]:
    scores, deltas = dequantize(op.image("scores")), dequantize(op.image("deltas"))
    batch, height, width, each = scores.shape
    because = "each score needs four deltas"
    op.builder.facts.same_shape(deltas.shape, (batch, height, width, 4 * each), because=because)
    count = height * width * each
    down = scores.iota(height, f32).reshape(height, 1, 1, 1) * op.tensor("height_stride")
    across = scores.iota(width, f32).reshape(width, 1, 1) * op.tensor("width_stride")
    shifts = across.where(scores.like(np.arange(4) % 2).compare("==", 0), down)
    anchors = (_real(op, "anchors", (each, 4)) + shifts).reshape(count, 4)
    image_sizes = _real(op, "image_sizes", (batch, 2)).unsqueeze(1)

    considered = _at_most(op, "limit_before", count)
    scores, best = scores.reshape(batch, count).apply_many(ops.TopK(considered))
    deltas = deltas.reshape(batch, count, 4).gather(best, 1, batch_dims=1)
    boxes = _transformed(anchors.gather(best, 0), deltas, image_sizes)
    start, end = halves(boxes)
    is_large = (end - start).compare(">", op.tensor("least_size"))
    is_inside = (start + (end - start) / 2).compare("<", image_sizes.flip(-1))
    candidates = scores.where((is_large & is_inside).reduce("min", [2], keep=False), NO_SCORE)

    limit = _at_most(op, "limit_after", considered)

    def suppress(_: Builder, tensors: list[Tensor]) -> list[Tensor]:
        boxes, scores, threshold = tensors
        return [boxes.apply(ops.Suppress(limit), scores.unsqueeze(0), threshold)]

    threshold = detection.just_below(op.tensor("overlap_threshold"))
    (kept,) = scan(suppress, batch, sliced=[boxes, candidates], fixed=[threshold])
    places = true_positions(kept.compare(">=", 0))
    owners = places / limit
    rows = owners * considered + kept.reshape(-1).gather(places, 0)
    kept_scores, kept_boxes = scores.reshape(-1), boxes.reshape(-1, 4)
    return [*_stored(op, kept_scores.gather(rows, 0), kept_boxes.gather(rows, 0)), owners]


@operation(
    Op.DETECTION_POSTPROCESSING,
    FLOATS,
    {"scores": SAME.of_rank(3), "deltas": SAME.of_rank(3), "anchors": SAME}
    | {f"{part}_scale": REAL for part in "yxhw"}
    | {"regular": FLAG, "limit": INT, "classes_per_detection": INT, "limit_per_class": INT}
    | {"score_threshold": REAL, "overlap_threshold": REAL, "counts_background": FLAG},
    {"scores": SAME, "boxes": SAME, "classes": INTS, "counts": INTS},
)
def detect(op: NnapiOperator) -> list[Tensor]:
    scores, limit, is_regular = op.tensor("scores"), op.positive("limit"), op.flag("regular")
    batch, _, labels = scores.shape
    op.require(labels >= 2, because="there must be a class besides the background")
    scales = [op.real(f"{part}_scale") for part in "yxhw"]
    op.require(min(scales) > 0, because="the scales must be positive")
    # NNAPI needs a score above one threshold, and an overlap below the other.
    thresholds = detection.Thresholds(
        float(np.nextafter(np.float32(op.real("score_threshold")), np.float32("inf"))),
        float(np.nextafter(np.float32(op.real("overlap_threshold")), np.float32("-inf"))),
    )
    each = op.positive("limit_per_class" if is_regular else "classes_per_detection")
    op.no_effect("classes_per_detection" if is_regular else "limit_per_class")
    places, first_label = limit if is_regular else limit * each, int(op.flag("counts_background"))

    def detect_one(_: Builder, tensors: list[Tensor]) -> list[Tensor]:
        scores, deltas, anchors = tensors
        boxes = detection.decode_boxes(deltas, anchors, scales)
        scores = scores.slice(1, 1, labels - 1)
        if is_regular:
            found = detection.detect_each_class(boxes, scores, thresholds, limit, each)
        else:
            listed = dims.minimum(each, labels - 1)
            found = detection.detect_best_classes(boxes, scores, thresholds, limit, listed)
        spare, classes = (0, places - found.found.type.size), found.classes + first_label
        return [
            found.scores.reshape(-1).pad([spare]),
            found.boxes.reshape(-1, 4).pad([spare, (0, 0)]),
            classes.where(found.found, 0).reshape(-1).pad([spare]),
            detection.count_true(found.found),
        ]

    images = [scores, op.tensor("deltas")]
    return scan(detect_one, batch, sliced=images, fixed=[op.tensor("anchors")])


def _resample(op: NnapiOperator, pool: ops.RegionOp) -> Tensor:
    down, across = map(op.real, _STRIDES)
    op.require(min(down, across) > 0, because="the strides must be positive")
    boxes = _real(op, "boxes") * (1 / np.array([across, down, across, down], f32))
    regions = dequantize(op.image()).apply(pool, boxes, op.tensor("batches"))
    return op.in_layout(*_stored(op, regions))


def _output_size(op: NnapiOperator) -> tuple[int, int]:
    return op.positive("output_height"), op.positive("output_width")


@operation(
    Op.ROI_ALIGN, REALS, _REGIONS | {"height_samples": INT, "width_samples": INT, "nchw": FLAG}
)
def roi_align(op: NnapiOperator) -> Tensor:
    samples = op.integer("height_samples"), op.integer("width_samples")
    because = f"the numbers of samples must be from 0 to {_MOST_SAMPLES}, not {samples}"
    op.require(min(samples) >= 0 and max(samples) <= _MOST_SAMPLES, because=because)
    return _resample(op, ops.RoiAlign(_output_size(op), samples))


@operation(Op.ROI_POOLING, REALS, _REGIONS | {"nchw": FLAG})
def roi_pooling(op: NnapiOperator) -> Tensor:
    return _resample(op, ops.RoiPool(_output_size(op)))


@operation(
    Op.HEATMAP_MAX_KEYPOINT,
    REALS,
    {"input": IMAGE, "boxes": _BOXES, "nchw": FLAG},
    {"scores": SAME, "keypoints": _BOXES},
)
def heatmap_max_keypoint(op: NnapiOperator) -> list[Tensor]:
    maps = dequantize(op.image()).transpose(0, 3, 1, 2)
    count, points, height, width = maps.shape
    side = op.builder.facts.equal(height, width, because="a heat map is square")
    op.require(side >= 2, because="a heat map is at least 2 by 2")
    boxes = _real(op, "boxes", (count, 4)).unsqueeze(1)
    _check_order(boxes)
    hottest = maps.reshape(count, points, side * side).apply(ops.ArgReduce("max", 2))
    row, column = hottest / side, hottest.binary("rem", side)
    framed = maps.pad([(0, 0), (0, 0), (1, 1), (1, 1)], mode="reflect")
    nearby = (row + np.arange(9) // 3) * (side + 2) + column + np.arange(9) % 3
    grid = gather_elements(framed.reshape(count, points, (side + 2) * (side + 2)), nearby, 2)
    tolerance = 1e-3 if op.input("input").dtype == f16 else 1e-5
    offset, score = _summit([grid.slice(2, place, 1) for place in range(9)], tolerance)
    start, end = halves(boxes)
    place = (column.concat([row], 2).cast(f32) + offset + 0.5) / side
    return _stored(op, score.squeeze(2), place * (end - start) + start)


def _summit(grid: list[Tensor], tolerance: float) -> tuple[Tensor, Tensor]:
    """The offset (x, y) and the height of the top of a quadratic through 3 by 3 values."""
    north_west, north, north_east, west, centre, east, south_west, south, south_east = grid
    slope_x, slope_y = (east - west) / 2, (south - north) / 2
    bend_x, bend_y = west - 2 * centre + east, north - 2 * centre + south
    twist = (south_east - south_west - north_east + north_west) / 4
    determinant = bend_x * bend_y - twist * twist
    is_flat = determinant.unary("abs").compare("<", tolerance + tolerance * (bend_x * bend_y))
    x = ((twist * slope_y - bend_y * slope_x) / determinant).where(~is_flat, 0)
    y = ((twist * slope_x - bend_x * slope_y) / determinant).where(~is_flat, 0)
    shrink = (_FARTHEST_REFINEMENT / x.unary("abs").binary("max", y.unary("abs"))).clamp(high=1)
    x, y = x * shrink, y * shrink
    curvature = (bend_x * x + twist * y) * x + (twist * x + bend_y * y) * y
    return x.concat([y], 2), centre + slope_x * x + slope_y * y + curvature / 2

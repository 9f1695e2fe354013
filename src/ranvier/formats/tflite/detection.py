"""Non-maximum suppression, and the custom operator that ends an SSD detector."""

from __future__ import annotations

from ranvier.formats.recipes import detection
from ranvier.formats.recipes.indexing import check
from ranvier.formats.recipes.quantization import single
from ranvier.formats.tflite.operator import FLOAT, TfliteOperator, builtin, custom
from ranvier.graph.errors import ModelError
from ranvier.graph.types import f32
from ranvier.ops.tensor import Tensor

_DETECTIONS_PER_CLASS = 100


@builtin("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", types=FLOAT)
def non_max_suppression(op: TfliteOperator) -> list[Tensor]:
    (limit,) = op.sizes(2, count=1)
    overlap, floor = op.input(3).reshape(), op.input(4).reshape()
    sigma = op.input(5).reshape() if op.name.endswith("V5") else None
    if sigma is not None:
        check(sigma.compare(">=", 0), "the sigma of soft suppression cannot be negative")
    kept, scores = detection.suppress(
        op.input(0), op.input(1), limit, overlap=overlap, floor=floor, sigma=sigma
    )
    indices, count = kept.clamp(low=0), detection.count_true(kept.compare(">=", 0))
    return [indices, count] if sigma is None else [indices, scores, count]


@custom("TFLite_Detection_PostProcess", types="float32, uint8")
def detection_post_process(op: TfliteOperator) -> list[Tensor]:
    encodings, scores = (_only_image(op.input(position)) for position in (0, 1))
    scales = [op.number(f"{part}_scale") for part in "yxhw"]
    if not all(scale > 0 for scale in scales):
        raise ModelError(f"the scales of y, x, height and width must be positive, not {scales}")
    boxes = detection.decode_boxes(encodings, op.input(2), scales)
    thresholds = detection.Thresholds(
        score=op.number("nms_score_threshold"),
        overlap=single(op.number("nms_iou_threshold")),
    )
    if not 0 < thresholds.overlap <= 1:
        raise ModelError(f"the overlap threshold must be in (0, 1], not {thresholds.overlap:g}")

    classes = op.count("num_classes")
    background = scores.shape[1] - classes
    because = f"the scores must be for {classes} classes, and perhaps the background"
    scores.builder.facts.require(background >= 0, background <= 1, because=because)
    scores = scores.slice(1, background, classes)

    limit, each = op.count("max_detections"), op.count("max_classes_per_detection")
    if op.number("use_regular_nms"):
        per_class = op.count("detections_per_class", default=_DETECTIONS_PER_CLASS)
        found = detection.detect_each_class(boxes, scores, thresholds, limit, per_class)
        count = detection.count_true(found.found)
        lead, places = (1, limit), (each, limit)
    else:
        op.no_effect("detections_per_class")
        listed = min(each, classes)
        found = detection.detect_best_classes(boxes, scores, thresholds, limit, listed)
        count = detection.count_true(found.found.slice(1, 0, 1))
        lead, places = (limit, listed), (limit, each)

    def placed(x: Tensor, *item: int) -> Tensor:
        """There are always `limit * each` places, of which some may never be used."""
        spare = [(0, room - used) for room, used in zip(places, lead, strict=True)]
        padded = x.reshape(*lead, *item).pad(spare + [(0, 0)] * len(item))
        return padded.reshape(1, limit * each, *item).cast(f32)

    results = placed(found.boxes, 4), placed(found.classes), placed(found.scores)
    return [*results, count.reshape(1).cast(f32)]


def _only_image(x: Tensor) -> Tensor:
    batch, *item = x.type.expect_rank(3)
    x.builder.facts.equal(batch, 1, because="detection takes one image at a time")
    return x.reshape(*item)

"""Non-maximum suppression and SSD post-processing against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import ranvier
from tests.support.tflite_models import DEVICES, Model, Spec, check, run_litert, run_ranvier

BOXES, CLASSES = 40, 5
SSD_OPTIONS = {
    "max_detections": 7,
    "max_classes_per_detection": 1,
    "num_classes": CLASSES,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.4,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def suppressor(version, limit=None):
    """Its inputs are boxes, scores, the limit unless that is given, and the thresholds."""
    model, count = Model(), Spec(dtype=np.int32)
    operands = [model.input(Spec((-1, 4))), model.input(Spec((-1,)))]
    operands.append(model.input(count) if limit is None else model.constant(limit))
    operands += [model.input(Spec()) for _ in range(version - 2)]
    results = [count, count] if version == 4 else [count, Spec(), count]
    return model.outputs(*model.op(f"NON_MAX_SUPPRESSION_V{version}", operands, results)).to_bytes()


def scattered_boxes(count, seed=0):
    random = np.random.default_rng(seed)
    return [random.random((count, 4), np.float32), random.random(count, np.float32)]


def scalars(*numbers):
    return [np.array(number, np.float32) for number in numbers]


@pytest.mark.parametrize("limit", [None, 0, 5, 60])
def test_hard_suppression(limit):
    given = [] if limit is not None else [np.array(9, np.int32)]
    runs = [
        [*scattered_boxes(count, seed=count), *given, *scalars(overlap, floor)]
        for count, overlap, floor in [(BOXES, 0.3, 0.2), (3, 1, -1), (BOXES, 0, 0), (9, 0.5, 2)]
    ]
    check(suppressor(4, limit), *runs)


def test_an_overlap_equal_to_the_threshold_suppresses():
    boxes = np.array([[0, 0, 2, 2], [0, 0, 2, 1]], np.float32)
    (found,) = check(suppressor(4, 2), [boxes, *scalars([0.9, 0.8], 0.5, 0)])
    assert found[1] == 1


@pytest.mark.parametrize("limit", [None, 60])
def test_soft_suppression(limit):
    given = [] if limit is not None else [np.array(9, np.int32)]
    thresholds = [(0.3, 0.2, 0), (1, 0.1, 0.25), (0.5, 0.3, 0.1), (1, 2, 0.5)]
    runs = [[*scattered_boxes(BOXES), *given, *scalars(*numbers)] for numbers in thresholds]
    check(suppressor(5, limit), *runs)


def detector(dtype, labels, changes):
    model, random = Model(), np.random.default_rng(0)
    # Scores are distinct within a box, because LiteRT lists equal ones in no fixed order.
    scores = random.permuted(np.arange(BOXES * labels).reshape(1, BOXES, labels) % 251, axis=None)
    arrays = [random.integers(0, 256, (1, BOXES, 6)), scores, random.integers(20, 256, (BOXES, 4))]
    encodings = [(0.03, 128), (1 / 256, 0), (1 / 256, 0)]
    if dtype == np.float32:
        pairs = zip(arrays, encodings, strict=True)
        arrays, encodings = [(x - zero) * scale for x, (scale, zero) in pairs], [(None, 0)] * 3
    arrays = [x.astype(dtype) for x in arrays]
    specs = [Spec(x.shape, dtype, *e) for x, e in zip(arrays, encodings, strict=True)]
    operands = [model.input(specs[0]), model.input(specs[1]), model.constant(arrays[2], specs[2])]
    options = flexbuffers.Dumps(SSD_OPTIONS | changes)
    model.outputs(*model.op("TFLite_Detection_PostProcess", operands, [Spec()] * 4, custom=options))
    return model.to_bytes(), arrays[:2]


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize(
    ("labels", "changes"),
    [
        (CLASSES + 1, {}),
        (CLASSES, {"max_classes_per_detection": 3}),
        (CLASSES + 1, {"use_regular_nms": True}),
        (CLASSES, {"use_regular_nms": True, "detections_per_class": 1}),
        (CLASSES, {"use_regular_nms": True, "max_detections": 90, "nms_score_threshold": 0.75}),
    ],
)
def test_detection(dtype, labels, changes):
    check(*detector(dtype, labels, changes))


@pytest.mark.parametrize("device", DEVICES)
def test_unused_places_hold_zeros(device):
    """LiteRT leaves them as they were."""
    each = CLASSES + 2
    data, inputs = detector(
        np.float32, CLASSES, {"max_detections": BOXES, "max_classes_per_detection": each}
    )
    ((*theirs, count),) = run_litert(data, [inputs])
    ((*ours, our_count),) = run_ranvier(ranvier.load(data), [inputs], device)
    assert our_count == count < BOXES
    is_used = ((np.arange(BOXES) < count)[:, None] & (np.arange(each) < CLASSES)).ravel()
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found[0, is_used], expected[0, is_used], atol=1e-6)
        assert not found[0, ~is_used].any()


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"num_classes": 2}, "must be for 2 classes"),
        ({"max_detections": -1}, "max_detections must be from 1 to"),
        ({"nms_iou_threshold": 0.0}, "overlap threshold"),
        ({"y_scale": "ten"}, "y_scale must be a number"),
        ({"y_scale": 0.0}, "must be positive"),
        ({"max_detections": 2**31 - 1}, "limit"),
    ],
)
def test_bad_options_are_refused(changes, match):
    data, _ = detector(np.float32, CLASSES, changes)
    with pytest.raises(ranvier.Error, match=match):
        ranvier.load(data).compile(["reference"])

"""Masks, points and boxes, in the picture's own pixels."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ranvier import InputError
from ranvier.graph.source import Port
from ranvier.tools.media.answers import Answerer
from ranvier.tools.media.geometry import Frame
from ranvier.tools.media.labels import Labels
from tests.support.commands import (
    failure,
    given,
    identity_model,
    onnx_model,
    ranvier,
    report,
    tflite,
)

# A picture of 128×64, letterboxed to 64×64.
FRAME = Frame((128, 64), (64, 64), (0, -32, 128, 96))
ANCHORS = 8 * 8 + 4 * 4 + 2 * 2
# Centre, size, class and score. The second is the first again, and the third another class there.
OBJECTS = [(20, 30, 10, 8, 1, 0.9), (21, 30, 10, 8, 1, 0.8), (20, 30, 10, 8, 2, 0.7)]


def answer(*outputs, labels=(), ending="", frame=FRAME, **settings):
    ports = [Port(f"y{i}", x.dtype, x.shape) for i, x in enumerate(outputs)]
    inputs, count = [Port("x", np.dtype("f4"), (1, 3, 64, 64))], len(ports)
    answerer = Answerer(inputs, ports, Labels(labels), [Labels()] * count, [ending] * count)
    return answerer._replace(**settings).answer(outputs, frame)


def candidates(count, objectness=False):
    rows = np.zeros((count, 7 + objectness), np.float32)
    rows[:, :4] = 32, 32, 5, 5
    for row, (*box, number, score) in zip(rows[3:], OBJECTS, strict=False):
        row[:4] = box
        row[4 + objectness + number] = score / 0.95 if objectness else score
        if objectness:
            row[4] = 0.95
    return rows


def on_a_grid():
    rows = candidates(ANCHORS, objectness=True)
    rows[:, :2] = rows[:, :2] / 8 - np.c_[np.arange(ANCHORS), np.zeros(ANCHORS)]
    rows[:, 2:4] = np.log(rows[:, 2:4] / 8)
    return rows


def finished():
    rows = np.zeros((300, 6), np.float32)
    rows[:2] = [15, 26, 25, 34, 0.9, 1], [15, 26, 25, 34, 0.7, 2]
    return rows


YOLOS = {
    "v8": [candidates(ANCHORS).T[None]],
    "turned": [candidates(ANCHORS)[None]],
    "fractions": [(candidates(ANCHORS) / [64, 64, 64, 64, 1, 1, 1]).T[None]],
    "v5": [candidates(3 * ANCHORS, objectness=True)[None]],
    "x": [on_a_grid()[None]],
    "v10": [finished()[None]],
    "masks": [
        np.c_[candidates(ANCHORS), np.full((ANCHORS, 32), -2)].T[None],
        np.ones((1, 32, 16, 16)),
    ],
}


@pytest.mark.parametrize("labels", [(), ("ant", "bee", "cat")])
@pytest.mark.parametrize("layout", YOLOS)
def test_each_layout_of_yolo_gives_the_same_boxes(layout, labels):
    found = answer(*YOLOS[layout], labels=labels).detections
    assert [(d.number, round(d.score, 3)) for d in found] == [(1, 0.9), (2, 0.7)]
    assert found[0].label == ("bee" if labels else "")
    np.testing.assert_allclose(found[0].pixels, [30, 20, 50, 36], atol=0.01)
    np.testing.assert_allclose(found[0].box, [20 / 64, 30 / 128, 36 / 64, 50 / 128], atol=1e-4)


def test_a_yolo_of_poses_gives_points_too():
    rows = np.tile(np.r_[20, 30, 10, 8, 0, [16, 24, 0.5] * 17], (ANCHORS, 1))
    rows[5, 4] = 0.9
    found = answer(rows.T[None])
    assert len(found.detections) == 1
    assert [(p.x, p.y) for p in found.points] == [(32, 16)] * 17


def test_a_yolo_may_have_fewer_boxes_than_classes():
    rows = np.pad(candidates(10), ((0, 0), (0, 77))) / ([64] * 4 + [1] * 80)
    found = answer(rows.T[None], frame=Frame.whole(640, 640))
    assert [d.number for d in found.detections] == [1, 2]


def test_six_people_are_not_taken_for_boxes():
    people = np.tile(np.r_[[0.375, 0.25, 0.5] * 17, 0, 0, 1, 1, 0], (1, 6, 1))
    people[0, :2, -1] = 0.5
    assert [(p.item, p.x, p.y) for p in answer(people).points[::17]] == [(0, 32, 16), (1, 32, 16)]


def test_heatmaps_give_points():
    heat = np.zeros((1, 17, 16, 16), np.float32)
    heat[0, :, 6, 3] = 0.75
    assert answer(heat).points[0] == (0, "nose", 0.75, 28, 20, 0)


def test_the_task_overrules_what_is_recognised():
    vector = np.float32([[16, 24, 32, 32]])
    assert answer(vector).task == "raw"
    assert [p[3:5] for p in answer(vector, task="landmarks").points] == [(32, 16), (64, 32)]
    assert answer(vector, task="classify").scores
    assert answer(*YOLOS["v8"], task="raw").detections is None
    with pytest.raises(InputError, match="--task"):
        answer(vector, task="detect")


@pytest.mark.parametrize(
    "shape",
    [(1, 384), (1, 1, 64), (1, 1404), (1, 64, 64, 3), (1, 64, 64), (1, 256, 8, 8), (1, 65, 48)],
)
def test_features_and_pictures_are_neither_ranked_nor_drawn(shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    assert answer(x).task == "raw"
    with pytest.raises(InputError, match="2 labels"):
        answer(x, labels=("ant", "bee"), task="raw")


@pytest.mark.parametrize("outputs", [YOLOS["v8"], YOLOS["v10"], [np.ones((1, 5, 64, 64))]])
def test_labels_that_do_not_fit_are_an_error(outputs):
    with pytest.raises(InputError, match="2 labels"):
        answer(*outputs, labels=("ant", "bee"))


@pytest.mark.parametrize(("width", "task"), [(10, "classify"), (4, "raw"), (512, "raw")])
def test_a_last_linear_layer_gives_logits_unless_it_is_a_regression_or_an_embedding(width, task):
    x = np.random.default_rng(0).normal(size=(1, width)).astype(np.float32)
    assert answer(x, ending="linear").task == task


def test_one_probability_names_two_classes():
    (scores,) = answer(np.float32([[0.75]]), labels=("cat", "dog")).scores
    assert scores.rows.tolist() == [[0.25, 0.75]]


def test_nan_is_never_ranked():
    np.save("x.npy", np.float32([[np.nan, 0.2, 0.7]]))
    Path("labels.txt").write_text("ant\nbee\ncat\n")
    shown = ranvier("run", identity_model("m.onnx", [1, 3]), "x.npy", "--labels", "labels.txt")
    assert shown.stdout == "output 'y': float32[1, 3] holds NaN\n"


@pytest.mark.parametrize("fit", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("turned", [False, True])
def test_a_mask_lies_on_its_object_under_every_fit(fit, turned):
    pixels = np.zeros((80, 160), np.uint8)
    pixels[16:48, 56:104] = 255
    pixels = pixels.T if turned else pixels
    Image.fromarray(pixels).save("x.png")
    shape = [1, 40, 40, 1]
    model = onnx_model("m.onnx", [("Sigmoid", ["x"], "y")], {"x": shape}, {"y": shape})
    found = report("run", model, "x.png", "--mean", 128, "--fit", fit, "-o", "mask.png")
    shares = {share["label"]: share["share"] for share in found["shares"]}
    assert shares["foreground"] == pytest.approx(0.12)
    assert shares["background"] == pytest.approx(0.38 if fit == "crop" else 0.88)
    changed = (np.asarray(Image.open("mask.png")) != pixels[..., None]).any(axis=2)
    below_the_legend = np.s_[16:]
    np.testing.assert_array_equal(changed[below_the_legend], pixels[below_the_legend] > 0)


@pytest.mark.parametrize("fit", ["stretch", "crop", "letterbox"])
def test_a_pose_is_in_the_pictures_own_pixels(fit):
    wide = Image.new("RGB", (400, 300), "grey")
    wide.paste(Image.open(given("astronaut_300.png")), (50, 0))
    wide.save("x.png")
    found = report("run", tflite("movenet_lightning_int8"), "x.png", "--fit", fit, "-o", "y.png")
    nose = found["points"][0]
    assert (len(found["points"]), nose["label"]) == (17, "nose")
    np.testing.assert_allclose([nose["x"], nose["y"]], [50 + 0.43 * 300, 0.234 * 300], atol=8)
    assert Image.open("y.png").size == wide.size


def test_the_landmarks_of_a_face_are_points_and_not_classes():
    Image.open(given("astronaut_300.png")).crop((82, 22, 182, 122)).save("x.png")
    found = report("run", tflite("mediapipe_face_landmark_f16"), "x.png")
    assert (len(found["points"]), found["outputs"][0]["top"]) == (468, [])
    tip = found["points"][1]
    np.testing.assert_allclose([tip["x"], tip["y"]], [93.081 / 1.92, 105.672 / 1.92], atol=0.05)


def test_deeplab_finds_a_person():
    found = report("run", tflite("deeplabv3_257_f32"), given("astronaut_300.png"))
    shares = {share["number"]: share["share"] for share in found["shares"]}
    assert shares[15] == pytest.approx(30575 / 66049, abs=1e-3)


def test_an_array_has_no_picture_to_draw_on():
    np.save("x.npy", np.float32([[0.3, 0.7]]))
    model = identity_model("m.onnx", [1, 2])
    assert "nothing to draw" in failure("run", model, "x.npy", "-o", "y.png")

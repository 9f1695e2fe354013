"""A preparation comes from evidence, or the command stops."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from ranvier.graph.source import Port
from ranvier.graph.types import Quantization
from ranvier.tools.media import ranges
from ranvier.tools.media.preparation import CAFFE, IMAGENET, Preparation
from ranvier.tools.subject import Subject
from tests.support import needs
from tests.support.commands import failure, identity_model, onnx_model, ranvier, report, tflite

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
SHAPE = [1, 6, 8, 3]
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@pytest.fixture(autouse=True)
def picture(in_a_folder_of_its_own):
    Image.fromarray(PIXELS).save("x.png")


def output(model, *flags, file="x.png"):
    ranvier("run", model, file, "--device", "reference", "-o", "y.npy", *flags)
    return np.load("y.npy")[0]


def test_with_no_evidence_run_stops_and_each_choice_can_be_pasted():
    model = identity_model("m.onnx", SHAPE)
    choices = [line for line in failure("run", model, "x.png").splitlines() if "  # " in line]
    found = [output(model, *shlex.split(line, comments=True)) for line in choices]
    expected = [
        PIXELS / 127.5 - 1,
        PIXELS / 255,
        PIXELS,
        (PIXELS / 255 - MEAN) / STD,
        PIXELS[..., ::-1] - [103.939, 116.779, 123.68],
    ]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_measurement_assumes_and_says_so():
    shown = ranvier("compare", identity_model("m.onnx", SHAPE), "x.png")
    assert "(pixel - 127.5) / 127.5 (assumed); see --mean and --std" in shown.stderr


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("Div", 255)], PIXELS / 255),
        ([("Mul", 1 / 127.5), ("Add", -1)], PIXELS / 127.5 - 1),
        ([("Div", 255), ("Sub", MEAN), ("Div", STD)], (PIXELS / 255 - MEAN) / STD),
        ([("Sub", MEAN), ("Div", STD)], (PIXELS / 255 - MEAN) / STD),
        ([("Mul", 2), ("Sub", 1)], PIXELS / 127.5 - 1),
        ([("Sub", CAFFE.mean)], PIXELS[..., ::-1] - CAFFE.mean),
        ([("Mul", 255)], PIXELS),
        ([("Mul", 3)], None),
        ([("Add", 7)], None),
    ],
)
def test_the_first_arithmetic_shows_the_range(steps, expected):
    names = ["x", *(f"t{i}" for i in range(len(steps)))]
    nodes = [(kind, [names[i], f"c{i}"], names[i + 1]) for i, (kind, _) in enumerate(steps)]
    constants = {f"c{i}": np.array(value, np.float32) for i, (_, value) in enumerate(steps)}
    model = onnx_model("m.onnx", nodes, {"x": SHAPE}, {names[-1]: SHAPE}, constants)
    if expected is None:
        assert "--std 255" in failure("run", model, "x.png")
    else:
        np.testing.assert_allclose(output(model), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("scale", "zero", "expected"),
    [(1 / 255, 0, PIXELS / 255), (0.018658, 114, (PIXELS / 255 - MEAN) / STD)],
)
def test_a_model_that_quantizes_its_input_shows_the_range(scale, zero, expected):
    nodes = [("QuantizeLinear", ["x", "s", "z"], "q"), ("DequantizeLinear", ["q", "s", "z"], "y")]
    constants = {"s": np.array(scale, np.float32), "z": np.array(zero, np.uint8)}
    model = onnx_model("m.onnx", nodes, {"x": SHAPE}, {"y": SHAPE}, constants)
    np.testing.assert_allclose(output(model), expected, atol=scale)


@pytest.mark.parametrize(
    ("dtype", "scale", "zero", "expected"),
    [
        (np.int8, 1 / 255, -128, ((0,), (255,))),
        (np.int8, 0.92 / 255, -128, ((0,), (255,))),
        (np.uint8, 1 / 128, 128, ((128,), (128,))),
        (np.int8, 0.018658, -14, IMAGENET[:2]),
        (np.int8, 1.0774, -13, CAFFE[:2]),
        (np.int8, 0.58, 83, None),
        (np.int16, 1 / 32767, 0, None),
    ],
)
def test_quantization_shows_only_a_usual_range(dtype, scale, zero, expected):
    port = Port("x", np.dtype(dtype), tuple(SHAPE), Quantization.per_tensor(scale, zero))
    found = ranges.from_type(port, 3).pixels
    if expected is None:
        assert found is None
    else:
        np.testing.assert_allclose(found.mean + found.std, expected[0] + expected[1])


def test_a_keras_model_that_rescales_is_not_normalized_twice():
    names = "keras3_rescaling.tflite", "white.png", "dark_bright.txt"
    model, white, labels = (needs.shared("cases", "commands", name) for name in names)
    found = report("run", model, white, "--labels", labels)
    assert found["outputs"][0]["top"][0][0]["label"] == "bright"


def test_a_config_beside_the_model_prepares_the_picture_and_flags_overrule_it():
    Path("onnx").mkdir()
    model = identity_model("onnx/m.onnx", ["n", 3, "h", "w"])
    config = {"image_mean": MEAN.tolist(), "image_std": STD.tolist(), "do_center_crop": True}
    config |= {"size": {"shortest_edge": 6}, "crop_size": {"height": 4, "width": 4}}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    middle = PIXELS[1:5, 2:6]
    found = output(model).transpose(1, 2, 0)
    np.testing.assert_allclose(found, (middle / 255 - MEAN) / STD, atol=1e-5)
    np.testing.assert_array_equal(output(model, "--std", 1).transpose(1, 2, 0), middle)
    Path("preprocessor_config.json").write_text(json.dumps(config | {"image_std": [0, 1, 1]}))
    assert "preprocessor_config.json" in failure("run", model, "x.png")


def test_onnx_metadata_gives_the_range_and_the_order_of_colours():
    onnx = needs.module("onnx", "onnx")
    model = onnx.load(identity_model("m.onnx", SHAPE))
    properties = {"Image.NominalPixelRange": "Normalized_0_1", "Image.BitmapPixelFormat": "Bgr8"}
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, "m.onnx")
    np.testing.assert_allclose(output("m.onnx"), PIXELS[..., ::-1] / 255, atol=1e-6)
    np.testing.assert_allclose(output("m.onnx", "--rgb"), PIXELS / 255, atol=1e-6)


def test_only_a_sound_that_fits_exactly_shows_the_rate():
    model = identity_model("m.onnx", [1, 4800])
    samples = np.random.default_rng(0).uniform(-1, 1, 4801).astype(np.float32)
    soundfile.write("exact.wav", samples[:4800], 48000, "FLOAT")
    soundfile.write("longer.wav", samples, 48000, "FLOAT")
    np.testing.assert_array_equal(output(model, file="exact.wav"), samples[:4800])
    assert "--rate 48000" in failure("run", model, "longer.wav")


def test_a_preparation_survives_json():
    how = Preparation(IMAGENET.because("as recorded"), True, "crop", 0.875, size=(2, 3), hop=0.5)
    assert Preparation.from_plain(json.loads(json.dumps(how.plain()))) == how


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mlperf_resnet8_f32", {"mean": [127.5], "std": [127.5]}),
        ("mediapipe_selfie_segmentation_f16", {"mean": [0], "std": [255]}),
    ],
)
def test_the_first_release_is_remembered_with_its_guesses(name, expected):
    recorded = {"normalization": None, "rate": None, "quantize": False}
    (how,) = Subject(tflite(name)).released_preparations(recorded)
    assert (how.plain()["pixels"], how.rate, how.first_window) == (expected, 16000, True)

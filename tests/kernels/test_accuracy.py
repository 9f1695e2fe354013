"""Networks that magnify rounding errors, against the same networks worked out in float64."""

import numpy as np

import ranvier
from ranvier import ops
from ranvier.graph.types import f32
from ranvier.testing.graphs import run
from ranvier.testing.layers import Maker
from tests.support import needs
from tests.support.float64 import Float64Device
from tests.support.native import Native
from tests.support.onnx_models import MODELS
from tests.support.onnx_text import assert_agree


def on_cpu_and_in_float64(path, *inputs):
    model = ranvier.load(path)
    devices = "cpu", Float64Device()
    return (model.compile([device], 1, fallback=False).run(*inputs) for device in devices)


def test_selfie_segmentation():
    folder = needs.shared("models", "tflite")
    cat = np.load(folder / "inputs" / "cat_300.npy").reshape(300, 300, 3)
    picked = np.arange(256) * 300 // 256
    picture = (cat[None, picked][:, :, picked] / 127.5 - 1).astype(f32)
    path = folder / "mediapipe_selfie_segmentation_f16.tflite"
    assert_agree(*on_cpu_and_in_float64(path, picture), tolerance=1e-4)


def test_piper():
    voice = MODELS["piper"]
    assert_agree(*on_cpu_and_in_float64(voice.locate(), voice.feed((3,))), tolerance=1e-4)


def test_a_large_bias_does_not_swallow_small_terms():
    make = Maker(0)
    y = make.input(f32, 5, 1000).apply(ops.MatMul(), np.full((1000, 16), 2.0**-10)) + 2.0**16
    graph, x = make.case(y).graph, np.ones((5, 1000), f32)
    np.testing.assert_array_equal(Native(graph)(x), run(graph, [x], {}))

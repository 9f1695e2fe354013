"""Recordings that are longer than a model's window."""

import tracemalloc

import numpy as np
import pytest
import soundfile
from PIL import Image

from ranvier.graph.source import Port
from ranvier.tools.media import sounds
from ranvier.tools.media.preparation import Preparation
from tests.support import needs
from tests.support.commands import (
    failure,
    given,
    identity_model,
    onnx_model,
    ranvier,
    report,
    tflite,
)

SAMPLES = np.random.default_rng(0).uniform(-0.5, 0.5, 2500).astype(np.float32)


def windows(path, length, **how):
    with open(path, "rb") as file:
        yield from sounds.windows(file, Port("x", np.dtype("f4"), (length,)), Preparation(**how))


@pytest.mark.parametrize("block", [70, 1 << 18])
@pytest.mark.parametrize(
    ("hop", "starts"),
    [
        (None, [0, 1000, 2000]),
        (0.5, [0, 500, 1000, 1500]),
        (0.7, [0, 700, 1400, 2100]),
        (1.2, [0, 1200, 2400]),
        (2.5, [0]),
    ],
)
def test_windows_reach_the_end(monkeypatch, block, hop, starts):
    monkeypatch.setattr(sounds, "_BLOCK_SAMPLES", block)
    soundfile.write("x.wav", SAMPLES, 1000, "FLOAT")
    found = list(windows("x.wav", 1000, rate=1000, hop=hop))
    assert [(w.start, w.end) for w in found] == [
        (s / 1e3, min(s + 1e3, 2500) / 1e3) for s in starts
    ]
    padded = np.pad(SAMPLES, (0, 1000))
    np.testing.assert_array_equal([w.array for w in found], [padded[s:][:1000] for s in starts])


@pytest.mark.parametrize("name", ["x.mp3", "x.ogg", "x.flac"])
def test_blocks_leave_no_seams(monkeypatch, name):
    soundfile.write(name, 0.5 * np.sin(np.arange(44100) / 9), 44100)
    whole = np.concatenate([w.array for w in windows(name, 1600, rate=16000)])
    monkeypatch.setattr(sounds, "_BLOCK_SAMPLES", 3000)
    pieces = np.concatenate([w.array for w in windows(name, 1600, rate=16000)])
    np.testing.assert_allclose(pieces, whole, atol=1e-5)


def test_memory_does_not_grow_with_the_recording():
    soundfile.write("x.wav", np.zeros(16_000_000, np.int16), 16000)
    arguments = "run", identity_model("m.onnx", [1, 160_000]), "x.wav", "--rate", 16000
    tracemalloc.start()
    try:
        found = report(*arguments, "--device", "reference", "-o", "y.npy")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found["windows"] == 100
    assert np.load("y.npy", mmap_mode="r").shape == (100, 1, 160_000)
    assert peak < 32e6


def test_state_is_carried_from_outputs_to_inputs():
    nodes = [("Add", ["state", "audio"], "next_state"), ("Neg", ["next_state"], "y")]
    shape = [1, 500]
    ports = {"state": shape, "audio": shape}, {"next_state": shape, "y": shape}
    soundfile.write("x.wav", SAMPLES, 1000, "FLOAT")
    ranvier("run", onnx_model("m.onnx", nodes, *ports), "x.wav", "--rate", 1000, "-o", "y.npz")
    totals = SAMPLES.reshape(5, 1, 500).cumsum(axis=0)
    np.testing.assert_allclose(np.load("y.npz")["y"], -totals, atol=1e-6)


def test_a_single_score_gives_the_times_when_it_is_high():
    model = onnx_model("m.onnx", [("ReduceMax", ["x"], "y")], {"x": [1, 200]}, {"y": [1, 1]})
    samples = np.full(400_000, 0.125)
    samples[300_000:300_600] = 0.75
    soundfile.write("x.wav", samples, 1000, "FLOAT")
    found = report("run", model, "x.wav", "--rate", 1000)
    spans = [(s["start"], s["end"], s["number"], s["score"]) for s in found["timeline"]]
    assert spans == [(0, 300, None, 0.125), (300, 300.6, 0, 0.75), (300.6, 400, None, 0.125)]
    summary = [found["outputs"][0][name] for name in ("least", "mean", "largest")]
    assert summary == pytest.approx([0.125, samples.mean(), 0.75])


def test_a_models_own_state_is_carried():
    litert = needs.module("ai_edge_litert.interpreter", "ai-edge-litert")
    model = tflite("keyword_svdf_int8")
    soundfile.write("x.wav", SAMPLES[:960], 1000, "FLOAT")
    ranvier("run", model, "x.wav", "--rate", 1000, "--std", 0.05, "-o", "y.npy")
    reference = litert.OpResolverType.BUILTIN_REF
    peer = litert.Interpreter(str(model), experimental_op_resolver_type=reference)
    peer.allocate_tensors()
    (entry,), (result,) = peer.get_input_details(), peer.get_output_details()
    stored = np.round(SAMPLES[:960] / 0.05 / np.float64(entry["quantization"][0])).astype(np.int16)
    for window, found in zip(stored.reshape(10, 1, 96), np.load("y.npy"), strict=True):
        peer.set_tensor(entry["index"], window)
        peer.invoke()
        np.testing.assert_array_equal(found, peer.get_tensor(result["index"]))


def test_speech_that_starts_late_is_heard_and_plotted():
    sound = needs.shared("cases", "commands", "late_speech.mp3")
    options = "--rate", 16000, "--labels", given("yamnet_labels.txt")
    found = report("run", tflite("yamnet_int8"), sound, *options, "-o", "plot.png")
    assert [(s["label"], s["start"]) for s in found["timeline"]] == [
        ("Silence", 0),
        ("Speech", 1.95),
    ]
    assert found["heard"][0]["label"] == "Speech"
    # The first lane is the speech, which fills its right and not its left.
    lane = np.asarray(Image.open("plot.png"))[50]
    assert lane[300].min() == 255 > lane[700].min()


@pytest.mark.parametrize("shape", [["n", 80, "t"], [1, "t", 80], ["t", 64], [1, 2, "t"], [1, 80]])
def test_a_model_of_features_takes_no_sound(shape):
    soundfile.write("x.wav", SAMPLES, 1000)
    model = identity_model("m.onnx", shape)
    assert "holds no waveform" in failure("run", model, "x.wav", "--rate", 1000)


def test_quantization_shows_that_a_flat_input_takes_features():
    soundfile.write("x.wav", SAMPLES, 1000)
    assert "too coarse" in failure("run", tflite("mlperf_ad_int8"), "x.wav", "--rate", 1000)

"""`batch` prepares and answers as `run` does."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.cli.test_batch import peak_bytes, pictures, records, table
from tests.support.commands import DIGITS, failure, given, onnx_model, ranvier, report, tflite


def sine(shape):
    return onnx_model("m.onnx", [("Sin", ["x"], "y")], {"x": shape}, {"y": shape})


def test_with_no_evidence_it_stops_and_the_flags_then_complete_it():
    arguments = "batch", sine([1, 8, 8, 3]), "in", "--output", "out", "--jobs", 1
    pictures("in/z.png")
    for number in range(10):
        np.save(f"in/{number}.npy", np.zeros((1, 8, 8, 3), np.float32))
    assert "--mean 127.5 --std 127.5" in failure(*arguments)
    assert records() and not any("error" in record for record in records())
    assert report(*arguments, "--std", 255)["inputs"] == len(records()) == 11
    for flags in (["--std", 1], ["--std", 255, "--bgr"], ["--std", 255, "--fit", "crop"]):
        assert "another preparation" in failure(*arguments, *flags)


def test_a_row_for_each_window_with_state_carried_within_one_recording():
    nodes = [("Add", ["x", "state"], "new_state"), ("Softmax", ["new_state"], "y")]
    shape = [1, 200]
    outputs = {"y": shape, "new_state": shape}
    model = onnx_model("m.onnx", nodes, {"x": shape, "state": shape}, outputs)
    sound = np.random.default_rng(0).uniform(-1, 1, 600).astype(np.float32)
    Path("in").mkdir()
    for name in "ab":
        soundfile.write(f"in/{name}.wav", sound, 1000, "FLOAT")
    arguments = "batch", model, "in", "--output", "out", "--rate", 1000, "--hop", 0.1, "--top", 1
    assert report(*arguments)["inputs"] == 2
    totals = np.cumsum([sound[start : start + 200] for start in range(0, 401, 100)], axis=0)
    for name in ("a.wav", "b.wav"):
        rows = [row for row in table() if row["input"] == name]
        assert [float(row["start"]) for row in rows] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
        assert [float(row["end"]) for row in rows] == pytest.approx([0.2, 0.3, 0.4, 0.5, 0.6])
        assert [int(row["number"]) for row in rows] == totals.argmax(1).tolist()
        stored = np.load(f"out/arrays/{name}.npz")["new_state"]
        np.testing.assert_allclose(stored[:, 0], totals, atol=1e-6)
    # A recording of which only some windows were written is not finished.
    journal = Path("out/results.jsonl")
    whole = journal.read_text()
    journal.write_text("".join(whole.splitlines(keepends=True)[:-2]))
    assert report(*arguments)["ran"] == 1
    assert journal.read_text() == whole


def test_memory_does_not_grow_with_a_recording():
    soundfile.write("long.wav", np.zeros(16000 * 1200, np.int16), 16000)
    arguments = "batch", sine([1, 16000]), "long.wav", "--output", "out", "--rate", 16000
    peak = peak_bytes(*arguments, "--device", "reference")
    assert len(records()) == 1200
    assert peak < Path("out/arrays/long.wav.npy").stat().st_size / 2


@pytest.mark.parametrize(
    ("name", "key", "column"),
    [
        ("deeplabv3_257_f32", "shares", "share"),
        ("movenet_lightning_int8", "points", "x"),
        ("ssd_mobilenet_v1_uint8", "detections", "left_px"),
    ],
)
def test_the_answers_are_those_of_run(name, key, column):
    arguments = tflite(name), given("astronaut_300.png"), "--fit", "letterbox"
    expected = report("run", *arguments)[key]
    ranvier("batch", *arguments, "--output", "out", "--no-arrays")
    assert expected and records()[0]["top"] == expected
    assert [bool(row[column]) for row in table()] == [True] * len(expected)


def test_labels_stay_text_in_the_table():
    labels = ["=1+1", "+x", "-x", "@x", 'a "box": b', "a,b", "c", "d", "e", "f"]
    Path("labels.txt").write_text("\n".join(labels))
    pictures("in/ =a.png")
    ranvier("batch", DIGITS, "in", "--output", "out", "--labels", "labels.txt", "--top", 10)
    assert list(table()[0]) == ["input", "rank", "number", "label", "score", "error"]
    assert {row["label"] for row in table()} == {*(f"'{text}" for text in labels[:4]), *labels[4:]}
    assert table()[0]["input"] == "' =a.png"

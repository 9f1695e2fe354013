import runpy
import sys

import numpy as np
import pytest
import soundfile

from tests.support import needs
from tests.support.commands import ROOT, given, tflite
from tests.support.onnx_models import MODELS


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs an example as a program, and gives the lines that it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize("model", ["mobilenet_v1_025_128_f32", "mobilenet_v2_224_int8"])
def test_classify(example, model):
    lines = example(
        "classify.py", tflite(model), given("cat_300.png"), given("imagenet_labels.txt")
    )
    assert lines[0].endswith("  Egyptian cat")


def test_detect(example):
    model = tflite("ssd_mobilenet_v1_uint8")
    lines = example("detect.py", model, given("cat_300.png"), given("coco_labels.txt"))
    assert lines[0] == "0.64  cat  (0, 0) to (300, 298)"


def test_spot_keyword(example, tmp_path):
    word, rate = soundfile.read(given("yes_16k.wav"))
    soundfile.write(tmp_path / "later.wav", np.pad(word, 2 * rate), rate)
    lines = example("spot_keyword.py", tflite("mlperf_kws_int8"), tmp_path / "later.wav")
    assert any(line.startswith("2.00 s  yes") for line in lines)
    assert all(1 < float(line.split()[0]) < 3 for line in lines)


def test_embed_text(example):
    needs.module("tokenizers", "tokenizers")
    MODELS["minilm"].locate()
    sentences = "How do I bake bread?", "Restart the router.", "Knead the dough and let it rise."
    assert [line[7:] for line in example("embed_text.py", *sentences)] == [*sentences[:0:-1]]

"""Published models agree with ONNX Runtime, and so do the packages that ship three of them."""

import sys
import sysconfig
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import ranvier
import ranvier.ort
from ranvier.model import internals
from tests.support import needs
from tests.support.onnx_models import MODELS
from tests.support.onnx_text import assert_agree, onnxruntime, oracle


@pytest.mark.parametrize("name", MODELS)
def test_every_size_runs_on_the_cpu_from_one_plan(name):
    model = MODELS[name]
    path = model.locate()
    compiled, session = ranvier.load(path).compile(["cpu"], 1, fallback=False), oracle(path)
    plan = internals.plan(compiled)
    for feed in map(model.feed, model.sizes):
        assert_agree(compiled.run(feed), session.run(None, feed), model.tolerance)
        assert internals.plan(compiled, [feed]) is plan


@pytest.fixture
def on_both(monkeypatch):
    """Calls a function on a package twice, with each runtime imported as `onnxruntime`."""

    def forget(package):
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]

    def call(package, function):
        answers = []
        for runtime in (ranvier.ort, onnxruntime):
            monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
            try:
                answers.append(function(needs.module(package, package)))
            finally:
                forget(package)
        return answers

    return call


def test_magika_tells_files_apart(on_both):
    root = Path(__file__).resolve().parents[2]
    paths = [Path(sysconfig.__file__), root / "pyproject.toml", root / "README.md"]

    def labels(magika):
        return [str(found.output.label) for found in magika.Magika().identify_paths(paths)]

    assert on_both("magika", labels) == [["python", "toml", "markdown"]] * 2


def test_rapidocr_reads_a_page(on_both):
    lines = ("The quick brown fox", "jumps over 13 lazy dogs")
    page = Image.new("RGB", (480, 160), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(page).text((20, 25 + 60 * row), line, "black", ImageFont.load_default(36))

    def read(rapidocr):
        settings = {"EngineConfig.onnxruntime.intra_op_num_threads": 1, "Det.limit_side_len": 160}
        return rapidocr.RapidOCR(params=settings)(page)

    ours, theirs = on_both("rapidocr", read)
    assert ours.txts == theirs.txts == lines
    np.testing.assert_array_equal(ours.boxes, theirs.boxes)
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-3)


def test_silero_finds_speech_between_silences(on_both, monkeypatch):
    # The package imports PyTorch, but this way of calling it uses only NumPy.
    monkeypatch.setitem(sys.modules, "torch", MagicMock(Tensor=MagicMock))
    voice = MODELS["piper"]
    babble = oracle(voice.locate()).run(None, voice.feed((50,)))[0].ravel()
    silence = np.zeros(16000, np.float32)
    sound = np.concatenate([silence, babble, silence])

    def spans(silero):
        return silero.get_speech_timestamps_sequence(sound, silero.load_silero_vad(sequence=True))

    ours, theirs = on_both("silero_vad", spans)
    assert ours == theirs
    assert 15000 < ours[0]["start"] < ours[-1]["end"] < len(sound) - 12000

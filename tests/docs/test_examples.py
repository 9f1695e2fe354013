import runpy
import sys

import numpy as np
import pytest
import soundfile

from tests.support import needs
from tests.support.commands import ROOT, given, tflite
from tests.support.onnx_models import MODELS, from_hub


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


def test_transcribe(example):
    needs.module("tokenizers", "tokenizers")
    graphs = "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"
    for name in *graphs, "config.json", "generation_config.json", "tokenizer.json":
        path = from_hub("Xenova/whisper-tiny.en", name)()
    assert example("transcribe.py", path.parent, given("yes_16k.wav")) == ["Yes."]


def test_translate(example, tmp_path):
    """With a model of T5's form that copies its input, if both halves of its cache are kept."""
    from tests.support.decoders import reciter
    from tests.support.onnx_text import onnx, parse

    folder = reciter(tmp_path, "x", decoder_start_token_id=0)
    encoder = """(int64[b, n] input_ids, int64[b, n] attention_mask) => (float[] states) {
        kept = Mul(input_ids, attention_mask)  flat = Cast<to = 1>(kept)
        states = Reshape(flat, column)
    }"""
    decoder = """(int64[b, n] input_ids, float[b, 1, e, 1] encoder_hidden_states,
        int64[b, e] encoder_attention_mask, bool[1] use_cache_branch,
        float[b, 1, p, 1] "past_key_values.0.decoder.key",
        float[b, 1, k, 1] "past_key_values.0.encoder.key")
        => (float[] logits, float[] "present.0.decoder.key", float[] "present.0.encoder.key") {
        keys, "present.0.encoder.key" = If(use_cache_branch) <
            then_branch = later () => (float[] old, float[] none) {
                old = Identity("past_key_values.0.encoder.key")  none = Identity(empty)
            },
            else_branch = first () => (float[] new, float[] kept) {
                new = Identity(encoder_hidden_states)  kept = Identity(encoder_hidden_states)
            }
        >
        flat = Cast<to = 1>(input_ids)  key = Reshape(flat, column)
        "present.0.decoder.key" = Concat<axis = 2>("past_key_values.0.decoder.key", key)
        step = Shape<start = 2, end = 3>("past_key_values.0.decoder.key")
        chosen = Gather<axis = 2>(keys, step)  token = Cast<to = 7>(chosen)
        row = Flatten(token)  logits = Gather(table, row)
    }"""
    column, empty = [1, 1, -1, 1], np.zeros((0, 1, 1, 1), np.float32)
    onnx.save(parse(encoder, column=column), folder / "encoder_model.onnx")
    merged = parse(decoder, column=column, empty=empty, table=np.eye(320, dtype=np.float32))
    onnx.save(merged, folder / "decoder_model_merged.onnx")
    lines = example("translate.py", folder, "German", "Thé end.</s> More")
    assert lines == ["translate English to German: Thé end."]

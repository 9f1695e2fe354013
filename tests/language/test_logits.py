"""Logits and greedy tokens against ONNX Runtime's, on models from both exporters."""

import numpy as np
import pytest

import ranvier
from ranvier import ops, ort
from ranvier.language import decoder
from ranvier.model import internals
from tests.support import decoders
from tests.support.decoders import Loop
from tests.support.onnx_text import onnx, oracle

QUANTIZED = "llama_genai_int4", "llama_optimum_q4", "qwen3_genai_int4", "gemma2_genai_int4"
PROMPT = np.random.default_rng(0).integers(3, 259, 37).tolist()
STEPS = 20


def on_the_cpu(folder):
    model = ranvier.LanguageModel(folder, threads=1)
    assert {entry.device for entry in model._decoder.compiled.placement} == {"cpu"}
    return model


def peer(folder, batch=1):
    model = onnx.load(folder / "model.onnx")
    # A cache that holds only the window needs buffers that GenAI makes. It gives the same logits.
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "sliding_window_cache":
            attribute.i = 0
    return Loop(oracle(model), batch)


def greedy(loop):
    """The tokens of a prompt and its steps, and the logits from which each was chosen."""
    logits = [loop.logits(PROMPT)[0, -1]]
    for _ in range(STEPS):
        logits.append(loop.logits([logits[-1].argmax()])[0, -1])
    return np.argmax(logits, 1).tolist(), np.array(logits)


def following(model, tokens):
    ids, logits = list(PROMPT), []
    for token in tokens:
        logits.append(model._decoder.logits_after(ids).copy())
        ids.append(token)
    return np.array(logits)


@pytest.mark.parametrize("name", ["llama_genai_fp32", *QUANTIZED[1:]])
def test_float_logits_through_a_prompt_and_its_steps(name, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "_CHUNK", 18)
    folder = decoders.copied(name, tmp_path, in_floats=True)
    model, (tokens, expected) = on_the_cpu(folder), greedy(peer(folder))
    np.testing.assert_allclose(following(model, tokens), expected, rtol=0, atol=1e-4)
    assert list(model.tokens(PROMPT, max_tokens=STEPS + 1, stop=())) == tokens
    # A cache that is kept in part, and then one that is of no use.
    for earlier in [*PROMPT[:11], 5, 6, 7], [9]:
        list(model.tokens(earlier, max_tokens=40, stop=()))
        found = model._decoder.logits_after(PROMPT + tokens[:-1])
        np.testing.assert_allclose(found, expected[-1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", QUANTIZED)
def test_narrowed_logits_are_no_further_from_floats_than_onnx_runtimes(name, tmp_path):
    """Each rounds to bytes, and a last bit can tip a rounding. So errors differ by chance too."""
    folder, exact_folder = decoders.shared(name), decoders.copied(name, tmp_path, in_floats=True)
    tokens, exact = greedy(peer(exact_folder))
    loop = peer(folder)
    theirs = [loop.logits(ids)[0, -1] for ids in (PROMPT, *tokens[:-1])]
    ours = following(on_the_cpu(folder), tokens)
    assert np.linalg.norm(ours - exact) <= 1.05 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize(("name", "side"), [("llama_optimum_q4", -1), ("llama_genai_fp32", 1)])
def test_a_padded_batch(name, side, tmp_path):
    """optimum's graphs are padded on the left, and the builder's on the right."""
    folder = decoders.copied(name, tmp_path, in_floats=True)
    mask = (np.arange(9) < np.c_[[9, 4, 1]]).astype(np.int64)[:, ::side]
    ids = np.reshape(PROMPT[:27], (3, 9)) * mask
    ours, theirs = Loop(ort.InferenceSession(folder / "model.onnx"), 3), peer(folder, 3)
    for _ in range(4):
        found, expected = ours.logits(ids, mask), theirs.logits(ids, mask)
        np.testing.assert_allclose(found[mask == 1], expected[mask == 1], rtol=0, atol=1e-4)
        ids, mask = ids.max(1, keepdims=True) + 1, np.ones((3, 1), np.int64)


@pytest.mark.parametrize("name", ["llama_optimum_q4", "gemma2_genai_int4"])
def test_all_after_the_last_attention_is_computed_for_one_row(name):
    graph = internals.simplified(on_the_cpu(decoders.shared(name))._decoder.compiled)
    products = [node for node in graph.nodes if isinstance(node.op, ops.BlockMatMul)]
    has_one_row = [node.output.type.is_static for node in products]
    assert has_one_row == sorted(has_one_row)
    assert 4 <= sum(has_one_row) <= 5

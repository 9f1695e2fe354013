"""Decoders whose cache is state, against ONNX Runtime on the whole text."""

import numpy as np
import pytest

import ranvier
from ranvier.model import internals
from ranvier.model.caching import CachedDecoder
from tests.support import needs
from tests.support.mock_device import MockDevice
from tests.support.onnx_text import assert_agree, floats, load, onnx, oracle, parse

TOKENS = np.random.default_rng(0).integers(300, size=(2, 90))
# Its present is no plain concatenation, and its logits are the sum of all that it has seen.
DOUBLING = """(float[b, n] x, float[b, p] past) => (float[b, 1] y, float[b, t] present) {
    joined = Concat<axis = 1>(past, x)
    present = Abs(joined)
    y = ReduceSum(present, axes)
}"""


def decoder(name):
    """With float activations, which no rounding to a byte can tip one way or the other."""
    model = onnx.load(needs.shared(f"models/decoders/{name}/model.onnx"))
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    return model


def cached(model):
    source = internals.source(load(model))
    names = [port.name for port in source.inputs]
    pairs = {n: n.replace("past_key_values", "present") for n in names if n.startswith("past")}
    positions = "position_ids" if "position_ids" in names else None
    return ranvier.Model(CachedDecoder(source, pairs, mask="attention_mask", positions=positions))


def whole_text(model, tokens):
    session, (batch, count) = oracle(model), tokens.shape
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    feed["position_ids"] = np.tile(np.arange(count), (batch, 1))
    empty = np.zeros((batch, 2, 0, 32), np.float32)
    return session.run(["logits"], {x.name: feed.get(x.name, empty) for x in session.get_inputs()})


def advance(execution, tokens):
    execution.set_input(0, np.ascontiguousarray(tokens))
    execution.compute()
    return execution.output(0).copy()


@pytest.mark.parametrize(("name", "batch"), [("llama_genai_fp32", 2), ("llama_optimum_q4", 1)])
def test_a_cache_grows_in_place_and_can_be_wound_back(name, batch):
    tokens, compiled = TOKENS[:batch], cached(decoder(name)).compile(fallback=False)
    execution = compiled.execution()
    parts = [advance(execution, part) for part in np.split(tokens, [9, 10, 11, 88, 89], 1)]
    assert_agree([np.hstack(parts)], whole_text(decoder(name), tokens), 1e-4)
    execution.state["length"] = 10
    np.testing.assert_array_equal(advance(execution, tokens[:, 10:11]), parts[2])
    execution.reset_state()
    np.testing.assert_array_equal(advance(execution, tokens), np.hstack(parts))
    (step,) = internals.plan(compiled).steps
    assert len(step.in_place) == 4


@pytest.mark.parametrize("name", ["llama_genai_fp32", "llama_optimum_q4"])
def test_a_padded_batch_that_passes_its_cache_back_in(name):
    """Microsoft's builder expects padding on the right, and optimum on the left."""
    session, compiled = oracle(decoder(name)), load(decoder(name)).compile(fallback=False)
    mask = (np.arange(40) < [[40], [25]])[:, :: 1 if "genai" in name else -1].astype(np.int64)
    tokens, shown = TOKENS[:, :40], mask == 1
    pasts = [[np.zeros((2, 2, 0, 32), np.float32)] * 4] * 2
    for _ in range(21):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -tokens.shape[1] :]
        given = [tokens, mask, positions][: len(compiled.inputs) - 4]
        names = [port.name for port in compiled.inputs]
        found = compiled.run(*given, *pasts[0])
        expected = session.run(None, dict(zip(names, [*given, *pasts[1]], strict=True)))
        assert_agree([found[0][shown]], [expected[0][shown]], 1e-4)
        pasts, tokens = [found[1:], expected[1:]], expected[0][:, -1:].argmax(2)
        mask, shown = np.hstack([mask, np.ones((2, 1), np.int64)]), ...


def test_a_sliding_cache_gives_the_same_in_steps_as_at_once():
    execution = cached(decoder("gemma2_genai_int4")).compile(fallback=False).execution()
    parts = [advance(execution, part) for part in np.split(TOKENS[:1, :40], [30, 31, 32], 1)]
    execution.reset_state()
    np.testing.assert_array_equal(advance(execution, TOKENS[:1, :40]), np.hstack(parts))


def doubling():
    source = internals.source(load(parse(DOUBLING, axes=[1])))
    return ranvier.Model(CachedDecoder(source, {"past": "present"}))


def test_any_other_present_is_copied():
    execution, x = doubling().compile().execution(), floats(2, 100)
    found = [advance(execution, part) for part in np.split(x, [3, 4], 1)]
    assert_agree(found, [abs(x[:, :end]).sum(1, keepdims=True) for end in (3, 4, 100)])


def test_a_failed_step_leaves_the_cache_as_it_was():
    mock, x = MockDevice(), np.ones((1, 3), np.float32)
    execution = doubling().compile([mock], fallback=False).execution()
    advance(execution, x)
    mock.fault = lambda call: call.work() or 1
    with pytest.raises(ranvier.DeviceError):
        advance(execution, 5 * x)
    mock.fault = None
    assert advance(execution, x) == 6


def test_a_name_that_the_model_lacks_is_an_error():
    with pytest.raises(ranvier.ModelError, match="'history'"):
        CachedDecoder(internals.source(load(parse(DOUBLING, axes=[1]))), {"history": "present"})

"""The standard's Attention, which is lowered without the `onnx` package's definition of it."""

import numpy as np
import pytest

import ranvier
from tests.support.onnx_text import assert_agree, floats, load, onnx, oracle

ORDER = ["q", "k", "v", "mask", "past_k", "past_v", "lengths"]
HIDDEN = np.array([[0, 0, 0, 0, 0], [1, 0, 1, 1, 0], [1, 1, 1, 1, 1]], bool)


@pytest.fixture(params=["cpu", "reference"])
def device(request):
    return request.param


def model_of(feed, outputs=("y",), opset=24, **attributes):
    """With an open batch, where an operand has one."""
    helper, ports = onnx.helper, []
    for name, x in feed.items():
        shape = x.shape if name == "mask" else ("n", *x.shape[1:])
        ports.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)
        )
    inputs = [name if name in feed else "" for name in ORDER[: 1 + max(map(ORDER.index, feed))]]
    node = helper.make_node("Attention", inputs, outputs, **attributes)
    results = [helper.make_tensor_value_info(name, 1, None) for name in outputs if name]
    graph = helper.make_graph([node], "attention", ports, results)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def operands(keys=5, **others):
    return {
        "q": floats(2, 4, 3, 8),
        "k": floats(2, 2, keys, 8),
        "v": floats(2, 2, keys, 6),
        **others,
    }


def run(device, feed, **options):
    return load(model_of(feed, **options)).compile([device], 1, False).run(feed)


def agree(device, feed, **options):
    assert_agree(run(device, feed, **options), oracle(model_of(feed, **options)).run(None, feed))


@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize("mask", [HIDDEN, np.where(HIDDEN, floats(3, 5), -np.inf).astype("f4")])
def test_hidden_keys_count_for_nothing(device, mask, softcap):
    feed = operands(mask=mask)
    agree(device, feed, softcap=softcap, opset=23)
    assert not run(device, feed, softcap=softcap)[0][:, :, 0].any()


@pytest.mark.parametrize("mode", range(4))
def test_the_past_joins_the_present_and_each_stage_can_be_seen(device, mode):
    feed = operands(2, mask=floats(4, 3, 5), past_k=floats(2, 2, 3, 8), past_v=floats(2, 2, 3, 6))
    outputs = ["y", "present_k", "present_v", "stage"]
    agree(device, feed, outputs=outputs, qk_matmul_output_mode=mode, softcap=1.5, scale=0.3)


@pytest.mark.parametrize("is_causal", [0, 1])
def test_each_item_has_its_own_number_of_keys(device, is_causal):
    agree(device, operands(lengths=np.array([4, 2])), is_causal=is_causal)


def test_heads_may_lie_side_by_side(device):
    feed = {"q": floats(2, 3, 32), "k": floats(2, 5, 16), "v": floats(2, 5, 12)}
    agree(device, feed, q_num_heads=4, kv_num_heads=2, is_causal=1)


def test_a_window_is_a_band_of_a_mask(device):
    band = np.triu(np.tril(np.ones((3, 5), bool), 2), -1)
    found = run(device, operands(), opset=25, left_window_size=1, right_window_size=2)
    assert_agree(found, oracle(model_of(operands(mask=band))).run(None, operands(mask=band)))


def test_a_short_mask_hides_the_remaining_keys(device):
    whole = operands(mask=HIDDEN & (np.arange(5) < 3))
    expected = oracle(model_of(whole)).run(None, whole)
    assert_agree(run(device, operands(mask=HIDDEN[:, :3])), expected)


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        (operands(past_k=floats(2, 2, 3, 8)), "given together"),
        (operands(mask=floats(2, 5)), "must broadcast"),
        (operands(q=floats(2, 3, 3, 8)), "must divide"),
    ],
)
def test_operands_that_do_not_fit_are_refused(feed, cause):
    with pytest.raises(ranvier.Error, match=cause):
        run("reference", feed)

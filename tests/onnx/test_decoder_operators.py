"""ONNX Runtime's operators for attention and rotation, against ONNX Runtime."""

import numpy as np
import pytest

import ranvier
from ranvier.model import internals
from tests.support.onnx_text import assert_agree, compiled_on, floats, onnx, oracle

GROUPED = "q k v past_k past_v last total cos sin positions bias sink - - - - valid"
ANGLES = {"cos": np.cos(floats(64, 8)), "sin": np.sin(floats(64, 8))}


def model_of(kind, order, feed, outputs, domain="com.microsoft", **attributes):
    """Every extent is open, but for the features and the heads."""
    helper, order, ports = onnx.helper, order.split(), []
    for name, x in feed.items():
        is_open = {2: [0], 3: [0, 1], 4: [0, 2]}.get(x.ndim, []) if name not in ANGLES else []
        is_open = [0] if name == "last" else is_open
        shape = [f"{name}{i}" if i in is_open else n for i, n in enumerate(x.shape)]
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        ports.append(helper.make_tensor_value_info(name, element, shape))
    inputs = [name if name in feed else "" for name in order[: 1 + max(map(order.index, feed))]]
    names = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(kind, inputs, names, domain=domain, **attributes)
    results = [
        helper.make_tensor_value_info(name, ports[0].type.tensor_type.elem_type, None)
        for name in names
    ]
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], kind, ports, results)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def agree(kind, order, feed, outputs=1, **attributes):
    model = model_of(kind, order, feed, outputs, **attributes)
    assert_agree(compiled_on(model).run(feed), oracle(model).run(None, feed))


def step(lengths, count, capacity, packed=False, seed=0):
    """Each item has this many tokens once `count` more have come."""
    batch = len(lengths)
    feed = {"q": floats(batch, count, 128 if packed else 64, seed=seed)}
    if not packed:
        feed |= {name: floats(batch, count, 32, seed=seed + i) for i, name in enumerate("kv", 1)}
    feed |= {f"past_{x}": floats(batch, 2, capacity, 16, seed=i) for i, x in enumerate("kv")}
    total = np.array(max(lengths), np.int32)
    return feed | {"last": np.array(lengths, np.int32) - 1, "total": total}


def grouped(feed, outputs=3, **attributes):
    heads = {"num_heads": 4, "kv_num_heads": 2}
    return model_of("GroupQueryAttention", GROUPED, feed, outputs, **heads, **attributes)


def assert_valid_parts_agree(found, expected, rows, kept):
    def valid(item, y, keys, values):
        return y[item, : rows[item]], keys[item, :, : kept[item]], values[item, :, : kept[item]]

    for item in range(len(rows)):
        assert_agree(valid(item, *found), valid(item, *expected))
    assert [x.shape for x in found] == [x.shape for x in expected]


@pytest.mark.parametrize(
    ("packed", "extras", "attributes"),
    [
        (False, {}, {}),
        (True, ANGLES, {"do_rotary": 1, "local_window_size": 5, "softcap": 2.0}),
        (False, ANGLES, {"do_rotary": 1, "rotary_interleaved": 1, "smooth_softmax": 1}),
        (True, {"sink": floats(4)}, {"scale": 0.1}),
        (False, {}, {"causal": 0}),
    ],
)
def test_grouped_heads_with_either_kind_of_cache(packed, extras, attributes):
    model = grouped(step([1], 1, 0, packed) | extras, **attributes)
    compiled, session = compiled_on(model), oracle(model)
    steps = [([20], 20, 0), ([9, 4], 9, 0), ([21], 1, 20), ([30], 10, 20), ([10, 5], 1, 9)]
    for lengths, count, capacity in [*steps, ([9, 4], 9, 40), ([10, 5], 1, 40), ([30], 10, 40)]:
        feed = step(lengths, count, capacity, packed) | extras
        rows = np.minimum(lengths, count)
        assert_valid_parts_agree(compiled.run(feed), session.run(None, feed), rows, lengths)


@pytest.mark.parametrize(("count", "length"), [(6, 6), (1, 9), (3, 9)])
def test_positions_and_a_bias_may_be_given(count, length):
    feed = step([length], count, length - count) | ANGLES
    feed |= {"positions": np.arange(count)[None] * 2 + 7, "bias": floats(1, 4, count, length)}
    model = grouped(feed, do_rotary=1)
    assert_agree(compiled_on(model).run(feed), oracle(model).run(None, feed))


def test_a_cache_of_float16_is_read_as_it_lies():
    feed = step([30], 10, 20) | ANGLES
    feed = {name: x.astype("f2") if x.dtype.kind == "f" else x for name, x in feed.items()}
    compiled = compiled_on(model := grouped(feed, do_rotary=1))
    assert_agree(compiled.run(feed), oracle(model).run(None, feed), 2e-3)
    (node,) = (n for n in internals.simplified(compiled).nodes if n.op.name == "Attention")
    assert node.inputs[1].dtype == np.float16


def test_a_chunk_may_be_padded():
    feed = step([9, 12], 4, 20) | ANGLES | {"valid": np.array([2, 4], np.int32)}
    model = grouped(feed, do_rotary=1)
    found, expected = compiled_on(model).run(feed), oracle(model).run(None, feed)
    assert_valid_parts_agree(found, expected, [2, 4], [9, 12])


@pytest.mark.parametrize("capacity", [5, 8])
def test_a_sliding_cache_keeps_its_size(capacity):
    feed = step([1], 1, capacity) | ANGLES
    model = grouped(feed, do_rotary=1, local_window_size=5, sliding_window_cache=1)
    compiled, session, length, past = compiled_on(model), oracle(model), 0, {}
    for count in (3, 1, 1, 1, 1, 12, 1, 1, 4, 1):
        length += count
        feed = step([length], count, capacity, seed=length) | ANGLES | past
        found = compiled.run(feed)
        stride = capacity - 4
        kept = length - stride * -(-max(length - capacity, 0) // stride)
        assert_valid_parts_agree(found, session.run(None, feed), [count], [kept])
        past = {"past_k": found[1], "past_v": found[2]}


def test_a_buffer_that_is_both_past_and_present_is_updated_in_place():
    feed = step([10, 5], 1, 40)
    compiled = compiled_on(model := grouped(feed))
    expected, execution = oracle(model).run(None, feed), compiled.execution()
    for name, x in feed.items():
        execution.set_input(name, x)
    execution.set_output(1, feed["past_k"])
    execution.set_output(2, feed["past_v"])
    execution.compute()
    found = [execution.output(0), feed["past_k"], feed["past_v"]]
    assert_valid_parts_agree(found, expected, [1, 1], [10, 5])
    assert internals.plan(compiled).steps[0].in_place == ((3, 1), (4, 2))


def test_a_length_past_the_cache_is_an_error():
    feed = step([4], 1, 8)
    with pytest.raises(ranvier.DataError):
        compiled_on(grouped(feed)).run(feed | {"last": np.array([8], np.int32)})


PADDING = np.array([[1] * 7, [1, 1, 0, 1, 1, 0, 0]], np.int32)
PAST = {"past_k": floats(2, 4, 4, 8), "past_v": floats(2, 4, 4, 8, seed=1)}


@pytest.mark.parametrize(
    ("extras", "attributes"),
    [
        ({"bias": floats(96), "mask": PADDING[:, :3]}, {}),
        (PAST | {"mask": PADDING, "added": floats(1, 4, 3, 7)}, {"scale": 0.5}),
        (PAST, {"unidirectional": 1}),
        ({"mask": np.array([3, 2], np.int32)}, {"unidirectional": 1}),
        ({"k": floats(2, 4, 9, 8), "v": floats(2, 4, 9, 8, seed=1), "bias": floats(96)}, {}),
    ],
)
def test_multi_head_attention(extras, attributes):
    feed = {name: floats(2, 3, 32, seed=i) for i, name in enumerate("qkv")} | extras
    order, outputs = "q k v bias mask added past_k past_v", 3 if "past_k" in feed else 1
    agree("MultiHeadAttention", order, feed, outputs, num_heads=4, **attributes)


def test_attention_with_its_own_projections_keeps_a_past():
    feed = {"x": floats(2, 3, 16), "w": floats(16, 96) / 4, "b": floats(96), "mask": PADDING}
    feed["past"] = floats(2, 2, 4, 4, 8)
    agree("Attention", "x w b mask past", feed, 2, num_heads=4, unidirectional=1)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "turned"), [((2, 5, 48), 0), ((2, 2, 5, 24), 16)])
def test_rotation(shape, turned, interleaved):
    feed = {"x": floats(*shape), **ANGLES, "positions": np.arange(10).reshape(2, 5) * 3}
    options = {"interleaved": interleaved, "rotary_embedding_dim": turned}
    options["num_heads"] = 2 if turned else 3
    agree("RotaryEmbedding", "x cos sin positions", feed, domain="", **options)
    for positions in (feed["positions"], np.array([4])):
        agree("RotaryEmbedding", "x positions cos sin", feed | {"positions": positions}, **options)

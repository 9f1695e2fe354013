"""What ONNX Runtime's optimizers and quantizers write for images, T5 and diffusion models."""

import numpy as np
import pytest

import ranvier
from tests.support.onnx_text import (
    assert_agree,
    compare,
    compiled_on,
    floats,
    onnx,
    onnxruntime,
    oracle,
    parse,
)

RANDOM = np.random.default_rng(0)


def saved(model, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path)


def agree(fused, plain, *inputs):
    """For the operators that ONNX Runtime writes, but runs only on a GPU."""
    expected = oracle(plain).run(None, dict(zip("xz", inputs, strict=False)))
    assert_agree(compiled_on(fused, "reference").run(*inputs), expected)


def test_a_network_saved_with_its_channels_in_blocks(tmp_path):
    text = """(float[n, 3, 12, 12] x) => (float[] y, float[] z) {
        a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)  b = Relu(a)
        c = Conv<group = 20, pads = [1, 1, 1, 1]>(b, deep)  d = Conv(c, point)  e = Add(d, b)
        f = Conv<strides = [2, 2]>(e, wide)  g = Conv<group = 2>(f, grouped)
        h = Concat<axis = 1>(g, f)  i = MaxPool<kernel_shape = [2, 2]>(h)
        j = Resize<mode = "linear">(i, , twice)  k = Resize(i, , twice)  l = Add(j, k)
        m = GlobalAveragePool(l)  o = Add(l, m)  p = AveragePool<kernel_shape = [3, 3]>(o)
        y = Transpose<perm = [0, 2, 3, 1]>(p)  z = GlobalMaxPool(o)
    }"""
    weights = {
        "first": floats(20, 3, 3, 3), "bias": floats(20), "deep": floats(20, 1, 3, 3),
        "point": floats(20, 20, 1, 1), "wide": floats(32, 20, 3, 2),
        "grouped": floats(32, 16, 1, 1), "twice": np.float32([1, 1, 2, 2]),
    }  # fmt: skip
    model = saved(parse(text, **weights), tmp_path / "saved.onnx")
    if not any(node.domain.endswith("nchwc") for node in model.graph.node):
        pytest.skip("ONNX Runtime has no blocked layout for this processor")
    compare(model, floats(2, 3, 12, 12))


def test_blocks_that_cannot_be_this_machines_are_refused():
    model = parse("(float[1, 12, 2, 2] x) => (float[] y) { y = local.GlobalMaxPool(x) }")
    model.graph.node[0].domain = model.opset_import[-1].domain = "com.microsoft.nchwc"
    with pytest.raises(ranvier.UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        compiled_on(model)


def test_quantized_layers_with_their_channels_last():
    text = """(uint8[n, 7, 7, 4] x) => (uint8[] y) {
        c = com.microsoft.QLinearConv<channels_last = 1, pads = [1, 0, 1, 0]>
            (x, step, zero, w, step, centre, wide, zero, b)
        y = com.microsoft.NhwcMaxPool<kernel_shape = [2, 2], strides = [2, 1]>(c)
    }"""
    constants = {
        "w": RANDOM.integers(-60, 60, (6, 4, 3, 3), np.int8), "b": np.arange(6, dtype=np.int32),
        "step": np.float32(0.1), "wide": np.float32(1.7), "zero": np.uint8(120),
        "centre": np.int8(0),
    }  # fmt: skip
    compare(parse(text, **constants), RANDOM.integers(0, 256, (2, 7, 7, 4), np.uint8))


def test_quantized_embeddings():
    text = """(int32[n, t] ids, int32[n, t] mask) => (float[] y, int32[] lengths) {
        y, lengths = com.microsoft.QEmbedLayerNormalization
            (ids, mask, words, places, words, row, row, mask, a, b, b, a, b, y0, y1, y1, y0, y1)
    }"""
    shapes = {"words": (9, 8), "places": (6, 8), "row": (8,), "y0": (), "y1": ()}
    tables = {name: RANDOM.integers(0, 256, shape, np.uint8) for name, shape in shapes.items()}
    model = parse(text, **tables, a=np.float32(0.02), b=np.float32(0.05))
    feed = np.int32([[3, 8, 1], [5, 0, 0]]), np.int32([[1, 1, 1], [1, 0, 0]])
    compare(model, feed, device="reference")


@pytest.mark.parametrize("kind", [0, 1])
def test_weights_coded_as_bitsandbytes_codes_them(kind):
    text = f"""(float[n, 21] x) => (float[] y) {{
        y = com.microsoft.MatMulBnb4<K = 21, N = 5, block_size = 16, quant_type = {kind}>(x, w, s)
    }}"""
    model = parse(text, w=RANDOM.integers(0, 256, 53, np.uint8), s=abs(floats(7)))
    compare(model, floats(3, 21), device="reference")


@pytest.mark.parametrize(
    "rest", ['<activation = "silu">(x, w, b, past)', "<dilation = 2>(x, w)", "(x, w, , past)"]
)
def test_a_causal_convolution_with_its_state(rest):
    text = f"""(float[n, 4, t] x, float[n, 4, 2] past) => (float[] y, float[] present) {{
        y, present = com.microsoft.CausalConvWithState{rest}
    }}"""
    feeds = ((floats(2, 4, length), floats(2, 4, 2)) for length in (5, 1))
    compare(parse(text, w=floats(4, 1, 3), b=floats(4)), *feeds, device="reference")


@pytest.mark.parametrize("two_sided", [0, 1])
def test_t5s_position_bias(two_sided):
    text = f"""(int64 n) => (float[] y) {{
        y = com.microsoft.RelativePositionBias<max_distance = 128, is_bidirectional = {two_sided}>
            (table, n, n)
    }}"""
    table = np.arange(64, dtype=np.float32).reshape(32, 2)
    (bias,) = compiled_on(parse(text, table=table)).run(np.array(200))
    # The buckets that transformers gives to keys at these distances before their query.
    distances = [0, 1, 7, 8, 12, 16, 20, 32, 63, 64, 127, 199]
    buckets = [0, 1, 7, 8, 9, 10, 10, 12, 13, 14, 15, 15]
    if not two_sided:
        buckets = [0, 1, 7, 8, 12, 16, 17, 21, 26, 26, 31, 31]
    assert bias.shape == (1, 2, 200, 200)
    assert bias[0, 0, distances, 0].tolist() == buckets
    assert (bias[0, 1] == bias[0, 0] + 32).all()
    if two_sided:
        assert (bias[0, 0, 0, distances[1:]] - 16).tolist() == buckets[1:]


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        (
            "NhwcConv<pads = [1, 1, 0, 0]>(x, w, row)",
            """t = Transpose<perm = [0, 3, 1, 2]>(x)  v = Transpose<perm = [0, 3, 1, 2]>(w)
            c = Conv<pads = [1, 1, 0, 0]>(t, v, row)  y = Transpose<perm = [0, 2, 3, 1]>(c)""",
        ),
        (
            "SkipGroupNorm<groups = 2, activation = 1>(x, row, other, skip, row)",
            """s = Unsqueeze(skip, middle)  a = Sum(x, s, row)
            t = Transpose<perm = [0, 3, 1, 2]>(a)
            g = GroupNormalization<num_groups = 2>(t, row, other)
            n = Transpose<perm = [0, 2, 3, 1]>(g)  e = Sigmoid(n)  y = Mul(n, e)""",
        ),
        (
            "GroupNorm<groups = 3, activation = 0, channels_last = 0>(x, row, other)",
            "y = GroupNormalization<num_groups = 3>(x, row, other)",
        ),
        (
            "BiasSplitGelu(x, row)",
            """a = Add(x, row)  l, r = Split<axis = 3, num_outputs = 2>(a)
            g = Gelu(r)  y = Mul(l, g)""",
        ),
        ("BiasAdd(x, row, x)", "y = Sum(x, row, x)"),
        (
            "GemmFastGelu(x, m, row)",
            'p = MatMul(x, m)  a = Add(p, row)  y = Gelu<approximate = "tanh">(a)',
        ),
        ("TransposeMatMul<transB = 1>(x, m)", "t = Transpose(m)  y = MatMul(x, t)"),
    ],
)
def test_a_diffusion_models_fusions(fused, plain):
    constants = {
        "w": floats(6, 2, 2, 6), "row": floats(6), "other": floats(6, seed=1),
        "skip": floats(2, 6), "m": floats(6, 6), "middle": np.int64([1, 2]),
    }  # fmt: skip
    bodies = f"y = com.microsoft.{fused}", plain
    models = (
        parse(f"(float[2, 6, 5, 6] x) => (float[] y) {{ {b} }}", 21, **constants) for b in bodies
    )
    agree(*models, floats(2, 6, 5, 6))

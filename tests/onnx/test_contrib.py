"""The operators that ONNX Runtime's optimizer and quantizer write, against ONNX Runtime."""

import numpy as np
import pytest

from tests.support.onnx_text import compare, floats, parse

BYTES = np.random.default_rng(0).integers(0, 256, (6, 2, 8), np.uint8)


@pytest.mark.parametrize(
    "operator",
    [
        "DynamicQuantizeMatMul(x, small, scales, zeros, bias)",
        "MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(x, packed, blocks)",
        "MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(x, packed, blocks, centres)",
        "FusedMatMul<transB = 1, alpha = 0.5>(x, x)",
        "SkipLayerNormalization(x, x, row, row, row)",
        "SkipSimplifiedLayerNormalization(x, x, row)",
        "BiasGelu(x, row)",
        "FastGelu(x, row)",
        "QuickGelu(x)",
    ],
)
def test_onnx_runtimes_own_operators(operator):
    constants = {
        "small": (floats(32, 6) * 15).astype(np.int8), "scales": abs(floats(6)), "bias": floats(6),
        "zeros": np.int8([0, 1, -2, 3, 0, 5]), "packed": BYTES, "blocks": floats(12),
        "centres": BYTES[:, 0, 0], "row": floats(32),
    }  # fmt: skip
    text = f"(float[1, n, 32] x) => (float[] y) {{ y = com.microsoft.{operator} }}"
    compare(parse(text, **constants), floats(1, 3, 32))


@pytest.mark.parametrize(
    "operator",
    [
        'FusedConv<activation = "Clip", activation_params = [0.0, 6.0]>(x, w, b)',
        'FusedConv<activation = "Relu", pads = [1, 1, 1, 1]>(x, w, b, x)',
        'FusedGemm<activation = "LeakyRelu", activation_alpha = 0.2, alpha = 2.0>(rows, m, b)',
        'FusedGemm<activation = "Elu", activation_alpha = 0.5>(rows, m, b)',
        'FusedGemm<activation = "Softsign">(rows, m, b)',
    ],
)
def test_layers_with_their_activations(operator):
    text = f"""(float[n, 4, 3, 3] x) => (float[] y) {{
        rows = Flatten(x)  y = com.microsoft.{operator}
    }}"""
    model = parse(text, w=floats(4, 4, 3, 3), b=floats(4), m=floats(36, 4))
    compare(model, floats(2, 4, 3, 3), device="reference")


@pytest.mark.parametrize(
    "attention",
    [
        ">(x, w, b, lengths)",
        ">(x, w, b, mask)",
        ", scale = 0.1, qkv_hidden_sizes = [6, 6, 12]>(x, w, b)",
    ],
)
def test_an_encoder_as_the_transformer_optimizer_leaves_it(attention):
    text = f"""(int32[n, t] ids, int32[n, t] mask) => (float[] y) {{
        x, lengths = com.microsoft.EmbedLayerNormalization
            (ids, mask, words, places, words, row, row, mask)
        y = com.microsoft.Attention<num_heads = 2 {attention}
    }}"""
    tables = {"words": floats(9, 8), "places": floats(6, 8), "row": floats(8)}
    model = parse(text, **tables, w=floats(8, 24) / 2, b=floats(24))
    feed = np.int32([[3, 8, 1], [5, 0, 0]]), np.int32([[1, 1, 1], [1, 0, 0]])
    compare(model, feed, device="reference")


def test_a_quantized_encoder_whose_mask_has_ends_and_starts():
    text = """(float[n, t, 8] x, int32[m] mask) => (float[] y) {
        q, s, z = DynamicQuantizeLinear(x)
        y = com.microsoft.QAttention<num_heads = 2>(q, w, b, s, steps, mask, z)
    }"""
    weights = (floats(8, 24) * 9).astype(np.int8)
    model = parse(text, w=weights, b=floats(24), steps=np.abs(floats(24)) / 20)
    compare(model, (floats(2, 4, 8), np.int32([4, 3, 1, 0])), (floats(2, 4, 8), np.int32([4, 3])))

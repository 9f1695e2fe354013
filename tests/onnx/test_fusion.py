"""The exporters' spellings of GELU, attention and layer normalization end as the same few nodes."""

from collections import Counter

import numpy as np
import pytest

from ranvier.model import internals
from tests.support.onnx_text import compare, floats, load, parse

NUMBERS = {
    "half": 0.5, "one": 1, "two": 2, "three": 3, "root2": 2**0.5, "inverse_root2": 0.5**0.5,
    "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "root8": 8**0.5, "quarter_root": 8**-0.25,
    "epsilon": 1e-5,
}  # fmt: skip


def model_of(text, **constants):
    numbers = {name: np.float32(number) for name, number in NUMBERS.items()}
    return parse(text, 20, **numbers, **constants)


def operators(model):
    graph = internals.simplified(load(model).compile(["reference"]))
    return Counter(getattr(node.op, "function", node.op.name) for node in graph.nodes)


@pytest.mark.parametrize(
    "spelling",
    [
        "y = Gelu(x)",
        "a = Div(x, root2) e = Erf(a) b = Add(e, one) c = Mul(x, b) y = Mul(c, half)",
        "h = Mul(x, half) a = Div(x, root2) e = Erf(a) b = Add(one, e) y = Mul(h, b)",
        "a = Div(x, root2) e = Erf(a) b = Mul(e, half) c = Add(b, half) y = Mul(c, x)",
    ],
)
def test_exact_gelu(spelling):
    text = f"(float[n, 4] i) => (float[n, 4] y) {{ x = MatMul(i, w) {spelling} }}"
    model = model_of(text, w=floats(4, 4))
    assert operators(model) == {"MatMul": 1, "mul": 3, "erf": 1, "add": 1}
    compare(model, floats(9, 4))


@pytest.mark.parametrize(
    "spelling",
    [
        'y = Gelu<approximate = "tanh">(x)',
        "p = Pow(x, three) a = Mul(p, cubic) b = Add(x, a) c = Mul(b, slope) t = Tanh(c)"
        " d = Add(t, one) h = Mul(x, half) y = Mul(h, d)",
        "a = Mul(cubic, x) s = Mul(x, a) p = Mul(x, s) b = Add(x, p) c = Mul(slope, b) t = Tanh(c)"
        " d = Add(one, t) h = Mul(half, d) y = Mul(x, h)",
    ],
)
def test_approximate_gelu(spelling):
    text = f"(float[n, 4] i) => (float[n, 4] y) {{ x = MatMul(i, w) {spelling} }}"
    model = model_of(text, w=floats(4, 4))
    assert operators(model) == {"MatMul": 1, "mul": 4, "sigmoid": 1, "add": 1}
    compare(model, floats(9, 4), floats(9, 4) * 100)


def test_what_only_looks_like_gelu_keeps_its_meaning():
    text = """(float[n, 4] i) => (float[n, 4] y) {
        x = MatMul(i, w) a = Div(x, root2) e = Erf(a) b = Add(e, two) y = Mul(x, b)
    }"""
    compare(model_of(text, w=floats(4, 4)), floats(9, 4))


@pytest.mark.parametrize(
    "scores",
    [
        "raw = MatMul(q, k) scores = Div(raw, root8)",
        "qs = Div(q, root8) scores = MatMul(qs, k)",
        "qs = Mul(q, quarter_root) ks = Mul(k, quarter_root) scores = MatMul(qs, ks)",
    ],
)
def test_attention_is_one_operator(scores):
    text = f"""(float[b, t, 64] x, float[b, 1, 1, t] mask) => (float[b, 8, t, 8] y) {{
        q0 = MatMul(x, wq) q1 = Reshape(q0, heads) q = Transpose<perm = [0, 2, 1, 3]>(q1)
        k0 = MatMul(x, wk) k1 = Reshape(k0, heads) k = Transpose<perm = [0, 2, 3, 1]>(k1)
        v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v = Transpose<perm = [0, 2, 1, 3]>(v1)
        {scores} masked = Add(scores, mask) weights = Softmax(masked) y = MatMul(weights, v)
    }}"""
    weights = {name: floats(64, 64, seed=i) / 8 for i, name in enumerate(["wq", "wk", "wv"])}
    model = model_of(text, **weights, heads=[0, 0, 8, 8])
    assert operators(model).keys() == {"MatMul", "Attention", "Reshape", "Transpose"}
    compare(model, (floats(2, 5, 64), floats(2, 1, 1, 5)))


def test_attention_in_float16_is_one_operator():
    text = """(float16[b, 2, t, 8] q, float16[b, 2, t, 8] k, float16[b, 1, 1, t] mask)
        => (float16[b, 2, t, 8] y) {
        turned = Transpose<perm = [0, 1, 3, 2]>(k) raw = MatMul(q, turned) scores = Mul(raw, small)
        masked = Add(scores, mask) weights = Softmax(masked) y = MatMul(weights, k)
    }"""
    model = model_of(text, small=np.float16(0.3))
    assert operators(model)["Attention"] == 1
    feed = floats(2, 2, 20, 8), floats(2, 2, 20, 8, seed=1), floats(2, 1, 1, 20)
    compare(model, tuple(x.astype("f2") for x in feed), tolerance=2e-3)


def test_the_scales_of_a_joint_projection_join_the_attention():
    text = """(float[b, t, 32] x) => (float[b, 4, t, 8] y) {
        p = MatMul(x, w) r = Reshape(p, heads) u = Transpose<perm = [2, 0, 3, 1, 4]>(r)
        q0, k0, v0 = Split<num_outputs = 3>(u) q = Squeeze(q0, first) k1 = Squeeze(k0, first)
        k = Transpose<perm = [0, 1, 3, 2]>(k1)
        qs = Mul(q, quarter_root) ks = Mul(k, quarter_root) s = MatMul(qs, ks)
        weights = Softmax(s) v = Squeeze(v0, first) y = MatMul(weights, v)
    }"""
    model = model_of(text, w=floats(32, 96), heads=[0, 0, 3, 4, 8], first=[0])
    assert (operators(model)["mul"], operators(model)["Attention"]) == (0, 1)
    compare(model, floats(2, 5, 32))


def test_layer_normalization():
    text = """(float[n, 6] x) => (float[n, 6] y) {
        m = ReduceMean(x, last) c = Sub(x, m) s = Pow(c, two) v = ReduceMean(s, last)
        e = Add(v, epsilon) r = Sqrt(e) y = Div(c, r)
    }"""
    model = model_of(text, last=[-1])
    assert operators(model) == {"Normalize": 1}
    compare(model, floats(3, 6))


def test_no_transposes_are_left_between_convolutions():
    text = """(float[n, 4, h, w_] x) => (float[] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w, b) n1 = BatchNormalization(a, b, b, b, variance)
        r = PRelu(n1, slopes) p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        g = GlobalAveragePool(p) s = Sigmoid(g) e = Mul(p, s) u = Resize(e, , twice)
        i = InstanceNormalization(u, b, b) j = Concat<axis = 1>(i, r)
        l, m = Split<axis = 1, num_outputs = 2>(j) t = Add(l, m) y = ConvTranspose(t, w)
    }"""
    constants = {"w": floats(4, 4, 3, 3), "b": floats(4), "variance": abs(floats(4))}
    model = model_of(text, **constants, slopes=floats(4, 1, 1), twice=np.float32([1, 1, 2, 2]))
    assert operators(model)["Transpose"] == 2
    compare(model, floats(2, 4, 6, 8))

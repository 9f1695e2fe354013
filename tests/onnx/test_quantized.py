"""Models from ONNX Runtime's own quantizer, in each of its forms."""

import numpy as np
import pytest

import ranvier
from ranvier import ops
from ranvier.graph.types import is_integer
from ranvier.model import internals
from tests.support import needs
from tests.support.onnx_text import compare, floats, load, onnx, oracle, parse

quantization = needs.module("onnxruntime.quantization", "onnxruntime")
FORMS, TYPES = quantization.QuantFormat, quantization.QuantType

LAYERS = """(float[n, 3, 12, 12] x) => (float[n, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<group = 8>(c, w2, b2)  e = Reshape(d, flat)
    f = Gemm<transB = 1>(e, w3, b3)  y = MatMul(f, w4)
}"""
BLOCK = """(float[n, 3, 12, 12] x) => (float[n, 16] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  s = Sigmoid(a)  m = Mul(a, s)
    l = LeakyRelu<alpha = 0.1>(a)  sum = Add(m, l)  both = Concat<axis = 1>(sum, a)
    p = AveragePool<kernel_shape = [3, 3]>(both)  g = GlobalAveragePool(p)
    f = Flatten(g)  y = Softmax(f)
}"""
WEIGHTS = {
    "w1": floats(8, 3, 3, 3), "b1": floats(8), "w2": floats(8, 1, 3, 3), "b2": floats(8, seed=1),
    "w3": floats(9, 128), "b3": floats(9), "w4": floats(9, 5), "flat": [-1, 128],
}  # fmt: skip
IMAGES = [floats(1, 3, 12, 12), floats(16, 3, 12, 12)]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": image} for image in IMAGES)

    def get_next(self):
        return next(self.feeds, None)


def quantized(folder, text, quantize, *arguments, weights=WEIGHTS, **options):
    model = parse(text, **{name: data for name, data in weights.items() if name in text})
    del model.opset_import[1:]
    onnx.save(model, folder / "float.onnx")
    quantize(folder / "float.onnx", folder / "quantized.onnx", *arguments, **options)
    return onnx.load(folder / "quantized.onnx")


def products(model):
    graph = internals.simplified(load(model).compile(["reference"]))
    return [node for node in graph.walk() if isinstance(node.op, ops.Product)]


@pytest.mark.parametrize("form", [FORMS.QDQ, FORMS.QOperator])
@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [
        (TYPES.QUInt8, TYPES.QInt8, True),
        (TYPES.QUInt8, TYPES.QUInt8, False),
        (TYPES.QInt8, TYPES.QInt8, False),
    ],
)
def test_static_models_run_on_integers_to_the_bit(
    tmp_path, form, activations, weights, per_channel
):
    options = {"activation_type": activations, "weight_type": weights, "per_channel": per_channel}
    # Without VNNI, ONNX Runtime's products saturate on signed weights of a full 8 bits.
    options["reduce_range"] = weights == TYPES.QInt8
    model = quantized(
        tmp_path, LAYERS, quantization.quantize_static, Calibration(), form, **options
    )
    assert [is_integer(node.output.dtype) for node in products(model)] == [True] * 4
    assert compare(model, *IMAGES, tolerance=0) == 1


@pytest.mark.parametrize("form", [FORMS.QDQ, FORMS.QOperator])
def test_other_quantized_operators_are_within_a_step(tmp_path, form):
    options = {"activation_type": TYPES.QUInt8, "reduce_range": True}
    model = quantized(tmp_path, BLOCK, quantization.quantize_static, Calibration(), form, **options)
    (found,), (expected,) = (
        load(model).compile().run(IMAGES[1]),
        oracle(model).run(None, {"x": IMAGES[1]}),
    )
    np.testing.assert_allclose(found, expected, rtol=0, atol=1.01 / 255)


@pytest.mark.parametrize("weights", [TYPES.QInt8, TYPES.QUInt8])
def test_dynamic_models_run_on_integers(tmp_path, weights):
    model = quantized(
        tmp_path, LAYERS, quantization.quantize_dynamic, weight_type=weights, reduce_range=True
    )
    assert all(is_integer(node.output.dtype) for node in products(model))
    assert compare(model, *IMAGES) == 1


def test_a_dynamically_quantized_lstm(tmp_path):
    text = "(float[t, 1, 6] x) => (float[t, 1, 1, 4] y) { y = LSTM<hidden_size = 4>(x, w, r) }"
    weights = {"w": floats(1, 16, 6), "r": floats(1, 16, 4)}
    model = quantized(
        tmp_path, text, quantization.quantize_dynamic, weights=weights, reduce_range=True
    )
    assert [node.op_type for node in model.graph.node] == ["DynamicQuantizeLSTM"]
    compare(model, floats(5, 1, 6))


def test_a_product_of_integers_keeps_its_fractions_in_float8():
    text = """(int8[n, 2] q) => (float[n, 2] y) {
        a = DequantizeLinear(q, scale)  b = DequantizeLinear(w, scale)  p = MatMul(a, b)
        narrow = QuantizeLinear<output_dtype = 17>(p, one)  y = DequantizeLinear(narrow, one)
    }"""
    constants = {"w": np.eye(2, dtype=np.int8), "scale": np.float32(0.5), "one": np.float32(1)}
    (found,) = load(parse(text, 21, **constants)).compile().run(np.int8([[1, -7]]))
    assert found.tolist() == [[0.25, -1.75]]


def test_an_index_out_of_range_is_an_error():
    text = "(int64[n] i) => (float[n] y) { t = DequantizeLinear(q, s) y = Gather(t, i) }"
    compiled = load(parse(text, q=np.int8([1, 2, 3]), s=np.float32(0.5))).compile()
    assert compiled.run(np.array([-1, 0]))[0].tolist() == [1.5, 0.5]
    with pytest.raises(ranvier.DataError, match="out of range"):
        compiled.run(np.array([-4]))


def test_padding_between_quantized_layers_stays_on_integers():
    text = """(uint8[1, 2, 5, 5] x) => (uint8[1, 2, 8, 6] y) {
        a = DequantizeLinear(x, scale, zero)  b = Pad(a, pads)  y = QuantizeLinear(b, scale, zero)
    }"""
    model = parse(text, scale=np.float32(0.3), zero=np.uint8(77), pads=[0, 0, 1, 0, 0, 0, 2, 1])
    graph = internals.simplified(load(model).compile(["reference"]))
    assert all(is_integer(node.output.dtype) for node in graph.walk())
    compare(model, np.arange(50, dtype=np.uint8).reshape(1, 2, 5, 5), tolerance=0)

"""Past a limit there is a refusal, and below it a small file cannot ask for a vast compile."""

import copy

import numpy as np
import pytest

import ranvier
from ranvier.graph import limits
from ranvier.model import internals
from tests.fuzz import extremes
from tests.support import onnx_text
from tests.support.tflite_models import Model, Spec, check
from tests.tflite.cases import c64, case, x

UNARY = [extremes.tflite_unary, extremes.mlir_unary, extremes.onnx_unary]
CALLS = [extremes.tflite_calls, extremes.mlir_calls, extremes.onnx_calls]
HIGHEST_RANK = (1,) * limits.MAX_RANK
TOO_LARGE = [(1, *HIGHEST_RANK), (1 << 16, 1 << 16)]


def compiled(data):
    return ranvier.load(data).compile(["cpu"], threads=1, fallback=False)


def constant_bytes(data):
    (step,) = internals.plan(compiled(data)).steps
    return step.executable.constants.nbytes


def test_file_size(tmp_path):
    path = tmp_path / "hollow.tflite"
    with path.open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(ranvier.LimitError, match="the file has"):
        ranvier.load(path)


@pytest.mark.parametrize("shape", TOO_LARGE)
@pytest.mark.parametrize("unary", UNARY)
def test_rank_and_tensor_size(unary, shape):
    with pytest.raises(ranvier.LimitError):
        compiled(unary(shape))


@pytest.mark.parametrize("shape", TOO_LARGE)
def test_rank_and_tensor_size_in_the_builder(shape):
    with pytest.raises(ranvier.InputError, match=r"out of range|past the limit"):
        extremes.nnapi_unary(shape)


@pytest.mark.parametrize("unary", UNARY)
def test_the_highest_rank_runs(unary):
    assert compiled(unary(HIGHEST_RANK)).run(np.full(HIGHEST_RANK, -2, np.float32))[0].item() == 2


@pytest.mark.parametrize("unary", UNARY)
def test_operator_count(unary):
    with pytest.raises(ranvier.LimitError, match="200,000 operators"):
        ranvier.load(unary((4,), count=limits.MAX_OPERATORS + 1))


@pytest.mark.parametrize("calls", CALLS)
def test_nesting(calls):
    expected = np.ones(4, np.float32)
    (found,) = compiled(calls(limits.MAX_NESTING, width=1)).run(expected)
    for _ in range(limits.MAX_NESTING + 1):
        expected = np.tanh(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    with pytest.raises(ranvier.LimitError, match="32 deep"):
        compiled(calls(limits.MAX_NESTING + 1, width=1))


@pytest.mark.parametrize("calls", CALLS)
def test_calls_are_counted_before_they_are_expanded(calls):
    with pytest.raises(ranvier.LimitError, match="with calls expanded"):
        compiled(calls(depth=30, width=2))


def test_sequence_length():
    text = f"""(float[{limits.MAX_SEQUENCE + 1}] x) => (float[] y) {{
        items = SplitToSequence(x)
        y = ConcatFromSequence<axis = 0>(items)
    }}"""
    with pytest.raises(ranvier.LimitError, match="4,096 items"):
        compiled(onnx_text.parse(text).SerializeToString())


def test_operators_cannot_multiply_one_long_option():
    model, _ = case("SQUEEZE", x(1, 4), squeezeDims=np.zeros(100_000, np.int32)).build()
    model.table.operators *= 5000
    with pytest.raises(ranvier.ModelError, match="again and again"):
        ranvier.load(extremes.sharing(model))


@pytest.mark.parametrize("size", [256, 203])
def test_layers_that_share_a_buffer_share_their_packed_weights(size):
    def layers(count):
        model, row = Model(), Spec((1, size))
        y = model.input(row)
        weights = model.constant(onnx_text.floats(size, size) / 16)
        for _ in range(count):
            model.table.tensors.append(copy.copy(model.table.tensors[weights]))
            y = model.op("FULLY_CONNECTED", [y, len(model.table.tensors) - 1, None], row)
        return model.outputs(y).to_bytes()

    assert constant_bytes(layers(8)) < 1.5 * constant_bytes(layers(1))
    check(layers(8), [onnx_text.floats(1, size)])


def test_a_constant_that_keeps_doubling_is_left_to_the_run():
    model, byte = Model(), Spec((1,), np.int8)
    doubled = model.constant(np.ones(1, np.int8))
    for _ in range(30):
        doubled = model.op("CONCATENATION", [doubled, doubled], byte)
    assert constant_bytes(model.outputs(doubled).to_bytes()) <= 1 << 26


def layer_on_a_constant(layer):
    text = f"() => (float[] y) <float[1, 1, 1, 1] one = {{1}}> {{ y = {layer} }}"
    return internals.lower(onnx_text.load(onnx_text.parse(text))).outputs[0]


def test_a_vast_convolution_of_a_constant_is_left_to_the_run():
    layer = "Conv<strides = [9000, 9000], pads = [9000, 9000, 9000, 9000]>(one, one)"
    assert not layer_on_a_constant(layer).is_constant


def test_a_vast_pool_of_a_constant_costs_what_the_constant_does():
    layer = "MaxPool<kernel_shape = [9000, 9000], pads = [4500, 4500, 4500, 4500]>(one)"
    assert layer_on_a_constant(layer).constant.tolist() == [[[[1, 1], [1, 1]]]]


def test_a_vast_transform_is_left_to_the_reference():
    model, _ = case("RFFT2D", x(1, 4), [1, 1 << 26], out=Spec((), c64)).build()
    (placed,) = ranvier.load(model.to_bytes()).compile().placement
    assert placed.refusals["cpu"].found == str(1 << 26)


def test_a_vast_depthwise_window_is_left_to_the_reference():
    text = """(float[1, 2, 5000, 5000] x, float[2, 1, 5000, 5000] w) => (float[] y) {
        y = Conv<group = 2>(x, w)
    }"""
    (placed,) = onnx_text.load(onnx_text.parse(text)).compile().placement
    assert "weights" in placed.refusals["cpu"].needs


def joining(count, *, nested):
    """Joins vectors of unknown lengths: at once, or one by one and dropping every other element."""
    model, vector = Model(), Spec((-1,))
    joined, *others = (model.input(vector) for _ in range(count))
    for group in [[other] for other in others] if nested else [others]:
        joined = model.op("CONCATENATION", [joined, *group], vector)
        bounds = map(model.constant, ([0], [limits.MAX_EXTENT], [2 if nested else 1]))
        joined = model.op("STRIDED_SLICE", [joined, *bounds], vector)
    return model.outputs(joined).to_bytes()


@pytest.mark.parametrize("excess", [1, 100], ids=["in the kernels", "in the graph"])
def test_a_size_that_nests_too_deep_is_compiled_for_its_value(excess):
    count = limits.MAX_EXPRESSION_DEPTH + excess
    check(joining(count, nested=True), [onnx_text.floats(5, seed=i) for i in range(count)])


def test_code_grows_no_faster_than_a_chain_of_nested_sizes():
    def code_bytes(count):
        (step,) = internals.plan(compiled(joining(count, nested=True))).steps
        return len(step.executable.image.code)

    assert code_bytes(40) < 2.2 * code_bytes(20)


def test_a_size_may_be_a_long_sum():
    count = 40
    check(joining(count, nested=False), [onnx_text.floats(i % 3 + 1) for i in range(count)])

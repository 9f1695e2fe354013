"""Whatever indices, shapes and paddings arrive as data, generated code stays inside its buffers,
and gives the reference's answer or an error."""

import numpy as np
import pytest

import ranvier
from ranvier.backends.llvm import entry
from ranvier.graph import evaluate, limits
from ranvier.graph.op import Context
from ranvier.model import internals
from ranvier.rewrites import simplify
from tests.support import onnx_text, tosa_text
from tests.support.native import Fenced
from tests.tflite import test_layers, test_movement
from tests.tflite.cases import Operand, case, given, x

TRIALS = 40
INTEGERS = (*range(-7, 8), 65536, 2**31 - 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1)
FLOATS = (0, 0.5, 1, 2, 7, 1e-30, 1e9, 2**31, 1e19, 3e38, np.inf, np.nan)
# A valid result may have gigabytes. With a lower limit, both sides refuse those.
MOST_BYTES = 1 << 18

TFLITE = [
    *(
        each
        for each in (*test_movement.CASES, *test_layers.CASES)
        if each.loose is not None
        if any(isinstance(o, Operand) and o.values is not None for o in each.operands)
    ),
    case("EMBEDDING_LOOKUP", given([1, 0]), x(3, 4), out=x().spec),
]
# An operator on x, which has the shape [2, 3, 4, 5], and valid values of its other inputs.
ONNX = {
    "Gather<axis = 2>(x, a)": [[[1, -1]]],
    "GatherElements<axis = 1>(x, a)": [np.ones((2, 2, 4, 5), np.int64)],
    "GatherND<batch_dims = 1>(x, a)": [[[[1, 2]], [[0, 3]]]],
    "ScatterElements<axis = 3>(x, a, x)": [np.broadcast_to(np.arange(5), (2, 3, 4, 5))],
    'ScatterND<reduction = "add">(x, a, b)': [[[1, 2, 3]], np.ones((1, 5), np.float32)],
    "Slice(x, a, b)": [[0, 1, 1], [2, 3, -1]],
    **{
        f'Pad<mode = "{mode}">(x, a)': [[0, 1, 0, 2, 0, 0, 1, 1]]
        for mode in ("constant", "edge", "reflect", "wrap")
    },
    "Reshape(x, a)": [[0, -1, 5]],
    "Expand(x, a)": [[2, 1, 1, 4, 1]],
    "Tile(x, a)": [[1, 2, 1, 2]],
    "TopK(x, a)": [[2]],
    "Split<axis = 3>(x, a)": [[2, 3]],
    "Trilu(x, a)": [1],
    "CenterCropPad(x, a)": [[2, 4, 3, 5]],
    "ReverseSequence(x, a)": [[1, 2, 1]],
    "Resize(x, , , a)": [[2, 3, 6, 7]],
    'Resize<mode = "cubic">(x, , , a)': [[2, 3, 6, 7]],
    "NegativeLogLikelihoodLoss(x, a)": [np.ones((2, 4, 5), np.int64)],
    "MaxUnpool<kernel_shape = [2, 2]>(x, a)": [np.arange(120).reshape(2, 3, 4, 5)],
    "Col2Im(c, a, k)": [[2, 3]],
    "OneHot(a, n, v)": [[0, 2, -1]],
    "OneHot(k, a, v)": [3],
    "ConstantOfShape(a)": [[2, 3]],
    "Range(n, a, n)": [9],
    "RoiAlign(x, a, b)": [np.array([[0, 1, 3, 4]], np.float32), [1]],
    "RoiAlign(x, r, a)": [[1]],
    "Resize(x, , a)": [np.array([1, 1, 2, 1.5], np.float32)],
    **{
        f'GridSample<padding_mode = "{mode}">(x, a)': [np.zeros((2, 1, 3, 2), np.float32)]
        for mode in ("zeros", "border", "reflection")
    },
}
ONNX_CONSTANTS = {
    "c": np.ones((1, 4, 2), np.float32),
    "k": [2, 2],
    "n": 3,
    "r": np.array([[0, 1, 3, 4]], np.float32),
    "v": np.array([0, 1], np.float32),
}


def hostile(random, array):
    choices = np.array(FLOATS if array.dtype.kind == "f" else INTEGERS)
    changed = array.copy()
    for place in random.integers(array.size, size=random.integers(1, 4)):
        value = random.choice(choices) * random.choice([1, 1, -1]) - (random.random() < 0.1)
        changed.flat[place] = value.astype(array.dtype)
    return changed


def outcome(run, *arguments, **options):
    try:
        return run(*arguments, **options)
    except ranvier.Error:
        return None


def check(model, inputs, positions, monkeypatch):
    """The inputs at these positions are replaced."""
    for module in (limits, entry):
        monkeypatch.setattr(module, "MAX_TENSOR_BYTES", MOST_BYTES)
    graph, random = simplify(internals.lower(model)), np.random.default_rng(0)
    state = [variable.initial for variable in graph.state]
    for at_end in (True, False):
        native = Fenced(graph, monkeypatch, at_end=at_end)
        for trial in range(TRIALS):
            arrays, position = [*inputs, *state], random.choice(positions)
            if trial:
                arrays[position] = hostile(random, arrays[position])
            expected = outcome(evaluate.evaluate, graph, arrays, Context())
            found = outcome(native, *arrays, at_end=at_end)
            assert trial or found is not None
            assert (found is None) == (expected is None), arrays[position]
            for have, want in zip(found or (), expected or (), strict=True):
                assert have.shape == want.shape, arrays[position]
                np.testing.assert_allclose(have, want, 1e-4, 1e-4, err_msg=str(arrays[position]))


@pytest.mark.parametrize("each", TFLITE, ids=str)
def test_tflite(each, monkeypatch):
    model, inputs = each.build()
    operands = [o for o in each.operands if isinstance(o, Operand) and not o.is_constant]
    positions = [i for i, operand in enumerate(operands) if operand.values is not None]
    check(ranvier.load(model.to_bytes()), inputs, positions, monkeypatch)


@pytest.mark.parametrize("call", ONNX)
def test_onnx(call, monkeypatch):
    inputs = [onnx_text.floats(2, 3, 4, 5), *map(np.array, ONNX[call])]
    ports = ", ".join(
        f"{array.dtype.name.replace('float32', 'float')}{list(array.shape) or ''} {name}"
        for name, array in zip("xab", inputs, strict=False)
    )
    results = "y, z" if call.startswith(("TopK", "Split")) else "y"
    text = f"({ports}) => (float[] out) {{ {results} = {call} out = Cast<to = 1>(y) }}"
    check(
        onnx_text.load(onnx_text.parse(text, opset=19, **ONNX_CONSTANTS)), inputs, [1], monkeypatch
    )


@pytest.mark.parametrize("kind", ["gather", "scatter"])
def test_tosa(kind, monkeypatch):
    function = tosa_text.Function()
    operands = [function.input("x", (2, 5, 3)), function.input("at", (2, 4), "i32")]
    operands += [function.ones(2, 4, 3)] if kind == "scatter" else []
    model = tosa_text.load(function.returning(function.add(kind, *operands)))
    inputs = [onnx_text.floats(2, 5, 3), np.array([[0, 1, 2, 4]] * 2, np.int32)]
    check(model, inputs, [1], monkeypatch)

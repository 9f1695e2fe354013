"""One suite for LiteRT's `CompiledModel` and for Ranvier's."""

import importlib

import numpy as np
import pytest

import ranvier
from ranvier.litert import compiled_model as ours
from ranvier.testing.moves import random_array
from tests.support import needs
from tests.support.tflite_models import Model, Spec

theirs = needs.module("ai_edge_litert.compiled_model", "ai-edge-litert")
MODELS = needs.shared("models", "tflite")
DENSE, KEY = str(MODELS / "mlperf_ad_int8.tflite"), "<placeholder signature>"
X = np.arange(4, dtype=np.float32)


@pytest.fixture(params=[theirs, ours], ids=["litert", "ranvier"])
def api(request):
    return request.param


def difference_and_sum():
    """The graph's order is neither that of its signature nor, for outputs, the alphabet's."""
    model = Model()
    a, b = model.input(Spec((4,))), model.input(Spec((4,)))
    less, more = (model.op(name, [a, b], Spec((4,))) for name in ("SUB", "ADD"))
    model.signature("both", model, {"z": b, "y": a}, {"less": less, "sum": more})
    return model.outputs(more, less).to_bytes()


def dense(api):
    kernels = api.CpuOptions(kernel_mode=api.CpuKernelMode.REFERENCE)
    return api.CompiledModel.from_file(DENSE, options=api.Options(cpu_options=kernels))


def features(batch):
    return random_array(np.random.default_rng(batch), (batch, 640), np.dtype(np.int8))


def contents(buffer):
    details = buffer.get_tensor_details()
    return buffer.read(int(np.prod(details["shape"])), details["dtype"]).reshape(details["shape"])


def run(model, x):
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs[0].write(x)
    model.run_by_index(0, inputs, outputs)
    return contents(outputs[0])


def description(model):
    found = [model.get_signature_list(), model.get_signature_index("absent")]
    for index in range(model.get_num_signatures()):
        key = model.get_signature_by_index(index)["key"]
        buffers = *model.create_input_buffers(index), *model.create_output_buffers(index)
        found += [
            model.get_signature_by_index(index),
            model.get_signature_index(key),
            model.get_input_tensor_details(key),
            model.get_output_tensor_details(key),
            model.get_input_buffer_requirements(0, index),
            model.get_output_buffer_requirements(0, index),
            [buffer.get_tensor_details() for buffer in buffers],
        ]
    return found


@pytest.mark.parametrize("name", ["mlperf_ad_int8", "toy_transformer_kv_f32", None])
def test_descriptions_are_equal(name):
    data = (MODELS / f"{name}.tflite").read_bytes() if name else difference_and_sum()
    found, expected = (description(api.CompiledModel.from_buffer(data)) for api in (ours, theirs))
    assert found == expected


def test_results_are_equal_at_each_size():
    models = dense(ours), dense(theirs)
    for batch in (1, 3, 2):
        for model in models:
            model.resize_input_tensor_by_name(KEY, "input_1", [batch, 640])
        np.testing.assert_array_equal(*(run(model, features(batch)) for model in models))


def test_a_buffer_of_an_earlier_size_resizes_the_input(api):
    model = dense(api)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    expected = run(model, features(1))
    model.resize_input_tensor(0, [3, 640])
    inputs[0].write(features(1))
    model.run_by_index(0, inputs, outputs)
    np.testing.assert_array_equal(contents(outputs[0]), expected)
    assert model.get_input_tensor_details(KEY)["input_1"]["shape"] == [1, 640]


def test_runs_by_name_and_by_index_follow_the_buffers(api):
    with api.CompiledModel.from_buffer(difference_and_sum(), api.HardwareAccelerator.CPU) as model:
        inputs = {name: model.create_input_buffer_by_name("both", name) for name in "yz"}
        outputs = {n: model.create_output_buffer_by_name("both", n) for n in ("less", "sum")}
        inputs["z"].write(X)
        for scale in (3, 5, 7):
            inputs["y"].write(scale * X)
            model.run_by_name("both", inputs, outputs)
            assert contents(outputs["less"]).tolist() == ((scale - 1) * X).tolist()
        names, buffers = model.get_signature_by_index(0), model.create_output_buffers(0)
        given, less = [inputs[name] for name in names["inputs"]], names["outputs"].index("less")
        for sign in (1, -1, 1, -1):
            model.run_by_index(0, given, buffers)
            assert contents(buffers[less]).tolist() == (6 * sign * X).tolist()
            given.reverse()


def test_host_memory_is_shared(api):
    model = api.CompiledModel.from_buffer(difference_and_sum())
    spare = np.zeros(128, np.float32)
    a, b, total, less = spare[-spare.ctypes.data % 64 // 4 :][:64].reshape(4, 16)[:, :4]
    wrap = api.TensorBuffer.create_from_host_memory
    inputs, outputs = {"y": wrap(a), "z": wrap(b)}, {"sum": wrap(total), "less": wrap(less)}
    for scale in (2, 3):
        a[:], b[:] = scale * X, X
        model.run_by_name("both", inputs, outputs)
        assert total.tolist() == ((scale + 1) * X).tolist()


def test_a_buffer_holds_bytes(api):
    buffer = api.TensorBuffer.create_from_host_memory(np.zeros((2, 2), np.float32))
    assert buffer.get_tensor_details() == {"dtype": "float32", "shape": [4]}
    buffer.write(X[::-2])
    assert buffer.read(4, np.float32).tolist() == [3, 1, 0, 0]
    assert buffer.read(4, np.uint8).tobytes() == X[3].tobytes()


MISTAKES = [
    (RuntimeError, lambda api, m, x, y: api.CompiledModel.from_file("absent.tflite")),
    (RuntimeError, lambda api, m, x, y: api.CompiledModel.from_buffer(b"not a model at all")),
    (ValueError, lambda api, m, x, y: api.CompiledModel.from_file(DENSE, 1, options=api.Options())),
    (RuntimeError, lambda api, m, x, y: m.run_by_index(0, [], y)),
    (RuntimeError, lambda api, m, x, y: m.run_by_index(1, x, y)),
    (RuntimeError, lambda api, m, x, y: m.run_by_name(KEY, {}, {})),
    (RuntimeError, lambda api, m, x, y: m.get_input_tensor_details("absent")),
    (RuntimeError, lambda api, m, x, y: m.create_input_buffer_by_name(KEY, "absent")),
    (RuntimeError, lambda api, m, x, y: m.resize_input_tensor(0, [3, 64])),
    (ValueError, lambda api, m, x, y: m.resize_input_tensor_by_name(KEY, "absent", [1, 640])),
    (
        RuntimeError,
        lambda api, m, x, y: (
            m.resize_input_tensor(0, [3, 640]) or m.run_by_index(0, m.create_input_buffers(0), y)
        ),
    ),
    (RuntimeError, lambda api, m, x, y: x[0].write(np.ones(641, np.int8))),
    (RuntimeError, lambda api, m, x, y: x[0].read(641, np.int8)),
    (ValueError, lambda api, m, x, y: x[0].write(np.ones(3))),
    (ValueError, lambda api, m, x, y: x[0].write([1])),
    (ValueError, lambda api, m, x, y: api.TensorBuffer.create_from_host_memory(X[::2])),
    (RuntimeError, lambda api, m, x, y: x[0].destroy() or x[0].read(1, np.int8)),
    (ValueError, lambda api, m, x, y: x[0].destroy() or m.run_by_index(0, x, y)),
]


@pytest.mark.parametrize(("kind", "mistake"), MISTAKES)
def test_mistakes(api, kind, mistake):
    model = dense(api)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    model.run_by_index(0, inputs, outputs)
    with pytest.raises(kind) as caught:
        mistake(api, model, inputs, outputs)
    assert isinstance(caught.value, ranvier.Error) == (api is ours)


def test_signatures_of_a_real_model_agree():
    results = []
    for api in (ours, theirs):
        model = api.CompiledModel.from_file(str(MODELS / "toy_transformer_kv_f32.tflite"))
        for index in range(model.get_num_signatures()):
            inputs, outputs = model.create_input_buffers(index), model.create_output_buffers(index)
            for buffer in inputs:
                blank = contents(buffer)
                buffer.write((np.arange(blank.size) % 5).astype(blank.dtype))
            model.run_by_index(index, inputs, outputs)
            results += map(contents, outputs)
    for found, expected in zip(results, results[len(results) // 2 :], strict=False):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def test_a_buffer_may_be_an_input_and_an_output():
    model = ours.CompiledModel.from_buffer(difference_and_sum())
    a, b = (ours.TensorBuffer.create_from_host_memory(scale * X) for scale in (3, 1))
    for _ in range(2):
        model.run_by_name("both", {"y": a, "z": b}, {"less": a, "sum": b})
    assert (contents(a).tolist(), contents(b).tolist()) == ((-2 * X).tolist(), (6 * X).tolist())


def test_the_real_options_are_taken_and_a_gpu_is_declined():
    options = theirs.Options(theirs.HardwareAccelerator.GPU, theirs.CpuOptions(num_threads=2))
    with pytest.warns(UserWarning, match="on the CPU"):
        model = ours.CompiledModel.from_file(DENSE, None, ours.Environment.create(), options)
    np.testing.assert_array_equal(run(model, features(1)), run(dense(theirs), features(1)))


@pytest.mark.parametrize(
    "name", ["CompiledModel", "TensorBuffer", "Options", "CpuOptions", "GpuOptions"]
)
def test_every_public_name_is_mirrored(name):
    def public(kind):
        subject = kind() if name.endswith("Options") else kind
        return {each for each in dir(subject) if not each.startswith("_")}

    missing = public(getattr(theirs, name)) - public(getattr(ours, name))
    assert missing <= {"capsule", "environment"}
    module = getattr(theirs, name).__module__.replace("ai_edge_litert", "ranvier.litert")
    assert getattr(importlib.import_module(module), name) is getattr(ours, name)


def test_a_model_is_fully_accelerated_unless_an_operator_has_only_a_plain_kernel(api):
    assert api.CompiledModel.from_buffer(difference_and_sum()).is_fully_accelerated()
    model = Model()
    operands = [model.constant(np.ones((3, 2), np.float32)), model.input(Spec((5,), np.int32))]
    model.outputs(model.op("LSH_PROJECTION", operands, Spec((6,), np.int32), type=2))
    assert not api.CompiledModel.from_buffer(model.to_bytes()).is_fully_accelerated()

"""What `SessionOptions` and `RunOptions` do."""

import json
import threading

import numpy as np
import pytest

import ranvier.ort
from ranvier.native import cache
from tests.support.onnx_text import assert_agree, floats, onnx, onnxruntime, parse

PRODUCT = "(float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }"
W, X = floats(4, 3), floats(2, 4)
LOOP = """(int64 count) => (float y) {
    y = Loop(count, , zero) <body = b (int64 i, bool go, float old) => (bool more, float new) {
        more = Identity(go)  new = Cos(old)
    }>
}"""


def test_mistakes_are_refused(ort, raises):
    options = ort.SessionOptions()
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    for name, value in [("intra_op_num_threads", None), ("graph_optimization_level", 1)]:
        with raises(TypeError):
            setattr(options, name, value)
    with raises(RuntimeError):
        options.get_session_config_entry("absent")
    with raises(RuntimeError):
        ort.RunOptions().get_run_config_entry("absent")
    with raises("Fail"):
        options.register_custom_ops_library("absent.so")


def test_onnx_runtimes_own_options_are_taken(open_text):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = open_text(PRODUCT, options, w=W)
    assert session.get_session_options().intra_op_num_threads == 2
    assert_agree(session.run(None, {"x": X}, onnxruntime.RunOptions()), [X @ W])


@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize("is_bound", [False, True])
def test_terminate_stops_a_run_and_those_after_it(ort, open_text, raises, is_own, is_bound):
    session = open_text(LOOP, zero=np.float32(0))
    options = (ort if is_own else onnxruntime).RunOptions()

    def run(count):
        if not is_bound:
            return session.run(None, {"count": np.array(count)}, options)
        binding = session.io_binding()
        binding.bind_cpu_input("count", np.array(count))
        binding.bind_output("y")
        session.run_with_iobinding(binding, options)
        return binding.copy_outputs_to_cpu()

    assert run(1) == [1]
    threading.Timer(0.02, setattr, (options, "terminate", True)).start()
    for count in (1 << 60, 1):
        with raises(RuntimeError if is_bound else "Fail"):
            run(count)
    options.terminate = False
    assert run(1) == [1]


@pytest.mark.parametrize("ort", [ranvier.ort], ids=["ranvier"])
def test_a_run_with_an_adapter_is_refused(ort, open_text, raises):
    session, options = open_text(PRODUCT, w=W), ort.RunOptions()
    options.add_active_adapter(object())
    with raises("NotImplemented"):
        session.run(None, {"x": X}, options)


def test_an_extent_is_fixed_by_its_denotation(ort, raises):
    model, options = parse(PRODUCT, w=W), ort.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 2)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert session.get_inputs()[0].shape == [2, 4]
    with raises("InvalidArgument"):
        session.run(None, {"x": floats(3, 4)})


def test_an_initializer_that_is_an_input_may_be_given(open_text, raises):
    text = "(float[n, 4] x, float[4, m] w) => (float[n, m] y) { y = MatMul(x, w) }"
    session = open_text(text, w=W)
    assert [x.name for x in session.get_inputs()] == ["x"]
    (w,) = session.get_overridable_initializers()
    assert (w.name, w.type, w.shape) == ("w", "tensor(float)", [4, "m"])
    for given in ({}, {"w": floats(4, 5)}, {}, {"w": -W}):
        assert_agree(session.run(None, {"x": X} | given), [X @ given.get("w", W)])
    with raises("InvalidArgument"):
        open_text(PRODUCT, w=W).run(None, {"x": X, "w": W})


def test_an_added_initializer_takes_the_place_of_the_files(ort, raises, tmp_path):
    onnx.save(parse(PRODUCT, w=W), path := tmp_path / "added.onnx")
    for weights in (-W, 2 * W):
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(weights)
        options.add_initializer("w", value)
        options.add_initializer("unused", value)
        assert_agree(ort.InferenceSession(path, options).run(None, {"x": X}), [X @ weights])
    assert "added.onnx" not in {entry.model for entry in cache.entries()}
    with raises(RuntimeError):
        options.add_initializer("w", value)


@pytest.fixture
def split(tmp_path):
    """A model whose weights are in another file."""
    path = tmp_path / "model.onnx"
    model = parse(PRODUCT, w=W)
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_external_weights_may_come_from_memory(ort, split):
    split.with_name("w.bin").unlink()
    tensors, files, weights = ort.SessionOptions(), ort.SessionOptions(), -W
    value, data = ort.OrtValue.ortvalue_from_numpy(weights), weights.tobytes()
    tensors.add_external_initializers(["w"], [value])
    files.add_external_initializers_from_files_in_memory(["w.bin"], [data], [len(data)])
    for options in (tensors, files):
        session = ort.InferenceSession(split.read_bytes(), options)
        assert_agree(session.run(None, {"x": X}), [X @ weights])


def test_the_optimized_model_can_be_loaded(ort, open_text, split):
    options = ort.SessionOptions()
    options.optimized_model_filepath = saved = str(split.with_name("optimized.onnx"))
    open_text(PRODUCT, options, w=-W)
    assert_agree(ort.InferenceSession(saved).run(None, {"x": X}), [X @ -W])
    ort.InferenceSession(split, options)
    assert_agree(ort.InferenceSession(saved).run(None, {"x": X}), [X @ W])


def test_a_profile_has_each_run_and_its_operators(ort, open_text, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = open_text(PRODUCT, options, w=W)
    for _ in range(3):
        session.run(None, {"x": X})
    assert session.get_profiling_start_time_ns() > 0
    name = session.end_profiling()
    assert [str(path) for path in tmp_path.iterdir()] == [name]
    with open(name) as file:
        events = json.load(file)
    assert [event["name"] for event in events].count("model_run") == 3
    nodes = [event for event in events if event["cat"] == "Node"]
    assert [event["args"]["op_name"] for event in nodes].count("MatMul") >= 3
    assert all(event["name"].endswith("_kernel_time") and event["dur"] >= 0 for event in nodes)
    assert session.end_profiling() == open_text(PRODUCT, w=W).end_profiling() == ""

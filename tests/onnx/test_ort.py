"""One suite for `onnxruntime` and for `ranvier.ort`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ranvier.ort
from tests.support.onnx_text import floats, onnx, onnxruntime, parse

TEXT = """(float[batch, 4] x, int64[?] picks) => (float[batch, 3] y, float[?, ?] picked) {
    y = MatMul(x, w)  picked = Gather(y, picks)
}"""
W = floats(4, 3)
FEED = {"x": floats(2, 4), "picks": np.array([1])}


@pytest.fixture(params=[onnxruntime, ranvier.ort], ids=["onnxruntime", "ranvier"])
def ort(request):
    return request.param


@pytest.fixture
def errors(ort):
    state = onnxruntime.capi.onnxruntime_pybind11_state
    theirs = state.InvalidArgument, state.NoSuchFile, state.InvalidProtobuf
    return ranvier.Error if ort is ranvier.ort else theirs


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = parse(TEXT, w=W)
    model.producer_name, model.doc_string, model.domain = "maker", "about", "example"
    model.graph.doc_string = "about the graph"
    onnx.helper.set_model_props(model, {"character": "a\n中"})
    path = tmp_path_factory.mktemp("ort") / "模型.onnx"
    onnx.save(model, path)
    return path


@pytest.fixture
def session(ort, path):
    return ort.InferenceSession(path)


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_a_model_comes_from_a_path_or_bytes(ort, path, form):
    y, picked = ort.InferenceSession(form(path)).run(None, FEED)
    np.testing.assert_allclose(y, FEED["x"] @ W, rtol=1e-5)
    np.testing.assert_array_equal(picked, y[1:])


def test_outputs_come_in_the_order_asked_for(session):
    assert [x.shape for x in session.run(["picked", "y"], FEED)] == [(1, 3), (2, 3)]
    assert len(session.run(output_names=[], input_feed=FEED, run_options=None)) == 2


def test_outputs_belong_to_the_caller(session):
    (first,) = session.run(["y"], FEED)
    kept = first.copy()
    session.run(["y"], FEED | {"x": -FEED["x"]})
    np.testing.assert_array_equal(first, kept)
    assert first.flags.writeable


def test_lists_and_strided_arrays_are_taken(session):
    expected = session.run(None, FEED)[1]
    for x in (FEED["x"].tolist(), np.asfortranarray(FEED["x"])):
        np.testing.assert_array_equal(session.run(None, {"picks": [1], "x": x})[1], expected)


def test_inputs_and_outputs_are_described(session):
    described = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
    assert described == [
        ("x", "tensor(float)", ["batch", 4]),
        ("picks", "tensor(int64)", [None]),
        ("y", "tensor(float)", ["batch", 3]),
        ("picked", "tensor(float)", [None, 3]),
    ]
    assert session.get_overridable_initializers() == []


def test_metadata(session):
    found = session.get_modelmeta()
    assert (found.producer_name, found.domain, found.graph_name) == ("maker", "example", "main")
    assert (found.description, found.graph_description) == ("about", "about the graph")
    assert (found.version, found.custom_metadata_map) == (2**63 - 1, {"character": "a\n中"})


def test_options(ort, path):
    options = ort.SessionOptions()
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (0, 0)
    options.intra_op_num_threads, options.inter_op_num_threads = 2, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("batch", 2)
    session = ort.InferenceSession(path, sess_options=options)
    assert session.get_session_options().intra_op_num_threads == 2
    assert session.get_inputs()[0].shape == [2, 4]
    assert session.run(None, FEED, ort.RunOptions())[0].shape == (2, 3)


def test_providers(ort, path):
    cpu = "CPUExecutionProvider"
    assert cpu in ort.get_available_providers()
    assert ort.get_device() == "CPU"
    assert ort.InferenceSession(path, providers=[(cpu, {})]).get_providers() == [cpu]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(path, providers=["CUDAExecutionProvider", cpu])
    assert session.get_providers() == [cpu]


def test_a_missing_input_is_a_value_error(session):
    with pytest.raises(ValueError, match="picks"):
        session.run(None, {"x": FEED["x"]})


@pytest.mark.parametrize(
    ("outputs", "change"),
    [
        (["nothing"], {}),
        (None, {"extra": FEED["x"]}),
        (None, {"x": FEED["x"].astype(np.float64)}),
        (None, {"x": floats(4)}),
        (None, {"x": floats(2, 5)}),
        (None, {"picks": np.array([2])}),
    ],
)
def test_a_bad_call_is_refused_and_the_session_goes_on(session, errors, outputs, change):
    with pytest.raises(errors):
        session.run(outputs, FEED | change)
    assert session.run(None, FEED)[0].shape == (2, 3)


def test_a_missing_or_damaged_file_is_refused(ort, errors, path):
    for model in (path.with_name("absent.onnx"), path.read_bytes()[:40]):
        with pytest.raises(errors):
            ort.InferenceSession(model)


def test_threads_share_a_session(session):
    def check(rows):
        x = floats(rows, 4)
        (y,) = session.run(["y"], {"x": x, "picks": np.array([0])})
        np.testing.assert_allclose(y, x @ W, atol=1e-5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, list(range(1, 9)) * 10))


def test_random_numbers_change_from_run_to_run(ort):
    model = parse("(float[8] x) => (float[8] y) { y = RandomNormalLike(x) }")
    session = ort.InferenceSession(model.SerializeToString())
    first, second = (session.run(None, {"x": floats(8)})[0] for _ in range(2))
    assert (first != second).all()


def test_an_optional_input_may_be_left_out(ort):
    model = parse("(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }")
    session = ort.InferenceSession(model.SerializeToString())
    assert session.get_inputs()[0].type == "optional(tensor(float))"
    assert [session.run(None, feed)[0] for feed in ({}, {"x": floats(2)})] == [False, True]

"""One suite for `onnxruntime` and for `ranvier.ort`."""

from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest

from ranvier.ort.process import DEFAULTS
from tests.support.onnx_text import assert_agree, floats, onnx, onnxruntime, parse

TEXT = """(float[batch, 4] x, int64[?] picks) => (float[batch, 3] y, float[?, ?] picked) {
    y = MatMul(x, w)  picked = Gather(y, picks)
}"""
W = floats(4, 3)
FEED = {"x": floats(2, 4), "picks": np.array([1])}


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
    ("outputs", "change", "kind"),
    [
        (["nothing"], {}, "InvalidArgument"),
        ("y", {}, TypeError),
        (None, {"extra": FEED["x"]}, "InvalidArgument"),
        (None, {"x": FEED["x"].astype(np.float64)}, "InvalidArgument"),
        (None, {"x": floats(4)}, "InvalidArgument"),
        (None, {"x": floats(2, 5)}, "InvalidArgument"),
        (None, {"x": floats(2, 5).tolist()}, "InvalidArgument"),
        (None, {"picks": np.array([2])}, "InvalidArgument"),
        (None, {"x": None}, "Fail"),
        (None, {"picks": (1,)}, RuntimeError),
        (None, {"picks": 1}, RuntimeError),
        (None, {"picks": np.int64(1)}, RuntimeError),
        (None, {"picks": [[1], [1, 2]]}, RuntimeError),
        (None, {"picks": ["one"]}, RuntimeError),
    ],
)
def test_a_bad_call_is_refused_and_the_session_goes_on(session, raises, outputs, change, kind):
    session.run(None, FEED)
    with raises(kind):
        session.run(outputs, FEED | change)
    assert session.run(None, FEED)[0].shape == (2, 3)


def test_extents_that_do_not_fit_fail(open_text, raises):
    session = open_text("(float[n] x, float[n] z) => (float[n] y) { y = Add(x, z) }")
    assert session.run(None, {"x": [1, 2], "z": [1]})[0].tolist() == [2, 3]
    with raises("Fail"):
        session.run(None, {"x": floats(2), "z": floats(3)})


def test_a_bad_model_is_refused(ort, raises, open_text, path):
    for model, kind in [
        (path.with_name("absent.onnx"), "NoSuchFile"),
        (path.parent, "InvalidProtobuf"),
        (path.read_bytes()[:40], "InvalidProtobuf"),
        (b"", "InvalidArgument"),
        (bytearray(path.read_bytes()), TypeError),
    ]:
        with raises(kind):
            ort.InferenceSession(model)
    for node, kind in [("Add(x, z)", "Fail"), ("No(x)", "InvalidGraph"), ("local.No(x)", "Fail")]:
        with raises(kind):
            open_text(f"(float[2] x, float[3] z) => (float[2] y) {{ y = {node} }}")
    with raises(TypeError):
        ort.InferenceSession(path, ["CPUExecutionProvider"])


def test_other_forms_of_a_feed_are_taken(ort, session):
    expected = session.run(None, FEED)[1]
    for feed in (
        FEED | {"unknown": None},
        FEED | {"x": ort.OrtValue.ortvalue_from_numpy(FEED["x"])},
        FEED | {"x": onnxruntime.OrtValue.ortvalue_from_numpy(FEED["x"])},
        FEED | {"x": list(FEED["x"].astype(np.float64)), "picks": [1.7]},
        FEED | {"picks": np.array([1], np.longlong)},
        UserDict(FEED),
    ):
        np.testing.assert_array_equal(session.run(("picked",), feed)[0], expected)


def test_a_scalar_may_have_any_shape(open_text):
    session = open_text(
        """(float[2] x, int64 rate) => (float[2] y, int64 z) {
            is_high = Equal(rate, high)  z = Neg(rate)
            y = If(is_high) <then_branch = a () => (float[2] p) { p = Neg(x) },
                             else_branch = b () => (float[2] q) { q = Abs(x) }>
        }""",
        high=np.int64(16),
    )
    for rate in (np.array(16), np.array([16]), [16], np.array(16)):
        y, z = session.run(None, {"x": [1, 2], "rate": rate})
        assert (y.tolist(), z.shape) == ([-1, -2], np.shape(rate))


def test_private_names_that_packages_read(ort, session, path):
    assert (session._model_path, session._model_bytes) == (str(path), None)
    assert ort.InferenceSession(path.read_bytes())._model_bytes == path.read_bytes()
    assert session._providers == list(session._provider_options) == ["CPUExecutionProvider"]
    assert [x.name for x in session._inputs_meta + session._outputs_meta][1:3] == ["picks", "y"]
    assert session._sess_options.intra_op_num_threads == 0
    assert session._sess.run(["y"], FEED, None)[0].shape == (2, 3)


def test_sequences_go_in_and_come_out(ort, open_text, raises):
    session = open_text("""(seq(float[]) items, float[n] x) => (seq(float[]) more, int64 count) {
        last = Neg(x)  more = SequenceInsert(items, last)  count = SequenceLength(items)
    }""")
    described = [(x.type, x.shape) for x in (session.get_inputs()[0], session.get_outputs()[0])]
    assert described == [("seq(tensor(float))", [])] * 2
    for items in ([], [floats(2, 3), floats(0)], [floats(4, 1), floats(5)], [floats(1)[0, ...]]):
        more, count = session.run(None, {"items": items, "x": floats(3)})
        assert count == len(items)
        assert_agree(more, [*items, -floats(3)])
    x = ort.OrtValue.ortvalue_from_numpy(floats(3))
    with raises("InvalidArgument"):
        session.run(None, {"items": floats(2, 2), "x": x})
    with raises(RuntimeError):
        session.run(None, {"items": [np.ones(2)], "x": x})


def test_a_sequence_is_as_long_as_the_input_makes_it(ort, open_text):
    session = open_text("(float[n, 2] x) => (seq(float[1, 2]) y) { y = SplitToSequence(x) }")
    for x in (floats(3, 2), floats(1, 2)):
        assert_agree(session.run(None, {"x": x})[0], list(x[:, None]))
    (y,) = session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)})
    assert (y.is_tensor_sequence(), y.is_tensor()) == (True, False)
    assert y.data_type() == "seq(tensor(float))"


def test_a_body_is_mapped_over_sequences(open_text):
    session = open_text("""(seq(float[]) a, float[1] b) => (seq(float[]) y, seq(int64[]) shapes) {
        y, shapes = SequenceMap(a, b) <body = f (float[] p, float[1] q) => (float[] r, int64[] s) {
            r = Add(p, q)  s = Shape(p)
        }>
    }""")
    items = [floats(2, 3), floats(4)]
    y, shapes = session.run(None, {"a": items, "b": floats(1)})
    assert_agree(y, [item + floats(1) for item in items])
    assert [shape.tolist() for shape in shapes] == [[2, 3], [4]]


def test_an_optional_output_may_be_none(open_text):
    session = open_text("(optional(float[2]) x) => (optional(float[2]) y) { y = Identity(x) }")
    assert session.run(None, {"x": None}) == [None]
    assert_agree(session.run(None, {"x": floats(2)}), [floats(2)])


def test_a_seed_repeats_random_numbers(ort, open_text, monkeypatch):
    monkeypatch.setattr(DEFAULTS, "seed", None)

    def draws(seed):
        ort.set_seed(seed)
        session = open_text("(float[8] x) => (float[8] y) { y = RandomNormalLike(x) }")
        return [session.run(None, {"x": floats(8)})[0].tolist() for _ in range(2)]

    first = draws(3)
    assert first == draws(3)
    assert not any(draw in first for draw in draws(4))


def test_run_async_calls_back(ort, path):
    options, answers = ort.SessionOptions(), SimpleQueue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(path, options)
    session.run_async(["y"], FEED, lambda *answer: answers.put(answer), "mine")
    outputs, data, error = answers.get(timeout=60)
    assert_agree(outputs, [FEED["x"] @ W])
    assert (data, error) == ("mine", "")
    wrong = FEED | {"x": floats(4)}
    session.run_async(None, wrong, lambda *answer: answers.put(answer), None)
    outputs, _, error = answers.get(timeout=60)
    assert outputs == []
    assert "x" in error
    with pytest.raises(ValueError, match="picks"):
        session.run_async(None, {"x": FEED["x"]}, print, None)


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

"""External data, damaged files, and what a warm start imports."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import ranvier
from ranvier import ort
from ranvier.formats.onnx import open_source
from ranvier.graph.files import File
from ranvier.tools.operators import operators
from tests.support.onnx_text import compare, floats, load, onnx, parse

PRODUCT = "(float[n, 4] x) => (float[n, 3] y) { p = MatMul(x, w) y = Relu(p) }"
X, W = floats(2, 4), floats(4, 3)


@pytest.fixture
def saved(tmp_path):
    """A model whose weights are in `weights.bin` beside it."""
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(parse(PRODUCT, w=W), path, **options)
    return path


def run(path):
    return ranvier.load(path).compile(["reference"]).run(X)[0]


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def test_changed_external_data_is_never_served_from_the_cache(saved):
    before = open_source(File(saved.read_bytes(), str(saved)), "model").fingerprint
    np.testing.assert_allclose(run(saved), np.maximum(X @ W, 0), rtol=1e-5)
    saved.with_name("weights.bin").write_bytes((-W).tobytes())
    np.testing.assert_allclose(run(saved), np.maximum(X @ -W, 0), rtol=1e-5)
    assert open_source(File(saved.read_bytes(), str(saved)), "model").fingerprint != before


def test_a_pickled_model_carries_its_external_data(saved):
    expected, copy = run(saved), pickle.dumps(ranvier.load(saved))
    saved.with_name("weights.bin").unlink()
    np.testing.assert_array_equal(pickle.loads(copy).compile(["reference"]).run(X)[0], expected)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "'weights.bin' is missing"),
        (bytes(10), "'weights.bin' is truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n" * 3, "'weights.bin' is a Git LFS pointer"),
    ],
)
def test_bad_external_data_is_named(saved, contents, cause):
    saved.with_name("weights.bin").unlink()
    if contents:
        saved.with_name("weights.bin").write_bytes(contents)
    with pytest.raises(ranvier.ModelError, match=cause):
        ranvier.load(saved)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_must_be_inside_the_folder(saved, tmp_path, way):
    outside = saved.with_name("weights.bin").rename(tmp_path / "weights.bin")
    saved.with_name("link").symlink_to(outside)
    relocate(saved, {"relative": "../weights.bin", "absolute": str(outside), "link": "link"}[way])
    with pytest.raises(ranvier.ModelError, match="outside the model's folder"):
        ranvier.load(saved)


def test_a_model_and_its_data_may_be_links_into_one_store(saved, tmp_path):
    expected, snapshot = run(saved), tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(list(saved.parent.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{number}")))
    np.testing.assert_array_equal(run(snapshot / "model.onnx"), expected)


def test_bytes_have_no_folder_for_external_data(saved):
    with pytest.raises(ranvier.ModelError, match="by its path"):
        ranvier.load(saved.read_bytes())


def test_a_git_lfs_pointer_is_named(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n")
    with pytest.raises(ranvier.ModelError, match="Git LFS pointer"):
        ranvier.load(path)


def test_a_truncated_file_is_named():
    data = parse(PRODUCT, w=W).SerializeToString()
    with pytest.raises(ranvier.ModelError, match="damaged or truncated"):
        ranvier.load(data[: len(data) // 2])


def test_unsupported_operators_are_listed_together():
    text = "(float[1] x) => (float[1] y) { a = local.One(x) y = com.microsoft.Two(a) }"
    with pytest.raises(ranvier.UnsupportedError, match=r"com\.microsoft\.Two, local\.One"):
        load(parse(text)).compile()


@pytest.mark.parametrize("opset", [6, 99])
def test_an_opset_out_of_range_is_named(opset):
    with pytest.raises(ranvier.UnsupportedError, match=f"opset {opset}"):
        load(parse("(float[1] x) => (float[1] y) { y = Add(x, x) }", opset))


def test_operators_may_be_listed_in_any_order():
    text = """(bool flag, float[n, 4] x) => (float[n, 3] y) {
        y = If(flag) <
            then_branch = a () => (float[n, 3] b) { b = Exp(r) },
            else_branch = b () => (float[n, 3] c) { c = Neg(p) }>
        r = Relu(p)  p = MatMul(x, w)
    }"""
    model = parse(text, w=W)
    compare(model, (True, X), (False, X))
    assert [placed.name for placed in load(model).compile().placement] == ["If", "Relu", "MatMul"]


def test_an_output_may_be_added_by_its_name_alone():
    model = parse(PRODUCT, w=W)
    model.graph.output.insert(0, onnx.ValueInfoProto(name="p"))
    compare(model, X)
    described = ort.InferenceSession(model.SerializeToString()).get_outputs()[0]
    assert (described.name, described.type, described.shape) == ("p", "tensor(float)", ["n", 3])


def test_text_that_is_not_utf8_stays_text():
    model = parse(PRODUCT, w=W)
    model.producer_name = "cafe"
    session = ort.InferenceSession(model.SerializeToString().replace(b"cafe", b"caf\xe9"))
    assert session.get_modelmeta().producer_name == "caf\\xe9"


def test_tools_see_every_operators_result():
    found = operators(load(parse(PRODUCT, w=W)), {"x": (2, 4)})
    assert [(o.name, str(o.outputs[0])) for o in found] == [
        ("MatMul", "float32[2, 3]"),
        ("Relu", "float32[2, 3]"),
    ]


def test_a_warm_start_imports_neither_onnx_nor_llvm(saved):
    program = """if True:
        import sys, numpy
        from ranvier import ort
        session = ort.InferenceSession(sys.argv[1])
        session.get_modelmeta(), session.get_inputs(), session.get_outputs()
        session.run(None, {"x": numpy.ones((int(sys.argv[2]), 4), "float32")})
        print(*sorted({"onnx", "llvmlite"} & set(sys.modules)))
    """
    imported = [
        subprocess.check_output([sys.executable, "-c", program, saved, rows], text=True).split()
        for rows in ("2", "7")
    ]
    assert imported == [["llvmlite", "onnx"], []]


def test_a_large_tensor_that_says_it_is_not_external():
    """As `onnx.load` leaves the tensors that it has read from other files."""
    weights = floats(256, 256)
    model = parse("(float[256] x) => (float[] y) { y = Add(x, w) }", w=weights)
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT
    (found,) = ranvier.load(model.SerializeToString()).compile(["reference"]).run(weights[0])
    np.testing.assert_array_equal(found, weights[0] + weights)

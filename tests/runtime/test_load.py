"""The public surface: loading, bad input, and models that outlive their files and processes."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import ranvier
from ranvier.devices import registry
from ranvier.formats import format_of
from ranvier.graph.limits import MAX_FILE_BYTES
from ranvier.model import internals
from ranvier.native import cache
from tests.support import needs
from tests.support.sketches import sketch

DIGITS = Path(ranvier.__file__).parent / "sample" / "digits.tflite"
PICTURE = np.random.default_rng(0).integers(-128, 128, (1, 28, 28, 1), np.int8)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture(scope="module")
def compiled():
    return ranvier.load(DIGITS).compile()


@pytest.fixture
def known(tmp_path, monkeypatch):
    """A file that is small enough to be kept in memory, and which the cache knows."""
    monkeypatch.setenv("RANVIER_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "known.tflite"
    path.write_bytes(DIGITS.read_bytes() + bytes(1 << 20))
    ranvier.load(path).compile(["reference"], threads=1)
    return path


def assert_clear(error, *words):
    assert error.where and error.cause and error.remedy
    for word in words:
        assert word in str(error)


def test_a_path_a_string_and_bytes_load_alike(compiled):
    data = bytearray(DIGITS.read_bytes())
    models = [ranvier.load(given) for given in (str(DIGITS), bytes(data), data, memoryview(data))]
    data[:] = bytes(len(data))
    for model in models:
        assert (model.inputs, model.outputs) == (compiled.inputs, compiled.outputs)
        np.testing.assert_array_equal(
            model.compile(["reference"]).run(PICTURE), compiled.run(PICTURE)
        )
    assert [entry.index for entry in compiled.placement] == list(range(6))
    assert (compiled.placement[0].name, compiled.placement[0].device) == ("CONV_2D", "cpu")


@pytest.mark.parametrize("suffix", ["tflite", "onnx", "tosa", "mlir"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"\x1c\0\0\0TF", "truncated"),
        (LFS, "Git LFS pointer"),
        (b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n"), "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>tosa.add</html>", "web page"),
        (b"PK\x03\x04" + bytes(40), "ZIP archive"),
        (b"\x89PNG\r\n\x1a\n" + bytes(40), "PNG picture"),
        (b"goldfish\ngreat white shark\n", "not a model file"),
        (bytes(100), "not a model file"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(tmp_path, suffix, content, message):
    path = tmp_path / f"file.{suffix}"
    path.write_bytes(content)
    with pytest.raises(ranvier.ModelError) as caught:
        ranvier.load(path)
    assert_clear(caught.value, path.name, message)


@pytest.mark.parametrize("length", [8, 30, 1000, 30_000, 60_000])
def test_a_truncated_model_is_refused(length):
    with pytest.raises(ranvier.ModelError, match="truncated") as caught:
        ranvier.load(DIGITS.read_bytes()[:length]).compile()
    assert_clear(caught.value)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"\x08\x07\x12\x07pytorch", "onnx"),
        (b"\x3a\x10\x0a\x02\x00\x01\x02\x03", "onnx"),
        (b"\xef\xbb\xbf" + b"// licence\r\n" * 500 + b"func.func @main() {}", "tosa"),
        (b'"builtin.module"() ({}) : () -> ()', "tosa"),
        (b"\x10\0\0\0TOSA", "tosa"),
        (b"\x08\0\0\0TFL3", "tflite"),
    ],
)
def test_contents_decide_the_format(content, kind):
    assert format_of(content, "download.bin") == kind


def test_what_is_no_file_is_refused(tmp_path):
    (released := memoryview(b"")).release()
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(MAX_FILE_BYTES + 1)
    for given, message in [
        (tmp_path / "missing.tflite", "no such file"),
        (tmp_path, "folder"),
        (tmp_path / "pipe", "pipe"),
        (tmp_path / "huge", "limit"),
        (tmp_path / "huge" / "inside", "cannot be read"),
        ("a\0b", "cannot be read"),
        ("x" * 5000, "cannot be read"),
        (None, "NoneType"),
        (3, "int"),
        (released, "released"),
    ]:
        with pytest.raises(ranvier.Error) as caught:
            ranvier.load(given)
        assert_clear(caught.value, message)
    (tmp_path / "huge").unlink()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), "takes 1 input, but got 0"),
        ((PICTURE, PICTURE), "takes 1 input, but got 2"),
        (({},), "nothing was given"),
        (({"nonsense": PICTURE},), "no input 'nonsense'"),
        ((PICTURE.astype(np.float32),), "quantize it"),
        ((PICTURE.view(np.uint8),), "must be int8, not uint8"),
        ((PICTURE.astype(object),), "must be int8, not object"),
        ((PICTURE.astype(str),), "must be int8, not <U"),
        ((PICTURE[0],), "batch axis"),
        ((PICTURE.repeat(3, -1),), "[1, 28, 28, 3]"),
        ((PICTURE[:, :2, :2],), "[1, 2, 2, 1]"),
        (("seven",), "not a block of numbers"),
        (([[1], [2, 3]],), "not a block of numbers"),
        (([[[[0.5]]]],), "not all int8"),
        (([[[[300]]]],), "not all int8"),
        ((None,), "input"),
    ],
)
def test_wrong_inputs_are_explained(compiled, inputs, message):
    expected = compiled.run(PICTURE)
    with pytest.raises(ranvier.Error) as caught:
        compiled.run(*inputs)
    assert_clear(caught.value, "digits.tflite", message)
    assert caught.value.code == ranvier.ResultCode.BAD_DATA
    np.testing.assert_array_equal(compiled.run(PICTURE), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"devices": []},
        {"devices": ["npu"]},
        {"devices": ["cpu", "cpu"]},
        {"devices": [None]},
        {"devices": 1},
        {"threads": 0},
        {"threads": 1.5},
        {"threads": 10**6},
        {"shapes": [1, 28, 28, 1]},
        {"shapes": {"nonsense": (1,)}},
        {"shapes": {0: 28}},
        {"shapes": {0: np.array(28)}},
        {"shapes": {0: (1, -2, 28, 1)}},
        {"shapes": {0: (1, 2.5, 28, 1)}},
        {"shapes": {0: (1, 28, 28, 3)}},
        {"shapes": {0: (1, 28, 28)}},
        {"shapes": {0: (1,) * 40}},
    ],
    ids=str,
)
def test_wrong_options_are_explained(options):
    with pytest.raises(ranvier.Error) as caught:
        ranvier.load(DIGITS).compile(**options)
    assert_clear(caught.value)
    assert caught.value.code == ranvier.ResultCode.BAD_DATA


def test_a_fault_in_a_lowering_is_ours_and_keeps_its_cause():
    with pytest.raises(ranvier.InternalError, match="ZeroDivisionError") as caught:
        sketch([("x", (1,))], [("BROKEN", lambda t: 1 // 0)]).compile()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
def test_a_model_outlives_its_file_and_the_cache(compiled, known, warm, fate):
    if not warm:
        cache.clear()
    model = ranvier.load(known)
    known.unlink() if fate == "deleted" else known.write_bytes(b"something else")
    cache.clear()
    for survivor in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(
            survivor.compile(["reference"]).run(PICTURE), compiled.run(PICTURE)
        )


def test_a_pickled_compiled_model_compiles_for_the_processor_that_it_finds(tmp_path, monkeypatch):
    path = shutil.copy(DIGITS, tmp_path / "pickled.tflite")
    compiled = ranvier.load(path).compile(["reference"], 3, shapes={0: (2, 28, 28, 1)})
    pickled, pictures = pickle.dumps(compiled), PICTURE.repeat(2, 0)
    os.remove(path)
    assert internals.plan(pickle.loads(pickled)).cached
    monkeypatch.setattr(registry.find("reference"), "version", "another processor")
    twin = pickle.loads(pickled)
    assert (internals.plan(twin).cached, twin.threads, twin.inputs) == (False, 3, compiled.inputs)
    np.testing.assert_array_equal(twin.run(pictures), compiled.run(pictures))


def test_a_signature_is_picked_by_name():
    path = needs.shared("models", "tflite", "lyra_quantizer_f32.tflite")
    encode, decode = (ranvier.load(path, signature=name) for name in ("encode", "decode"))
    assert encode.inputs != decode.inputs
    assert len(decode.compile(["reference"]).placement) == len(internals.source(decode).operators)
    assert ranvier.load(path, signature="decode").inputs == decode.inputs
    with pytest.raises(ranvier.Error, match="encode"):
        ranvier.load(path, signature="nonsense")


def test_a_function_is_picked_by_name():
    text = "".join(
        f"func.func @{name}(%x: tensor<1xf32>) -> tensor<1xf32> {{\n"
        f"  %y = tosa.{name} %x : (tensor<1xf32>) -> tensor<1xf32>\n"
        "  return %y : tensor<1xf32>\n}\n"
        for name in ("floor", "ceil")
    )
    models = (ranvier.load(text.encode(), signature=name) for name in ("floor", "ceil"))
    assert [model.compile().run([1.5])[0] for model in models] == [1, 2]


def test_errors_pickle_with_their_parts():
    error = pickle.loads(pickle.dumps(ranvier.OutputSizeError("short", [((2,), False)], "m")))
    assert (error.outputs, error.where, error.code) == ([((2,), False)], "m", 8)

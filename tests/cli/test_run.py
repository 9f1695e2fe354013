import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from ranvier.tools import notices
from ranvier.tools.files import save_arrays
from ranvier.tools.measuring import peers
from tests.support import needs
from tests.support.commands import (
    DIGITS,
    SEVEN,
    failure,
    given,
    identity_model,
    onnx_model,
    ranvier,
    report,
    tflite,
)


def best(*arguments):
    return report("run", *arguments)["outputs"][0]["top"][0][0]


def test_the_demo_reads_a_seven():
    assert DIGITS.stat().st_size < 100_000
    assert ranvier("run", "--demo").stdout.splitlines()[2].split()[1:] == ["#7", "seven"]


def test_the_demo_reads_dark_ink_and_a_real_hand():
    ImageOps.invert(Image.open(SEVEN)).save("dark.png")
    assert best("--demo", "dark.png")["label"] == "seven"
    assert best("--demo", given("digit7.png"))["label"] == "seven"


def test_mobilenet_sees_a_cat_and_saves_the_bits_of_litert():
    needs.module("ai_edge_litert", "ai-edge-litert")
    model, picture = tflite("mobilenet_v2_224_int8"), given("cat_300.png")
    shown = ranvier("run", model, picture, "--labels", given("imagenet_labels.txt"), "-o", "y.npy")
    assert "Egyptian cat" in shown.stdout.splitlines()[2]
    assert "(pixel - 127.5) / 127.5 (from the model)" in shown.stdout
    pixels = np.asarray(Image.open(picture).convert("RGB").resize((224, 224), Image.BILINEAR))
    _, (expected,) = peers.start("litert-reference", peers.Job(model, [pixels[None]]))
    np.testing.assert_array_equal(np.load("y.npy"), expected)
    # The same from the model's own labels, and from the picture as an array.
    assert best(model, given("cat_300.npy")) == {
        "number": 286,
        "label": "Egyptian cat",
        "score": expected.max() / 256,
    }


def test_a_detector_lists_its_detections():
    model, labels = tflite("ssd_mobilenet_v1_uint8"), given("coco_labels.txt")
    first = report("run", model, given("cat_300.png"), "--labels", labels)["detections"][0]
    assert (first["label"], round(first["score"], 3)) == ("cat", 0.645)
    np.testing.assert_allclose(first["box"], [0, -0.008, 0.994, 1.002], atol=1e-3)
    assert "cat" in ranvier("run", model, given("cat_300.png"), "--labels", labels).stdout


def test_a_sound_model_hears_speech():
    options = "--rate", 16000, "--labels", given("yamnet_labels.txt")
    found = report("run", tflite("yamnet_int8"), given("yes_16k.wav"), *options)
    assert found["outputs"][0]["top"][0][0]["label"] == "Speech"
    assert (found["heard"][0]["label"], found["heard"][0]["score"]) == ("Speech", 0.96875)


def test_a_signature_takes_named_inputs():
    model = tflite("lyra_quantizer_f32")
    np.save("indices.npy", np.zeros((46, 1, 1), np.int32))
    found = report("run", model, "encoding_indices=indices.npy", "--signature", "decode")
    assert [(o["name"], o["shape"]) for o in found["outputs"]] == [("output_0", [1, 1, 64])]
    assert "'encode'" in failure("run", model, "indices.npy", "--signature", "other")


def test_tosa_takes_an_example_file():
    model = needs.shared("models", "tosa", "mlperf_vww_int8.tosa")
    ranvier("run", model, model.with_suffix(".npz"), "--output", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.load(model.with_suffix(".npz"))["output"])


@pytest.fixture
def subtraction():
    nodes = [("Sub", ["a", "b"], "file"), ("Neg", ["a"], "x/y:0")]
    np.save("a.npy", [5.0, 7.0])
    np.save("b.npy", np.array([1, 2], ">f4"))
    np.savez("named.npz", b=[1.0, 2.0], a=[5.0, 7.0], unused=[0])
    np.savez("ordered.npz", [5.0, 7.0], [1.0, 2.0])
    return onnx_model("sub.onnx", nodes, {"a": [2], "b": [2]}, {"file": [2], "x/y:0": [2]})


@pytest.mark.parametrize(
    "inputs",
    ["a.npy b.npy", "b=b.npy a=a.npy", "b=b.npy a.npy", "named.npz", "ordered.npz"],
)
def test_the_ways_to_give_several_inputs(subtraction, inputs):
    ranvier("run", subtraction, *inputs.split(), "--output", "y.npz")
    saved = {name: array.tolist() for name, array in np.load("y.npz").items()}
    assert saved == {"file": [4, 5], "x_y:0": [-5, -7]}


def test_mistakes_with_several_inputs_and_outputs(subtraction):
    np.savez("other.npz", p=[1.0, 2.0], q=[1.0, 2.0])
    assert "2 inputs ('a' float32[2], 'b' float32[2]), but got 1" in failure(
        "run", subtraction, "a.npy"
    )
    assert "['p', 'q']" in failure("run", subtraction, "other.npz")
    Path("y.npy").write_text("earlier")
    assert ".npz" in failure("run", subtraction, "named.npz", "--output", "y.npy")
    assert Path("y.npy").read_text() == "earlier"
    assert "cannot be written" in failure("run", subtraction, "named.npz", "-o", "no/y.npz")


@pytest.mark.parametrize("first", ["a.npy", "a=./a.npy"])
def test_an_input_is_never_overwritten(subtraction, first):
    assert "overwrite an input" in failure("run", subtraction, first, "b.npy", "-o", "a.npy")
    assert np.load("a.npy").tolist() == [5, 7]


@pytest.mark.parametrize("command", ["explain --html", "profile --html", "profile --trace"])
def test_a_model_is_never_overwritten(subtraction, command):
    assert "overwrite an input" in failure(*command.split(), subtraction, subtraction)


def test_a_pipe_or_a_link_is_written_through_and_a_folder_is_refused():
    os.mkfifo("pipe.npy")
    Path("link.npy").symlink_to("y.npy")
    with open(os.open("pipe.npy", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        for name in ("pipe.npy", "link.npy"):
            ranvier("run", "--demo", "--output", name)
        assert pipe.read() == Path("y.npy").read_bytes()
    assert "Is a directory" in failure("explain", DIGITS, "--html", ".")


def test_real_values_are_quantized_only_when_asked():
    picture = Image.open(SEVEN).resize((28, 28), Image.BILINEAR)
    np.save("real.npy", np.asarray(picture)[None, ..., None] / 127.5 - 1)
    assert "--quantize" in failure("run", DIGITS, "real.npy")
    assert best(DIGITS, "real.npy", "--quantize")["label"] == "seven"


def test_integers_are_narrowed_only_if_they_fit():
    model = identity_model("m.onnx", [2], np.int32)
    np.save("small.npy", [1, 2])
    np.save("large.npy", [1, 2**40])
    assert report("run", model, "small.npy")["outputs"][0]["largest"] == 2
    assert "takes int32, not int64" in failure("run", model, "large.npy")


def test_outputs_that_are_not_finite_are_still_json():
    np.save("x.npy", np.array([np.nan, np.inf], np.float32))
    assert report("run", identity_model("m.onnx", [2]), "x.npy")["outputs"][0]["mean"] is None


def save(array, **options):
    return lambda path: np.save(path, array, **options)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "Is a directory"),
        (Path.touch, "the file is empty"),
        (lambda path: path.write_text("<html>"), "not an array, a picture or a sound"),
        (lambda path: path.write_bytes(SEVEN.read_bytes()[:900]), "cannot be decoded"),
        (lambda path: path.write_bytes(b"\x93NUMPY\x01\x00\x10\x00{'descr"), "cannot be read"),
        (lambda path: path.write_bytes(b"PK\x03\x04 and no more"), "cannot be read"),
        (save(np.array([{}]), allow_pickle=True), "cannot be read"),
        (save(np.array(["text"])), "takes int8"),
        (save(np.zeros((1, 28, 28, 3), np.int8)), "ShapeError"),
    ],
)
def test_a_bad_input_is_explained(make, cause):
    make(Path("x.npy"))
    assert cause in failure("run", DIGITS, "x.npy")


@pytest.mark.parametrize("command", ["run", "inspect", "explain", "bench", "profile", "compare"])
@pytest.mark.parametrize(
    "contents", [None, b"", b"not a model", DIGITS.read_bytes()[:500]], ids=range(4)
)
def test_a_bad_model_is_explained(command, contents):
    if contents is not None:
        Path("m.tflite").write_bytes(contents)
    assert failure(command, "m.tflite").startswith("ModelError: m.tflite")


@pytest.mark.parametrize(
    "option", ["--std=0", "--mean=nan", "--mean=a", "--threads=0", "--shape=x=1,-2", "--top=0"]
)
def test_a_bad_option_is_explained(option):
    assert "Invalid value" in ranvier("run", "--demo", option, status=2).stderr


def test_an_unknown_device_is_explained():
    assert "no device named 'npu'" in failure("run", "--demo", "--device", "npu")


@pytest.mark.parametrize("module", ["click", "numpy"])
def test_ctrl_c_while_importing_shows_no_traceback(module):
    Path(f"{module}.py").write_text("raise KeyboardInterrupt")
    command = [sys.executable, "-m", "ranvier", "run", "--demo"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (1, "Aborted!")


def test_a_warm_run_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ranvier", "run", "--demo"]
    subprocess.run(command, capture_output=True, check=True)
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported
    assert not imported & {"llvmlite", "rich", "onnx", "soundfile", "distributed", "ranvier.ops"}


def test_an_output_keeps_the_permissions_of_the_file_that_it_replaces():
    for path in map(Path, ("y.npy", "y.png")):
        path.touch(0o600)
        ranvier("run", "--demo", "--output", path)
        assert (path.stat().st_mode & 0o777, path.stat().st_size > 0) == (0o600, True)


def test_no_name_becomes_a_path_in_an_archive():
    names = ["../up", "/root", "a\\b", "a/b", "output_2", "..", "C:x", "plain:0", ""]
    save_arrays(Path("y.npz"), names, [np.array(i) for i in range(len(names))])
    assert list(np.load("y.npz")) == [
        "__up", "_root", "output_2_", "output_3", "output_2", "_", "C_x", "plain:0", "output_8",
    ]  # fmt: skip
    assert [int(x) for x in np.load("y.npz").values()] == list(range(len(names)))


def test_a_long_compile_shows_on_a_terminal_and_is_then_erased(monkeypatch):
    monkeypatch.setattr(notices, "_PATIENCE", 0)
    screen, terminal = os.openpty()
    with open(terminal, "w") as stderr, open(screen, "rb", 0) as shown:
        monkeypatch.setattr(sys, "stderr", stderr)
        with notices.compiling("m\x1b.onnx"):
            assert rb"Compiling m\x1b.onnx... " in shown.read(1000)
        assert shown.read(1000).endswith(b"\r\x1b[K")

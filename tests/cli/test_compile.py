"""A folder that is compiled ahead serves another machine, which never compiles."""

import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import ranvier
from ranvier import litert, ort
from ranvier.devices.cpu import CpuDevice
from ranvier.model import internals
from ranvier.native import cache
from ranvier.native.host import host_targets
from tests.support import commands, needs
from tests.support.commands import DIGITS

onnx = needs.module("onnx", "onnx")
WEIGHTS = np.random.default_rng(0).standard_normal((160, 160), np.float32)
PICTURES = np.random.default_rng(0).integers(-128, 128, (3, 28, 28, 1), np.int8)
TARGETS = host_targets()[-2:]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Two models and their folder, after a trip through an archive that keeps no times."""
    folder = tmp_path_factory.mktemp("build")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[n,160] x) => (float[n,160] y)'
    model = onnx.parser.parse_model(text + "{ y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, folder / "net.onnx")
    output = ["--output", folder / "compiled"]
    commands.ranvier("compile", folder / "net.onnx", *output, "--target", ",".join(TARGETS))
    commands.ranvier("compile", DIGITS, *output, "--shape", "3,28,28,1")
    return shutil.copytree(
        folder, tmp_path_factory.mktemp("image") / "app", copy_function=shutil.copy
    )


@pytest.fixture
def never(built, monkeypatch):
    monkeypatch.setenv("RANVIER_CACHE", str(built / "compiled"))
    monkeypatch.setenv("RANVIER_COMPILE", "never")
    return built


@pytest.mark.parametrize("threads", [1, 2, 5, 200])
def test_any_threads_and_any_open_extent_are_served(never, threads):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    for model in (never / "net.onnx", (never / "net.onnx").read_bytes()):
        session = ort.InferenceSession(model, options)
        for rows in (0, 1, 300):
            x = np.ones((rows, 160), np.float32)
            np.testing.assert_allclose(session.run(None, {"x": x})[0], x @ WEIGHTS, atol=1e-4)


def test_a_further_shape_is_served_however_it_is_asked_for(built, monkeypatch, request):
    expected = ranvier.load(DIGITS).compile(["reference"]).run(PICTURES)[0]
    request.getfixturevalue("never")
    for shapes in (None, {0: PICTURES.shape}):
        assert (ranvier.load(DIGITS).compile(shapes=shapes).run(PICTURES)[0] == expected).all()
    interpreter = litert.Interpreter(model_content=DIGITS.read_bytes())
    for batch in (3, 1):
        interpreter.resize_tensor_input(0, [batch, 28, 28, 1])
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, PICTURES[:batch])
        interpreter.invoke()
        index = interpreter.get_output_details()[0]["index"]
        assert (interpreter.get_tensor(index) == expected[:batch]).all()


def test_a_machine_takes_the_best_target_that_it_can_run(never):
    model = ranvier.load(never / "net.onnx")
    codes = [
        internals.plan(model.compile([CpuDevice(target)])).steps[0].executable.image.code
        for target in (host_targets()[0], *TARGETS)
    ]
    assert codes[0] == codes[1] != codes[2]


def test_a_miss_says_what_differs(never, monkeypatch, caplog, tmp_path):
    model = ranvier.load(never / "net.onnx")
    with pytest.raises(ranvier.StateError, match=r"is for precision full, not fast\n"):
        model.compile(precision="fast")
    with pytest.raises(ranvier.StateError, match=r"is for inputs \[n, 160\], not \[2, 160\]\n"):
        model.compile(shapes={0: (2, 160)})
    (tmp_path / "net.onnx").write_bytes(
        (never / "net.onnx").read_bytes().replace(WEIGHTS[0].tobytes(), bytes(640))
    )
    with pytest.raises(ranvier.StateError, match="is for model contents"):
        ranvier.load(tmp_path / "net.onnx").compile()
    monkeypatch.setenv("RANVIER_CACHE", str(tmp_path))
    monkeypatch.delenv("RANVIER_COMPILE")
    with caplog.at_level(logging.INFO, "ranvier"):
        for threads in (1, 2):
            model.compile(["reference"], threads)
    assert "has no plan for this model" in caplog.text and "is for threads 1, not 2" in caplog.text


def test_entries_of_root_are_trusted_and_those_that_others_could_write_are_not(never, monkeypatch):
    assert {entry.path.stat().st_mode & 0o777 for entry in cache.entries()} == {0o644}
    is_root = os.geteuid() == 0
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    if is_root:
        assert internals.plan(ranvier.load(DIGITS).compile()).cached
    shared = shutil.copytree(never / "compiled", never / "shared")
    for path in shared.iterdir():
        path.chmod(0o666)
    monkeypatch.setenv("RANVIER_CACHE", str(shared))
    with pytest.raises(ranvier.StateError, match="another user could write"):
        ranvier.load(DIGITS).compile()


SERVICE = """
import sys
sys.modules["llvmlite"] = sys.modules["onnx"] = None
import numpy as np
from ranvier import ort
print(ort.InferenceSession(sys.argv[1]).run(None, {"x": np.zeros((5, 160), np.float32)})[0].shape)
"""


def test_a_copy_of_the_package_needs_no_compiler(never, tmp_path):
    package = os.path.dirname(ranvier.__file__)
    shutil.copytree(package, tmp_path / "ranvier", copy_function=shutil.copy)
    command = [sys.executable, "-c", SERVICE, never / "net.onnx"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("(5, 160)\n", "")


def test_an_unknown_target_is_refused(tmp_path):
    done = commands.ranvier("compile", DIGITS, "--output", tmp_path, "--target", "z80", status=1)
    assert "portable" in done.stderr

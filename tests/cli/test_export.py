"""Exported objects, linked into C programs and run."""

import platform
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ranvier import LimitError, load
from ranvier.formats.recipes import activations
from ranvier.formats.recipes.quantization import Encoding, without_wide_tables
from ranvier.graph.builder import Builder
from ranvier.graph.types import Quantization, TensorType
from ranvier.native.elf import read_object
from ranvier.native.host import host_targets
from ranvier.ops.tensor import Tensor
from ranvier.testing.graphs import assert_same
from ranvier.tools.export import export
from ranvier.tools.export.machines import PROCESSORS, Machine
from ranvier.tools.samples import random_array
from tests.support import needs
from tests.support.commands import (
    DIGITS,
    failure,
    identity_model,
    onnx_model,
    ranvier,
    report,
    tflite,
)
from tests.support.native import Native
from tests.support.sketches import sketch

DRIVER = Path(__file__).with_name("exported.c")
TRIPLES = {
    "x86-64": ["--target=x86_64-linux-gnu"],
    "aarch64": ["--target=aarch64-linux-gnu"],
    "hexagon": ["--target=hexagon-unknown-linux-musl", "-mv66", "-G0"],
}
STRICT = "-Wall", "-Wextra", "-pedantic", "-Werror"
HERE = platform.machine().replace("_", "-")
BASELINE = {"x86-64": "x86-64", "aarch64": "cortex-a53"}[HERE]


def run_exported(folder, model, target, processor, given, skew=0):
    """What the driver writes for these input bytes."""
    needs.program("ld.lld", "lld")
    choice = "--target", target, "--processor", processor
    ranvier("export", model, *choice, "--output", folder, "--name", "net")
    bare = "-std=c11", "-O1", "-ffreestanding", "-nostdlib", "-static", "-fuse-ld=lld"
    files = DRIVER, folder / "net.o", "-I", folder, "-o", folder / "net"
    clang = needs.program("clang", "clang")
    subprocess.run([clang, *TRIPLES[target], *bare, *STRICT, f"-DSKEW={skew}", *files], check=True)
    emulator = []
    if target != HERE or PROCESSORS[target][processor] not in host_targets():
        emulator = [needs.program(f"qemu-{target.replace('-', '_')}", "qemu-user")]
        emulator += {"aarch64": ["-cpu", processor], "x86-64": ["-cpu", "max"]}.get(target, [])
    command = *emulator, folder / "net"
    return subprocess.run(command, input=given, capture_output=True, check=True, timeout=300).stdout


@pytest.mark.parametrize(
    ("name", "target", "processor"),
    [
        ("mlperf_kws_int8", "x86-64", "x86-64-v3"),
        ("mlperf_kws_int8", "aarch64", "cortex-a76"),
        ("mlperf_kws_int8", "hexagon", "hexagonv66"),
        ("mlperf_resnet8_f32", "x86-64", "x86-64"),
        # This has state and a loop.
        ("mnist_lstm_int8", "aarch64", "cortex-a53"),
    ],
)
def test_a_c_program_gets_the_outputs_that_python_does(name, target, processor, tmp_path):
    model, rng = load(tflite(name)), np.random.default_rng(0)
    shapes = [[dim if isinstance(dim, int) else 1 for dim in p.shape] for p in model.inputs]
    execution, given, expected = model.compile(devices=["reference"]).execution(), b"", []
    for _ in range(4):
        for position, (port, shape) in enumerate(zip(model.inputs, shapes, strict=True)):
            execution.set_input(position, array := random_array(rng, port.dtype, shape))
            given += array.tobytes()
        execution.compute()
        expected += [execution.output(i).copy() for i in range(len(model.outputs))]
    written = run_exported(tmp_path, tflite(name), target, processor, given)
    offsets = np.cumsum([0, *(array.nbytes for array in expected)])
    assert len(written) == offsets[-1]
    places = zip(expected, offsets, strict=False)
    assert_same([np.ndarray(a.shape, a.dtype, written, at) for a, at in places], expected)


def test_state_lasts_from_run_to_run(tmp_path):
    path, expected = tflite("microwakeword_okay_nabu_int8"), []
    sound = random_array(np.random.default_rng(0), np.dtype(np.int8), (1, 3, 40))
    execution = load(path).compile(devices=["reference"]).execution()
    execution.set_input(0, sound)
    for _ in range(40):
        execution.compute()
        expected.append(execution.output(0).tobytes())
    assert len(set(expected)) > 2
    assert run_exported(tmp_path, path, HERE, BASELINE, sound.tobytes() * 40) == b"".join(expected)


def test_a_bad_index_is_a_status_that_names_the_operator(tmp_path):
    nodes, table = [("Gather", ["table", "x"], "y")], {"table": np.arange(5, 9, dtype=np.int32)}
    model = onnx_model(tmp_path / "m.onnx", nodes, {"x": [1]}, {"y": [1]}, table, np.int32)
    written = run_exported(tmp_path, model, HERE, BASELINE, np.int32([99, 2]).tobytes())
    assert b"Gather" in written and written.endswith(np.int32(7).tobytes())


def test_the_dsp_refuses_a_misaligned_buffer(tmp_path):
    written = run_exported(tmp_path, DIGITS, "hexagon", "hexagonv66", bytes(784), skew=4)
    assert written == b"a buffer is not aligned"


@pytest.mark.parametrize(
    ("target", "processor"), [(t, p) for t, processors in PROCESSORS.items() for p in processors]
)
def test_an_object_has_one_public_symbol_and_needs_none(target, processor, tmp_path):
    model = onnx_model(tmp_path / "m.onnx", [("Relu", ["x"], "y")], {"x": [70]}, {"y": [70]})
    found = report("export", model, "--target", target, "--processor", processor, "-o", tmp_path)
    symbols = read_object(Path(found["object"]).read_bytes()).symbols
    assert [(s.name, bool(s.section)) for s in symbols if s.is_global] == [("m_run", True)]


TWO_MODELS = r"""
#include <stdio.h>
#include "digits.h"
#include "model_2_x.h"

int main(void) {
  static char arena[MODEL_2_X_ARENA_BYTES];
  float x[3] = {-1, 2, 3}, y[3];
  const void *inputs[] = {x};
  void *outputs[] = {y};
  const ranvier_tensor *scores = &digits_outputs[0];
  printf("%s\n%d ", model_2_x_inputs[0].name, model_2_x_run(arena, inputs, outputs));
  printf("%g %g %s %d ", y[0], y[2], scores->type, (int)scores->shape[1]);
  printf("%g %d", 1 / scores->scales[0], (int)scores->zero_points[0]);
}
"""


@pytest.mark.parametrize("language", [("c", "-std=c99"), ("c++", "-std=c++11")])
def test_two_models_link_together_and_names_stay_text(language, tmp_path):
    name = '*/ "é\n#error ??/ \\ {0}\t7'
    shapes = {name: ["batch", 3]}, {"y": ["batch", 3]}
    odd = onnx_model(tmp_path / "2 x.onnx", [("Relu", [name], "y")], *shapes)
    for model in (odd, DIGITS):
        ranvier("export", model, "--target", HERE, "--processor", BASELINE, "-o", tmp_path)
    (tmp_path / "main.c").write_text(TWO_MODELS)
    source = "-x", *language, "main.c", "-x", "none"
    command = needs.program("clang", "clang"), *STRICT, *source, "digits.o", "model_2_x.o"
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out").decode() == f"{name}\n0 0 3 int8 10 256 -128"


def test_an_open_size_must_be_given(tmp_path):
    model = identity_model(tmp_path / "m.onnx", ["batch", "length"])
    assert "--shape" in failure("export", model, "--target", "aarch64", "-o", tmp_path)
    ranvier("export", model, "--target", "aarch64", "-o", tmp_path, "--shape", "x=2,5")
    assert "#define M_OUTPUT_0_BYTES 40\n" in (tmp_path / "m.h").read_text()


@pytest.mark.parametrize(
    ("operator", "dtype", "target"),
    [("NonZero", np.int64, "x86-64"), ("Sin", np.float32, "hexagon")],
)
def test_a_refusal_names_the_operator_and_keeps_the_old_files(operator, dtype, target, tmp_path):
    model = onnx_model(
        tmp_path / "m.onnx", [(operator, ["x"], "y")], {"x": [4]}, {"y": None}, dtype=dtype
    )
    (tmp_path / "m.o").write_text("old")
    assert f"operator 0 ({operator}" in failure("export", model, "--target", target, "-o", tmp_path)
    assert (tmp_path / "m.o").read_text() == "old" and not (tmp_path / "m.h").exists()


def test_bad_arguments_are_explained(tmp_path):
    command = "export", identity_model(tmp_path / "m.onnx", [4]), "--target", "aarch64", "-o"
    assert "cortex-a76" in failure(*command, tmp_path, "--processor", "alderlake")
    assert "a_b" in ranvier(*command, tmp_path, "--name", "a/b", status=2).stderr
    assert "folder" in failure(*command, tmp_path / "m.onnx")
    (tmp_path / "m.h").mkdir()
    assert "folder" in failure(*command, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.h", "m.onnx"]


def test_listing_the_commands_imports_no_compiler():
    program = "import sys, ranvier.cli.export; sys.exit('llvmlite' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_too_much_state_is_refused_before_it_is_copied(tmp_path):
    state = [("vast", np.broadcast_to(np.float32(0), (1 << 29,)))]
    model = sketch([("x", (1,))], [("ADD", lambda t: t[0] + t[1])], state=state, carried=[2])
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="export allows"):
            export(model, {}, Machine.named("x86-64", None), tmp_path, "net")
        assert tracemalloc.get_traced_memory()[1] < 1 << 28
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("target", "demand"), [("x86-64", "cet"), ("aarch64", "bti")])
def test_a_hardened_link_accepts_an_object_that_unwinds(target, demand, tmp_path):
    found = report("export", DIGITS, "--target", target, "-o", tmp_path)
    link = needs.program("ld.lld", "lld"), "-shared", "-z", f"{demand}-report=error"
    subprocess.run([*link, found["object"], "-o", tmp_path / "net.so"], check=True)
    dump = needs.program("readelf", "binutils"), "--wide", "--syms", "--debug-dump=frames"
    text = subprocess.check_output([*dump, found["object"]], text=True)
    assert text.count(" FDE ") == text.count(" FUNC ") > 2


@pytest.mark.parametrize("target", ["x86-64", "aarch64"])
@pytest.mark.parametrize("name", ["mnist_lstm_int8", "mlperf_resnet8_int8"])
def test_a_small_model_gives_a_small_object(name, target, tmp_path):
    path = tflite(name)
    found = report("export", path, "--target", target, "-o", tmp_path)
    assert found["object_bytes"] <= 3 * path.stat().st_size + (32 << 10)


@pytest.mark.parametrize("function", [activations.logistic, activations.tanh])
def test_a_computed_function_equals_its_table(function):
    def graph():
        builder = Builder()
        x = Tensor(builder, builder.input(TensorType(np.dtype(np.int16), every.shape)))
        output = Encoding(x.dtype, Quantization((2.0**-15,), (0,)))
        result = function(x.quantized_as(Quantization((0.0003,), (0,))), output)
        return builder.finish([result.value])

    every = np.arange(-(1 << 15), 1 << 15, dtype=np.int16)
    with without_wide_tables():
        computed = Native(graph())
    assert computed.executable.constants.nbytes < 8192 and not computed.executable.weights
    assert_same(computed(every), Native(graph())(every))


def test_the_caller_seeds_what_the_model_does_not(tmp_path):
    nodes = [("RandomUniformLike", ["x"], "y")]
    model = onnx_model(tmp_path / "m.onnx", nodes, {"x": [8]}, {"y": [8]})
    one, again, two = (
        run_exported(tmp_path, model, HERE, BASELINE, np.uint64(seed).tobytes() + bytes(64))
        for seed in (1, 1, 2)
    )
    assert one == again
    assert len(set(np.frombuffer(one + two, np.float32))) == 32

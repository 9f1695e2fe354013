import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ranvier
from ranvier import ops
from ranvier.devices import registry
from ranvier.model import internals
from ranvier.native import cache
from ranvier.native.arrays import address
from tests.support import needs
from tests.support.mock_device import MockDevice
from tests.support.sketches import COS, SIN, Sketch, floats

PACKAGE = Path(ranvier.__file__).parent
DIGITS = PACKAGE / "sample" / "digits.tflite"
PICTURE = np.random.default_rng(0).integers(-128, 128, (1, 28, 28, 1), np.int8)
KEY = cache.digest(b"test")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    cache.code_version()  # It has an entry of its own, which these tests would count.
    monkeypatch.setenv("RANVIER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def python(program, *arguments, **environment):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def finished(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output


@pytest.mark.parametrize("size", [3, 1 << 20])
def test_arrays_come_back_aligned_and_read_only(size):
    arrays = [np.arange(size, dtype=np.int16), np.ones((3, 2), order="F"), np.empty(0)]
    cache.store(KEY, "plan", "model", arrays)
    for found, stored in zip(cache.load(KEY, "plan"), arrays, strict=True):
        np.testing.assert_array_equal(found, stored)
        assert not found.size or (address(found) % 64, found.flags.writeable) == (0, False)


def test_what_an_array_repeats_is_stored_once():
    arrays = [np.broadcast_to(np.arange(3)[:, None], (2, 3, 1 << 16)), np.zeros(()), np.zeros(0)]
    cache.store(KEY, "plan", "model", arrays)
    assert cache.entries()[0].nbytes < 2000
    for found, stored in zip(cache.load(KEY, "plan"), arrays, strict=True):
        np.testing.assert_array_equal(found, stored, strict=True)


def test_any_damage_is_a_miss(folder):
    cache.store(KEY, "plan", "m", [np.arange(9), "text"])
    (path,) = folder.iterdir()
    sound = path.read_bytes()
    label = range(48, 368)
    flips = (
        sound[:i] + bytes([sound[i] ^ 4]) + sound[i + 1 :]
        for i in range(len(sound))
        if i not in label
    )
    for damaged in [*flips, *(sound[:n] for n in range(0, len(sound), 7)), sound + b"\0"]:
        path.write_bytes(damaged)
        assert cache.load(KEY, "plan") is None
        assert len(cache.entries()) == 1
    path.write_bytes(sound)
    assert cache.load(KEY, "plan")[1] == "text"
    path.rename(folder / f"{cache.key('other')}.plan")
    assert cache.load(cache.key("other"), "plan") is None


def test_the_cache_is_private_and_distrusts_what_others_could_write(folder):
    cache.store(KEY, "plan", "m", 1)
    (path,) = folder.iterdir()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, path)] == [0o700, 0o600]
    path.chmod(0o666)
    assert cache.load(KEY, "plan") is None


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("RANVIER_CACHE_MB", "1")
    keys = [cache.key(n) for n in range(12)]
    for age, key in enumerate(keys):
        cache.store(key, "plan", "m", np.zeros(200_000, np.uint8))
        os.utime(folder / f"{key}.plan", (age, age))
        assert cache.load(keys[0], "plan") is not None
        assert sum(entry.nbytes for entry in cache.entries()) <= 1 << 20
    assert {entry.path.stem for entry in cache.entries()} == {keys[0], *keys[-4:]}
    cache.store(KEY, "plan", "m", np.zeros(2 << 20, np.uint8))
    assert len(cache.entries()) == 5


def test_listing_and_clearing_touch_only_our_own_files(folder):
    assert (cache.entries(), cache.clear()) == ([], 0)
    ranvier.load(DIGITS).compile(["reference"])
    (folder / "notes.plan").write_text("mine")
    entries = cache.entries()
    assert sorted((e.model, e.kind) for e in entries if e.kind != "digest") == [
        (DIGITS.name, "plan"),
        (DIGITS.name, "summary"),
    ]
    assert cache.clear() == sum(entry.nbytes for entry in entries)
    assert [path.name for path in folder.iterdir()] == ["notes.plan"]


@pytest.mark.parametrize("trouble", ["a file in the way", "turned off"])
def test_a_cache_that_cannot_be_written_only_costs_time(folder, monkeypatch, trouble):
    if trouble == "turned off":
        monkeypatch.setenv("RANVIER_CACHE_MB", "0")
    else:
        folder.touch()
    for _ in range(2):
        compiled = ranvier.load(DIGITS).compile(["reference"])
        assert (compiled.run(PICTURE)[0].shape, internals.plan(compiled).cached) == ((1, 10), False)


def test_the_key_has_the_content_the_options_and_the_processor(tmp_path, monkeypatch):
    def is_cached(devices=("reference",), **options):
        compiled = ranvier.load(path).compile(devices, **{"threads": 1} | options)
        return internals.plan(compiled).cached

    path = Path(shutil.copy(DIGITS, tmp_path))
    assert [is_cached(), is_cached()] == [False, True]
    assert not is_cached(threads=2)
    assert not is_cached(shapes={0: (2, 28, 28, 1)})
    assert not is_cached(["cpu"])
    with monkeypatch.context() as patch:
        patch.setattr(registry.find("reference"), "version", "another processor")
        assert not is_cached()
    data, before = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_cached()


def test_a_damaged_plan_is_rebuilt(folder):
    expected = ranvier.load(DIGITS).compile().run(PICTURE)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-500])
    for cached in (False, True):
        compiled = ranvier.load(DIGITS).compile()
        assert internals.plan(compiled).cached == cached
        np.testing.assert_array_equal(compiled.run(PICTURE), expected)


def test_resized_and_specialised_plans_are_cached_too():
    shift = ("SHIFT", lambda t: t[0] + int(t[0].builder.static(t[1].value)))
    source = Sketch(
        [("x", (1, 2)), ("by", (), np.int32)], [shift, ("RESHAPE", lambda t: t[2].reshape(1, 2))]
    )
    source.is_on_disk = True
    for warm in (False, True):
        source.lowerings = 0
        compiled = ranvier.Model(source).compile()
        for batch, by in [(1, 3), (4, 3), (1, 5)]:
            assert (compiled.run(np.zeros((batch, 2), np.float32), by)[0] == by).all()
        assert (source.lowerings == 0) == warm


def test_no_weight_of_a_model_given_as_bytes_reaches_the_disk(folder):
    onnx = needs.module("onnx", "onnx")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1,96] x) => (float[1,96] y)'
    model = onnx.parser.parse_model(text + "{ p = MatMul(x, w) y = Add(p, b) }")
    weights = np.random.default_rng(0).standard_normal((97, 96), np.float32)
    for name, array in (("w", weights[:96]), ("b", weights[96])):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    ranvier.load(model.SerializeToString()).compile().run(np.ones((1, 96), np.float32))
    written = b"".join(path.read_bytes() for path in folder.glob("*"))
    assert not [weight for weight in weights.flat if weight.tobytes() in written]


class PartialReference(MockDevice):
    """Its executables are the reference's own, so they can be cached."""

    def prepare(self, graph, options):
        return self.real.prepare(graph, options)


@pytest.mark.parametrize("same_graph", [True, False])
def test_a_cached_plan_falls_back_by_lowering_again(same_graph):
    source, x = Sketch([("x", (2,))], [SIN, COS]), floats(1, 2)
    source.is_on_disk = True
    model, devices = ranvier.Model(source), [PartialReference(["SIN"], transfer=0)]
    model.compile(devices)
    compiled = model.compile(devices)
    assert (internals.plan(compiled).cached, source.lowerings) == (True, 1)
    internals.plan(compiled).steps[0].executable.workspace = None
    if not same_graph:
        internals.plan(compiled).outline = "of another graph"
    execution = compiled.execution()
    execution.set_input(0, x)
    execution.compute()
    np.testing.assert_allclose(execution.output(0), np.cos(np.sin(x)), atol=1e-6)
    assert execution.fallbacks[-1].kind == ("partial" if same_graph else "full")
    assert internals.simplified(compiled).nodes[0].op == ops.Unary("sin")


def test_a_device_that_once_failed_to_judge_is_asked_again():
    source, device = Sketch([("x", (2,))], [SIN]), PartialReference()
    source.is_on_disk, device.assess = True, lambda node: 1 / 0
    assert ranvier.Model(source).compile([device]).placement[0].device == "cpu"
    del device.assess
    assert ranvier.Model(source).compile([device]).placement[0].device == "mock"


WRITER = """
import itertools, sys, numpy as np
from ranvier.native import cache
for n in itertools.count():
    cache.store(sys.argv[1], "plan", "m", np.full(1 << 20, n))
    if n == 0:
        print(flush=True)
"""


def test_entries_stay_whole_under_concurrent_writers_that_are_killed(folder):
    with python(WRITER, KEY) as one, python(WRITER, KEY) as other:
        try:
            one.stdout.readline(), other.stdout.readline()
            found = [cache.load(KEY, "plan") for _ in range(20)]
        finally:
            one.send_signal(signal.SIGKILL), other.send_signal(signal.SIGKILL)
    for array in [*found, cache.load(KEY, "plan")]:
        assert array.size == 1 << 20 and (array == array[0]).all()

    (folder / f"{KEY}.plan.{'0' * 16}.partial").touch()
    for path in folder.glob("*.partial"):
        os.utime(path, (0, 0))
    cache.store(cache.key("next"), "plan", "m", 1)
    assert sorted(entry.kind for entry in cache.entries()) == ["plan", "plan"]


START = """
import sys, numpy as np
with_numpy = {*sys.modules}
import ranvier
model = ranvier.load(sys.argv[1])
compiled = model.compile()
print(model.outputs, compiled.placement, compiled.run(np.ones((1, 28, 28, 1), np.int8))[0].tolist())
heavy = "llvmlite.binding", "ranvier.formats", "ranvier.graph.ir", "logging", "importlib.metadata"
heavy += ("dataclasses", "pathlib") if sys.platform == "linux" else ("dataclasses",)
print(*(name for name in heavy if name in sys.modules.keys() - with_numpy))
"""


def test_a_warm_start_neither_parses_nor_imports_llvm_until_the_code_changes(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "packages" / "ranvier")

    def start():
        return finished(python(START, DIGITS, PYTHONPATH=str(copy.parent))).splitlines()

    cold, warm = start(), start()
    assert "llvmlite.binding" in cold[1]
    assert warm == [cold[0], ""]
    with open(copy / "ops" / "linear.py", "a") as file:
        file.write("\n")
    assert start() == cold


def test_a_stored_type_is_numpys_own_object_again():
    dtypes = [np.dtype(name) for name in ("bool", "int8", "uint8", "int64", "float16", "float32")]
    cache.store(KEY, "plan", "model", dtypes)
    assert all(a is b for a, b in zip(cache.load(KEY, "plan"), dtypes, strict=True))

import ctypes
import itertools
import mmap
import random
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest

import ranvier
from ranvier.graph.types import f32
from ranvier.native.arrays import address
from ranvier.runtime import memory
from tests.support.mock_device import KeepingDevice, MockDevice
from tests.support.sketches import DOUBLE, SIN, doubler, floats, sketch

X = floats(1, 2, 3, 4)


class Foreign:
    """Another library's tensor, known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture(scope="module")
def double():
    return doubler().compile()


@pytest.fixture(params=["bytearray", "ctypes", "array", "file", "shared", "dlpack"])
def pool(request, tmp_path):
    """256 bytes of some kind, and a view of them as floats."""
    if request.param == "file":
        (tmp_path / "pool").write_bytes(bytes(256))
        with open(tmp_path / "pool", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            yield mapped, lambda: np.frombuffer(mapped, f32)
    elif request.param == "shared":
        shared = SharedMemory(create=True, size=256)
        yield shared, lambda: np.frombuffer(shared.buf, f32)
        shared.unlink()
        shared.close()
    else:
        raw = bytearray(256)
        array = np.frombuffer(raw, f32)
        pools = {"bytearray": raw, "array": array, "dlpack": Foreign(array)}
        yield pools.get(request.param, (ctypes.c_char * 256).from_buffer(raw)), lambda: array


def test_regions_of_any_pool_bind_without_a_copy_and_are_let_go(pool):
    pool, view = pool
    mock, seen = MockDevice(), []
    mock.fault = lambda call: seen.extend(map(address, call.inputs + call.outputs)) or call.work()
    with doubler().compile([mock]).execution() as execution:
        execution.set_input(0, pool, offset=64, length=16)
        execution.set_output(0, pool, offset=80)
        view()[16:20] = X
        execution.compute()
    np.testing.assert_array_equal(view()[20:25], [2, 4, 6, 8, 0])
    assert [found - address(view()) for found in seen] == [64, 80]


def test_regions_need_not_be_aligned(double):
    pool, execution = bytearray(b"\1" + X.tobytes() + bytes(18)), double.execution()
    execution.set_input(0, pool, offset=1)
    execution.set_output(0, pool, offset=19)
    for _ in range(2):
        execution.compute()
    assert pool[19:] == (2 * X).tobytes() == execution.output(0).tobytes()


def test_a_region_gives_a_dynamic_input_its_shape():
    execution = doubler(("n", 2)).compile().execution()
    with pytest.raises(ranvier.InputError, match="needs a shape"):
        execution.set_input(0, X.tobytes())
    execution.set_input(0, X.tobytes(), shape=(1, 2), offset=8)
    execution.compute()
    np.testing.assert_array_equal(execution.output(0), [[6, 8]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.repeat(X, 2)[::2],
        lambda: X[::-1].copy()[::-1],
        lambda: np.frombuffer(X.tobytes(), f32),
        lambda: X.astype(">f4"),
        lambda: np.ma.array(X),
        lambda: Foreign(np.repeat(X, 3)[::3]),
        X.tobytes,
        X.tolist,
    ],
)
def test_inputs_in_any_form_give_the_same_result(double, make):
    execution = double.execution()
    execution.set_input(0, make())
    execution.compute()
    for found in (execution.output(0), double.run(make())[0], double.run(make())[0]):
        np.testing.assert_array_equal(found, 2 * X)


def test_a_strided_input_is_read_again_at_each_run(double):
    wide, execution = np.zeros(8, f32), double.execution()
    execution.set_input(0, wide[::2])
    for n in range(3):
        wide[2] = n
        execution.compute()
        assert execution.output(0)[1] == 2 * n


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ({"offset": -1}, "do not lie inside"),
        ({"offset": 33}, "do not lie inside"),
        ({"offset": 20, "length": 16}, "do not lie inside"),
        ({"length": -4}, "do not lie inside"),
        ({"offset": 1.5}, "must be integers"),
    ],
)
def test_offsets_and_lengths_are_checked(double, region, message):
    execution = double.execution()
    for bind in (execution.set_input, execution.set_output):
        with pytest.raises(ranvier.InputError, match=message):
            bind(0, bytearray(32), **region)


@pytest.mark.parametrize(
    "region", [{}, {"offset": 20}, {"length": 12}, {"shape": (9,)}, {"shape": (-1,)}]
)
def test_an_input_region_must_fit_its_tensor(double, region):
    with pytest.raises(ranvier.InputError, match="input 'x'"):
        double.execution().set_input(0, bytes(32), **region)


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (bytes(16), "read-only"),
        (np.frombuffer(bytes(16), f32), "read-only"),
        (Foreign(np.frombuffer(bytes(16), f32)), "can be written"),
        (np.zeros(8, f32)[::2], "contiguous"),
        (memoryview(bytearray(32))[::2], "contiguous"),
        (np.zeros(4, np.int32), "must be float32"),
        ([0.0] * 4, "cannot be used as memory"),
    ],
)
def test_an_output_must_be_memory_that_can_be_written(double, buffer, message):
    with pytest.raises(ranvier.InputError, match=message):
        double.execution().set_output(0, buffer)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [((0, 12, 32), "'y0' overlaps input 'x'"), ((0, 16, 28), "'y0' overlaps output 'y1'")],
)
def test_outputs_may_not_overlap_anything(offsets, message):
    execution = sketch([("x", (4,))], [DOUBLE, SIN], outputs=[1, 2]).compile().execution()
    pool = bytearray(64)
    execution.set_input(0, pool, offset=offsets[0], length=16)
    execution.set_output(0, pool, offset=offsets[1])
    execution.set_output(1, pool, offset=offsets[2])
    with pytest.raises(ranvier.InputError, match=message):
        execution.compute()


def test_overlap_is_found_wherever_there_is_any():
    pool, rng = np.zeros(40, np.uint8), random.Random(0)
    for _ in range(500):
        starts = [rng.randrange(40) for _ in range(5)]
        arrays = [pool[start : start + rng.randrange(9)] for start in starts]
        pairs = itertools.combinations(range(5), 2)
        clashes = [(a, b) for a, b in pairs if a < 2 and np.shares_memory(arrays[a], arrays[b])]
        found = list(memory.overlaps(arrays[:2], arrays[2:]))
        assert set(found) <= set(clashes)
        assert {0, 1} & set().union(*found) == {0, 1} & set().union(*clashes)


@pytest.mark.parametrize("fails", [False, True])
def test_a_device_keeps_a_tensor_between_executions(fails):
    device, seen = KeepingDevice(), []
    device.fault = lambda call: (
        seen.extend(map(device.holds, call.inputs + call.outputs)) or call.work() or fails
    )
    compiled = doubler().compile([device])
    first, second, link = compiled.execution(), compiled.execution(), compiled.allocate(output=0)
    first.set_input(0, X)
    first.set_output(0, link)
    second.set_input(0, link)
    first.compute()
    second.compute()
    np.testing.assert_array_equal(second.output(0), 4 * X)
    assert seen == [False, True, True, False]


def test_the_host_allocates_where_no_device_can(double):
    device = KeepingDevice()
    device.allocate = lambda nbytes: 1 / 0
    for compiled in (double, doubler().compile([device])):
        array = compiled.allocate(input="x")
        assert (array.tolist(), address(array) % 64) == ([0] * 4, 0)
    with pytest.raises(ranvier.InputError, match="not known"):
        doubler(("n",)).compile().allocate(input=0)


SHORT_OF_MEMORY = """
import resource
import numpy as np, ranvier
from tests.support.sketches import doubler, sketch

def limit_memory():
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 29), resource.RLIM_INFINITY))

def spread(t):
    wide = t[0].broadcast_to(2, *vast.shape).apply(ranvier.ops.Accumulate("add", 1))
    return wide.reduce("max", [1])

vast, x = np.broadcast_to(np.float32(0), (1 << 28,)), np.ones(1, np.float32)
doubler().compile(threads=1)
limit_memory()
model = sketch([("x", (1,))], [("ADD", lambda t: t[0] + t[1])], state=[("s", vast)], carried=[2])
for device in ("cpu", "reference"):
    compiled = model.compile([device], threads=1)
    execution = compiled.execution()
    execution.set_input(0, x)
    execution.share_state(compiled.execution())
    execution.reset_state()
    assert list(execution.state) == ["s"] and "s" in execution.state
    for attempt in [
        execution.compute,
        lambda: execution.start().result(),
        lambda: compiled.run(x),
        lambda: compiled.allocate(output=0),
        lambda: execution.state["s"],
        lambda: execution.set_input(0, range(1 << 30)),
        lambda: ranvier.load(memoryview(vast)),
        lambda: sketch([("x", (1,))], [("SPREAD", spread)]).compile([device], threads=1).run(x),
    ]:
        try:
            attempt()
        except ranvier.Error as error:
            print(error.code.name)
"""


def test_state_costs_nothing_until_it_is_used_and_a_lack_of_memory_is_an_error():
    command, root = [sys.executable, "-c", SHORT_OF_MEMORY], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.stdout.split() == ["OUT_OF_MEMORY"] * 16, done.stderr

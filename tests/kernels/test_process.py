"""What generated code and its compiler take from the process: memory, threads and time."""

import ctypes
import gc
import os
import resource
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from ranvier import ops
from ranvier.backends.llvm import crew, objects
from ranvier.backends.llvm.codegen.compiler import compile_object
from ranvier.backends.llvm.codegen.machine import Machine
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.families.loop import Runs
from ranvier.devices.protocol import Control
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.errors import DeadlineError, LimitError, ResultCode
from ranvier.graph.forks import unforked
from ranvier.graph.types import TensorType, f32, i16, i32, u8
from ranvier.native.host import architecture, host_targets
from ranvier.ops.tensor import Tensor
from ranvier.testing.graphs import assert_same, run
from tests.support.native import Native

MEBIBYTE = 1 << 20
WIDTH = 256


def graph_of(compute, dtype, *shape):
    builder = Builder()
    return builder.finish([compute(Tensor(builder, builder.input(TensorType(dtype, shape)))).value])


class Hungry:
    """A step with a tiny input and output, which works in as much memory as it is told to."""

    def __init__(self):
        def compute(x):
            rows = x.broadcast_to(dims.symbol("rows"), WIDTH)
            return rows.apply(ops.Accumulate("add", 0)).reduce("max", [0])

        self.executable = Native(graph_of(compute, f32, WIDTH)).executable

    def call(self, nbytes):
        rows, result = nbytes // (2 * 4 * WIDTH), np.empty((1, WIDTH), f32)
        workspace = self.executable.workspace(Control())
        return workspace.bind([np.ones(WIDTH, f32)], [result], {"rows": rows})


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def in_new_process(check):
    """The heap and the pool belong to the process, and remember what other tests did."""
    script = f"from {__name__} import *; {check.__name__}()"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def memory_follows_the_work():
    step = Hungry()
    small, before = step.call(MEBIBYTE), resident()
    huge = step.call(160 * MEBIBYTE)
    assert huge.launch() == 0
    assert resident() - before < 8 * MEBIBYTE
    calls = [step.call(24 * MEBIBYTE) for _ in range(8)]
    for call in calls:
        thread = threading.Thread(target=call.launch)
        thread.start()
        thread.join()
        assert (call.results()[0] == 12 * 1024).all()
    assert 16 * MEBIBYTE < resident() - before < 40 * MEBIBYTE

    def faults_in_a_round():
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        assert not any(call.launch() for call in [calls[0], *[small] * 40])
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults

    faults_in_a_round()
    assert resident() - before < 8 * MEBIBYTE
    faults_in_a_round()
    assert faults_in_a_round() < 8
    step = small = huge = calls = call = thread = None
    gc.collect()
    assert resident() - before < 8 * MEBIBYTE

    call = Hungry().call(3 << 30)
    with open("/proc/self/statm") as file:
        mapped = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)
    error = call.failure(call.launch())
    assert isinstance(error, LimitError)
    assert error.code == ResultCode.OUT_OF_MEMORY
    assert f"{3 << 29:,} bytes" in error.cause


def workers_are_good_guests():
    def threads():
        return len(os.listdir("/proc/self/task"))

    before, interval = threads(), sys.getswitchinterval()
    native = Native(graph_of(lambda x: x * 0.75, f32, 1 << 20), threads=2)
    assert (threads(), sys.getswitchinterval()) == (before, interval)
    x = np.random.default_rng(0).random(1 << 20, f32)
    nearest = native(x)[0]
    assert threads() == before + 1
    if (child := os.fork()) == 0:
        counts = threads(), (native(x)[0] == nearest).all(), threads()
        os._exit(counts != (1, True, 2))
    assert os.waitpid(child, 0)[1] == 0
    towards_zero = {"x86_64": 0xC00, "aarch64": 0xC00000}[architecture()]
    ctypes.CDLL("libm.so.6").fesetround(towards_zero)
    assert (x * f32.type(0.75) != nearest).any()
    assert all((native(x)[0] == x * f32.type(0.75)).all() for _ in range(10))


@pytest.mark.parametrize("check", [memory_follows_the_work, workers_are_good_guests])
def test_in_a_process_of_its_own(check):
    in_new_process(check)


def test_threads_that_borrow_at_once_get_different_memory():
    step, wrong = Hungry(), []

    def work(number):
        for size in range(40):
            rows = 100 + 37 * size + number
            call = step.call(rows * 2 * 4 * WIDTH)
            wrong.append(call.launch() or (call.results()[0] != rows).any())

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 160


def test_a_large_output_of_unknown_size_outlives_its_memory():
    native = Native(
        graph_of(lambda n: n.broadcast_to(*n.builder.read_sizes(n.value, low=0)), i32, 1)
    )
    count = np.array([100_000], i32)
    call = native.workspace.bind([count], [None], {})
    assert call.launch() == 0
    first, again = call.results()[0], call.results()[0]
    count[0] = 100_001
    assert call.launch() == 0
    assert [set(x) for x in (first, again, *call.results())] == [{100_000}, {100_000}, {100_001}]


def test_a_step_stops_at_its_deadline():
    def compute(x):
        inner = x.builder.child()
        body = inner.finish([(Tensor(inner, inner.input(x.type)) + 1).value])
        return x.apply(ops.Scan(body, dims.symbol("steps"), carried=1, sliced=0))

    native, x = Native(graph_of(compute, f32, 4096)), np.zeros(4096, f32)
    native.control.deadline_ns = time.perf_counter_ns() + 10**12
    assert (native(x, sizes={"steps": 1000})[0] == 1000).all()
    native.control.deadline_ns = time.perf_counter_ns() + 10**7
    for steps in (1 << 30, 1):
        with pytest.raises(DeadlineError):
            native(x, sizes={"steps": steps})


def test_a_fork_waits_for_the_compiler():
    entered, finished = threading.Event(), []

    def compile():
        with unforked:
            entered.set()
            time.sleep(0.05)
            finished.append(True)

    threading.Thread(target=compile).start()
    entered.wait()
    if (child := os.fork()) == 0:
        os._exit(not (finished and unforked.acquire(blocking=False)))
    assert os.waitpid(child, 0)[1] == 0


def test_a_retrained_model_finds_its_kernels_on_disk(monkeypatch):
    def trained(seed):
        rng = np.random.default_rng(seed)
        weights, bias, gain = (rng.normal(size=s).astype(f32) for s in [(19, 23), (23,), (1,)])
        return graph_of(lambda x: (x.apply(ops.MatMul(), weights) + bias) * gain, f32, 5, 19)

    monkeypatch.setattr(objects, "_objects", {})
    first = Native(trained(0))
    objects._objects.clear()
    monkeypatch.delattr(crew.Crew, "submit")
    second, x = Native(trained(1)), np.ones((5, 19), f32)
    assert first.executable.image.code == second.executable.image.code
    assert_same(second(x), run(second.graph, [x]))


@pytest.mark.parametrize("fate", ["survives", "dies", "loses its folder"])
def test_a_helper_compiles_the_same_code_and_is_not_needed(fate, monkeypatch):
    target = target_named(host_targets()[0], architecture())
    modules = [Runs(dtype, fills=True).generate(target) for dtype in (u8, i16, i32)]
    expected = [compile_object(target, [module]) for module in modules]
    with crew.Crew() as helpers:
        helpers.hire()
        processes = [*helpers._helpers]
        if fate == "survives":
            monkeypatch.setattr(crew, "_compile_here", None)
        elif fate == "dies":
            processes[0].kill()
        else:
            shutil.rmtree(helpers._folder)
        pending = [helpers.submit(Machine.of(target), module) for module in modules]
        assert [wait() for wait in pending] == expected
    assert all(process.returncode is not None for process in processes)
    assert not helpers._folder.exists()


def test_a_helper_tidies_up_after_a_parent_that_died():
    with crew.Crew() as helpers:
        helpers.hire()
        process = helpers._helpers.pop()
        process.stdin.close()
        assert process.wait(60) == 0
        assert not helpers._folder.exists()

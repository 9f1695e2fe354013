"""A DSP that is killed, hangs or talks nonsense costs one run's speed, and leaves nothing."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ranvier
from ranvier.devices.hexagon import HexagonDevice, emulator, executable
from ranvier.devices.hexagon.dsp import dsp_behind
from ranvier.devices.hexagon.emulator import Emulator, Launcher
from ranvier.devices.hexagon.server import server_program

DIGITS = Path(ranvier.__file__).parent / "sample" / "digits.tflite"
IMAGE = np.random.default_rng(0).integers(-128, 128, (1, 28, 28, 1), np.int8)
DSP = dsp_behind(Launcher(server_program()))


@pytest.fixture(scope="module")
def expected():
    return ranvier.load(DIGITS).compile(["reference"]).run(IMAGE)[0]


@pytest.fixture
def compute(expected):
    """Runs the model, checks the result, and gives the causes of any fallbacks."""

    def compute(execution):
        execution.set_input(0, IMAGE)
        execution.compute()
        np.testing.assert_array_equal(execution.output(0), expected)
        return [fallback.error.cause for fallback in execution.fallbacks]

    DSP.shut_down()
    yield compute
    DSP.shut_down()
    gc.collect()
    assert not shared_files()


def execution_on(device="hexagon", **options):
    return ranvier.load(DIGITS).compile([device], **options).execution()


def shared_files():
    """What this process still has mapped or open of the DSP's."""
    names = Path("/proc/self/maps").read_text().splitlines()
    names += [str(path.resolve()) for path in Path("/proc/self/fd").iterdir()]
    return [name for name in names if "ranvier-hexagon" in name]


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def put_on_path(monkeypatch, folder, script):
    fake = folder / "qemu-hexagon"
    fake.write_text(f"#!/bin/sh\n{script}\n")
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_one_process_serves_every_run_and_constants_go_once(compute):
    compiled = ranvier.load(DIGITS).compile(["hexagon"])
    first, second = compiled.execution(), compiled.execution()
    assert compute(first) == []
    process = DSP.session.transport.process
    assert compute(first) == compute(second) == []
    assert DSP.session.transport.process is process
    assert (DSP.log().count("MAP_CODE"), DSP.log().count("EXECUTE")) == (1, 3)
    assert first.timing.hardware is None


@pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGKILL, "ended"), (signal.SIGSTOP, "no progress")]
)
def test_a_dead_or_hung_dsp_falls_back_and_restarts(compute, monkeypatch, fault, cause):
    execution = execution_on()
    compute(execution)
    process = DSP.session.transport.process
    process.send_signal(fault)
    with monkeypatch.context() as patch:
        patch.setattr(executable, "PATIENCE_SECONDS", 0.05)
        (found,) = compute(execution)
    assert cause in found and not is_running(process.pid)
    assert compute(execution) == []
    assert DSP.session.transport.process.pid != process.pid


@pytest.mark.parametrize(
    ("script", "cause"),
    [("exec yes", "nonsense"), ("exit 3", "status 3"), ("sleep 60", "did not answer")],
)
def test_a_dsp_that_starts_badly_falls_back_and_restarts(
    compute, monkeypatch, tmp_path, script, cause
):
    execution = execution_on()
    with monkeypatch.context() as patch:
        put_on_path(patch, tmp_path, script)
        patch.setattr(emulator, "PATIENCE_SECONDS", 0.5)
        (found,) = compute(execution)
    assert cause in found
    assert compute(execution) == []


@pytest.mark.parametrize(("status", "cause"), [(0, "without running"), (77, "unknown status")])
def test_a_false_report_falls_back(compute, monkeypatch, status, cause):
    execution = execution_on()
    with monkeypatch.context() as patch:
        patch.setattr(Emulator, "execute", lambda *_: status)
        (found,) = compute(execution)
    assert cause in found
    assert compute(execution) == []


def test_without_fallback_a_failure_is_an_error(compute):
    execution = execution_on(fallback=False)
    compute(execution)
    DSP.session.transport.process.kill()
    with pytest.raises(ranvier.DeviceError, match="ended") as caught:
        compute(execution)
    assert caught.value.code == ranvier.ResultCode.DEAD_OBJECT
    del caught
    assert compute(execution) == []


def test_a_deadline_ends_a_run_that_hangs(compute):
    execution = execution_on()
    compute(execution)
    DSP.session.transport.process.send_signal(signal.SIGSTOP)
    with pytest.raises(ranvier.DeadlineError):
        execution.compute(timeout=0.05)
    assert compute(execution) == []


class WrongAtFirst(Emulator):
    starts = 0

    def __init__(self):
        super().__init__(server_program())

    def version(self):
        WrongAtFirst.starts += 1
        return super().version() + (WrongAtFirst.starts == 1)


def test_another_transport_is_restarted_once_on_a_wrong_version(compute):
    assert compute(execution_on(HexagonDevice(WrongAtFirst))) == []
    assert WrongAtFirst.starts == 2
    dsp_behind(WrongAtFirst).shut_down()


def test_the_pools_of_a_dropped_model_are_released(compute):
    compute(execution_on())
    gc.collect()
    compute(execution_on())
    assert DSP.log().count("UNMAP") == 3


def test_threads_share_the_dsp_and_it_outlives_them(compute):
    compiled = ranvier.load(DIGITS).compile(["hexagon"])
    with ThreadPoolExecutor(3) as threads:
        assert not any(threads.map(compute, [compiled.execution() for _ in range(6)]))
    assert compute(compiled.execution()) == []


HOST = """
import os, signal, sys
import numpy as np, ranvier
from ranvier.devices.hexagon.dsp import dsp_behind
from ranvier.model import internals

compiled = ranvier.load(sys.argv[1]).compile(["hexagon"], fallback=False)
image = np.zeros((1, 28, 28, 1), np.int8)
(first,) = compiled.run(image)
if (child := os.fork()) == 0:
    sys.exit(int((compiled.run(image)[0] != first).any()))
assert os.waitpid(child, 0)[1] == 0 and (compiled.run(image)[0] == first).all()
assert "llvmlite" not in sys.modules
dsp = dsp_behind(internals.plan(compiled).steps[0].executable.connect).session.transport.process
dsp.send_signal(signal.SIGSTOP)
print(dsp.pid, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_warm_host_needs_no_llvm_may_fork_and_leaves_no_dsp_when_killed():
    ranvier.load(DIGITS).compile(["hexagon"], fallback=False)
    host = subprocess.run([sys.executable, "-c", HOST, DIGITS], capture_output=True, text=True)
    assert host.returncode == -signal.SIGKILL, host.stderr
    deadline = time.monotonic() + 30
    while is_running(int(host.stdout)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_without_the_emulator_the_error_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt install qemu-user" in HexagonDevice().unavailable()

"""Linux as people deploy it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ranvier
from ranvier.native import cache, cpuid
from ranvier.native.host import architecture, features
from tests.support import needs
from tests.support.commands import DIGITS

on_x86 = pytest.mark.skipif(architecture() != "x86_64", reason="this asks an x86-64 processor")
RUN = """
import sys, numpy as np, ranvier
compiled = ranvier.load(sys.argv[1]).compile(["cpu"], threads=2, fallback=False)
print(compiled.run(np.ones((1, 28, 28, 1), np.int8))[0].tolist())
"""
DENY_WRITE_EXECUTE = """
import ctypes, os, sys
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):
    sys.exit(print("too old"))
"""
NO_FILES_IN_MEMORY = """
def refuse(name):
    raise PermissionError
os.memfd_create = refuse
"""


def printed(program, *before, **environment):
    command = *before, sys.executable, "-c", program, DIGITS
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


@pytest.fixture(scope="module")
def expected():
    picture = np.ones((1, 28, 28, 1), np.int8)
    return str(ranvier.load(DIGITS).compile(["reference"]).run(picture)[0].tolist())


@on_x86
def test_the_processor_and_the_kernel_agree_on_its_features():
    asked = {name for places in cpuid._FEATURES.values() for name in places} - {"osxsave"}
    assert features() & asked == set(Path("/proc/cpuinfo").read_text().split()) & asked


@on_x86
@pytest.mark.parametrize(("processor", "target"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_an_emulated_processor_gets_only_what_it_has(processor, target):
    emulator = needs.program("qemu-x86_64", "qemu-user"), "-cpu", processor
    program = "from ranvier.native.host import host_targets; print(host_targets()[0])"
    # The OpenBLAS in some of NumPy's wheels takes QEMU's Nehalem for a newer processor.
    assert printed(program, *emulator, OPENBLAS_CORETYPE="Nehalem") == target


@pytest.mark.parametrize("more", ["", NO_FILES_IN_MEMORY], ids=["in memory", "on disk"])
def test_code_runs_where_memory_cannot_become_executable(more, expected):
    found = printed(DENY_WRITE_EXECUTE + more + RUN)
    if found == "too old":
        pytest.skip("a process can deny itself this since Linux 6.3")
    assert found == expected


def test_a_home_that_cannot_be_written_only_costs_time(expected):
    assert printed(RUN, HOME=os.devnull, RANVIER_CACHE="", XDG_CACHE_HOME="") == expected


def test_no_file_of_the_cache_is_mapped_as_code_so_it_may_be_noexec():
    lines = printed(RUN + "print(open('/proc/self/maps').read())").splitlines()[1:]
    runnable = [line for line in lines if "x" in line.split()[1]]
    assert runnable and not [line for line in runnable if str(cache.directory()) in line]


def test_a_relative_cache_home_is_ignored(monkeypatch):
    monkeypatch.delenv("RANVIER_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert Path(cache.directory()) == Path.home() / ".cache" / "ranvier"


def test_the_first_use_check_leaves_no_thread(tmp_path):
    program = """
import os, time
from ranvier.devices import registry
import numpy
def threads():
    return len(os.listdir("/proc/self/task"))
before, _ = threads(), registry.find("cpu")
for _ in range(2000):
    time.sleep(0.01 * (threads() > before))
print(threads() - before)
"""
    assert printed(program, RANVIER_CACHE=str(tmp_path)) == "0"

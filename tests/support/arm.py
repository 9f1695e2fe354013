"""Debian's arm64 Python under QEMU, and a way to have it run what was compiled here."""

import os
import pickle
import subprocess
from pathlib import Path
from unittest import mock

from ranvier.devices.cpu import compile as compiler
from ranvier.devices.protocol import Options
from tests.support import needs

ROOT = Path(__file__).resolve().parents[2]
SYSTEM = ROOT / "build" / "arm-python"
# QEMU has `i8mm` only in the processor that has everything.
TARGETS = {"cortex-a53": "neon", "cortex-a76": "neon-dot", "max": "neon-i8mm"}


def arm_python(processor, *arguments, given=b"", page_bytes=4096):
    """What Python prints for these arguments."""
    emulator = needs.program("qemu-aarch64", "qemu-user")
    if not (SYSTEM / "made-for").exists():
        needs.missing("needs an Arm Python: run scripts/arm_python.sh")
    environment = {
        "PYTHONHOME": SYSTEM / "usr",
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", ROOT, SYSTEM / "wheels"))),
        "RANVIER_CACHE": os.environ["RANVIER_CACHE"],
        "OPENBLAS_NUM_THREADS": "1",
    }
    machine = emulator, "-cpu", processor, "-p", str(page_bytes), "-L", SYSTEM
    command = *machine, SYSTEM / "usr/bin/python3.11", *arguments
    done = subprocess.run(command, input=given, env=environment, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def compile_for(processor, graph, threads=1):
    """Compiling here is many times faster than under the emulator, and gives the same code."""
    with mock.patch.object(compiler, "architecture", return_value="aarch64"):
        return compiler.compile_graph(TARGETS[processor], graph, Options(threads, False))


def run_on(processor, jobs, page_bytes=4096):
    """The outputs of each (executable, inputs, sizes)."""
    printed = arm_python(
        processor, "-m", "tests.support.arm_jobs", given=pickle.dumps(jobs), page_bytes=page_bytes
    )
    return pickle.loads(printed)

"""What this machine is, and the most that it can do."""

from __future__ import annotations

import platform
import re
import resource
import sys
from pathlib import Path
from typing import NamedTuple


class Roofline(NamedTuple):
    """The measured limits of one core, each per second."""

    float_macs: float
    int8_macs: float
    memory_bytes: float


def roofline() -> Roofline:
    from ranvier.devices.cpu.roofline import measure

    return Roofline(*measure())


def processor() -> str:
    name = _field("/proc/cpuinfo", "model name") or platform.processor()
    return f"{name} ({platform.machine()})".strip()


def peak_resident_bytes() -> int:
    # On Linux, getrusage also counts the process that this one was forked from.
    if peak := _field("/proc/self/status", "VmHWM"):
        return 1024 * int(peak.split()[0])
    peak_size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak_size if sys.platform == "darwin" else 1024 * peak_size


def _field(file: str, name: str) -> str | None:
    path = Path(file)
    found = re.search(rf"^{name}\s*:\s*(.*)", path.read_text(), re.M) if path.exists() else None
    return found[1] if found else None

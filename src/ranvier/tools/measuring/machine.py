"""What this machine is, and the most that it can do."""

from __future__ import annotations

from typing import NamedTuple

from ranvier.native.systems import system


class Roofline(NamedTuple):
    """The measured limits of one core, each per second."""

    float_macs: float
    int8_macs: float
    memory_bytes: float


def roofline() -> Roofline:
    from ranvier.devices.cpu.roofline import measure

    return Roofline(*measure())


def processor() -> str:
    return f"{system.processor_name()} ({system.architecture})".strip()

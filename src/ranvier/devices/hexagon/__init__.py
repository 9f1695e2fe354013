"""The Hexagon DSP: HVX code from the CPU's kernel families, run under an emulator.

Only `assess` and `prepare` import the compiler.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ranvier.devices.protocol import Executable, Options, Refusal
from ranvier.native.systems import system

if TYPE_CHECKING:
    from ranvier.devices.hexagon.dsp import Connect
    from ranvier.graph.ir import Graph, Node
    from ranvier.graph.op import Op

# Time relative to the CPU's, as Android's driver declared it. Neither was measured here.
_QUANTIZED_TIME, _FLOAT_TIME = 0.7, 30.0
_CALL_SECONDS, _BYTES_PER_SECOND = 20e-6, 4e9


class HexagonDevice:
    """`connect` starts a DSP and gives its `Transport`. By default that is the emulator."""

    name = "hexagon"

    def __init__(self, connect: Connect | None = None) -> None:
        self._connect = connect

    @property
    def version(self) -> str:
        where = f"through {self._connect!r}" if self._connect else "emulated by QEMU"
        return f"V66 with 128-byte HVX, {where}"

    def unavailable(self) -> str | None:
        if self._connect:
            return None
        if not system.runs_linux_programs:
            return "the emulator, qemu-hexagon, runs only on Linux"
        from ranvier.devices.hexagon.emulator import find_emulator

        if find_emulator() is None:
            return "qemu-hexagon is not on the PATH: install qemu-user (apt install qemu-user)"
        return None

    def assess(self, node: Node[Op]) -> Refusal | float:
        from ranvier.devices.cpu import CpuDevice
        from ranvier.devices.hexagon import support

        verdict = support.refusal(node) or CpuDevice().assess(node)
        if isinstance(verdict, Refusal):
            return verdict
        return verdict * (_FLOAT_TIME if support.is_scalar(node) else _QUANTIZED_TIME)

    def transfer_seconds(self, nbytes: int) -> float:
        return _CALL_SECONDS + nbytes / _BYTES_PER_SECOND

    def prepare(self, graph: Graph, options: Options) -> Executable:
        from ranvier.devices.hexagon.emulator import Launcher
        from ranvier.devices.hexagon.executable import HexagonExecutable
        from ranvier.devices.hexagon.server import server_program

        connect = self._connect or Launcher(server_program())
        return HexagonExecutable(graph, connect, options.profile)

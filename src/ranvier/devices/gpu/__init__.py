"""The GPU device: generated shaders, run through WebGPU.

Nothing imports `wgpu` or opens an adapter until the device is asked for by name.
"""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ranvier.devices.protocol import Executable, Options, Refusal, Resident
from ranvier.graph.errors import DeviceError
from ranvier.graph.forks import unforked

if TYPE_CHECKING:
    from ranvier.devices.gpu.adapter import Adapter
    from ranvier.devices.gpu.speed import Speed
    from ranvier.graph.ir import Graph, Node
    from ranvier.graph.op import Op
    from ranvier.graph.types import DType


class GpuDevice:
    name = "gpu"
    is_gpu = defers_weights = True

    def __init__(self, adapter: Adapter | None = None) -> None:
        self._adapter = adapter
        self._speed: Speed | None = None

    @property
    def adapter(self) -> Adapter:
        with unforked:
            from ranvier.devices.gpu.adapter import Adapter

            self._adapter = self._adapter or Adapter()
            return self._adapter

    @property
    def version(self) -> str:
        return self.adapter.description

    @property
    def is_software(self) -> bool:
        """Whether the adapter is only a program on the CPU, which nobody should get unasked."""
        return self.adapter.is_software

    @property
    def speed(self) -> Speed:
        with unforked:
            from ranvier.devices.gpu.speed import measure

        self._speed = self._speed or measure(self.adapter)
        return self._speed

    def unavailable(self) -> str | None:
        if find_spec("wgpu") is None:
            return "it needs the package wgpu: pip install 'ranvier[gpu]'"
        try:
            self.adapter.expect_usable()
        except DeviceError as error:
            return error.cause
        return None

    def assess(self, node: Node[Op]) -> Refusal | float:
        with unforked:
            from ranvier.backends.wgsl.support import find_gap
            from ranvier.ops.passes import estimate

        if gap := find_gap(node, self.adapter.binding_bytes):
            return Refusal(*gap)
        # A plan that was made round an exception is not cached, as one round a refusal would be.
        self.adapter.expect_usable()
        return estimate(node, self.speed.seconds)

    def transfer_seconds(self, nbytes: int) -> float:
        try:
            return self.speed.transfer_seconds(nbytes)
        except DeviceError:
            # It refuses every node, so nothing is transferred.
            return 0.0

    def prepare(self, graph: Graph, options: Options) -> Executable:
        with unforked:
            from ranvier.devices.gpu.executable import GpuExecutable

        return GpuExecutable(self.adapter, graph, options.profile)

    def keep(self, shape: tuple[int, ...], dtype: DType) -> Resident:
        with unforked:
            from ranvier.devices.gpu.buffers import Kept

        return Kept(self.adapter, shape, dtype)

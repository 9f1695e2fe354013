"""What the compiler makes for the DSP, as data that needs no compiler to load."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ranvier.devices.hexagon.nodes import DspNode
from ranvier.devices.hexagon.transport import Pool, Transport
from ranvier.graph.lazy import cached_property
from ranvier.graph.types import Array

if TYPE_CHECKING:
    from ranvier.native.image import Failure


@dataclass(frozen=True, eq=False)
class Image:
    """A graph compiled for one set of shapes."""

    code: bytes
    entry_offset: int
    constants: Array
    arena_bytes: int
    nodes: tuple[DspNode, ...]
    failures: tuple[Failure, ...]

    @cached_property
    def kernels(self) -> list[DspNode]:
        return [node for node in self.nodes if node.is_kernel]

    def send(self, transport: Transport) -> list[Pool]:
        constants = transport.allocate(self.constants.nbytes)
        constants.memory[:] = self.constants
        return [transport.load(self.code), constants]

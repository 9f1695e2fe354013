"""The CPU device: machine code generated for this model on this processor.

Only `assess` and `prepare` import the compiler, so a cached model starts without LLVM.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ranvier.devices.cpu import check
from ranvier.devices.protocol import Executable, Options, Refusal
from ranvier.graph.forks import unforked
from ranvier.native.host import architecture, host_targets, targets_within
from ranvier.native.processor import processor_for
from ranvier.native.systems import system

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph, Node
    from ranvier.graph.op import Op

_PRODUCTS_PER_SECOND = 40e9
_BYTES_PER_SECOND = 40e9


def _seconds(node: Node[Op]) -> float:
    from ranvier.graph.dims import typical

    written = sum(typical(value.type.nbytes) for value in node.outputs)
    products = typical(node.multiply_accumulates)
    return products / _PRODUCTS_PER_SECOND + written / _BYTES_PER_SECOND


class CpuDevice:
    """`target` names an instruction set other than the best that this processor has.

    So does RANVIER_TARGET, for a device that is given none.
    """

    name = "cpu"
    is_host = defers_weights = True

    def __init__(self, target: str | None = None) -> None:
        self._chosen = target or os.environ.get("RANVIER_TARGET", "").strip().lower()
        self.target = self._chosen or host_targets()[0]

    @property
    def version(self) -> str:
        return f"{architecture()} {self.target} ({processor_for(self.target)})"

    @property
    def runs(self) -> list[str]:
        """The versions of code compiled ahead that it can run, the best first."""
        return [f"{architecture()} {target}" for target in self._targets()]

    def _targets(self) -> list[str]:
        if self.target not in host_targets():
            return [self.target]
        return targets_within(self.target) if self._chosen else list(host_targets())

    def unavailable(self) -> str | None:
        if architecture() not in system.convention.architectures:
            return f"there is no code generator for {system.name} on {architecture()} processors"
        if self.target not in host_targets():
            known = ", ".join(host_targets())
            return f"this processor does not have {self.target}: RANVIER_TARGET may be {known}"
        return check.failure(self._targets())

    def assess(self, node: Node[Op]) -> Refusal | float:
        with unforked:
            from ranvier.backends.llvm.support import find_gap
            from ranvier.ops.passes import estimate

        if gap := find_gap(node):
            return Refusal(*gap)
        return estimate(node, _seconds)

    def transfer_seconds(self, nbytes: int) -> float:
        return 0.0

    def prepare(self, graph: Graph, options: Options) -> Executable:
        with unforked:
            from ranvier.devices.cpu.compile import compile_graph

        return compile_graph(self.target, graph, options)

"""The CPU device: machine code generated for this model on this processor.

Only `assess` and `prepare` import the compiler, so a cached model starts without LLVM.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ranvier.devices.protocol import Executable, Options, Refusal
from ranvier.graph.forks import unforked
from ranvier.native.host import architecture, host_targets
from ranvier.native.processor import processor_for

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
    """`target` names an instruction set other than the best that this processor has."""

    name = "cpu"
    is_host = defers_weights = True

    def __init__(self, target: str | None = None) -> None:
        self.target = target or host_targets()[0]

    @property
    def version(self) -> str:
        return f"{architecture()} {self.target} ({processor_for(self.target)})"

    @property
    def runs(self) -> list[str]:
        """The versions of code compiled ahead that it can run, the best first."""
        targets = host_targets()
        usable = targets[targets.index(self.target) :] if self.target in targets else [self.target]
        return [f"{architecture()} {target}" for target in usable]

    def unavailable(self) -> str | None:
        if architecture() not in ("x86_64", "aarch64"):
            return f"there is no code generator for {architecture()} processors"
        if self.target not in host_targets():
            return f"this processor does not have {self.target}"
        return None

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

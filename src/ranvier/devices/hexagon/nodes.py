"""The graph as the DSP receives it: numbered nodes over four-dimensional tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ranvier.graph.dims import Shape, product
from ranvier.graph.errors import printable
from ranvier.graph.origin import Origin
from ranvier.graph.types import TensorType

RANK = 4


class Source(NamedTuple):
    """An output of an earlier node."""

    node: int
    output: int = 0

    def __str__(self) -> str:
        return f"{self.node}.{self.output}"


class DspNode(NamedTuple):
    """An input, a constant, an output, or one launch of a kernel."""

    kind: str
    inputs: tuple[Source, ...]
    outputs: tuple[TensorType, ...]
    origins: tuple[Origin, ...] = ()
    multiply_accumulates: int = 0
    bytes_moved: int = 0

    @property
    def is_kernel(self) -> bool:
        return self.kind not in ("input", "constant", "output")


def four_dimensional(shape: Shape) -> Shape:
    """Batches, height, width and depth. Only packed weights have more axes, which are merged."""
    padded = (1,) * (RANK - len(shape)) + shape
    return product(padded[: 1 - RANK]), *padded[1 - RANK :]


def listing(nodes: Sequence[DspNode]) -> str:
    """One line a node, numbered from 1. `3.0` is node 3's first output."""
    lines = []
    for number, node in enumerate(nodes, 1):
        line = f"{number:>4}  {node.kind}({', '.join(map(str, node.inputs))})"
        if node.outputs:
            line += f" -> {', '.join(map(str, node.outputs))}"
        operators = [f"{o.position} {o.operator}" for o in node.origins if o.position >= 0]
        lines.append(f"{line}  for {', '.join(operators)}" if operators else line)
    return printable("\n".join(lines))

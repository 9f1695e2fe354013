"""Models made from other models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ranvier.graph.source import Argument, Source, conventions_of

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph


class SomeOutputs:
    """A `Source` with only the outputs at these positions. What the others need is not computed."""

    def __init__(self, source: Source, positions: Sequence[int]) -> None:
        self._source, self._positions = source, tuple(positions)
        self.name, self.inputs, self.operators = source.name, source.inputs, source.operators
        self.outputs = tuple(source.outputs[position] for position in positions)
        self.fingerprint = f"{source.fingerprint} outputs {self._positions}"
        self.conventions = conventions_of(source)
        self.is_on_disk = getattr(source, "is_on_disk", False)

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        from dataclasses import replace

        graph = self._source.lower(arguments)
        kept = [*self._positions, *range(len(self._source.outputs), len(graph.outputs))]
        ranks = dict(graph.ranks)
        return replace(
            graph,
            outputs=tuple(graph.outputs[position] for position in kept),
            ranks=tuple((new, ranks[old]) for new, old in enumerate(kept) if old in ranks),
        ).without_dead_code()

"""A model that keeps tensors of a fixed size as state, instead of passing them in and out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ranvier.graph import dims
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.source import Argument, NeedsValues, Port, Source, conventions_of
from ranvier.graph.state import State

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph


def carried_shape(port: Port) -> tuple[int, ...] | None:
    """The shape for a batch of one, unless another extent is open."""
    return dims.static_shape((1, *port.shape[1:])) if port.shape else None


class Carrying:
    """A `Source` for a batch of one, without these `pairs` of an input and its next value.

    Each input has a `carried_shape`, and starts as zeros.
    """

    def __init__(self, source: Source, pairs: Mapping[str, str]) -> None:
        self._source, self.name, self.operators = source, source.name, source.operators
        inputs, outputs = ([p.name for p in ports] for ports in (source.inputs, source.outputs))
        self._pairs = {inputs.index(past): outputs.index(now) for past, now in pairs.items()}
        self._given = [i for i in range(len(inputs)) if i not in self._pairs]
        self._shown = [i for i in range(len(outputs)) if i not in self._pairs.values()]
        self.inputs = tuple(source.inputs[i] for i in self._given)
        self.outputs = tuple(source.outputs[i] for i in self._shown)
        self.fingerprint = f"{source.fingerprint} carrying {self._pairs}"
        self.conventions = conventions_of(source)
        self.is_on_disk = getattr(source, "is_on_disk", False)

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        ports, given = self._source.inputs, dict(zip(self._given, arguments, strict=True))
        given |= {i: Argument(carried_shape(ports[i]) or ()) for i in self._pairs}
        try:
            graph = self._source.lower([given[position] for position in sorted(given)])
        except NeedsValues as need:
            if not need.positions <= set(self._given):
                cause = "the graph depends on the values of its state"
                raise UnsupportedError(cause, where=self.name) from None
            raise NeedsValues(frozenset(map(self._given.index, need.positions))) from None
        inputs = [*self._given, *range(len(ports), len(graph.inputs)), *self._pairs]
        outputs = [*self._shown, *range(len(self._source.outputs), len(graph.outputs))]
        carried = [ports[i] for i in self._pairs]
        state = (State(p.name, np.zeros(carried_shape(p) or (), p.dtype)) for p in carried)
        return replace(
            graph,
            inputs=tuple(graph.inputs[i] for i in inputs),
            declared=tuple(graph.declared[i] for i in inputs),
            outputs=tuple(graph.outputs[i] for i in (*outputs, *self._pairs.values())),
            state=(*graph.state, *state),
            ranks=tuple((outputs.index(i), rank) for i, rank in graph.ranks if i in outputs),
        )

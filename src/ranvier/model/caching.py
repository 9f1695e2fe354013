"""A decoder that keeps its keys and values as growing state, instead of passing them in and out.

The model is lowered with a symbol for the length of its past, which is then read from the state.
Where it concatenates past and new entries, those are written in place, and its present is a slice
of the state. Where it can write into a buffer of any capacity, that buffer is the state. Any other
present is computed as it was, and its new entries are copied.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Expr, Shape
from ranvier.graph.errors import ModelError, ShapeError, UnsupportedError
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.source import Argument, NeedsValues, Port, Source, conventions_of
from ranvier.graph.state import Growth, State
from ranvier.graph.types import Array, TensorType, i64
from ranvier.ops.tensor import Tensor

# The state that says how many tokens are cached. Assigning a smaller number forgets the last ones.
LENGTH = "length"
# No model's own symbol has a "#" in its name.
_CACHED, _SPARE, _CAPACITY = (dims.symbol(f"{name}#") for name in ("cached", "spare", "capacity"))


class CachedDecoder:
    """A `Source` without these `pairs` of a past input and a present output.

    Nor does it take a `mask`, which hides nothing, `positions`, which count on from the cache's
    length, or the `constants`. Its first remaining input is the tokens, as (batch, count).
    `extents` gives values to symbols in the pasts' shapes. The first one left is the length.
    """

    def __init__(
        self,
        source: Source,
        pairs: Mapping[str, str],
        *,
        mask: str | None = None,
        positions: str | None = None,
        constants: Mapping[str, Array] | None = None,
        extents: Mapping[str, int] | None = None,
    ) -> None:
        self._source, self._mask, self._positions = source, mask, positions
        self._constants, self._extents = dict(constants or {}), dict(extents or {})
        self.name, self.operators = source.name, source.operators
        inputs, outputs = (
            [port.name for port in ports] for ports in (source.inputs, source.outputs)
        )
        supplied = {*pairs, *self._constants, *filter(None, (mask, positions))}
        if missing := [*supplied.difference(inputs), *set(pairs.values()).difference(outputs)]:
            raise ModelError(f"it has no input or output named {min(missing)!r}", where=self.name)
        self._pairs = {inputs.index(past): outputs.index(now) for past, now in pairs.items()}
        self._given = [i for i, name in enumerate(inputs) if name not in supplied]
        self._shown = [i for i in range(len(outputs)) if i not in self._pairs.values()]
        self.inputs = tuple(source.inputs[i] for i in self._given)
        self.outputs = tuple(source.outputs[i] for i in self._shown)
        values = {name: np.asarray(value).tolist() for name, value in self._constants.items()}
        settings = self._pairs, mask, positions, values, self._extents
        self.fingerprint = f"{source.fingerprint} cached {settings}"
        self.conventions = conventions_of(source)
        self.is_on_disk = getattr(source, "is_on_disk", False)

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        if not arguments or arguments[0] is None or len(arguments[0].shape) < 2:
            raise ShapeError("a decoder's first input must be (batch, tokens)", where=self.name)
        count = arguments[0].shape[1]
        graph = self._lower_with(arguments, buffers=())
        others = [i for i, o in self._pairs.items() if not graph.outputs[o].produced_by(ops.Concat)]
        if others and (roomy := self._lower_with_buffers(arguments, others)):
            graph = roomy.substitute({str(_SPARE): _CAPACITY - _CACHED - count})
        return self._with_state(graph)

    def _lower_with(self, arguments: Sequence[Argument | None], buffers: Collection[int]) -> Graph:
        """The pasts at the positions in `buffers` have room to spare for the new tokens."""
        assert arguments[0] is not None
        batch, count = arguments[0].shape[:2]
        given = dict(zip(self._given, arguments, strict=True))
        for position, port in enumerate(self._source.inputs):
            if position in self._pairs:
                length = _CACHED + count + _SPARE if position in buffers else _CACHED
                given[position] = Argument(self._past_shape(port, batch, length))
            elif port.name in self._constants:
                value = np.asarray(self._constants[port.name], port.dtype)
                given[position] = Argument(value.shape, value)
            elif position not in given:
                length = _CACHED + count if port.name == self._mask else count
                given[position] = Argument((batch, length))
        try:
            return self._source.lower([given[position] for position in sorted(given)])
        except NeedsValues as need:
            if not need.positions <= set(self._given):
                cause = "the graph depends on the values of its cache, its mask or its positions"
                raise UnsupportedError(cause, where=self.name) from None
            raise NeedsValues(frozenset(map(self._given.index, need.positions))) from None

    def _lower_with_buffers(
        self, arguments: Sequence[Argument | None], buffers: Collection[int]
    ) -> Graph | None:
        try:
            graph = self._lower_with(arguments, buffers)
        except ShapeError:
            return None
        keeps_shapes = all(
            graph.inputs[i].type == graph.outputs[self._pairs[i]].type for i in buffers
        )
        return graph if keeps_shapes else None

    def _past_shape(self, port: Port, batch: Dim, length: Dim) -> Shape:
        declared = (self.inputs[0].shape or (1,))[0]
        known = {str(declared): batch, **self._extents}
        for axis, extent in enumerate(port.shape or ()):
            if axis and isinstance(extent, Expr) and known.keys().isdisjoint(extent.symbols):
                shape = [dims.substitute(dim, known) for dim in port.shape or ()]
                return (*shape[:axis], length, *shape[axis + 1 :])
        raise UnsupportedError(
            f"input {port.name!r} has no open extent for the length of the past",
            where=self.name,
            remedy="export the model with a dynamic sequence length",
        )

    def _with_state(self, graph: Graph) -> Graph:
        ports, builder = self._source.inputs, Builder()
        kept = [*self._given, *range(len(ports), len(graph.inputs))]
        values = {
            graph.inputs[i]: builder.input(graph.inputs[i].type, graph.inputs[i].name) for i in kept
        }
        length = Tensor(builder, builder.input(TensorType(i64, ()), LENGTH))
        length.apply_many(ops.ReadSizes((_CACHED,)))
        count = graph.inputs[self._given[0]].shape[1]
        caches = [
            _Cache(builder, ports[i].name, graph.inputs[i], graph.outputs[o], count)
            for i, o in self._pairs.items()
        ]
        values.update((cache.past, cache.read().value) for cache in caches)
        for port, value in zip(ports, graph.inputs, strict=False):
            if value not in values:
                supplied = self._supplied(port.name, length, count)
                values[value] = supplied.cast(value.dtype).broadcast_to(*value.shape).value

        appending = {cache.appending: cache for cache in caches}
        for node in graph.nodes:
            inputs = tuple(values.get(value, value) for value in node.inputs)
            if cache := appending.get(node):
                with builder.at(node.origin):
                    values[node.output] = cache.append(Tensor(builder, inputs[1])).value
            else:
                outputs = tuple(Value(value.type, value.name) for value in node.outputs)
                builder.nodes.append(Node(node.op, inputs, outputs, node.origin))
                values.update(zip(node.outputs, outputs, strict=True))

        shown = [*self._shown, *range(len(self._source.outputs), len(graph.outputs))]
        results = [values.get(graph.outputs[i], graph.outputs[i]) for i in shown]
        results.append(length.like(_CACHED + count).value)
        results += (cache.written(Tensor(builder, values[cache.present])).value for cache in caches)
        state = *graph.state, State(LENGTH, np.zeros((), i64)), *(cache.state for cache in caches)
        builder.facts.requirements.update((r.condition, r) for r in graph.requirements)
        cached, ranks = builder.finish(results, state), dict(graph.ranks)
        declared = tuple(graph.declared[i] for i in kept)
        symbols = dims.symbols_of(dim for shape in declared for dim in shape)
        return replace(
            cached,
            declared=declared + cached.declared[len(kept) :],
            solved=tuple(r for r in graph.solved if r.condition.symbols <= symbols),
            ranks=tuple((new, ranks[old]) for new, old in enumerate(shown) if old in ranks),
        )

    def _supplied(self, name: str, length: Tensor, count: Dim) -> Tensor:
        if name in self._constants:
            return Tensor(length.builder, length.builder.constant(self._constants[name]))
        return length.like(1) if name == self._mask else length.iota(count, i64) + length


class _Cache:
    """One past and its present, as a state tensor."""

    def __init__(
        self, builder: Builder, name: str, past: Value, present: Value, count: Dim
    ) -> None:
        self.past, self.present, self._count = past, present, count
        lengths = [axis for axis, dim in enumerate(past.shape) if dim in (_CACHED, _CAPACITY)]
        if not lengths:
            raise UnsupportedError(f"the model needs input {name!r} to be {past.type}")
        self._axis = lengths[0]
        self._is_buffer = past.shape[self._axis] == _CAPACITY
        type = past.type.with_extent(self._axis, _CAPACITY)
        self._stored = Tensor(builder, builder.input(type, name))
        # An open extent, such as the batch, is filled in when the state is first used.
        empty = [
            dim if isinstance(dim, int) else 1 for dim in type.with_extent(self._axis, 0).shape
        ]
        growth = Growth(self._axis, LENGTH, count)
        self.state = State(name, np.zeros(empty, past.dtype), growth=growth)

    @property
    def appending(self) -> Node[Op] | None:
        """The node that makes the present by adding the new entries to the past, if one does."""
        node = self.present.produced_by(ops.Concat)
        if node is None or node.op.axis != self._axis or node.inputs[:-1] != (self.past,):
            return None
        return node if node.inputs[1].shape[self._axis] == self._count else None

    def read(self) -> Tensor:
        return self._stored if self._is_buffer else self._stored.slice(self._axis, 0, _CACHED)

    def append(self, new: Tensor) -> Tensor:
        """Gives the present."""
        starts = tuple(_CACHED if axis == self._axis else 0 for axis in range(new.rank))
        self._stored = self._stored.apply(ops.UpdateSlice(starts), new)
        return self._stored.slice(self._axis, 0, _CACHED + self._count)

    def written(self, present: Tensor) -> Tensor:
        """The state after the run."""
        if self._is_buffer:
            return present
        if not self.appending:
            because = f"the present of {self.state.name!r} must add one entry for each token"
            total = present.type.expect_axis(self._axis)
            present.builder.facts.equal(total, _CACHED + self._count, because=because)
            self.append(present.slice(self._axis, _CACHED, self._count))
        return self._stored

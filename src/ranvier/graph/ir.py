"""Values, nodes and graphs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from ranvier.graph import dims
from ranvier.graph.deferred import Deferred
from ranvier.graph.dims import Condition, Dim, Expr, Shape
from ranvier.graph.facts import Requirement
from ranvier.graph.lazy import cached_property
from ranvier.graph.op import Op
from ranvier.graph.origin import Origin
from ranvier.graph.state import State
from ranvier.graph.types import Array, DType, TensorType

OpT = TypeVar("OpT", bound=Op, covariant=True)
WantedOp = TypeVar("WantedOp", bound=Op)


class Value:
    """A tensor in a graph: a constant, an input, or the result of one node."""

    __slots__ = ("data", "is_constant", "name", "producer", "type")

    def __init__(
        self, type: TensorType, name: str = "", data: Array | Deferred | None = None
    ) -> None:
        self.type, self.name, self.data, self.is_constant = type, name, data, data is not None
        self.producer: Node[Op] | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def constant(self) -> Array | None:
        """A constant's contents. A large one is worked out anew, so ask `is_constant` if that is
        all that matters."""
        data = self.data
        return data.array() if isinstance(data, Deferred) else data

    def produced_by(self, kind: type[WantedOp]) -> Node[WantedOp] | None:
        node: Any = self.producer
        return node if node is not None and isinstance(node.op, kind) else None

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaving the producer out keeps pickling shallow. The node links itself up again.
        return Value, (self.type, self.name, self.data)

    def __repr__(self) -> str:
        return f"<{'constant' if self.is_constant else 'value'} {self.name!r}: {self.type}>"


class Node(Generic[OpT]):
    """An operator applied to values. Making one makes it the producer of its outputs."""

    __slots__ = ("inputs", "op", "origin", "outputs")

    def __init__(
        self, op: OpT, inputs: tuple[Value, ...], outputs: tuple[Value, ...], origin: Origin
    ) -> None:
        self.op, self.inputs, self.outputs, self.origin = op, inputs, outputs, origin
        for output in outputs:
            output.producer = self

    @property
    def output(self) -> Value:
        (output,) = self.outputs
        return output

    @property
    def binds(self) -> frozenset[str]:
        return dims.symbols_of(self.op.binds)

    @property
    def symbols(self) -> frozenset[str]:
        """The symbols that must have values before this node runs."""
        shapes = (dim for value in self.inputs + self.outputs for dim in value.shape)
        return (dims.symbols_of(shapes) | self.op.symbols) - self.binds

    @property
    def multiply_accumulates(self) -> Dim:
        if not self.outputs:
            return 0
        operands = (value.type for value in self.inputs)
        return self.op.multiply_accumulates(*operands, result=self.outputs[0].type)

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.op, self.inputs, self.outputs, self.origin)

    def __repr__(self) -> str:
        return f"<{self.op} from {self.origin}>"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run.

    - Constants are not listed: they hang off the nodes that use them.
    - An output may be an input or a constant, and may be listed twice.
    - A subgraph gets every tensor as an input, but sees the symbols of the graphs round it.
    - Each requirement is checked as soon as all of its symbols have values.
    - State is functional: the last `len(state)` inputs carry it in, and as many outputs carry
      it out. Only the runtime knows that they are connected.
    - `declared` has the inputs' shapes as given. Shape rules may have solved some of their
      symbols since; `solved` has the requirements that did, to check a caller's shapes against.
    - `ranks` lists the outputs whose rank depends on data, each with a symbol for that rank. Such
      an output has leading extents of 1 to spare, which the runtime takes off.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node[Op], ...]
    outputs: tuple[Value, ...]
    requirements: tuple[Requirement, ...] = ()
    state: tuple[State, ...] = ()
    declared: tuple[Shape, ...] = ()
    solved: tuple[Requirement, ...] = ()
    ranks: tuple[tuple[int, Expr], ...] = ()

    @cached_property
    def users(self) -> dict[Value, list[Node[Op]]]:
        """The nodes that read each value, once per reading."""
        found: dict[Value, list[Node[Op]]] = {value: [] for value in self.inputs + self.outputs}
        for node in self.nodes:
            for value in node.inputs:
                found.setdefault(value, []).append(node)
            for value in node.outputs:
                found.setdefault(value, [])
        return found

    @cached_property
    def free_symbols(self) -> frozenset[str]:
        """The symbols that must have values before the graph runs."""
        found = set(dims.symbols_of(d for v in self.inputs + self.outputs for d in v.shape))
        found.update(*(node.symbols for node in self.nodes))
        found.update(*(requirement.condition.symbols for requirement in self.requirements))
        return frozenset(found.difference(*(node.binds for node in self.nodes)))

    @cached_property
    def checkpoints(self) -> dict[Node[Op] | None, list[Requirement]]:
        """The requirements to check after each node, and under None those to check on entry."""
        binders = {name: i for i, node in enumerate(self.nodes) for name in node.binds}
        found: dict[Node[Op] | None, list[Requirement]] = {}
        for requirement in self.requirements:
            last = max(
                (binders.get(name, -1) for name in requirement.condition.symbols), default=-1
            )
            found.setdefault(self.nodes[last] if last >= 0 else None, []).append(requirement)
        return found

    def walk(self) -> Iterator[Node[Op]]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for subgraph in node.op.subgraphs:
                yield from subgraph.walk()

    def substitute(self, sizes: Mapping[str, Dim]) -> Graph:
        """A copy with these symbols replaced throughout."""
        copies: dict[Value, Value] = {}

        def copy(values: Sequence[Value]) -> tuple[Value, ...]:
            for value in values:
                if value not in copies and not value.is_constant:
                    shape = (dims.substitute(dim, sizes) for dim in value.shape)
                    copies[value] = Value(value.type.with_shape(*shape), value.name)
            return tuple(copies.get(value, value) for value in values)

        requirements = []
        for requirement in self.requirements:
            left, relation, right = requirement.condition
            # One that fails is kept: it may sit in a branch that never runs.
            if requirement.condition.given(sizes) is not True:
                left, right = dims.substitute(left, sizes), dims.substitute(right, sizes)
                requirements.append(
                    requirement._replace(condition=Condition(left, relation, right))
                )
        inputs = copy(self.inputs)
        nodes = tuple(
            Node(node.op.substitute(sizes), copy(node.inputs), copy(node.outputs), node.origin)
            for node in self.nodes
        )
        declared = tuple(value.shape for value in inputs)
        outputs, kept = copy(self.outputs), tuple(requirements)
        return Graph(inputs, nodes, outputs, kept, self.state, declared, ranks=self.ranks)

    def without_dead_code(self) -> Graph:
        """The graph less the nodes that no output, requirement or side effect needs."""
        values = set(self.outputs)
        symbols = set(dims.symbols_of(dim for value in self.outputs for dim in value.shape))
        symbols.update(*(requirement.condition.symbols for requirement in self.requirements))
        has_binders = any(node.op.binds for node in self.nodes)
        live = []
        for node in reversed(self.nodes):
            needed = not values.isdisjoint(node.outputs) or (has_binders and node.binds & symbols)
            if needed or not node.op.is_pure:
                live.append(node)
                values.update(node.inputs)
                if has_binders:
                    symbols |= node.symbols
        return replace(self, nodes=tuple(reversed(live)))

    def __str__(self) -> str:
        numbers: dict[Value, int] = {}

        def show(values: Sequence[Value], typed: bool) -> str:
            names = (
                f"const {v.type}"
                if v.is_constant
                else f"%{numbers.setdefault(v, len(numbers))}" + (f": {v.type}" if typed else "")
                for v in values
            )
            return ", ".join(names)

        lines = [f"graph({show(self.inputs, True)})"]
        for node in self.nodes:
            head = node.op.name if node.op.subgraphs else node.op
            lines.append(f"  {show(node.outputs, True)} = {head}({show(node.inputs, False)})")
            lines += (f"    {line}" for g in node.op.subgraphs for line in str(g).splitlines())
        return "\n".join([*lines, f"  return {show(self.outputs, False)}"])

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} nodes>"

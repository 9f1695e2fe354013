"""The operators of the user's file, with what lowering them shows: shapes, work and wiring."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.source import Port, Source
from ranvier.graph.types import Array, DType, Quantization, is_integer, show_shape
from ranvier.model import Model, internals
from ranvier.ops import Scan, Sizes
from ranvier.runtime.ports import Shapes


@runtime_checkable
class Tappable(Protocol):
    def tapped(self) -> tuple[Source, tuple[int, ...]]:
        """The model with every operator's results as its outputs, and the position of the
        operator that makes each."""


class Tensor(NamedTuple):
    """A `Port` with its size."""

    name: str
    dtype: DType
    shape: Shape | None
    quantization: Quantization | None
    nbytes: Dim | None

    @classmethod
    def of(cls, port: Port, value: Value | None = None) -> Tensor:
        shape, nbytes = (value.shape, value.type.nbytes) if value else (port.shape, None)
        return cls(port.name, port.dtype, shape, port.quantization, nbytes)

    def __str__(self) -> str:
        return f"{self.dtype}{show_shape(self.shape)}"


class Operator(NamedTuple):
    """`after` has the positions of the operators whose results it reads, and `inputs` those of
    the model's inputs. A `constant` one needs no data: it is computed from constants and sizes."""

    position: int
    name: str
    label: str
    outputs: tuple[Tensor, ...] = ()
    after: tuple[int, ...] = ()
    inputs: tuple[int, ...] = ()
    multiply_accumulates: Dim = 0
    integer_products: bool = False
    weight_bytes: int = 0
    constant: bool = False


def tapped(model: Model) -> tuple[Model, tuple[int, ...]]:
    source = internals.source(model)
    if not isinstance(source, Tappable):
        raise UnsupportedError("the model's format does not show its tensors", where=model.name)
    exposed, positions = source.tapped()
    return Model(exposed), positions


def bare_operators(model: Model) -> list[Operator]:
    """As much as is known without lowering."""
    return [Operator(o.position, o.operator, o.label) for o in internals.source(model).operators]


def operators(model: Model, shapes: Shapes | None) -> list[Operator]:
    try:
        exposed, positions = tapped(model)
        whole = internals.lower(exposed, shapes or None)
    except UnsupportedError:
        # The graph may depend on an input's values, and then there is no one graph to show.
        return bare_operators(model)
    graph, items, entries = _for_one_item(whole)
    tensors: dict[int, list[Tensor]] = defaultdict(list)
    results: dict[int, list[Value]] = defaultdict(list)
    ports = internals.source(exposed).outputs
    for number, (position, port) in enumerate(zip(positions, ports, strict=True)):
        tensors[position].append(Tensor.of(port, whole.outputs[number]))
        results[position].append(graph.outputs[number])
    nodes: dict[int, list[Node[Op]]] = defaultdict(list)
    for node in graph.nodes:
        if not node.origin.subgraph:
            nodes[node.origin.position].append(node)
    makers: dict[Value, int] = {}
    found = []
    for operator in bare_operators(model):
        own, made = nodes[operator.position], results[operator.position]
        # An operator that changes nothing has no nodes: its result is its operand.
        read = [value for node in own for value in node.inputs] + made
        sources = set(_sources(read, operator.position, makers))
        makers.update((value, operator.position) for value in made if not value.is_constant)
        products = [node for node in own if node.multiply_accumulates != 0]
        inputs = (entries[s] for s in sources if isinstance(s, Value) and s in entries)
        found.append(
            operator._replace(
                outputs=tuple(tensors[operator.position]),
                after=tuple(sorted(s for s in sources if isinstance(s, int))),
                inputs=tuple(sorted(i for i in inputs if i < len(model.inputs))),
                multiply_accumulates=items * total(node.multiply_accumulates for node in products),
                integer_products=any(is_integer(node.inputs[0].dtype) for node in products),
                weight_bytes=weight_bytes(own),
                constant=bool(made) and all(v.is_constant or v.produced_by(Sizes) for v in made),
            )
        )
    return found


def _for_one_item(graph: Graph) -> tuple[Graph, Dim, dict[Value, int]]:
    """The graph that has the file's operators, how often it runs, and its inputs' positions.

    A model exported for one item takes a batch by a loop, which belongs to no operator.
    """
    positions = {value: position for position, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        if isinstance(node.op, Scan) and node.origin.position < 0:
            outer = (v.producer.inputs[0] if v.producer else v for v in node.inputs)
            pairs = zip(node.op.body.inputs, outer, strict=True)
            return node.op.body, node.op.steps, {inner: positions[v] for inner, v in pairs}
    return graph, 1, positions


def shapes_of(arrays: Sequence[Array]) -> Shapes:
    return {position: array.shape for position, array in enumerate(arrays)}


def _sources(read: list[Value], position: int, makers: dict[Value, int]) -> Iterator[int | Value]:
    """The other operators, or else the graph's inputs, that these values come from."""
    for value in read:
        if value in makers:
            yield makers[value]
        elif value.producer is None:
            yield value
        elif value.producer.origin.position < 0 or value.producer.origin.subgraph:
            yield from _sources(list(value.producer.inputs), position, makers)
        elif value.producer.origin.position != position:
            yield value.producer.origin.position


def total(terms: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for term in terms:
        result = result + term
    return result


def weight_bytes(nodes: Iterable[Node[Op]]) -> int:
    """Each constant counts once, those of branches and loops included."""
    everywhere = Graph((), tuple(nodes), ()).walk()
    constants = {value: value.constant for node in everywhere for value in node.inputs}
    return sum(array.nbytes for array in constants.values() if array is not None)

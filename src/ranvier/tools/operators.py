"""The operators of the user's file, with what lowering them shows: shapes, work and wiring."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.origin import Origin
from ranvier.graph.source import Port, Source
from ranvier.graph.types import Array, DType, Quantization, is_integer, show_shape
from ranvier.model import Model, internals
from ranvier.ops import BlockMatMul, Scan, Sizes
from ranvier.runtime.ports import Shapes
from ranvier.tools.counting import multiply_accumulates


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
    the model's inputs. A `constant` one needs no data: it is computed from constants and sizes.
    `subgraphs` names the branches, loop bodies and functions that it runs."""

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
    subgraphs: tuple[str, ...] = ()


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
        made = results[operator.position]
        own, sources = _trace(operator.position, nodes[operator.position], made, makers)
        makers.update((value, operator.position) for value in made if not value.is_constant)
        everywhere = list(Graph((), tuple(own), ()).walk())
        products = [n for n in everywhere if not n.op.subgraphs and n.multiply_accumulates != 0]
        inputs = (entries[s] for s in sources if isinstance(s, Value) and s in entries)
        found.append(
            operator._replace(
                outputs=tuple(tensors[operator.position]),
                after=tuple(sorted(s for s in sources if isinstance(s, int))),
                inputs=tuple(sorted(i for i in inputs if i < len(model.inputs))),
                multiply_accumulates=items * multiply_accumulates(own),
                integer_products=any(map(_multiplies_integers, products)),
                weight_bytes=weight_bytes(own),
                constant=bool(made) and all(v.is_constant or v.produced_by(Sizes) for v in made),
                subgraphs=tuple(sorted({node.origin.subgraph for node in everywhere} - {""})),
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


def main_positions(origins: Iterable[Origin]) -> list[int]:
    return sorted({o.position for o in origins if o.position >= 0 and not o.subgraph})


def shapes_of(arrays: Sequence[Array]) -> Shapes:
    return {position: array.shape for position, array in enumerate(arrays)}


def _trace(
    position: int, nodes: Sequence[Node[Op]], made: Sequence[Value], makers: Mapping[Value, int]
) -> tuple[list[Node[Op]], set[int | Value]]:
    """An operator's nodes with those of the calls that were expanded in its place, and the other
    operators, or else the graph's inputs, that they read."""
    own = list(nodes)
    sources: set[int | Value] = set()
    seen: set[Node[Op]] = set()
    # An operator that changes nothing has no nodes: its result is its operand.
    pending = [*made, *(value for node in nodes for value in node.inputs)]
    while pending:
        value = pending.pop()
        node = value.producer
        producers = main_positions([node.origin] if node else [])
        if position in producers:
            continue
        if value in makers or node is None:
            sources.add(makers.get(value, value))
        elif producers:
            sources.update(producers)
        elif node not in seen:
            seen.add(node)
            pending += node.inputs
            if node.origin.subgraph:
                own.append(node)
    return own, sources


def weight_bytes(nodes: Iterable[Node[Op]]) -> int:
    """Each constant counts once, those of branches and loops included."""
    everywhere = Graph((), tuple(nodes), ()).walk()
    constants = {value: value.constant for node in everywhere for value in node.inputs}
    return sum(array.nbytes for array in constants.values() if array is not None)


def _multiplies_integers(node: Node[Op]) -> bool:
    narrows = isinstance(node.op, BlockMatMul) and node.op.narrows
    return narrows or is_integer(node.inputs[0].dtype)

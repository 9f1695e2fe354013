"""What is in a model: its inputs, outputs and operators, and what it needs of its inputs."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.files import File
from ranvier.graph.ir import Graph
from ranvier.graph.limits import MAX_EXTENT
from ranvier.model import Model, internals
from ranvier.model.files import read
from ranvier.model.summaries import FileSource
from ranvier.ops import If, While
from ranvier.runtime.guard import guarded
from ranvier.tools.counting import multiply_accumulates
from ranvier.tools.operators import Operator, Tensor, bare_operators, operators, weight_bytes
from ranvier.tools.subject import Subject


@dataclass(frozen=True)
class Piped(Subject):
    """A model that came through a pipe. Its `path` is only what to call it."""

    data: bytes = b""

    @cached_property
    def model(self) -> Model:
        return Model(FileSource(File(self.data), str(self.path), self.signature))


class Condition(NamedTuple):
    condition: str
    because: str
    operator: str


class Inspection(NamedTuple):
    """With a `problem`, the model could not be lowered, and less is known of it."""

    model: str
    file_bytes: int
    signatures: tuple[str, ...]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    state: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()
    multiply_accumulates: Dim | None = None
    has_control_flow: bool = False
    weight_bytes: int | None = None
    problem: UnsupportedError | None = None


def inspect(subject: Subject) -> Inspection:
    model, source = subject.model, internals.source(subject.model)
    declared = Inspection(
        model=model.name,
        file_bytes=len(subject.data) if isinstance(subject, Piped) else subject.path.stat().st_size,
        signatures=getattr(source, "signatures", ()),
        inputs=list(map(Tensor.of, subject.ports)),
        outputs=list(map(Tensor.of, source.outputs)),
        operators=bare_operators(model),
    )
    try:
        graph = internals.lower(model, subject.given_shapes or None)
    except UnsupportedError as problem:
        return _surveyed(subject, declared._replace(problem=problem))
    return declared._replace(
        inputs=list(map(Tensor.of, subject.ports, graph.inputs)),
        outputs=list(map(Tensor.of, source.outputs, graph.outputs)),
        operators=operators(model, subject.given_shapes),
        state=tuple(state.name for state in graph.state),
        conditions=_conditions(graph),
        multiply_accumulates=multiply_accumulates(graph.nodes),
        has_control_flow=any(isinstance(node.op, If | While) for node in graph.walk()),
        weight_bytes=weight_bytes(graph.nodes),
    )


def _surveyed(subject: Subject, declared: Inspection) -> Inspection:
    """TOSA has shapes even for a model that cannot run, such as one with inputs of unknown rank."""
    from ranvier.formats.tosa.source import TosaSource

    source = internals.source(subject.model)
    if not isinstance(source, TosaSource):
        return declared
    exposed, positions = source.tapped()
    whole, layers = (each.survey(_named_shapes(subject)) for each in (source, exposed))
    results: dict[int, list[Tensor]] = {}
    for position, port, name in zip(positions, exposed.outputs, exposed.entry.outputs, strict=True):
        results.setdefault(position, []).append(
            Tensor.of(port._replace(shape=layers.shape_of(name)))
        )
    outputs = zip(declared.outputs, source.entry.outputs, whole.result.outputs, strict=False)
    return declared._replace(
        outputs=[
            tensor._replace(shape=value.shape if whole.has_rank(name) else None)
            for tensor, name, value in outputs
        ],
        operators=[
            o._replace(outputs=tuple(results.get(o.position, ()))) for o in declared.operators
        ],
        conditions=_conditions(whole.result),
    )


def _conditions(graph: Graph) -> tuple[Condition, ...]:
    """Those on the inputs' sizes, each with the first operator that needs it.

    Every window in a network sets a least size. Only the greatest of those is worth showing.
    """
    of_inputs = dims.symbols_of(dim for shape in graph.declared for dim in shape)
    bounds: dict[str, tuple[int, Condition]] = {}
    others: dict[str, Condition] = {}
    for condition, because, origin in graph.solved + graph.requirements:
        if not condition.symbols <= of_inputs:
            continue
        operator = f"{origin.position} {origin.operator}" if origin.position >= 0 else ""
        if (least := _least_size(condition)) is None:
            others.setdefault(str(condition), Condition(str(condition), because, operator))
            continue
        (name,) = condition.symbols
        if name not in bounds or least > bounds[name][0]:
            bounds[name] = least, Condition(f"{name} >= {least}", because, operator)
    return (*(condition for _, condition in bounds.values()), *others.values())


def _least_size(condition: dims.Condition) -> int | None:
    """If the condition says no more than that one symbol is at least some size, that size."""
    left, relation, right = condition
    if relation != ">=" or len(condition.symbols) != 1 or not _only_grows(left - right):
        return None
    (name,) = condition.symbols
    return bisect_left(range(MAX_EXTENT), True, key=lambda n: condition.given({name: n}) is True)


def _only_grows(dim: Dim) -> bool:
    def grows(atom: dims.Atom) -> bool:
        if atom.function == "floordiv":
            dividend, divisor = atom.arguments
            return _only_grows(dividend) and isinstance(divisor, int) and divisor > 0
        return atom.function != "broadcast" and all(map(_only_grows, atom.arguments))

    terms = dim.terms.items() if isinstance(dim, dims.Expr) else ()
    return all(len(atoms) == 1 and n > 0 and grows(atoms[0]) for atoms, n in terms if atoms)


def emit_mlir(subject: Subject) -> bytes:
    from ranvier.formats import format_of, tosa

    with guarded(subject.path.name):
        if subject.shapes or subject.signature:
            text = tosa.emit_mlir(internals.source(subject.model), _named_shapes(subject))
        else:
            # Any module may pass down a pipeline, even one with nothing that could be loaded.
            file = File(subject.data) if isinstance(subject, Piped) else read(subject.path)[0]
            data = bytes(file.read(0, file.size))
            if format_of(data, subject.path.name) != "tosa":
                raise tosa.not_tosa()
            text = tosa.emit_file(data, subject.path.name)
    return text.encode(errors="surrogateescape")


def _named_shapes(subject: Subject) -> dict[str, Shape]:
    given = [subject.ports[position] for position in subject.given_shapes]
    return {port.name: port.shape for port in given if port.shape is not None}

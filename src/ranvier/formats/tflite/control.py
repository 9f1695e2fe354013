"""Calls, branches, loops and variables.

State is functional: a branch or a loop takes every variable as a further operand, and gives back
its new value.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ranvier.formats.recipes import control, ranks
from ranvier.formats.recipes.ranks import Ranked
from ranvier.formats.tflite.frame import Complex, Frame, Held, Resource
from ranvier.formats.tflite.operator import ANY, TfliteOperator, builtin
from ranvier.formats.tflite.walk import lower_subgraph
from ranvier.graph.builder import Builder
from ranvier.graph.errors import ModelError, UnsupportedError
from ranvier.graph.types import boolean
from ranvier.ops.tensor import Tensor


def _flattened(values: Sequence[Held]) -> list[Ranked]:
    """The real tensors in these values. A handle is known without any."""
    parts = (v if isinstance(v, Complex) else [v] if isinstance(v, Ranked) else [] for v in values)
    return [tensor for part in parts for tensor in part]


def _settled(values: Sequence[Ranked]) -> list[Tensor]:
    return [ranks.one_rank(x, "a variable, or of a loop's operand") for x in values]


def _restored(like: Sequence[Held], tensors: Iterator[Ranked]) -> list[Held]:
    def restore(value: Held) -> Held:
        if isinstance(value, Complex):
            return Complex(*_settled([next(tensors), next(tensors)]))
        return value if isinstance(value, Resource) else next(tensors)

    return list(map(restore, like))


def _kinds(values: Sequence[Held]) -> list[object]:
    return [v if isinstance(v, Resource) else isinstance(v, Complex) for v in values]


class _Boundary:
    """Carries operands and variables into subgraphs as plain tensors, and results back out."""

    def __init__(self, op: TfliteOperator, first: int) -> None:
        self.frame, self.names = op.frame, list(op.frame.variables)
        self.arguments = [op.held(position) for position in range(first, op.operand_count)]
        self.results: Sequence[Held] | None = None

    @property
    def operands(self) -> list[Tensor]:
        return _settled(_flattened([*self.arguments, *self.frame.variables.values()]))

    def run(self, index: int, builder: Builder, tensors: list[Tensor]) -> list[Held]:
        """A subgraph's results, then the values that it leaves in the variables."""
        remaining = iter(tensors)
        arguments = _restored(self.arguments, remaining)
        variables = dict(zip(self.names, remaining, strict=True))
        frame = Frame(self.frame.translation, index, builder, variables)
        results = lower_subgraph(frame, arguments)
        # A constant condition leaves the subgraph in line, where it may meet a new variable.
        if builder is self.frame.builder:
            self.frame.variables.update(variables)
        return [*results, *(variables[name] for name in self.names)]

    def block(self, index: int) -> ranks.RankedBlock:
        def trace(builder: Builder, tensors: list[Tensor]) -> list[Ranked]:
            values = self.run(index, builder, tensors)
            results = values[: len(values) - len(self.names)]
            if self.results is not None and _kinds(self.results) != _kinds(results):
                raise UnsupportedError(
                    f"subgraph {index} gives other results, or other variables, than are expected",
                    remedy="export the model with the same results on every path",
                )
            self.results = results
            return _flattened(values)

        return trace

    def leave(self, tensors: Sequence[Ranked]) -> list[Held]:
        remaining = iter(tensors)
        results = _restored(self.results or (), remaining)
        self.frame.variables.update(zip(self.names, _settled(list(remaining)), strict=True))
        return results


@builtin("IF", options="If", types=ANY)
def conditional(op: TfliteOperator) -> list[Held]:
    boundary, options = _Boundary(op, first=1), op.options
    op.input(0).type.expect_dtype(boolean)
    then = boundary.block(options.then_subgraph_index)
    otherwise = boundary.block(options.else_subgraph_index)
    return boundary.leave(ranks.branch(op.input(0), then, otherwise, boundary.operands))


@builtin("STABLEHLO_CASE", options="StablehloCase", types=ANY)
def case(op: TfliteOperator) -> list[Held]:
    """An index out of range takes the last branch."""
    boundary, branches = _Boundary(op, first=1), op.options.branch_subgraph_indices
    if not branches:
        raise ModelError("it has no branch")

    def among(first: int, end: int) -> ranks.RankedBlock:
        def choose(builder: Builder, tensors: list[Tensor]) -> Sequence[Ranked]:
            if end - first == 1:
                return boundary.block(branches[first])(builder, tensors[1:])
            index, middle = tensors[0], (first + end) // 2
            is_early = index.compare(">=", 0) & index.compare("<", middle)
            return ranks.branch(is_early, among(first, middle), among(middle, end), tensors)

        return choose

    choose = among(0, len(branches))
    return boundary.leave(choose(op.builder, [op.input(0), *boundary.operands]))


@builtin("WHILE", options="While", types=ANY)
def loop(op: TfliteOperator) -> list[Held]:
    boundary = _Boundary(op, first=0)
    boundary.results = boundary.arguments

    def condition(builder: Builder, tensors: list[Tensor]) -> list[Tensor]:
        values = _settled(
            _flattened(boundary.run(op.options.cond_subgraph_index, builder, tensors))
        )
        count = len(boundary.names)
        pairs = zip(values[len(values) - count :], tensors[len(tensors) - count :], strict=True)
        if any(after.value is not before.value for after, before in pairs):
            raise UnsupportedError(
                "a loop's condition changes a variable", remedy="change it in the loop's body"
            )
        return values[: len(values) - count]

    body = boundary.block(op.options.body_subgraph_index)
    return boundary.leave(
        control.loop(condition, lambda *inner: _settled(body(*inner)), boundary.operands)
    )


# The decomposition is the whole meaning. The rest helps a runtime to pick a kernel in its place.
_COMPOSITE_LABELS = ("name", "version", "composite_attributes", "composite_attributes_format")


@builtin(
    "STABLEHLO_COMPOSITE", options="StableHLOComposite", types=ANY, no_effect=_COMPOSITE_LABELS
)
def composite(op: TfliteOperator) -> list[Held]:
    arguments = [op.held(position) for position in range(op.operand_count)]
    outer, index = op.frame, op.options.decomposition_subgraph_index
    return lower_subgraph(Frame(outer.translation, index, op.builder, outer.variables), arguments)


@builtin("CALL_ONCE", options="CallOnce", types=ANY, no_effect=["init_subgraph_index"])
def call_once(op: TfliteOperator) -> list[Held]:
    # Its subgraph has been run while lowering, to find the variables' initial values.
    return []


@builtin("VAR_HANDLE", options="VarHandle", types=ANY)
def variable_handle(op: TfliteOperator) -> Resource:
    container, name = op.options.container, op.options.shared_name
    return Resource(f"{container}/{name}" if container else name)


def _variable_name(op: TfliteOperator) -> str:
    handle = op.held(0)
    if isinstance(handle, Resource):
        return handle.name
    # Before there were handles, a constant number named the variable.
    return f"variable {op.static_integer(0, 'the number of a variable')}"


@builtin("READ_VARIABLE", types=ANY)
def read_variable(op: TfliteOperator) -> Tensor:
    return op.frame.variable(_variable_name(op), op.declared_result())


@builtin("ASSIGN_VARIABLE", types=ANY)
def assign_variable(op: TfliteOperator) -> list[Held]:
    name = _variable_name(op)
    op.frame.variable(name, op.declared(1))
    op.frame.variables[name] = op.input(1)
    return []

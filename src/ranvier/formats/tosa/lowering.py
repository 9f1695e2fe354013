"""Lowers a function to a core graph, which infers its shapes on the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ranvier.formats.recipes import control
from ranvier.formats.tosa.blame import with_causes
from ranvier.formats.tosa.conditions import distilled
from ranvier.formats.tosa.elements import BLOCK_SCALED, BLOCK_SIZE, count_of, dtype_of
from ranvier.formats.tosa.module import ACCESSES, Block, Entry, Name, Type, invalid
from ranvier.formats.tosa.operators import RULES
from ranvier.formats.tosa.operators.table import TosaOperator
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Shape
from ranvier.graph.errors import ShapeError, UnsupportedError
from ranvier.graph.ir import Graph
from ranvier.graph.origin import Origin
from ranvier.graph.state import State
from ranvier.graph.types import Array, TensorType, boolean
from ranvier.ops.tensor import Tensor

# The tensors of one graph, and what each variable holds at the moment.
Scope = dict[Name, Tensor]


class Lowering:
    def __init__(self, entry: Entry, shapes: Sequence[Shape | None]) -> None:
        self.entry, self.shapes = entry, shapes
        self.builder = Builder()
        self.shortfalls: list[UnsupportedError] | None = None
        # Declared extents hold for the declared inputs, and not for others.
        self._is_resized = any(
            shape is not None and not _refines(shape, parameter.type)
            for parameter, shape in zip(entry.body.parameters, shapes, strict=True)
        )

    def graph(self, values: Sequence[Array | None] = ()) -> Graph:
        """`values` are the contents of the inputs that the graph is specialised on."""
        builder, entry = self.builder, self.entry
        scope: Scope = {}
        with builder.at(Origin(entry.model, -1, "")):
            inputs = zip(entry.body.parameters, entry.inputs, self.shapes, strict=True)
            for parameter, name, shape in inputs:
                extents = (builder.fresh(),) if shape is None else shape
                type = TensorType(dtype_of(parameter.type.element), extents)
                self.bind(scope, parameter, Tensor(builder, builder.input(type, name)))
            for parameter, value in zip(entry.body.parameters, values, strict=False):
                if value is not None:
                    scope[parameter] = Tensor(builder, builder.constant(value))
            state = [_initial_state(variable) for variable in entry.variables.values()]
            for variable, held in zip(entry.variables.values(), state, strict=True):
                type = TensorType(held.initial.dtype, held.initial.shape)
                scope[variable] = Tensor(builder, builder.input(type, held.name))
            results = self.block(builder, entry.body, scope)
            results = self._passed(results, entry.body.results, entry.outputs)
            results += (scope[variable] for variable in entry.variables.values())
            graph = builder.finish([result.value for result in results], state)
            return replace(graph, requirements=distilled(graph.requirements))

    def block(self, builder: Builder, block: Block, scope: Scope) -> list[Tensor]:
        for operation in block.operations:
            with builder.at(operation.origin):
                operands = [_read(builder, scope, name) for name in operation.operands]
                op = TosaOperator(builder, operation, operands, self.entry.rules, self.shortfalls)
                try:
                    results = self.operation(op, operands, scope)
                    for name, result in zip(operation.results, results, strict=True):
                        self.bind(scope, name, result)
                except ShapeError as error:
                    raise with_causes(error, operation, operands) from None
        return [_read(builder, scope, name) for name in block.results]

    def operation(self, op: TosaOperator, operands: list[Tensor], scope: Scope) -> Sequence[Tensor]:
        if op.name in RULES:
            _check_ranks(op, operands)
            results = RULES.lower(op)
            return (results,) if isinstance(results, Tensor) else results
        if op.name == "variable":
            return ()
        lower = {"cond_if": self._branch, "while_loop": self._loop}.get(op.name, self._access)
        results = lower(op, op.inputs if operands else [], scope)
        op.check_read()
        return results

    def bind(self, scope: Scope, name: Name, tensor: Tensor) -> None:
        scope[name] = tensor = self.refined(tensor, name, name)
        tensor.value.name = tensor.value.name or name.text

    def refined(self, tensor: Tensor, declared: Name, actual: Name) -> Tensor:
        """The tensor of `actual`, checked against the type of `declared` and sharpened by it."""
        if self._is_resized and declared.type.element != "shape":
            declared = Name(declared.text, declared.type._replace(shape=None))
        return _conformed(tensor, declared)

    def condition(self, flag: Tensor) -> Tensor:
        flag.type.expect_dtype(boolean)
        flag.builder.facts.equal(flag.type.size, 1, because="a condition is one boolean")
        return flag

    def _passed(
        self, tensors: Sequence[Tensor], actual: Sequence[Name], declared: Sequence[Name]
    ) -> list[Tensor]:
        return [self.refined(*each) for each in zip(tensors, declared, actual, strict=True)]

    def region(
        self,
        region: Block,
        outer: Sequence[Name],
        targets: Sequence[Name],
        builder: Builder,
        tensors: list[Tensor],
    ) -> list[Tensor]:
        """From the parameters and then the outer values, to the results and then those again."""
        count = len(region.parameters)
        scope = dict(zip(outer, tensors[count:], strict=True))
        for parameter, tensor in zip(region.parameters, tensors, strict=False):
            self.bind(scope, parameter, tensor)
        results = self._passed(self.block(builder, region, scope), region.results, targets)
        return results + [scope[name] for name in outer]

    def _outer_names(self, regions: Sequence[Block]) -> tuple[list[Name], list[Name]]:
        """The variables that the regions use, and those again with the values that they capture."""
        inner = (step for region in regions for step in region.walk())
        used = (step.attributes["name"] for step in inner if step.kind in ACCESSES)
        variables = [self.entry.variables[name] for name in dict.fromkeys(used)]
        captured = (name for region in regions for name in region.captured)
        return variables, [*variables, *dict.fromkeys(captured)]

    def _access(self, op: TosaOperator, operands: list[Tensor], scope: Scope) -> list[Tensor]:
        variable = self.entry.variables[op.attributes["name"]]
        if op.name == "variable_read":
            return [scope[variable]]
        written = self.refined(operands[0], variable, op.operation.operands[0])
        scope[variable] = _conformed(written, variable)
        return []

    def _branch(self, op: TosaOperator, operands: list[Tensor], scope: Scope) -> list[Tensor]:
        operation = op.operation
        variables, outer = self._outer_names(operation.regions)
        count = len(operation.results)

        def arm(region: Block, builder: Builder, tensors: list[Tensor]) -> list[Tensor]:
            results = self.region(region, outer, operation.results, builder, tensors)
            return results[: count + len(variables)]

        then, otherwise = (partial(arm, region) for region in operation.regions)
        passed = operands[1:] + [scope[name] for name in outer]
        results = control.branch(self.condition(operands[0]), then, otherwise, passed)
        scope.update(zip(variables, results[count:], strict=False))
        return results[:count]

    def _loop(self, op: TosaOperator, operands: list[Tensor], scope: Scope) -> list[Tensor]:
        operation = op.operation
        variables, outer = self._outer_names(operation.regions)
        (test, step), count = operation.regions, len(operands)
        body = partial(self.region, step, outer, step.parameters)
        passed = self._passed(operands, operation.operands, step.parameters)
        passed += (scope[name] for name in outer)

        def tested(builder: Builder, tensors: list[Tensor]) -> list[Tensor]:
            flag, *after = self.region(test, outer, test.results, builder, tensors)
            return [*tensors[:count], *after, self.condition(flag)]

        if all(inner.kind != "variable_write" for inner in test.walk()):
            results = control.loop(lambda b, xs: tested(b, xs)[-1:], body, passed)
        else:
            # A core loop's condition has no effects, so this one runs before and after the body.
            results = control.loop(
                lambda _, xs: xs[-1:],
                lambda b, xs: tested(b, body(b, xs[:-1])),
                tested(op.builder, passed),
            )
        scope.update(zip(variables, results[count:], strict=False))
        return results[:count]


def _read(builder: Builder, scope: Scope, name: Name) -> Tensor:
    if name.contents is None:
        return scope[name]
    return Tensor(builder, builder.constant(name.contents, name=name.text))


def _refines(shape: Shape, declared: Type) -> bool:
    return declared.admits(tuple(dim if isinstance(dim, int) else -1 for dim in shape))


def _conformed(tensor: Tensor, name: Name) -> Tensor:
    declared, shape = name.type.shape, tensor.shape
    if name.type.element == BLOCK_SCALED and shape:
        because = f"the last extent of {name.text!r} must be whole blocks of {BLOCK_SIZE}"
        tensor.builder.facts.require(dims.equals(shape[-1] % BLOCK_SIZE, 0), because=because)
    has_dtype = tensor.dtype == dtype_of(name.type.element)
    if has_dtype and declared in (None, shape):
        return tensor
    because = f"{name.text!r} is declared as {name.type}, but is {tensor.type}"
    facts = tensor.builder.facts
    declared = (None,) * len(shape) if declared is None else declared
    facts.require(has_dtype, len(declared) == len(shape), because=because)
    extents = [
        dim if extent is None else facts.equal(dim, extent, because=because)
        for dim, extent in zip(shape, declared, strict=True)
    ]
    return tensor.reshape(*map(facts.resolve, extents))


def _check_ranks(op: TosaOperator, operands: Sequence[Tensor]) -> None:
    """Hold the operands to the operator's signature."""
    tied: tuple[Name, int] | None = None
    terms = RULES[op.name].traits.terms(op.operation)
    for operand, (name, term) in zip(operands, terms, strict=False):
        if term.offset is None:
            continue
        is_shape = name.type.element == "shape"
        found = operand.type.size if is_shape else operand.rank
        if term.scale and tied is None:
            assert isinstance(found, int)
            tied = name, found
        wanted = term.offset + (term.scale * tied[1] if tied else 0)
        if found != wanted and not (op.rules.is_legacy and term.scale and not is_shape):
            to_match = f", to go with {tied[0].text!r}" if tied and term.scale else ""
            unit = "elements" if is_shape else "dimensions"
            raise ShapeError(f"{name.text!r} has {found} {unit}, but must have {wanted}{to_match}")


def _initial_state(variable: Name) -> State:
    """A variable without an initial value starts as zeros."""
    dtype, shape = dtype_of(variable.type.element), variable.type.fixed_shape
    if shape is None:
        raise invalid(f"the variable {variable.text!r} must have a fixed shape")
    count_of(variable.type.element, shape)
    initial = variable.contents
    if initial is None:
        initial = np.broadcast_to(np.zeros((), dtype), shape)
    if (initial.dtype, initial.shape) != (dtype, shape):
        raise invalid(f"the initial value of {variable.text!r} is not a {variable.type}")
    return State(variable.text, initial)

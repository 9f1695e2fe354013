"""Walks a model's graphs and functions, and lowers each operator."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ranvier.formats.calls import check_calls
from ranvier.formats.onnx import edges, schemas
from ranvier.formats.onnx.blocked import lower_on_blocks
from ranvier.formats.onnx.clamps import Clamps, StartAgain
from ranvier.formats.onnx.document import (
    RANDOM_OPERATORS,
    Body,
    Document,
    Function,
    Operator,
    Reference,
)
from ranvier.formats.onnx.halves import lower_in_float32
from ranvier.formats.onnx.operator import RULES, Item, OnnxOperator
from ranvier.formats.onnx.operators.control import only_ranked
from ranvier.formats.onnx.operators.indexing import Selection
from ranvier.formats.onnx.operators.random import first_epoch, next_epoch
from ranvier.formats.onnx.scaled import Scaled, lower_on_integers
from ranvier.formats.recipes import ranks
from ranvier.formats.recipes.blockwise import BlockedMatrix
from ranvier.formats.recipes.ranks import Alternatives
from ranvier.graph.builder import Builder
from ranvier.graph.errors import LimitError, ModelError, UnsupportedError
from ranvier.graph.ir import Graph, Value
from ranvier.graph.limits import MAX_NESTING, MAX_NODES
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument
from ranvier.graph.types import TensorType
from ranvier.ops.tensor import Tensor


def is_supported(name: str) -> bool:
    return name in RULES or schemas.has_definition(name)


def supported_operators() -> list[str]:
    return sorted({*RULES, *filter(is_supported, schemas.standard_operators())})


def unsupported_operators() -> list[str]:
    """The standard's operators that a model may not use."""
    return [name for name in schemas.standard_operators() if not is_supported(name)]


def translate(name: str, document: Document, arguments: Sequence[Argument | None]) -> Graph:
    scope = run_main_graph(name, document, arguments)
    with scope.builder.at(Origin(name, -1, "")):
        outputs = []
        for declared in document.outputs:
            outputs += edges.leaving(scope.builder, declared, scope.find(declared.name))
        if scope.epoch is None:
            return ranks.finish(scope.builder, outputs)
        counts, state = next_epoch(scope.epoch)
        return ranks.finish(scope.builder, [*outputs, *counts], state)


def run_main_graph(name: str, document: Document, arguments: Sequence[Argument | None]) -> Scope:
    """Lower every operator, and return the scope that names their results."""
    used, clamps = document.used_operators(), Clamps()
    with Builder().at(Origin(name, -1, "")):
        if unknown := sorted(operator for operator in used if not is_supported(operator)):
            raise UnsupportedError(
                f"these operators are not supported: {', '.join(unknown)}",
                remedy="export the model without them",
            )
        check_calls(document.graph, document.contents)
    while True:
        builder = Builder()
        # A scale of zero gives infinities, here as in a run, and no warning.
        with suppress(StartAgain), builder.at(Origin(name, -1, "")), np.errstate(all="ignore"):
            given = iter(arguments)
            inputs = [edges.entering(builder, declared, given) for declared in document.inputs]
            scope = Scope(name, document.functions, builder, document.opsets, clamps)
            if not used.isdisjoint(RANDOM_OPERATORS):
                scope.epoch = first_epoch(builder)
            scope.run(document.graph, inputs)
            return scope


@dataclass
class Scope:
    """The names that one graph, or one call of a function, can see."""

    model: str
    functions: Mapping[str, Function]
    builder: Builder
    opsets: Mapping[str, int]
    clamps: Clamps
    names: dict[str, Item] = field(default_factory=dict)
    # The attributes of the function being called.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # A uint64 that differs for each run and each pass of a loop, if the model draws random numbers.
    epoch: Tensor | None = None
    # The integers behind floats, the float32 behind float16, and NonZero by mask and result.
    scaled: dict[Value, Scaled] = field(default_factory=dict)
    blocked: dict[tuple[Value, int], BlockedMatrix] = field(default_factory=dict)
    unrounded: dict[Value, Tensor] = field(default_factory=dict)
    selections: dict[Value, Selection] = field(default_factory=dict)
    # What each loop stacks, once it is known not to be a plain count.
    stacked: dict[Hashable, list[TensorType]] = field(default_factory=dict)
    # How often the calls and unrolled loops round this scope have yet to pass through it.
    repeats: int = 1
    depth: int = 0
    serial_numbers: Iterator[int] = field(default_factory=itertools.count)

    def nested(self, builder: Builder, names: dict[str, Item], **changes: Any) -> Scope:
        if self.depth >= MAX_NESTING:
            raise LimitError(f"functions and subgraphs nest more than {MAX_NESTING} deep")
        if builder is not self.builder:
            changes |= {"scaled": {}, "blocked": {}, "unrounded": {}, "selections": {}}
        return replace(self, builder=builder, names=names, depth=self.depth + 1, **changes)

    def run(self, body: Body, inputs: Sequence[Item], subgraph: str | None = "") -> None:
        """Lower the body. With no `subgraph` to name, its nodes keep the caller's origin."""
        if len(inputs) != len(body.inputs):
            raise ModelError(f"a graph takes {len(body.inputs)} inputs, but gets {len(inputs)}")
        for name, array in body.constants.items():
            self.names[name] = Tensor(self.builder, self.builder.constant(array, name=name))
        self.names.update(zip(body.inputs, inputs, strict=True))
        calls = Counter(each.name for each in body.operators if each.name in self.functions)
        for position in body.schedule:
            operator, origin = body.operators[position], self.builder.facts.origin
            if subgraph is not None:
                origin = Origin(self.model, position, operator.type, operator.label, subgraph)
            times = calls[operator.name]
            calls[operator.name] = max(times - 1, 0)
            with self.builder.at(origin), self.recurring(times) if times else nullcontext():
                self._lower(operator)

    @contextmanager
    def recurring(self, times: int, most_operators: int = MAX_NODES) -> Iterator[None]:
        """Refuse after the block, if so many like it would pass a limit much later."""
        outer, self.repeats = self.repeats, self.repeats * times
        operators, nodes = next(self.serial_numbers), len(self.builder.nodes)
        yield
        operators += (next(self.serial_numbers) - operators) * self.repeats
        nodes += (len(self.builder.nodes) - nodes) * self.repeats
        self.repeats = outer
        for count, most in ((operators, most_operators), (nodes, MAX_NODES)):
            if count > most:
                raise LimitError(f"its calls and loops expand to over {most:,} operators")

    def find(self, name: str) -> Item:
        if name and name not in self.names:
            raise ModelError(f"the tensor {name!r} is used before anything computes it")
        return self.names[name] if name else None

    def _lower(self, operator: Operator) -> None:
        if next(self.serial_numbers) > MAX_NODES:
            raise LimitError(f"the model expands to more than {MAX_NODES:,} operators")
        required = self.builder.facts.requirements
        before = len(required)
        reads = (self.names.get(name) for name in operator.reads)
        if unsettled := [item for item in reads if isinstance(item, Alternatives)]:
            results: Sequence[Item] = self._in_each_case(operator, unsettled)
        else:
            results = self._lowered(operator)
        self.clamps.review(
            self.builder, itertools.islice(reversed(required), len(required) - before)
        )
        for name, item in zip(operator.outputs, results, strict=False):
            self.names[name] = item
            if isinstance(item, Tensor) and not item.value.name:
                item.value.name = name

    def _in_each_case(self, operator: Operator, unsettled: list[Alternatives]) -> list[Item]:
        """The results of an operator that reads tensors whose ranks depend on data."""

        def lower(case: ranks.Case) -> list[ranks.Ranked]:
            def inside(item: Item) -> Item:
                if isinstance(item, tuple):
                    return tuple(map(case.take, item))
                return item and case.take(item)

            names = {name: inside(self.find(name)) for name in operator.reads}
            scope = self.nested(case, names, epoch=inside(self.epoch))
            results = zip(operator.outputs, scope._lowered(operator), strict=False)
            return only_ranked([item for name, item in results if name])

        try:
            results = iter(ranks.in_each_case(unsettled, lower))
        except UnsupportedError:
            # A sequence cannot come out of a branch, so its items must have one rank.
            for name in operator.reads:
                if isinstance(item := self.find(name), Alternatives):
                    self.names[name] = ranks.one_rank(item, "an item of a sequence")
            return list(self._lowered(operator))
        return [next(results) if name else None for name in operator.outputs]

    def _lowered(self, operator: Operator) -> Sequence[Item]:
        attributes = {}
        for name, value in operator.attributes.items():
            given = self.parameters.get(value.name) if isinstance(value, Reference) else value
            if given is not None:
                attributes[name] = given
        operands = [self.find(name) for name in operator.inputs]
        op = OnnxOperator(operator.name, operands, attributes, operator.outputs, self)
        results = self._results(operator._replace(attributes=attributes), op)
        if any(operator.outputs[len(results) :]):
            raise ModelError(f"the operator gives only {len(results)} outputs")
        return results

    def _results(self, operator: Operator, op: OnnxOperator) -> Sequence[Item]:
        function = self.functions.get(operator.name)
        if function is None:
            types = [x.type if isinstance(x, Tensor) else None for x in op.given]
            op.no_effect(*schemas.check(operator, op.version, types))
            if operator.name in RULES:
                shortcut = lower_on_blocks(op) or lower_on_integers(op) or lower_in_float32(op)
                results = shortcut or op.results()
                op.check_read()
                return results
            function = schemas.definition(operator, self.opsets, types)
        opsets = {**self.opsets, **function.opsets}
        parameters = {**function.defaults, **op.attributes}
        inner = self.nested(self.builder, {}, opsets=opsets, parameters=parameters)
        omitted = [None] * (len(function.body.inputs) - op.operand_count)
        inner.run(function.body, [*op.operands, *omitted], None)
        # The standard's functions may leave out what the caller does not ask for.
        outputs = enumerate(function.body.outputs)
        return [inner.find(name) if op.wants(i) else None for i, name in outputs]

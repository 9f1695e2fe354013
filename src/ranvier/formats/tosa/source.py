"""One function of a TOSA module, as the runtime sees it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ranvier.formats.tosa.elements import public_dtype_of
from ranvier.formats.tosa.inlining import inlined
from ranvier.formats.tosa.legacy import broadcasts_ranks, upgraded
from ranvier.formats.tosa.lowering import Lowering
from ranvier.formats.tosa.module import Block, Entry, Function, Module, Name, Rules
from ranvier.formats.tosa.survey import Survey
from ranvier.formats.tosa.validation import validate
from ranvier.graph.dims import Shape
from ranvier.graph.errors import InputError
from ranvier.graph.ir import Graph
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument, Port

_DECLARATIONS = ("const", "const_shape", "variable")


class TosaSource:
    """Opening one infers its shapes, so that an invalid module is refused at once."""

    def __init__(self, module: Module, function: str, name: str, fingerprint: str) -> None:
        self.module, self.function = module, function
        self.name, self.fingerprint = name, fingerprint
        self.entry = entry_of(module, module.functions[function], name)
        self.obstacles = [*module.obstacles, *validate(self.entry)]
        steps = (step for step in self.entry.body.operations if step.kind not in _DECLARATIONS)
        self.operators: tuple[Origin, ...] = tuple(
            dict.fromkeys(step.origin for step in steps if step.origin.position >= 0)
        )
        # The first lowering that is asked for is usually the one that inference has made.
        self._surveyed: Graph | None = None
        self._infer()

    def survey(self, shapes: Mapping[str, Shape]) -> Survey:
        return survey_of(self.entry, shapes)

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        if self.obstacles:
            raise copy.copy(self.obstacles[0])
        for port, argument in zip(self.inputs, arguments, strict=True):
            if argument is None:
                raise InputError(f"the input {port.name!r} is missing", where=self.name)
        given = [argument for argument in arguments if argument is not None]
        graph, self._surveyed = self._surveyed, None
        shapes, values = [a.shape for a in given], [a.value for a in given]
        is_declared = shapes == [port.shape for port in self.inputs]
        if graph and is_declared and all(value is None for value in values):
            return graph
        return Lowering(self.entry, shapes).graph(values)

    def tapped(self) -> tuple[TosaSource, tuple[int, ...]]:
        """The same function with every operator's results as outputs, and who makes each."""
        body = self.entry.body
        # Where an operator reads variables, the reads share its origin and come before it.
        made = {step.origin: step.results for step in body.operations if step.results}
        taps = [
            (result, origin.position)
            for origin in self.operators
            for result in made.get(origin, ())
            if result.type.element != "shape"
        ]
        results = tuple(result for result, _ in taps)
        twin = copy.copy(self)
        twin.fingerprint += "-tapped"
        twin.entry = self.entry._replace(
            body=Block(body.parameters, body.operations, results), outputs=results
        )
        twin._infer()
        return twin, tuple(position for _, position in taps)

    def _infer(self) -> None:
        survey, entry = self.survey({}), self.entry
        inputs = zip(entry.inputs, entry.body.parameters, survey.shapes, strict=True)
        self.inputs = tuple(_port(*each) for each in inputs)
        self.outputs = tuple(
            _port(name.text, name, value.shape if survey.has_rank(name) else None)
            for name, value in zip(entry.outputs, survey.result.outputs, strict=False)
        )
        self._surveyed = survey.result if survey.is_faithful else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_surveyed": None}


def entry_of(module: Module, function: Function, model: str) -> Entry:
    """The function, ready to be lowered."""
    is_text, as_written = module.text is not None, inlined(module, function)
    body = upgraded(as_written) if is_text else as_written
    is_legacy = is_text and (body is not as_written or broadcasts_ranks(body))
    rules = Rules(is_text, is_legacy, module.is_draft)
    return Entry(model, body, function.inputs, function.outputs, module.variables, rules)


def survey_of(entry: Entry, shapes: Mapping[str, Shape]) -> Survey:
    if unknown := shapes.keys() - set(entry.inputs):
        inputs = ", ".join(map(repr, entry.inputs))
        raise InputError(f"there is no input {min(unknown)!r}", remedy=f"name one of {inputs}")
    return Survey(entry, [shapes.get(name) for name in entry.inputs])


def _port(title: str, name: Name, shape: Shape | None) -> Port:
    return Port(title, public_dtype_of(name.type.element), shape, name.type.quantization)

"""Writes inferred types into a module's own text, and leaves every other character as it is.

MLIR wants a value's type to be the same wherever it is stated, and the same on both sides of a call
or a return. Values that are so tied form a group, whose type says what holds for all of them. A
group that a foreign operator makes or takes keeps its declared type, since only that operator's
dialect knows which others would do. What follows it is refined all the same.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from ranvier.formats.tosa.mlir.parser import TAKE_ANY_SHAPE
from ranvier.formats.tosa.module import (
    CONTROL_FLOW,
    VARIABLES,
    Extents,
    Module,
    Name,
    Operation,
    Text,
)
from ranvier.formats.tosa.operators import RULES
from ranvier.formats.tosa.source import entry_of, survey_of
from ranvier.formats.tosa.validation import validate
from ranvier.graph.dims import Shape
from ranvier.graph.errors import UnsupportedError

Shapes = dict[Name, Extents | None]


def refined_text(module: Module, model: str, given: Mapping[str, Mapping[str, Shape]]) -> str:
    """`given` has the shapes of inputs, for the functions that are named in it."""
    text = module.text
    assert text is not None
    operations = [step for function in module.functions.values() for step in function.body.walk()]
    calls = Counter(step.attributes.get("callee") for step in operations if step.kind == "call")
    # A function that anything else refers to must keep its signature.
    exposed = {title for title in module.functions if _is_exposed(title, text, calls)}
    inferred: Shapes = {}
    for title, function in module.functions.items():
        if function.is_public or title in given or title in exposed or title not in calls:
            _infer(module, title, model, given.get(title, {}), inferred)

    groups = _groups([*text.twins, *_ties(module, operations)])
    shapes = _shared(inferred, groups)
    fixed = {*text.fixed, *(name for step in operations for name in _kept_by(step, shapes))}
    for title in exposed:
        fixed.update(module.functions[title].body.parameters, module.functions[title].outputs)
    for group in {id(group): group for group in (groups.get(x, [x]) for x in fixed)}.values():
        for name in group:
            _expect_declared_to_hold(name, inferred.get(name), model)
            shapes.pop(name, None)
    return _edited(text, shapes)


def _is_exposed(title: str, text: Text, calls: Counter[object]) -> bool:
    return text.references[title.rpartition("::")[2]] > calls[title]


def _infer(
    module: Module, title: str, model: str, given: Mapping[str, Shape], inferred: Shapes
) -> None:
    """Add the shapes of one function's values. Those of a callee must suit each of its calls."""
    entry = entry_of(module, module.functions[title], model)
    validate(entry)
    survey = survey_of(entry, given)
    for copy in survey.names:
        name, found = copy.original or copy, survey.extents_of(copy)
        inferred[name] = _common(inferred.get(name, found), found)


def _common(these: Extents | None, those: Extents | None) -> Extents | None:
    if these is None or those is None or len(these) != len(those):
        return None
    return tuple(a if a == b else None for a, b in zip(these, those, strict=True))


def _ties(module: Module, operations: Iterable[Operation]) -> Iterator[tuple[Name, Name]]:
    for function in module.functions.values():
        yield from zip(function.body.results, function.outputs, strict=True)
    for call in operations:
        if call.kind == "call":
            callee = module.functions[call.attributes["callee"]]
            yield from zip(call.operands, callee.body.parameters, strict=True)
            yield from zip(call.results, callee.outputs, strict=True)


def _groups(ties: Iterable[tuple[Name, Name]]) -> dict[Name, list[Name]]:
    groups: dict[Name, list[Name]] = {}
    for pair in ties:
        small, large = sorted((groups.setdefault(name, [name]) for name in pair), key=len)
        if small is not large:
            large += small
            groups.update(dict.fromkeys(small, large))
    return groups


def _shared(inferred: Shapes, groups: Mapping[Name, list[Name]]) -> Shapes:
    shapes = dict(inferred)
    for group in {id(group): group for group in groups.values()}.values():
        if known := [inferred[name] for name in group if name in inferred]:
            shapes.update(dict.fromkeys(group, functools.reduce(_common, known)))
    return shapes


def _kept_by(operation: Operation, shapes: Shapes) -> Iterator[Name]:
    """The values that must keep their declared types, for this operation's sake."""
    kind, title = operation.kind, operation.origin.operator
    if kind == "while_loop":
        # MLIR wants what a loop starts with to be compatible with what its body yields.
        for first, later in zip(operation.operands, operation.regions[1].results, strict=True):
            if not first.type._replace(shape=shapes.get(first)).admits(shapes.get(later)):
                yield from (first, later)
    is_known = kind in RULES or kind in CONTROL_FLOW or kind in VARIABLES
    if kind == "call" or (is_known and title.startswith("tosa.")):
        return
    if kind != "custom":
        yield from operation.operands[title in TAKE_ANY_SHAPE :]
    yield from operation.results
    for region in operation.regions:
        yield from region.parameters + region.results


def _expect_declared_to_hold(name: Name, shape: Extents | None, model: str) -> None:
    if not name.type.admits(shape):
        raise UnsupportedError(
            f"%{name.text} would become a {name.type._replace(shape=shape)}, but an operator "
            f"of another dialect needs it to stay a {name.type}",
            where=model,
            remedy="give the inputs shapes that their declared types allow",
        )


def _edited(text: Text, shapes: Shapes) -> str:
    spellings = {
        name: str(name.type._replace(shape=shape))
        for name, shape in shapes.items()
        if shape not in (None, name.type.shape) and name.type.element != "shape"
    }
    edits = sorted(
        (start + first, start + end, spellings[name])
        for start, spans, names in text.mentions
        for (first, end), name in zip(spans, names, strict=True)
        if name in spellings
    )
    pieces: list[str] = []
    done = 0
    for first, end, spelling in edits:
        pieces += text.characters[done:first], spelling
        done = end
    return "".join([*pieces, text.characters[done:]])

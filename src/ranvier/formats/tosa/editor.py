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

from ranvier.formats.tosa.legacy import BROADCASTING, broadcast_operands
from ranvier.formats.tosa.mlir.parser import TAKE_ANY_SHAPE
from ranvier.formats.tosa.module import (
    CONTROL_FLOW,
    VARIABLES,
    Extents,
    Module,
    Name,
    Operation,
    Text,
    Type,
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

    types = _Types(inferred, [*text.twins, *_ties(module, operations)], model)
    types.keep(text.fixed)
    for title in exposed:
        types.keep(module.functions[title].body.parameters + module.functions[title].outputs)
    for operation in operations:
        types.keep(_held_by_another_dialect(operation))
    _satisfy_verifier(operations, types)
    return _edited(text, types)


class _Types:
    """The shapes to write. Tied values share one list, and so one shape."""

    def __init__(self, inferred: Shapes, ties: Iterable[tuple[Name, Name]], model: str) -> None:
        self._inferred, self._model = inferred, model
        self.shapes = dict(inferred)
        self._kept: set[Name] = set()
        self._groups: dict[Name, list[Name]] = {}
        for pair in ties:
            small, large = sorted((self._groups.setdefault(x, [x]) for x in pair), key=len)
            if small is not large:
                large += small
                self._groups.update(dict.fromkeys(small, large))
        for group in {id(group): group for group in self._groups.values()}.values():
            if known := [inferred[name] for name in group if name in inferred]:
                self.write(group[0], functools.reduce(_common, known))

    def __getitem__(self, name: Name) -> Type:
        shape = self.shapes.get(name)
        return name.type if shape is None else name.type._replace(shape=shape)

    def write(self, name: Name, shape: Extents | None) -> list[Name]:
        """Returns the values that change with this one."""
        group = self._groups.get(name, [name])
        self.shapes.update(dict.fromkeys(group, shape))
        return group

    def keep(self, names: Iterable[Name]) -> list[Name]:
        """Give these their declared types for good, and return the values that change."""
        changed: list[Name] = []
        for name in names:
            if name not in self._kept:
                changed += (group := self.write(name, None))
                self._kept.update(group)
        for name in changed:
            if not name.type.admits(shape := self._inferred.get(name)):
                raise UnsupportedError(
                    f"%{name.text} would become a {name.type._replace(shape=shape)}, "
                    f"but an operator needs it to stay a {name.type}",
                    where=self._model,
                    remedy="give the inputs shapes that their declared types allow",
                )
        return changed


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


def _held_by_another_dialect(operation: Operation) -> Iterator[Name]:
    kind, title = operation.kind, operation.origin.operator
    is_known = kind in RULES or kind in CONTROL_FLOW or kind in VARIABLES
    if kind == "call" or (is_known and title.startswith("tosa.")):
        return
    if kind != "custom":
        yield from operation.operands[1:] if title in TAKE_ANY_SHAPE else operation.operands
    yield from operation.results
    for region in operation.regions:
        yield from region.parameters + region.results


def _satisfy_verifier(operations: Iterable[Operation], types: _Types) -> None:
    """MLIR refuses some types that are true. Giving one up may upset the value's other users."""
    pending = [step for step in operations if step.kind in _QUIRKS]
    users: dict[Name, list[Operation]] = {}
    for operation in pending:
        for name in operation.operands:
            users.setdefault(name, []).append(operation)
    while pending:
        operation = pending.pop()
        for name in _QUIRKS[operation.kind](operation, types):
            pending += users.get(name, ())


def _settle_loop(loop: Operation, types: _Types) -> list[Name]:
    """What a loop starts with must be compatible with what its body yields."""
    pairs = zip(loop.operands, loop.regions[1].results, strict=True)
    clashing = [(a, b) for a, b in pairs if not types[a].admits(types[b].shape)]
    return types.keep(name for pair in clashing for name in pair)


def _settle_broadcast(operation: Operation, types: _Types) -> list[Name]:
    """The verifier overlooks unranked operands, so an extent that only they give must be `?`."""
    operands, (result,) = broadcast_operands(operation), operation.results
    ranked = [shape for x in operands if (shape := types[x].shape) is not None]
    shape = types[result].shape
    if shape is None or len(ranked) in (0, len(operands)) or {*map(len, ranked)} != {len(shape)}:
        return []
    columns = zip(shape, *ranked, strict=True)
    allowed = tuple(None if n != 1 and {*others} == {1} else n for n, *others in columns)
    if allowed == shape:
        return []
    stated = zip(allowed, result.type.shape or (), strict=False)
    if any(n is None and declared is not None for n, declared in stated):
        return types.keep(operands)
    return types.write(result, allowed)


def _settle_transposed(operation: Operation, types: _Types) -> list[Name]:
    """Between two known extents, MLIR 22 takes a window's `?` for a very negative number."""
    names = (*operation.operands[:2], *operation.results)
    extents = zip(*((types[name].shape or ())[1:3] for name in names), strict=False)
    is_refused = any(size is None and None not in (given, made) for given, size, made in extents)
    return types.keep(names) if is_refused else []


_QUIRKS = {
    "while_loop": _settle_loop,
    "transpose_conv2d": _settle_transposed,
    **dict.fromkeys(BROADCASTING, _settle_broadcast),
}


def _edited(text: Text, types: _Types) -> str:
    spellings = {
        name: str(types[name])
        for name, shape in types.shapes.items()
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

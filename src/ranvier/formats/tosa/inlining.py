"""Replaces calls with the bodies of the functions that they call.

Operators are numbered afresh, so that each copy of one has an origin of its own.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ranvier.formats.calls import check_calls
from ranvier.formats.tosa.module import (
    Block,
    Function,
    Module,
    Name,
    Operation,
    invalid,
    region_title,
)


def inlined(module: Module, function: Function) -> Block:
    if all(operation.kind != "call" for operation in function.body.walk()):
        return function.body
    inliner = _Inliner(module)
    check_calls(function.body, inliner.contents)
    return inliner.block(function.body, {}, _Place())


def _copy_of(name: Name) -> Name:
    return replace(name, original=name)


class _Place(NamedTuple):
    """The region that operators are copied into, and the called function that they come from."""

    region: str = ""
    callee: str = ""


class _Inliner:
    def __init__(self, module: Module) -> None:
        self._module = module

    def contents(self, block: Block) -> tuple[int, list[Block]]:
        regions = [region for operation in block.operations for region in operation.regions]
        callees = [self._callee(call)[1] for call in block.operations if call.kind == "call"]
        return len(block.operations), regions + callees

    def block(self, block: Block, copies: dict[Name, Name], place: _Place) -> Block:
        copies.update((name, _copy_of(name)) for name in block.parameters)
        parameters = tuple(copies[name] for name in block.parameters)
        operations: list[Operation] = []
        results = self._copy(block, copies, operations, place)
        return Block(parameters, tuple(operations), results)

    def _copy(
        self, block: Block, copies: dict[Name, Name], into: list[Operation], place: _Place
    ) -> tuple[Name, ...]:
        for operation in block.operations:
            if operation.kind == "call":
                name, callee = self._callee(operation)
                operands = (copies[operand] for operand in operation.operands)
                arguments = dict(zip(callee.parameters, operands, strict=True))
                results = self._copy(callee, arguments, into, place._replace(callee=name))
            else:
                into.append(self._moved(operation, copies, len(into), place))
                results = into[-1].results
            copies.update(zip(operation.results, results, strict=True))
        return tuple(copies[name] for name in block.results)

    def _moved(
        self, operation: Operation, copies: dict[Name, Name], position: int, place: _Place
    ) -> Operation:
        origin = operation.origin._replace(position=position, subgraph=place.region)
        if place.callee:
            origin = origin._replace(label=f"{origin.label} in @{place.callee}".lstrip())
        inner = place._replace(region=region_title(origin.operator, position, place.region))
        return replace(
            operation,
            origin=origin,
            operands=tuple(copies[name] for name in operation.operands),
            results=tuple(map(_copy_of, operation.results)),
            regions=tuple(self.block(region, copies, inner) for region in operation.regions),
        )

    def _callee(self, call: Operation) -> tuple[str, Block]:
        name = call.attributes.get("callee")
        if not isinstance(name, str):
            raise invalid("the call does not name a function", where=call.origin)
        if name not in self._module.functions:
            raise invalid(f"the file has no body for @{name}", where=call.origin)
        body = self._module.functions[name].body
        for these, those in ((call.operands, body.parameters), (call.results, body.results)):
            fit = (a.type.fits(b.type) for a, b in zip(these, those, strict=False))
            if len(these) != len(those) or not all(fit):
                raise invalid(f"the call does not have the types of @{name}", where=call.origin)
        return name, body

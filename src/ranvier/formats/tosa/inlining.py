"""Replaces calls with the bodies of the functions that they call."""

from __future__ import annotations

from dataclasses import replace

from ranvier.formats.calls import check_calls
from ranvier.formats.tosa.operators.table import invalid
from ranvier.formats.tosa.program import Block, Function, Name, Operation, Program


def inlined(program: Program, function: Function) -> Block:
    if all(operation.kind != "call" for operation in function.body.walk()):
        return function.body
    inliner = _Inliner(program)
    check_calls(function.body, inliner.contents)
    return inliner.block(function.body, {}, "")


class _Inliner:
    def __init__(self, program: Program) -> None:
        self._program = program

    def contents(self, block: Block) -> tuple[int, list[Block]]:
        regions = [region for operation in block.operations for region in operation.regions]
        callees = [self._callee(call)[1] for call in block.operations if call.kind == "call"]
        return len(block.operations), regions + callees

    def block(self, block: Block, copies: dict[Name, Name], title: str) -> Block:
        copies.update((name, replace(name)) for name in block.parameters)
        parameters = tuple(copies[name] for name in block.parameters)
        operations: list[Operation] = []
        results = self._copy(block, copies, operations, title)
        return Block(parameters, tuple(operations), results)

    def _copy(
        self, block: Block, copies: dict[Name, Name], into: list[Operation], title: str
    ) -> tuple[Name, ...]:
        for operation in block.operations:
            operands = tuple(copies[name] for name in operation.operands)
            if operation.kind == "call":
                name, callee = self._callee(operation)
                arguments = dict(zip(callee.parameters, operands, strict=True))
                results = self._copy(callee, arguments, into, f"@{name}")
            else:
                results = tuple(map(replace, operation.results))
                regions = (self.block(r, copies, title) for r in operation.regions)
                inside = " of ".join(filter(None, (operation.origin.subgraph, title)))
                origin = operation.origin._replace(subgraph=inside)
                into.append(
                    replace(
                        operation,
                        origin=origin,
                        operands=operands,
                        results=results,
                        regions=tuple(regions),
                    )
                )
            copies.update(zip(operation.results, results, strict=True))
        return tuple(copies[name] for name in block.results)

    def _callee(self, call: Operation) -> tuple[str, Block]:
        name = str(call.attributes.get("callee"))
        if name not in self._program.functions:
            raise invalid(f"the file has no body for @{name}", where=call.origin)
        body = self._program.functions[name].body
        for these, those in ((call.operands, body.parameters), (call.results, body.results)):
            fit = (
                a.type.element == b.type.element and a.type.admits(b.type.shape)
                for a, b in zip(these, those, strict=False)
            )
            if len(these) != len(those) or not all(fit):
                raise invalid(f"the call does not have the types of @{name}", where=call.origin)
        return name, body

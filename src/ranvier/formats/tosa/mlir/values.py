"""Ties each use of a value to its definition, and notes where the text states its type."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ranvier.formats.tosa.mlir.attributes import Attributes
from ranvier.formats.tosa.mlir.scanner import USE, Span
from ranvier.formats.tosa.module import FOREIGN, Mention, Name, Text, Type

# Custom syntax that we do not know does not tell the types of its values. Their first use does.
UNDECLARED = Type(FOREIGN, (), spelling="an undeclared type", is_tensor=False)
VALUE = re.compile(r"%([\w$.-]+)")
_USE_AND_COMMA = re.compile(USE.pattern + ",")

Parameter = tuple[re.Match[str], Name]


class Values(Attributes):
    def __init__(self, text: str, name: str) -> None:
        super().__init__(text, name)
        self.notes = Text(text, references=self.references)
        # The values of each open region, innermost first.
        self._scopes: list[dict[str, Sequence[Name]]] = [{}]
        # Except in a function's first block, a use may come before its definition. It is then read
        # as one more parameter of the block, and the type of neither can be edited.
        self.loose_parameters: list[Name] | None = []
        self._used_early: set[str] = set()

    @contextmanager
    def scope(self, *, is_function: bool) -> Iterator[None]:
        loose = self.loose_parameters
        if is_function:
            self.loose_parameters, self._used_early = None, set()
        self._scopes.insert(0, {})
        with self.nested():
            yield
        del self._scopes[0]
        self.loose_parameters = loose

    def define(self, definition: re.Match[str], names: Sequence[Name]) -> None:
        if definition[1] in self._scopes[0]:
            raise self.error(f"%{definition[1]} is defined twice", definition.start())
        if definition[1] in self._used_early:
            self.notes.fixed.update(names)
        self._scopes[0][definition[1]] = names

    def find(self, use: re.Match[str]) -> Name | None:
        name, index = use[1], int(use[2] or 0)
        for scope in self._scopes:
            if index < len(scope.get(name, ())):
                return scope[name][index]
        return None

    def named(self, use: re.Match[str]) -> Name:
        if found := self.find(use):
            return found
        if self.loose_parameters is None:
            raise self.error(f"{use[0].rstrip(',')} is not defined", use.start())
        self._used_early.add(use[1])
        self.loose_parameters.append(Name(use[1], UNDECLARED))
        return self.loose_parameters[-1]

    def use(self) -> Name:
        return self.named(self.take(USE, "a value"))

    def uses(self) -> list[Name]:
        """One or more values. Taking them with their commas saves most of the steps."""
        names = []
        while use := self.match(_USE_AND_COMMA):
            names.append(self.named(use))
        return names + self.separated(self.use)

    def parameter(self) -> Parameter:
        definition = self.take(VALUE, "a parameter")
        self.expect(":")
        (name,) = self.declared([self.located_type()])
        name.text = definition[1]
        return definition, name

    def declared(self, types: Sequence[tuple[Type, Span]]) -> list[Name]:
        """New values of these types."""
        names = [Name("", type) for type, _ in types]
        self.notes.mentions.append(Mention(0, [span for _, span in types], names))
        return names

    def typed(self, operands: Sequence[Name], types: Sequence[tuple[Type, Span]]) -> None:
        """The text gives these types to these values."""
        start = types[0][1][0] if types else self.position
        self._check(operands, [type for type, _ in types], start)
        self.notes.mentions.append(Mention(0, [span for _, span in types], operands))

    def signature(self, operands: Sequence[Name]) -> list[Name]:
        """Read the types of these operands and of the results, and return the results."""
        self.expect(":")
        start = self.position
        type = self.function_type()
        self._check(operands, type.operands, start)
        results = [Name("", each) for each in type.results]
        self.notes.mention(type.start, type.spans, [*operands, *results])
        return results

    def _check(self, operands: Sequence[Name], types: Sequence[Type], start: int) -> None:
        if len(types) != len(operands):
            raise self.error(f"there are {len(operands)} operands, but {len(types)} types", start)
        for operand, type in zip(operands, types, strict=True):
            known = operand.type
            if known is UNDECLARED:
                operand.type = type
            elif known != type and not known.fits(type):
                raise self.error(f"%{operand.text} is a {known}, but is used as a {type}", start)

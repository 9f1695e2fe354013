"""Reads MLIR's types. Those of other dialects are passed over, and keep their spelling."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ranvier.formats.tosa.elements import BLOCK_SCALED
from ranvier.formats.tosa.mlir.dense import float_from_bits
from ranvier.formats.tosa.mlir.scanner import INTEGER, NUMBER, Item, Scanner, Span
from ranvier.formats.tosa.module import FOREIGN, Extents, Type
from ranvier.graph.errors import LimitError
from ranvier.graph.limits import MAX_EXTENT, MAX_RANK
from ranvier.graph.types import Quantization

ALIAS = re.compile(r"[#!][A-Za-z_][\w$.]*")
_PLAIN_TENSOR = re.compile(r"tensor<[\w?*]+>")
_PLAIN_SIGNATURE = re.compile(
    r"\([^()@\n]{0,400}+\) -> (?:\([^()@\n]{0,400}+\)|[\w!.]++<[\w?*]++>)"
)
_TENSOR = re.compile(r"tensor\s*<")
_EXTENT = re.compile(r"([0-9]{1,19}|\?)\s*x")
_UNRANKED = re.compile(r"\*\s*x")
_SHAPE_TYPE = re.compile(r"!tosa\.shape<\s*([0-9]{1,4})\s*>")
_SCALAR = re.compile(r"(?:[su]?i[0-9]+|[bt]?f[0-9]+\w*|index|none)\b")
_COMPOSITE = re.compile(r"(?:memref|vector|complex|tuple)(?=\s*<)")
# One scale for the tensor or for each index of an axis, in integers.
_QUANTIZED = re.compile(
    r"!quant\.uniform<\s*(si|ui|i|u)([0-9]+)\s*(?:<[^<>]*>\s*)?:\s*\w+\s*(?::\s*([0-9]{1,4})\s*)?,"
)
_ELEMENTS = {"!tosa.mxint8": "mxint8", "!tosa.block_scaled": BLOCK_SCALED}


class FunctionType(NamedTuple):
    """`spans` are those of each type, counted from `start`. An alias has none."""

    operands: list[Type]
    results: list[Type]
    spans: tuple[Span, ...] = ()
    start: int = 0


class Types(Scanner):
    def __init__(self, text: str, name: str) -> None:
        super().__init__(text, name)
        self.aliases: dict[str, Any] = {}
        self._seen: dict[str, Any] = {}

    def type(self) -> Type:
        return self.recalled(_PLAIN_TENSOR, self._type)

    def recalled(self, extent: re.Pattern[str], read: Callable[[], Item]) -> Item:
        """Modules repeat a few types and attributes, so each simple one is read only once."""
        found = extent.match(self.text, self.position)
        if found and found[0] in self._seen:
            self.move_to(found.end())
            item: Item = self._seen[found[0]]
            return item
        item = read()
        if found and found.end() == self.token_end:
            self._seen[found[0]] = item
        return item

    def located_type(self) -> tuple[Type, Span]:
        start = self.position
        return self.type(), (start, self.token_end)

    def located_types(self) -> list[tuple[Type, Span]]:
        """One type, or any number in parentheses."""
        if self.sees("("):
            return self.enclosed("(", self.located_type, ")")
        return [self.located_type()]

    def function_type(self) -> FunctionType:
        start = self.position
        if alias := self.match(ALIAS):
            if not isinstance(type := self.aliases.get(alias[0]), FunctionType):
                raise self.error(f"{alias[0]} is not a function's type", start)
            return type
        operands, results, spans, _ = self.recalled(_PLAIN_SIGNATURE, self._function_type)
        return FunctionType(operands, results, spans, start)

    def _function_type(self) -> FunctionType:
        start = self.position
        operands = self.enclosed("(", self.located_type, ")")
        self.expect("->")
        results = self.located_types()
        spans = tuple((first - start, end - start) for _, (first, end) in operands + results)
        return FunctionType([type for type, _ in operands], [type for type, _ in results], spans)

    def _type(self) -> Type:
        start = self.position
        if found := self.match(_SHAPE_TYPE):
            return Type("shape", (int(found[1]),))
        if found := self.match(_SCALAR):
            word = found[0]
            element = word[1:] if word.startswith("si") else word
            return Type(element, (), None, word if word != element else "", is_tensor=False)
        if found := self.match(_QUANTIZED):
            element, quantization = self._quantized(found)
            return Type(element, (), quantization, self.since(start), is_tensor=False)
        if self.match(_TENSOR):
            with self.nested():
                return self._tensor()
        if self.sees("!"):
            return self._dialect_type()
        if self.sees("("):
            with self.nested():
                self._function_type()
        else:
            self.take(_COMPOSITE, "a type")
            self.bracketed()
        return Type(FOREIGN, (), None, self.since(start), is_tensor=False)

    def _tensor(self) -> Type:
        shape = None if self.match(_UNRANKED) else self._extents()
        start = self.position
        element = self.type()
        if element.is_tensor:
            raise self.error(f"expected an element type, but found {element}", start)
        if self.sees(","):  # An encoding.
            self.close_bracket("<", start)
        else:
            self.expect(">")
        spelling = self.text[start : self.token_end - 1]
        spelling = "" if spelling == element.element else spelling
        return Type(element.element, shape, element.quantization, spelling)

    def _extents(self) -> Extents:
        start, extents = self.position, []
        while found := self.match(_EXTENT):
            extents.append(None if found[1] == "?" else int(found[1]))
        if len(extents) > MAX_RANK or any(n and n > MAX_EXTENT for n in extents):
            raise LimitError(
                f"a tensor may have {MAX_RANK} dimensions of up to {MAX_EXTENT:,} elements",
                where=self.place(start),
            )
        return tuple(extents)

    def _dialect_type(self) -> Type:
        start = self.position
        name = self.take(ALIAS, "a type")[0]
        if self.text.startswith("<", self.token_end):
            self.bracketed()
        elif isinstance(aliased := self.aliases.get(name), Type):
            return aliased
        elif "." not in name and aliased is None:
            raise self.error(f"the type {name} is unknown", start)
        return Type(_ELEMENTS.get(name, FOREIGN), (), None, self.since(start), is_tensor=False)

    def _quantized(self, head: re.Match[str]) -> tuple[str, Quantization]:
        """What follows the head is `scale:zero`, or with an axis a set of such pairs."""

        def pair() -> tuple[float, int]:
            number = self.take(NUMBER, "a scale")
            scale = float_from_bits(int(number[0], 16), "f64") if number["hex"] else number[0]
            return float(scale), int(self.take(INTEGER, "an integer")[0]) if self.accept(":") else 0

        signedness, bits, axis = head.groups()
        if axis is None:
            pairs = [pair()]
        else:
            self.expect("{")
            pairs = self.separated(pair)
            self.expect("}")
        self.expect(">")
        scales, zero_points = zip(*pairs, strict=True)
        element = ("ui" if signedness[0] == "u" else "i") + bits
        return element, Quantization(scales, zero_points, None if axis is None else int(axis))

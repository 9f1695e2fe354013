"""Reads MLIR's attributes.

An attribute becomes the plainest Python value: enumerations, symbols and element types are strings,
whichever way they are spelled, and constants are arrays.
"""

from __future__ import annotations

import re
from typing import Any

from ranvier.formats.tosa.elements import can_run
from ranvier.formats.tosa.mlir.dense import float_from_bits, from_hex, from_numbers
from ranvier.formats.tosa.mlir.scanner import INTEGER, NUMBER, STRING, WORD
from ranvier.formats.tosa.mlir.types import ALIAS, Types
from ranvier.formats.tosa.module import Elided, Listed, Type
from ranvier.graph.lazy import cached_property
from ranvier.graph.types import Array

CONSTANT = re.compile(r"(dense|dense_resource|sparse)\s*<")
# Not those with a symbol or a function's type, which are noted where they stand.
_PLAIN_DICTIONARY = re.compile(r"\{[^{}(@\n]{0,400}+\}")
_PLAIN_LIST = re.compile(r"\[[^][(@\n]{0,400}+\]")
_ARRAY = re.compile(r"array\s*<\s*\w+\s*:?")
_DISTINCT = re.compile(r"distinct\s*\[\s*[0-9]+\s*\]")
_NUMBERS = re.compile(rf'(?:[^>/"]++|//[^\n]*+|{STRING.pattern})*+')
_TYPE_OF_NUMBER = re.compile(r":\s*\w+")
_FIELD = re.compile(rf'\b(\w+)\s*=\s*(?:({INTEGER.pattern})|"([^"]*+)")')
_ENUMERATION = re.compile(r"\s*(?:\w+\s+)?(\w+)\s*")
_RESOURCE = re.compile(r'(?:"([^"\n]*+)"|(?<![\w$.-])([\w$.-]++))\s*+:\s*+"([^"]*+)"')
_METADATA = re.compile(rf"{STRING.pattern}|(?:\"|//)[^\n]*|(?P<start>\{{-#)")


class Attributes(Types):
    def __init__(self, text: str, name: str) -> None:
        super().__init__(text, name)
        self._is_in_alias = False
        self._blobs: dict[tuple[str, Type], Array] = {}

    def alias_definition(self) -> None:
        alias = self.take(ALIAS, "an alias")[0]
        self.expect("=")
        self._is_in_alias = True
        if self.sees("("):
            self.aliases[alias] = self.function_type()._replace(spans=())
        else:
            self.aliases[alias] = self.type() if alias[0] == "!" else self.attribute()
        self._is_in_alias = False

    def dictionary(self) -> dict[str, Any]:
        return self.recalled(_PLAIN_DICTIONARY, self._dictionary)

    def _dictionary(self) -> dict[str, Any]:
        def entry() -> tuple[str, Any]:
            name = self.word_or_string("an attribute's name")
            return name, self.attribute() if self.accept("=") else True

        return dict(self.enclosed("{", entry, "}"))

    def attribute(self) -> Any:
        if number := self.match(NUMBER):
            return self._number(number)
        if self.sees("@"):
            return self.reference()
        if self.match(_ARRAY):
            with self.nested():
                return self.enclosed("", self.attribute, ">")
        if CONSTANT.match(self.text, self.position):
            return self.constant()[0]
        if self.sees("["):
            return self.recalled(_PLAIN_LIST, self._list)
        if self.sees("{"):
            with self.nested():
                return self.dictionary()
        if self.sees("("):
            return self.function_type()
        if self.sees(("tensor<", "!")):
            return self.type()
        value = self._untyped_attribute()
        if self.accept(":"):
            self.type()
        return value

    def reference(self) -> str:
        """A symbol where it is used. One in a nested table has the whole path for its name."""
        path = [self.symbol()]
        while self.accept("::"):
            path.append(self.symbol())
        self.references[path[-1]] += 1
        return "::".join(path)

    def constant(self) -> tuple[Array | Elided, Type]:
        start = self.position
        form = self.take(CONSTANT, "a constant")[1]
        is_quoted = self.sees('"')
        if form == "dense" and self.sees(("tensor", "vector", "!")):
            type = self.type()
            self.expect(":")
            body = _TYPE_OF_NUMBER.sub("", self.close_bracket("<", start))
        else:
            body = self.take(STRING, "a string")[1] if is_quoted else self.take(_NUMBERS, "")[0]
            self.expect(">")
            self.expect(":")
            type = self.type()
        shape = type.fixed_shape
        if shape is None:
            raise self.error(f"a constant must have a fixed shape, not {type}", start)
        if form == "sparse" or not can_run(type.element):
            return Elided("", type), type
        with self.blaming(start):
            if form == "dense":
                return (from_hex if is_quoted else from_numbers)(body, type.element, shape), type
            return self._resource(body.strip(), type, shape), type

    def location(self) -> None:
        """Pass over a location, if there is one."""
        if self.sees(("loc(", "loc (")):
            self.expect("loc")
            self.bracketed()

    def _untyped_attribute(self) -> Any:
        if self.sees('"'):
            return self.string()
        if self.sees("#"):
            return self._dialect_attribute()
        word = (self.match(_DISTINCT) or self.take(WORD, "an attribute"))[0]
        if self.sees(("<", "(")):
            return self.bracketed()
        return {"true": True, "false": False}.get(word, word)

    def _resource(self, name: str, type: Type, shape: tuple[int, ...]) -> Array | Elided:
        """Constants that name the same blob share one array."""
        if name not in self._resources:
            return Elided(name, type)
        if (name, type) not in self._blobs:
            digits = self.text[slice(*self._resources[name])]
            self._blobs[name, type] = from_hex(digits, type.element, shape, is_blob=True)
        return self._blobs[name, type]

    def _list(self) -> Listed:
        with self.nested():
            return Listed(self.enclosed("[", self.attribute, "]"))

    def _number(self, number: re.Match[str]) -> float:
        element = self.type().element if self.accept(":") else "i64"
        if not number["hex"]:
            return float(number[0]) if number["real"] else int(number[0])
        with self.blaming(number.start()):
            bits = int(number[0], 16)
            return float_from_bits(bits, element) if "f" in element and can_run(element) else bits

    def _dialect_attribute(self) -> Any:
        name = self.take(ALIAS, "an attribute")[0]
        if not self.sees("<"):
            value = self.aliases.get(name, name)
            # Aliases that hold each other could nest, and double, without limit.
            return name if self._is_in_alias and isinstance(value, list | dict) else value
        body = self.bracketed()
        if enumeration := _ENUMERATION.fullmatch(body):
            return enumeration[1]
        return {
            name: int(number) if number else text for name, number, text in _FIELD.findall(body)
        }

    @cached_property
    def _resources(self) -> dict[str, tuple[int, int]]:
        """Where the digits of each blob are. Blobs follow the operators that use them."""
        marks = (mark for mark in _METADATA.finditer(self.text) if mark["start"])
        start = next((mark.end() for mark in marks), len(self.text))
        blobs = _RESOURCE.finditer(self.text, start)
        return {blob[1] or blob[2]: blob.span(3) for blob in blobs}

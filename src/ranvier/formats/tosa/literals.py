"""Reads MLIR's types and attributes.

An attribute becomes the plainest Python value: enumerations, symbols and element types are strings,
whichever way they are spelled, and constants are arrays.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ranvier.formats.tosa import dense
from ranvier.formats.tosa.program import Elided, Extents, Type
from ranvier.formats.tosa.scanner import STRING, WORD, Item, Scanner
from ranvier.graph.errors import LimitError
from ranvier.graph.lazy import cached_property
from ranvier.graph.limits import MAX_EXTENT, MAX_RANK
from ranvier.graph.types import Array, Quantization

ALIAS = re.compile(r"[#!][A-Za-z_][\w$.]*")
_PLAIN_TENSOR = re.compile(r"tensor<[\w?*]+>")
_PLAIN_SIGNATURE = re.compile(r"\([^()\n]{0,400}+\) -> (?:\([^()\n]{0,400}+\)|[\w!.]++<[\w?*]++>)")
_PLAIN_DICTIONARY = re.compile(r"\{[^{}\n]{0,400}+\}")
_PLAIN_LIST = re.compile(r"\[[^][\n]{0,400}+\]")
_EXTENT = re.compile(r"([0-9]{1,19}|\?)\s*x")
_UNRANKED = re.compile(r"\*\s*x")
_SHAPE_TYPE = re.compile(r"!tosa\.shape<\s*([0-9]{1,4})\s*>")
_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_REAL = r"[-+]?[0-9]+\.[0-9]*(?:[eE][-+]?[0-9]+)?|[-+]?[0-9]{1,20}[eE][-+]?[0-9]+"
_NUMBER = re.compile(rf"(?P<hex>0x[0-9A-Fa-f]{{1,16}})|(?P<real>{_REAL})|{_INTEGER.pattern}")
_ARRAY = re.compile(r"array<\s*\w+\s*:?")
_NUMBERS = re.compile(r"[^>/]*+(?://[^\n]*+[^>/]*+)*+")
_FIELD = re.compile(rf"\b(\w+)\s*=\s*({_INTEGER.pattern})")
_ENUMERATION = re.compile(r"\s*(?:\w+\s+)?(\w+)\s*")
_RESOURCE = re.compile(r'(?:"([^"\n]*+)"|(?<![\w$.-])([\w$.-]++))\s*+:\s*+"([^"]*+)"')
_METADATA = re.compile(rf"{STRING.pattern}|(?:\"|//)[^\n]*|(?P<start>\{{-#)")


class FunctionType(NamedTuple):
    operands: list[Type]
    results: list[Type]


class Literals(Scanner):
    def __init__(self, text: str, name: str) -> None:
        super().__init__(text, name)
        self.aliases: dict[str, Any] = {}
        self.is_in_alias = False
        self._seen: dict[str, Any] = {}
        self._blobs: dict[tuple[str, Type], Array] = {}

    def type(self) -> Type:
        return self._recalled(_PLAIN_TENSOR, self._type)

    def _recalled(self, extent: re.Pattern[str], read: Callable[[], Item]) -> Item:
        """Programs repeat a few types and attributes, so each simple one is read only once."""
        found = extent.match(self.text, self.position)
        if found and found[0] in self._seen:
            self.move_to(found.end())
            item: Item = self._seen[found[0]]
            return item
        item = read()
        if found and found.end() == self.token_end:
            self._seen[found[0]] = item
        return item

    def _type(self) -> Type:
        if found := self.match(_SHAPE_TYPE):
            return Type("shape", (int(found[1]),))
        if self.sees("!"):
            return self._aliased_type()
        if not self.accept("tensor"):
            raise self.expected("a tensor type")
        self.expect("<")
        shape = None if self.match(_UNRANKED) else self._extents()
        type = self.element()._replace(shape=shape)
        if self.accept(","):
            self.attribute()
        self.expect(">")
        return type

    def types(self) -> list[Type]:
        """One type, or any number in parentheses."""
        return self.enclosed("(", self.type, ")") if self.sees("(") else [self.type()]

    def function_type(self) -> FunctionType:
        return self._recalled(_PLAIN_SIGNATURE, self._function_type)

    def _function_type(self) -> FunctionType:
        operands = self.enclosed("(", self.type, ")")
        self.expect("->")
        return FunctionType(operands, self.types())

    def element(self) -> Type:
        """An element type, as the type of an unranked tensor of it."""
        start = self.position
        if self.accept("!quant.uniform"):
            return self._quantized()._replace(spelling=self.since(start))
        if self.sees("!"):
            return self._aliased_type()
        word = self.take(WORD, "an element type")[0]
        if word == "shape":
            raise self.error("expected an element type, but found 'shape'", start)
        return Type(word[1:], None, spelling=word) if word.startswith("si") else Type(word, None)

    def dictionary(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The attributes, and how each is spelled unless it is a constant."""
        return self._recalled(_PLAIN_DICTIONARY, self._dictionary)

    def _dictionary(self) -> tuple[dict[str, Any], dict[str, str]]:
        attributes: dict[str, Any] = {}
        spellings: dict[str, str] = {}

        def entry() -> None:
            name = self.word_or_string("an attribute's name")
            attributes[name], spellings[name] = True, "unit"
            if self.accept("="):
                start, is_constant = self.position, self.sees("dense")
                attributes[name] = self.attribute()
                spellings[name] = "" if is_constant else self.since(start)

        self.enclosed("{", entry, "}")
        return attributes, spellings

    def attribute(self) -> Any:
        if number := self.match(_NUMBER):
            return self._number(number)
        if self.sees('"'):
            return self.string()
        if self.accept("@"):
            return self.word_or_string("a symbol")
        if self.match(_ARRAY):
            with self.nested():
                return self.enclosed("", self.attribute, ">")
        if self.sees(("dense<", "dense <", "dense_resource")):
            return self.constant()[0]
        if self.sees("["):
            return self._recalled(_PLAIN_LIST, self._list)
        if self.sees("{"):
            with self.nested():
                return self.dictionary()[0]
        if self.sees("#"):
            return self._dialect_attribute()
        if self.sees("("):
            return self.function_type()
        if self.sees(("tensor<", "!")):
            with self.nested():
                return self.element() if self.sees("!quant.") else self.type()
        word = self.take(WORD, "an attribute")[0]
        if self.sees(("<", "(")):
            return self.bracketed()
        return {"true": True, "false": False}.get(word, word)

    def constant(self) -> tuple[Array | Elided, Type]:
        start = self.position
        is_resource = self.take(WORD, "a constant")[0] == "dense_resource"
        self.expect("<")
        is_quoted = self.sees('"')
        body = self.take(STRING, "a string")[1] if is_quoted else self.take(_NUMBERS, "numbers")[0]
        self.expect(">")
        self.expect(":")
        with self.nested():
            type = self.type()
        shape = type.fixed_shape
        if shape is None:
            raise self.error(f"a constant must have a fixed shape, not {type}", start)
        with self.blaming(start):
            if not is_resource:
                decode = dense.from_hex if is_quoted else dense.from_numbers
                return decode(body, type.element, shape), type
            return self._resource(body.strip(), type, shape), type

    def _resource(self, name: str, type: Type, shape: tuple[int, ...]) -> Array | Elided:
        """Constants that name the same blob share one array."""
        if name not in self._resources:
            return Elided(name, type)
        if (name, type) not in self._blobs:
            digits = self.text[slice(*self._resources[name])]
            self._blobs[name, type] = dense.from_hex(digits, type.element, shape, is_blob=True)
        return self._blobs[name, type]

    def location(self) -> None:
        """Pass over a location, if there is one."""
        if self.sees(("loc(", "loc (")):
            self.expect("loc")
            self.bracketed()

    def _list(self) -> list[Any]:
        with self.nested():
            return self.enclosed("[", self.attribute, "]")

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

    def _aliased_type(self) -> Type:
        start = self.position
        alias = self.take(ALIAS, "a type")[0]
        type = self.aliases.get(alias)
        if not isinstance(type, Type):
            raise self.error(f"the type {alias} is unknown", start)
        return type

    def _quantized(self) -> Type:
        """`<storage<least:most>:real, scale:zero>`, or with `:axis` and a set of such pairs."""
        self.expect("<")
        storage = self.take(WORD, "a storage type")[0]
        if self.sees("<"):
            self.bracketed()
        self.expect(":")
        self.take(WORD, "a real type")
        axis = self._integer() if self.accept(":") else None
        self.expect(",")

        def pair() -> tuple[float, int]:
            number = self.take(_NUMBER, "a scale")
            scale = dense.float_from_bits(int(number[0], 16), "f64") if number["hex"] else number[0]
            return float(scale), self._integer() if self.accept(":") else 0

        if axis is None:
            pairs = [pair()]
        else:
            self.expect("{")
            pairs = self.separated(pair)
            self.expect("}")
        self.expect(">")
        scales, zero_points = zip(*pairs, strict=True)
        element = ("ui" if storage[0] == "u" else "i") + storage.lstrip("usi")
        return Type(element, None, Quantization(scales, zero_points, axis))

    def _integer(self) -> int:
        return int(self.take(_INTEGER, "an integer")[0])

    def _number(self, number: re.Match[str]) -> float:
        element = self.take(WORD, "a type")[0] if self.accept(":") else "i64"
        if not number["hex"]:
            return float(number[0]) if number["real"] else int(number[0])
        with self.blaming(number.start()):
            bits = int(number[0], 16)
            return dense.float_from_bits(bits, element) if "f" in element else bits

    def _dialect_attribute(self) -> Any:
        if self.accept("#tosa<"):
            self.position = self.token_end - 1
        else:
            name = self.take(ALIAS, "an attribute")[0]
            if not self.sees("<"):
                value = self.aliases.get(name, name)
                # Aliases that hold each other could nest, and double, without limit.
                return name if self.is_in_alias and isinstance(value, list | dict) else value
        body = self.bracketed()
        if enumeration := _ENUMERATION.fullmatch(body):
            return enumeration[1]
        return {name: int(value) for name, value in _FIELD.findall(body)}

    @cached_property
    def _resources(self) -> dict[str, tuple[int, int]]:
        """Where the digits of each blob are. Blobs follow the operators that use them."""
        marks = (mark for mark in _METADATA.finditer(self.text) if mark["start"])
        start = next((mark.end() for mark in marks), len(self.text))
        blobs = _RESOURCE.finditer(self.text, start)
        return {blob[1] or blob[2]: blob.span(3) for blob in blobs}

"""Reads the declarations of `table`."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

PREFIX = "ANeuralNetworks"
# Each kind of number, as `struct` spells it.
NUMBERS = {
    "bool": "?", "float": "f", "int": "i", "int32_t": "i", "int64_t": "q", "size_t": "N",
    "uint16_t": "H", "uint32_t": "I", "uint64_t": "Q",
}  # fmt: skip

_FUNCTION = re.compile(r"(?:(\w+) )?(\w+)\((.*)\)")
_PARAMETER = re.compile(r"((?:const )?(\w+) (?:\*const |\*)?)(&?)(\w+)(?:\[(\w+)\])?(\??)")


class Parameter(NamedTuple):
    name: str
    # As written, up to the name. For a result or a list, it is the type of what is pointed at.
    type: str
    base: str
    is_result: bool
    # The name of the parameter that counts its elements.
    length: str | None
    is_optional: bool

    @property
    def is_pointer(self) -> bool:
        return "*" in self.type or self.is_result or self.length is not None

    @property
    def element_code(self) -> str:
        return "P" if "*" in self.type else NUMBERS[self.base]


class Function(NamedTuple):
    name: str
    returns: str
    parameters: list[Parameter]
    action: Any

    @classmethod
    def parse(cls, text: str, action: Any) -> Function:
        returns, name, inside = _parts(_FUNCTION, text)
        parameters = []
        for each in inside.split(", ") if inside else ():
            type, base, result, own_name, length, optional = _parts(_PARAMETER, each)
            parameters.append(Parameter(own_name, type, base, bool(result), length, bool(optional)))
        return cls(PREFIX + name, returns or "int", parameters, action)


def _parts(pattern: re.Pattern[str], text: str) -> tuple[Any, ...]:
    found = pattern.fullmatch(text)
    assert found, text
    return found.groups()

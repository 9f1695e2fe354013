"""Takes and gives strings, for a model whose ports carry their codes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ranvier.graph.source import Port
from ranvier.graph.strings import STRING_KINDS, string_array
from ranvier.graph.types import Array
from ranvier.runtime.calls import call
from ranvier.runtime.execution import Execution
from ranvier.runtime.ports import Key


class StringExecution(Execution):
    """Strings are coded when they are bound, and an output of strings is a new array."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._strings: dict[int, list[Array]] = {}

    def set_input(self, key: Key, data: Any, **region: Any) -> None:
        super().set_input(key, data, **region)
        position = self._inputs.position(key)
        self._strings[position] = [
            x.copy() for x in _strings_in([self._inputs.all[position]], [data])
        ]

    def output(self, key: Key) -> Array:
        given = [array for arrays in self._strings.values() for array in arrays]
        return _decoded(self._outputs.all[self._outputs.position(key)], super().output(key), given)

    def call(self, values: Sequence[Any]) -> list[Array]:
        """`calls.call`, with strings."""
        outputs, given = call(self, values), _strings_in(self._inputs.all, values)
        return [_decoded(*pair, given) for pair in zip(self._outputs.all, outputs, strict=True)]


def _strings_in(ports: Sequence[Port], values: Sequence[Any]) -> list[Array]:
    pairs = zip(ports, values, strict=True)
    arrays = (string_array(x) for port, x in pairs if port.vocabulary)
    return [array for array in arrays if array.dtype.kind in STRING_KINDS]


def _decoded(port: Port, array: Array, given: list[Array]) -> Array:
    return port.vocabulary.decode(array, given) if port.vocabulary else array

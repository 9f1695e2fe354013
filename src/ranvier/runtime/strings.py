"""Takes and gives strings, for a model whose ports carry their codes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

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

    def burst(self, inputs: Iterable[Any]) -> Iterator[list[Array]]:
        for item in inputs:
            values = self._in_order(item if isinstance(item, tuple) else (item,))
            for outputs in super().burst([tuple(values)]):
                yield self._all_decoded(outputs, values)

    def call(self, given: Sequence[Any]) -> list[Array]:
        """`calls.call`, with strings."""
        values = self._in_order(given)
        return self._all_decoded(call(self, values), values)

    def _in_order(self, given: Sequence[Any]) -> Sequence[Any]:
        is_mapping = (
            len(given) == 1 and type(given[0]) is not np.ndarray and isinstance(given[0], Mapping)
        )
        return self._inputs.in_order(given[0]) if is_mapping else given

    def _all_decoded(self, outputs: list[Array], values: Sequence[Any]) -> list[Array]:
        given = _strings_in(self._inputs.all, values)
        return [_decoded(*pair, given) for pair in zip(self._outputs.all, outputs, strict=True)]


def _strings_in(ports: Sequence[Port], values: Sequence[Any]) -> list[Array]:
    pairs = zip(ports, values, strict=True)
    arrays = (string_array(x) for port, x in pairs if port.vocabulary)
    return [array for array in arrays if array.dtype.kind in STRING_KINDS]


def _decoded(port: Port, array: Array, given: list[Array]) -> Array:
    return port.vocabulary.decode(array, given) if port.vocabulary else array

"""A session's inputs and outputs: what a program gives and gets, and the arrays that they become.

`formats/onnx/edges.py` is the other side of this.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.source import Port
from ranvier.graph.strings import STRING_KINDS, Vocabulary, string_array
from ranvier.graph.types import Array, DType
from ranvier.ort.errors import Fail, InvalidArgument, SessionRuntimeError
from ranvier.runtime.memory import native

Extents = list[int | str | None]
_MOST_WRITTEN_OUT = 64


@dataclass
class NodeArg:
    """An input or an output. An extent is a number, a name, or None."""

    name: str
    type: str
    shape: Extents


class TensorEdge:
    """Made of an entry in the model's metadata."""

    def __init__(self, entry: Mapping[str, Any], model: str) -> None:
        self.name: str = entry["name"]
        self.type: str = entry["type"]
        self.dtype: DType = entry["dtype"]
        self.is_optional: bool = entry["optional"]
        self.denotations: Sequence[str] = entry["denotations"]
        self._where = f"{model}, input {self.name!r}"
        self.declare(entry["shape"])

    def declare(self, shape: Extents) -> None:
        self.shape = list(shape)
        self._fixed = [(axis, dim) for axis, dim in enumerate(shape) if isinstance(dim, int)]

    @property
    def is_plain(self) -> bool:
        """Whether the value is one array, which crosses as it is."""
        return not self.is_optional

    @property
    def output_ports(self) -> int:
        return 1 if self.is_plain else 2

    def described(self, inferred: Port | None = None) -> NodeArg:
        """With any extent that turns out to be fixed filled in."""
        shape = list(self.shape)
        if inferred is not None and inferred.shape is not None and self.output_ports == 1:
            if len(shape) != len(inferred.shape):
                names = (getattr(dim, "name", None) for dim in inferred.shape)
                shape = [name if str(name).isidentifier() else None for name in names]
            pairs = zip(shape, inferred.shape, strict=True)
            shape = [found if isinstance(found, int) else stated for stated, found in pairs]
        return NodeArg(self.name, self.type, shape)

    def arrays(self, value: Any) -> list[Array | None]:
        """What the model is given for this input."""
        if value is None:
            self._expect_optional()
            return [None]
        array = value if type(value) is np.ndarray else self._as_array(value)
        if array.dtype is not self.dtype and native(array.dtype) != self.dtype:
            raise InvalidArgument(
                f"it must be {self.dtype}, not {array.dtype}",
                where=self._where,
                remedy=f"convert it with .astype({self.dtype.name!r})",
            )
        self._check_shape(array.shape)
        return [array]

    def strings_in(self, value: Any) -> list[Array]:
        """Those of an input that `arrays` has taken, which the model may pass on."""
        return []

    def value(self, arrays: Sequence[Array], given: Sequence[Array] = ()) -> Any:
        """What the program is given for this output. `given` has the strings that it gave."""
        return arrays[0] if self.is_plain else next(_unpacked(*arrays), None)

    def _as_array(self, value: Any) -> Array:
        if isinstance(value, np.ndarray):
            return np.asarray(value)
        if not isinstance(value, list):
            raise SessionRuntimeError(
                f"it is a {type(value).__name__}",
                where=self._where,
                remedy="give a NumPy array, a list or an OrtValue",
            )
        try:
            return np.array(value, self.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            cause = f"the list is not a block of {self.dtype}: {error}"
            raise SessionRuntimeError(cause, where=self._where) from None

    def _expect_optional(self) -> None:
        if not self.is_optional:
            raise Fail("it is None, but is not optional", where=self._where, remedy="give an array")

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        """Ranvier would resize a fixed extent, but programs count on ONNX Runtime's refusal.

        That takes any shape for a scalar, as it does where the rank is unknown.
        """
        if len(shape) == len(self.shape):
            for axis, extent in self._fixed:
                if shape[axis] != extent:
                    raise self._wrong_shape(shape)
        elif self.shape:
            raise self._wrong_shape(shape)

    def _wrong_shape(self, shape: tuple[int, ...]) -> InvalidArgument:
        return InvalidArgument(
            f"its shape must be {self.shape}, not {list(shape)}",
            where=self._where,
            remedy="give that shape, or use ranvier.load, which can resize a model",
        )


class SequenceEdge(TensorEdge):
    """A list of arrays, of any shapes."""

    @property
    def is_plain(self) -> bool:
        return False

    def arrays(self, value: Any) -> list[Array | None]:
        if value is None:
            self._expect_optional()
            return []
        if not isinstance(value, list):
            cause = f"it is a {type(value).__name__}"
            raise InvalidArgument(cause, where=self._where, remedy="give a list of arrays")
        for item in value:
            if not isinstance(item, np.ndarray) or native(item.dtype) != self.dtype:
                cause = f"an item is not an array of {self.dtype}"
                raise SessionRuntimeError(cause, where=self._where)
        return list(map(np.asarray, value))

    def value(self, arrays: Sequence[Array], given: Sequence[Array] = ()) -> Any:
        elements, layout = arrays
        return list(_unpacked(elements, layout)) if layout.size else None


class StringEdge(TensorEdge):
    """An array of strings, which crosses as their codes."""

    def __init__(self, entry: Mapping[str, Any], model: str) -> None:
        super().__init__(entry, model)
        self._vocabulary: Vocabulary = entry["vocabulary"]

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def output_ports(self) -> int:
        return 1

    def arrays(self, value: Any) -> list[Array | None]:
        if value is None:
            self._expect_optional()
        array = self._as_array(value)
        if array.dtype.kind not in STRING_KINDS:
            cause, remedy = f"it must be strings, not {array.dtype}", "convert it with .astype(str)"
            raise InvalidArgument(cause, where=self._where, remedy=remedy)
        self._check_shape(array.shape)
        try:
            return [self._vocabulary.encode(array)]
        except InputError as error:
            raise InvalidArgument(error.cause, where=self._where, remedy=error.remedy) from None

    def strings_in(self, value: Any) -> list[Array]:
        return [string_array(value)]

    def value(self, arrays: Sequence[Array], given: Sequence[Array] = ()) -> Any:
        return self._vocabulary.decode(arrays[0], given)


class MapEdge(StringEdge):
    """An input that is a dictionary, which crosses as its keys and its values."""

    def __init__(self, entry: Mapping[str, Any], model: str) -> None:
        super().__init__(entry, model)
        self._keys: DType = entry["keys"]

    def arrays(self, value: Any) -> list[Array | None]:
        entries = self._entries(value)
        try:
            return [self._vector(entries, self._keys), self._vector(entries.values(), self.dtype)]
        except (TypeError, ValueError, OverflowError, InputError) as error:
            raise SessionRuntimeError(
                f"it is not a {self.type}: {error}", where=self._where
            ) from None

    def strings_in(self, value: Any) -> list[Array]:
        return [string_array(list(self._entries(value).values()))]

    def _entries(self, value: Any) -> dict[Any, Any]:
        entries = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(entries, dict):
            cause = f"it is a {type(value).__name__}"
            raise InvalidArgument(cause, where=self._where, remedy="give one dictionary")
        return entries

    def _vector(self, items: Collection[Any], dtype: DType) -> Array:
        vector = np.fromiter(items, dtype, len(items))
        return self._vocabulary.encode(vector) if dtype.kind == "O" else vector


class MapsEdge(StringEdge):
    """What `ZipMap` gives: for each row of scores, a dictionary from labels to them."""

    def __init__(self, entry: Mapping[str, Any], model: str) -> None:
        super().__init__(entry, model)
        # ONNX Runtime's maps are sorted, and of a label that is listed twice the last counts.
        columns = dict(sorted({label: i for i, label in enumerate(entry["labels"])}.items()))
        self._zip, is_in_order = _zipper(tuple(columns)), tuple(columns) == entry["labels"]
        self._order = None if is_in_order else np.array(list(columns.values()))

    def described(self, inferred: Port | None = None) -> NodeArg:
        return NodeArg(self.name, self.type, [])

    def value(self, arrays: Sequence[Array], given: Sequence[Array] = ()) -> Any:
        scores = arrays[0] if self._order is None else arrays[0].take(self._order, 1)
        return self._zip(scores.tolist())


def _zipper(labels: Sequence[object]) -> Callable[[list[list[float]]], list[dict[object, float]]]:
    """A display that is written out for the labels is over twice as quick as `dict` and `zip`.

    Only numbered names go into its source.
    """
    if len(labels) > _MOST_WRITTEN_OUT:
        return lambda rows: list(map(dict, map(zip, repeat(labels), rows)))
    numbers = range(len(labels))
    entries, names = ", ".join(f"k{i}: v{i}" for i in numbers), "".join(f"v{i}," for i in numbers)
    source = f"lambda rows: [{{{entries}}} for {names} in rows]"
    return eval(source, {f"k{i}": label for i, label in enumerate(labels)})  # type: ignore[no-any-return]


_FORMS = {
    "tensor": TensorEdge,
    "sequence": SequenceEdge,
    "strings": StringEdge,
    "map": MapEdge,
    "maps": MapsEdge,
}


def edges_of(entries: Sequence[Mapping[str, Any]], model: str) -> dict[str, TensorEdge]:
    return {entry["name"]: _FORMS[entry["form"]](entry, model) for entry in entries}


def _unpacked(elements: Array, layout: Array) -> Iterator[Array]:
    numbers, start = iter(layout[1:].tolist()), 0
    for rank in numbers:
        shape = list(islice(numbers, rank))
        end = start + math.prod(shape)
        yield elements[start:end].reshape(shape)
        start = end

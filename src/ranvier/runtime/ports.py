"""Checks what a caller gives for a model's inputs and outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import Error, InputError, ShapeError
from ranvier.graph.limits import MAX_EXTENT, MAX_RANK
from ranvier.graph.source import Port
from ranvier.graph.strings import STRING_KINDS, string_array
from ranvier.graph.types import Array, show_shape, u8
from ranvier.runtime import memory
from ranvier.runtime.guard import out_of_memory
from ranvier.runtime.plans.variants import axis_symbol

Key = int | str
Shapes = Mapping[Any, Sequence[Any]]
_MOST_LISTED = 12


class Ports:
    """A model's inputs, or its outputs, by position or by name."""

    def __init__(self, ports: Sequence[Port], kind: str, model: str) -> None:
        self.all, self._kind, self._model = tuple(ports), kind, model
        # Where names repeat, the first has it.
        self._positions: dict[Key, int] = {p.name: i for i, p in reversed(list(enumerate(ports)))}
        self._names = dict(self._positions).keys() if len(self._positions) == len(ports) else None
        self._positions.update((i, i) for i in range(len(ports)))

    def position(self, key: Key) -> int:
        try:
            return self._positions[key]
        except (KeyError, TypeError):
            raise self._error(
                f"there is no {self._kind} {key!r}", "give a position or a name"
            ) from None

    def in_order(self, given: Sequence[Any]) -> Sequence[Any]:
        """One value for each input, from values in order or from one mapping."""
        if len(given) == 1 and type(given[0]) is not np.ndarray and isinstance(given[0], Mapping):
            if given[0].keys() == self._names:
                return [given[0][port.name] for port in self.all]
            placed = {self.position(key): value for key, value in given[0].items()}
            self.expect_all(placed)
            return [placed[position] for position in range(len(placed))]
        if len(given) != len(self.all):
            count = f"{len(self.all)} input{'s' * (len(self.all) != 1)}"
            raise self._error(
                f"the model takes {count}, but got {len(given)}", "give one array each"
            )
        return given

    def arrays(self, given: Sequence[Any]) -> list[Array | None]:
        pairs = zip(self.all, self.in_order(given), strict=True)
        return [input_array(port, value, self._model) for port, value in pairs]

    def expect_all(self, placed: Mapping[int, object]) -> None:
        if len(placed) < len(self.all):
            names = ", ".join(repr(p.name) for i, p in enumerate(self.all) if i not in placed)
            raise self._error(f"nothing was given for {names}", "give an array or None for each")

    def reshaped(self, shapes: Shapes | None) -> tuple[Port, ...]:
        """The ports with these shapes, in which a string is a symbol and None or -1 is unknown."""
        if shapes is not None and not isinstance(shapes, Mapping):
            raise self._error(f"shapes is {shapes!r}", "give a mapping from inputs to shapes")
        ports = list(self.all)
        for key, shape in (shapes or {}).items():
            position = self.position(key)
            shape = shape.tolist() if isinstance(shape, np.ndarray) else shape
            if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK:
                raise self._error(f"{shape!r} is not a shape", f"give up to {MAX_RANK} extents")
            extents = (self._extent(dim, position, axis) for axis, dim in enumerate(shape))
            ports[position] = ports[position]._replace(shape=tuple(extents))
        return tuple(ports)

    def _extent(self, dim: object, position: int, axis: int) -> Dim:
        if isinstance(dim, str) and dim:
            return dims.symbol(dim)
        if isinstance(dim, Expr) and dim.name:
            return dim
        if isinstance(dim, int | np.integer) and 0 <= dim <= MAX_EXTENT:
            return int(dim)
        if dim is None or (isinstance(dim, int | np.integer) and dim == -1):
            return axis_symbol(position, axis)
        raise self._error(f"{dim!r} is not an extent", "give a size, a symbol's name, or None")

    def _error(self, cause: str, remedy: str) -> InputError:
        listed = [f"{p.name!r} {p.dtype}{show_shape(p.shape)}" for p in self.all[:_MOST_LISTED]]
        listed += ["..."] * (len(self.all) > _MOST_LISTED)
        known = f"the {self._kind}s are {', '.join(listed)}" if listed else "there are none"
        return InputError(cause, where=self._model, remedy=f"{remedy}: {known}")


def input_array(port: Port, data: Any, model: str) -> Array | None:
    """The data as an array of the port's type and rank, with no copy if it is an array already."""
    if data is None:
        return None
    try:
        if port.vocabulary and (strings := string_array(data)).dtype.kind in STRING_KINDS:
            data = port.vocabulary.encode(strings)
        array = data if type(data) is np.ndarray else memory.as_array(data)
        if array is None and memory.is_pool(data):
            array = _from_pool(port, data, None, 0, None)
        elif array is None:
            array = memory.converted(data, port.dtype)
        if memory.native(array.dtype) != port.dtype:
            raise InputError(
                f"it must be {port.dtype}, not {array.dtype}", remedy=_conversion(port, array)
            )
        if port.shape is not None and array.ndim != len(port.shape):
            raise _wrong_rank(port, array)
    except Error as error:
        error.where = f"{model}, input {port.name!r}"
        raise
    except MemoryError as error:
        raise out_of_memory(f"{model}, input {port.name!r}", error) from error
    return array


def input_region(
    port: Port, pool: Any, shape: Sequence[int] | None, offset: int, length: int | None, model: str
) -> Array | None:
    """Part of a pool as an array for the port."""
    try:
        array = _from_pool(port, pool, shape, offset, length)
    except Error as error:
        error.where = f"{model}, input {port.name!r}"
        raise
    return input_array(port, array, model)


def output_region(port: Port, pool: Any, offset: int, length: int | None, model: str) -> Array:
    """The bytes that an output may be written to."""
    try:
        array = memory.as_array(pool, writable=True)
        if array is not None and array.dtype not in (port.dtype, u8):
            raise InputError(
                f"the buffer must be {port.dtype}, not {array.dtype}",
                remedy=f"give an array of {port.dtype}, or plain bytes",
            )
        return memory.region(pool if array is None else array, offset, length, writable=True)
    except Error as error:
        error.where = f"{model}, output {port.name!r}"
        raise


def expect_seconds(value: object, what: str, model: str) -> None:
    if not isinstance(value, int | float | np.integer | np.floating) or math.isnan(value):
        raise InputError(f"{what} is {value!r}", where=model, remedy="give seconds, or None")


def _from_pool(
    port: Port, pool: Any, shape: Sequence[int] | None, offset: int, length: int | None
) -> Array:
    # Unless the caller says which bytes are meant, more than enough is a mistake too.
    exact = shape is None and not offset and length is None
    if shape is None and port.shape is not None:
        shape = dims.static_shape(port.shape)
    if not isinstance(shape, list | tuple) or not all(
        isinstance(extent, int | np.integer) and extent >= 0 for extent in shape
    ):
        raise InputError("plain memory needs a shape of sizes", remedy="give them as `shape`")
    shape = tuple(map(int, shape))
    raw, needed = memory.region(pool, offset, length), memory.size_in_bytes(shape, port.dtype)
    if raw.size < needed or (exact and raw.size != needed):
        raise InputError(
            f"{port.dtype}{list(shape)} takes {needed:,} bytes, but the region has {raw.size:,}",
            remedy="correct the shape, the offset or the length",
        )
    return memory.typed(raw, shape, port.dtype)


def _conversion(port: Port, array: Array) -> str:
    if port.vocabulary:
        return "give strings, of which those integers are the codes"
    if port.quantization and array.dtype.kind == "f":
        scale, zero_point = port.quantization.scale, port.quantization.zero_point
        return f"quantize it: round(x / {scale:.6g}) + {zero_point}, clipped, as {port.dtype}"
    return f"convert it with .astype({port.dtype.name!r})"


def _wrong_rank(port: Port, array: Array) -> ShapeError:
    lacks_batch = port.shape is not None and len(port.shape) == array.ndim + 1
    return ShapeError(
        f"it must have the shape {show_shape(port.shape)}, not {list(array.shape)}",
        remedy="add the batch axis, as in x[None]" if lacks_batch else "reshape the array",
    )

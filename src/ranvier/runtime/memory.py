"""Views the caller's memory as arrays, checking it, and allocates the runtime's own."""

from __future__ import annotations

import math
import mmap
import operator
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.limits import check_tensor_size
from ranvier.graph.types import Array, DType, u8
from ranvier.native import arrays
from ranvier.native.memory import data_address
from ranvier.runtime.guard import out_of_memory


def aligned_bytes(nbytes: int) -> Array:
    try:
        return arrays.aligned_bytes(nbytes)
    except MemoryError as error:
        raise out_of_memory(f"allocating {nbytes:,} bytes") from error


def size_in_bytes(shape: Sequence[int], dtype: DType) -> int:
    check_tensor_size(shape, dtype.itemsize)
    return math.prod(shape) * dtype.itemsize


def empty(shape: Sequence[int], dtype: DType) -> Array:
    return typed(aligned_bytes(size_in_bytes(shape, dtype)), shape, dtype)


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    array = empty(shape, dtype)
    array[...] = 0
    return array


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder()


def copy(array: Array) -> Array:
    """The same values where any device can use them."""
    result = empty(array.shape, native(array.dtype))
    result[...] = array
    return result


def typed(raw: Array, shape: Sequence[int], dtype: DType) -> Array:
    """The first of these bytes as a tensor."""
    return np.ndarray(shape, dtype, raw)


def is_bindable(array: Array) -> bool:
    """Whether a device can use the array where it lies."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def is_same(a: Array, b: Array) -> bool:
    """Whether two contiguous arrays are the same bytes."""
    return a.nbytes == b.nbytes and data_address(a) == data_address(b)


def is_pool(data: object) -> bool:
    """Whether this is plain memory, with no type or shape of its own."""
    return isinstance(data, bytes | bytearray | memoryview | mmap.mmap) or hasattr(data, "buf")


def as_array(data: Any, writable: bool = False) -> Array | None:
    """The data with no copy, if it knows its own type and shape."""
    if isinstance(data, np.ndarray):
        return np.asarray(data)
    if hasattr(data, "__dlpack__"):
        return _from_dlpack(data, writable)
    if hasattr(data, "__array__") and not writable:
        return np.asarray(data)
    return None


def converted(data: object, dtype: DType) -> Array:
    """Python's numbers, or lists of them, as an array. Nothing but precision may be lost."""
    try:
        given = np.asarray(data)
        with np.errstate(all="ignore"):
            array = given.astype(dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"this {type(data).__name__} is not a block of numbers", remedy="give a NumPy array"
        ) from error
    if given.dtype.kind not in "biuf" or (dtype.kind in "biu" and (array != given).any()):
        raise InputError(f"the values are not all {dtype}", remedy=f"give an array of {dtype}")
    return array


def region(pool: Any, offset: int = 0, length: int | None = None, writable: bool = False) -> Array:
    """Bytes of an array, a DLPack tensor, a `SharedMemory` or any buffer, with no copy."""
    raw = _bytes_of(pool, writable)
    if writable and not raw.flags.writeable:
        raise InputError("the memory is read-only", remedy="give memory that can be written")
    try:
        start = operator.index(offset)
        end = max(start, raw.size) if length is None else start + operator.index(length)
    except TypeError:
        raise InputError(f"offset {offset!r} and length {length!r} must be integers") from None
    if not 0 <= start <= end <= raw.size:
        raise InputError(
            f"bytes {start:,} to {end:,} do not lie inside a pool of {raw.size:,}",
            remedy="correct the offset or the length",
        )
    return raw[start:end]


def overlaps(written: Sequence[Array], read: Sequence[Array]) -> Iterator[tuple[int, int]]:
    """Pairs of contiguous arrays that share bytes, not both only read, counting through both lists.

    Each written array that overlaps anything is in at least one.
    """
    both = [*written, *read]
    starts = sorted([(data_address(array), i) for i, array in enumerate(both) if array.size])
    # Of the arrays passed so far, the end and the number of those that reach furthest.
    furthest = furthest_written = (0, 0)
    for start, i in starts:
        end, other = furthest if i < len(written) else furthest_written
        if start < end:
            yield min(i, other), max(i, other)
        reach = start + both[i].nbytes, i
        furthest = max(furthest, reach)
        if i < len(written):
            furthest_written = max(furthest_written, reach)


def _bytes_of(pool: Any, writable: bool) -> Array:
    array = as_array(pool, writable)
    if array is None:
        try:
            return np.frombuffer(getattr(pool, "buf", pool), u8)
        except (TypeError, ValueError, BufferError) as error:
            raise InputError(
                f"this {type(pool).__name__} cannot be used as memory: {error}",
                remedy="give an array, a DLPack tensor, or an open, contiguous buffer",
            ) from error
    if not array.flags.c_contiguous or array.dtype.hasobject:
        raise InputError(
            "the memory is not one run of numbers", remedy="give a C-contiguous numeric array"
        )
    return array.reshape(-1).view(u8)


def _from_dlpack(tensor: Any, writable: bool) -> Array:
    try:
        array = np.from_dlpack(tensor)
        if not writable or array.flags.writeable:
            return array
        # NumPy marks imports read-only to be safe. DLPack's first version has no such flag, so
        # a producer that will export by it is handing over memory that may be written.
        tensor.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"the DLPack tensor cannot be used: {error}",
            remedy="give a plain tensor in host memory" + " that can be written" * writable,
        ) from error
    interface = array.__array_interface__ | {"data": (data_address(array), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))

"""Generated code as built-in functions of Python, which cost less to call than ctypes.

`backends/llvm/builtin.py` writes them.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ranvier.graph.types import Array, i64
from ranvier.native.memory import Code, data_address, function_address

NO_ARGUMENTS, ARGUMENTS = 0x4, 0x80  # METH_NOARGS and METH_FASTCALL
_HEADER = object.__basicsize__
# The place of `PyArray_NewFromDescr` in NumPy's table of functions.
_NEW_FROM_DESCR = 94


# These two are no enumerations, which would take half a millisecond of every start.
class Api:
    """The words of `API`: what built-in functions need of Python and of NumPy."""

    RELEASE_GIL = 0
    TAKE_GIL = 1
    NEW_INTEGER = 2
    NEW_REFERENCE = 3
    CALL = 4
    CALL_WITH = 5
    SET_ITEM = 6
    MOVE_BYTES = 7
    NEW_ARRAY = 8
    # Objects.
    NONE = 9
    ELLIPSIS = 10
    NDARRAY = 11
    NDARRAY_COPY = 12
    # Where a `dtype` has its size.
    ITEMSIZE_OFFSET = 13


class TakerWord:
    """The words of a function that gives a growing buffer's contents as a new array."""

    API = 0
    DTYPE = 1
    RANK = 2
    # The addresses of the extents, and of the buffer's row.
    EXTENTS = 3
    ROW = 4
    # What is called instead, if the buffer is large or has no memory.
    OTHERWISE = 5
    COUNT = 6


class BuiltinOffsets(NamedTuple):
    """Where an image has them. Only one with outputs in growing buffers has `take`."""

    launch: int
    copy_into: int
    copy_of: int
    take: int | None


def _python_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _api() -> Array:
    python = ctypes.pythonapi
    functions = (
        python.PyEval_SaveThread,
        python.PyEval_RestoreThread,
        python.PyLong_FromLong,
        python.Py_IncRef,
        python.PyObject_CallNoArgs,
        python.PyObject_CallOneArg,
        python.PyObject_SetItem,
        ctypes.memmove,
    )
    open_capsule = _python_function("PyCapsule_GetPointer", _POINTER, _OBJECT, _POINTER)
    core, itemsize_offset = ("core", 16) if np.__version__.startswith("1.") else ("_core", 24)
    table = open_capsule(sys.modules[f"numpy.{core}._multiarray_umath"]._ARRAY_API, None)
    new_array = ctypes.c_int64.from_address(table + 8 * _NEW_FROM_DESCR).value
    objects = None, ..., ndarray, ndarray.copy
    words = [*map(function_address, functions), new_array, *map(id, objects)]
    return np.array([*words, _HEADER + itemsize_offset], i64)


_OBJECT, _POINTER = ctypes.py_object, ctypes.c_void_p
_NEW_FUNCTION = _python_function("PyCFunction_NewEx", _OBJECT, _POINTER, _OBJECT, _OBJECT)
_API = _api()
API = data_address(_API)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Builtin:
    """A C function that takes an array of words as its `self`."""

    def __init__(self, name: bytes, code: Code, offset: int, flags: int = NO_ARGUMENTS) -> None:
        self._code, self._definition = code, _MethodDef(name, code.address + offset, flags, None)

    def bound_to(self, words: Array, *kept: object) -> Callable[..., Any]:
        """The function keeps its code alive, and whatever else the words point to."""
        definition, in_place_of_module = ctypes.addressof(self._definition), (self, kept)
        function: Callable[..., Any] = _NEW_FUNCTION(definition, words, in_place_of_module)
        return function


class _Copying:
    """Copies arrays of numbers. NumPy's checks take several times as long as a small copy, so the
    first image to be loaded replaces these definitions for the process.

    `into(target, value)` copies only an `ndarray` of the target's very type and shape, and says
    whether it did. `of(array)` is `array.copy()`.
    """

    def __init__(self) -> None:
        self.into: Callable[[Array, object], int] = copy_if_alike
        self.of: Callable[[Array], Array] = ndarray.copy

    def offer(self, code: Code, offsets: BuiltinOffsets) -> None:
        if self.into is copy_if_alike:
            self.into = Builtin(b"copy_into", code, offsets.copy_into, ARGUMENTS).bound_to(_API)
            self.of = Builtin(b"copy_of", code, offsets.copy_of, ARGUMENTS).bound_to(_API)


def copy_if_alike(target: Array, value: object) -> bool:
    if type(value) is not ndarray or value.dtype is not target.dtype or value.shape != target.shape:
        return False
    target[...] = value
    return True


copying = _Copying()

"""Generated code as a built-in function of Python, which costs less to call than ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from ranvier.graph.types import Array
from ranvier.native.memory import Code, function_address

_python = ctypes.pythonapi
# The functions that `Slot.PYTHON` leads to.
_API = (ctypes.c_int64 * 3)(
    *map(
        function_address,
        (_python.PyEval_SaveThread, _python.PyEval_RestoreThread, _python.PyLong_FromLong),
    )
)
API = ctypes.addressof(_API)
_NEW = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)(
    ("PyCFunction_NewEx", _python)
)
_METH_NOARGS = 4


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Builtin:
    """A C function that takes an array as its `self`, and no arguments."""

    def __init__(self, code: Code, offset: int) -> None:
        self._code = code
        self._definition = _MethodDef(b"launch", code.address + offset, _METH_NOARGS, None)

    def bound_to(self, array: Array) -> Callable[[], int]:
        # In the place of its module, the function keeps its code and its definition alive.
        function: Callable[[], int] = _NEW(ctypes.addressof(self._definition), array, self)
        return function

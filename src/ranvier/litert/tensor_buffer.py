"""As `ai_edge_litert.tensor_buffer`."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy import ndarray

from ranvier.graph.types import Array, DType, u8
from ranvier.litert.errors import InterpreterRuntimeError, InterpreterValueError
from ranvier.native.builtin import copying


class TensorBuffer:
    """Memory that a compiled model reads or writes in place. Reads and writes convert nothing."""

    # A model that finds this unchanged need not look at each of its buffers again.
    _destroyed = 0

    def __init__(self, array: Array) -> None:
        self._array: Array | None = array
        self._dtype: DType | None = array.dtype
        self._shape, self._elements = array.shape, array.reshape(-1)
        # Equal for buffers that can stand in for each other.
        self._form: object = array.dtype, array.shape, array.flags.writeable

    @classmethod
    def create_from_host_memory(cls, data_array: Array) -> Self:
        """A buffer of one axis that shares the array's memory, whatever its alignment."""
        _expect_array(data_array)
        if not data_array.flags.c_contiguous:
            raise InterpreterValueError(
                "data_array must be C-contiguous", remedy="copy it with numpy.ascontiguousarray"
            )
        return cls(np.asarray(data_array).reshape(-1))

    def write(self, data_array: Array) -> None:
        """Copy the array's bytes to the buffer's start."""
        if self._array is not None and copying.into(self._array, data_array):
            return
        _expect_array(data_array)
        self._start(data_array.nbytes)[:] = np.ascontiguousarray(data_array).reshape(-1).view(u8)

    def read(self, num_elements: int, output_dtype: Any) -> Array:
        """A copy of the buffer's first bytes, as so many elements of this type."""
        own, elements = self._dtype, self._elements
        is_alike = own is not None and (output_dtype is own.type or output_dtype is own)
        if is_alike and type(num_elements) is int and num_elements == len(elements):
            return copying.of(elements)
        result = np.empty(num_elements, _checked(output_dtype))
        result.reshape(-1).view(u8)[:] = self._start(result.nbytes)
        return result

    def get_tensor_details(self) -> dict[str, Any]:
        self._start(0)
        return {"dtype": self._elements.dtype.name, "shape": list(self._shape)}

    def destroy(self) -> None:
        self._array = self._dtype = self._form = None
        self._elements = np.empty(0, u8)
        TensorBuffer._destroyed += 1

    def _start(self, nbytes: int) -> Array:
        if self._array is None:
            raise InterpreterRuntimeError("the TensorBuffer has been destroyed")
        if nbytes > self._array.nbytes:
            raise InterpreterRuntimeError(
                f"{nbytes:,} bytes is larger than the tensor buffer's {self._array.nbytes:,}",
                remedy=f"give up to {self._array.size:,} elements of {self._array.dtype}",
            )
        return self._elements.view(u8)[:nbytes]


def array_in(buffer: object) -> Array:
    if not isinstance(buffer, TensorBuffer):
        raise InterpreterValueError(
            f"a {type(buffer).__name__} is not a TensorBuffer",
            remedy="write it to one from create_input_buffers()",
        )
    if buffer._array is None:
        raise InterpreterValueError("the TensorBuffer has been destroyed")
    return buffer._array


def _expect_array(data: object) -> None:
    if not isinstance(data, ndarray):
        raise InterpreterValueError("data_array must be a NumPy array")
    _checked(data.dtype)


def _checked(given: Any) -> DType:
    """float64 is refused, as in LiteRT: its bytes would be taken for float32."""
    try:
        dtype: DType = np.dtype(given)
    except TypeError:
        raise InterpreterValueError(f"Unsupported dtype: {given}") from None
    is_number = dtype.kind in "biuf" or dtype.type.__module__ == "ml_dtypes"
    if not is_number or dtype == np.float64 or not dtype.isnative:
        remedy = "use the tensor's own type, from get_tensor_details()"
        raise InterpreterValueError(f"Unsupported dtype: {dtype}", remedy=remedy)
    return dtype

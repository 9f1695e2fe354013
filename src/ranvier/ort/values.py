"""`OrtValue`: an array that is shared with the caller, or whatever else a model gave."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.types import Array
from ranvier.native.memory import data_address
from ranvier.ort.elements import code_of, dtype_of, type_name
from ranvier.ort.errors import SessionRuntimeError, SessionTypeError
from ranvier.ort.hardware import OrtMemoryInfo, expect_host
from ranvier.runtime import memory

_DLPACK_CPU = 1, 0


class OrtValue:
    """Made by its class methods, or by a run."""

    def __init__(self, contents: Any) -> None:
        self._contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """It shares the array's memory, unless that is not contiguous."""
        expect_host(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise SessionRuntimeError(
                f"an OrtValue cannot be made of a {type(numpy_obj).__name__}",
                remedy="give a NumPy array",
            )
        dtype_of(numpy_obj.dtype)
        array = np.asarray(numpy_obj)
        return cls(array if memory.is_bindable(array) else memory.copy(array))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """The same bits as another type, such as bfloat16 for an array of uint16."""
        array, dtype = cls.ortvalue_from_numpy(data).numpy(), dtype_of(onnx_element_type)
        if array.itemsize != dtype.itemsize:
            raise SessionRuntimeError(f"{array.dtype} and {dtype} are of different sizes")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        expect_host(memory_info.name if memory_info else device_type)
        return cls(memory.zeros(_checked_shape(shape), dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """From a DLPack tensor or capsule, whose memory it shares."""
        tensor = data if hasattr(data, "__dlpack__") else _Exporter(data)
        try:
            array = memory.as_array(tensor, writable=True)
        except InputError as error:
            raise SessionRuntimeError(error.cause, remedy=error.remedy) from error
        assert array is not None
        return cls.ortvalue_from_numpy(array)

    def numpy(self) -> Array:
        """The tensor itself, not a copy."""
        if not isinstance(self._contents, np.ndarray):
            raise SessionRuntimeError("this OrtValue is not a tensor")
        return self._contents

    def update_inplace(self, data: Array | OrtValue) -> None:
        source, target = contents_of(data), self.numpy()
        if not isinstance(source, np.ndarray):
            raise SessionTypeError("data must be a NumPy array or an OrtValue")
        if source.size != target.size or source.itemsize != target.itemsize:
            raise SessionRuntimeError(
                f"{source.dtype}{list(source.shape)} does not fit "
                f"an OrtValue of {target.dtype}{list(target.shape)}"
            )
        target[...] = source.reshape(target.shape).view(target.dtype)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return data_address(self.numpy()) if self.numpy().size else 0

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def element_type(self) -> int:
        return code_of(self._first_tensor().dtype)

    def data_type(self) -> str:
        if isinstance(self._contents, list) and not self.is_tensor_sequence():
            key = "string" if isinstance(next(iter(self._contents[0])), str) else "int64"
            return f"seq(map({key},tensor(float)))"
        name = type_name(self._first_tensor().dtype)
        return name if self.is_tensor() else f"seq({name})"

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        items = self._contents
        return isinstance(items, list) and all(isinstance(item, np.ndarray) for item in items)

    def is_sparse_tensor(self) -> bool:
        return False

    def to_dlpack(self) -> Any:
        return self.numpy().__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    # ONNX Runtime wraps a native object, which some programs reach for.
    def _get_c_value(self) -> Self:
        return self

    _ortvalue = property(_get_c_value)

    def _first_tensor(self) -> Array:
        is_sequence = self.is_tensor_sequence() and self._contents
        first: Array = self._contents[0] if is_sequence else self.numpy()
        return first


class OrtValueVector(list[OrtValue]):
    push_back = list.append

    def reserve(self, size: int) -> None:
        """A list finds its own room."""

    def shrink_to_fit(self) -> None:
        """See `reserve`."""

    def element_type_at(self, index: int) -> int:
        return self[index].element_type()

    def dlpack_at(self, index: int) -> Any:
        return self[index].to_dlpack()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None) -> list[Any]:
        capsules = [value.to_dlpack() for value in self]
        return capsules if to_tensor is None else list(map(to_tensor, capsules))


def contents_of(value: Any) -> Any:
    """What an `OrtValue` holds, be it ours or ONNX Runtime's. Anything else is its own contents."""
    if isinstance(value, OrtValue):
        return value._contents
    if hasattr(value, "is_tensor_sequence") and value.is_tensor():
        return value.numpy()
    return value


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise SessionRuntimeError(f"{len(src)} tensors cannot be copied to {len(dst)}")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def array_at(pointer: int, element_type: Any, shape: Sequence[int]) -> Array:
    """The caller's memory, which only the caller can vouch for."""
    dtype, extents = dtype_of(element_type), _checked_shape(shape)
    size = memory.size_in_bytes(extents, dtype)
    if not size:
        return np.empty(extents, dtype)
    if pointer <= 0:
        raise SessionRuntimeError(f"{pointer} is not the address of a buffer")
    return np.ndarray(extents, dtype, memoryview((ctypes.c_char * size).from_address(pointer)))


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(hasattr(extent, "__index__") and extent >= 0 for extent in shape):
        raise SessionRuntimeError(f"{shape!r} is not a shape", remedy="give a size for each axis")
    return tuple(map(int, shape))


class _Exporter:
    """A capsule as a DLPack tensor."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

"""Element types, tensor types and quantization."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ranvier.graph.dims import Dim, Shape, product, static_shape
from ranvier.graph.errors import ShapeError

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
DType: TypeAlias = "np.dtype[Any]"

boolean: DType = np.dtype(np.bool_)
i8: DType = np.dtype(np.int8)
i16: DType = np.dtype(np.int16)
i32: DType = np.dtype(np.int32)
i64: DType = np.dtype(np.int64)
u8: DType = np.dtype(np.uint8)
u16: DType = np.dtype(np.uint16)
u32: DType = np.dtype(np.uint32)
u64: DType = np.dtype(np.uint64)
f16: DType = np.dtype(np.float16)
f32: DType = np.dtype(np.float32)
f64: DType = np.dtype(np.float64)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_float(dtype: DType) -> bool:
    """True for NumPy's floats, and for the bfloat16 and float8 of ml-dtypes."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def integer_range(dtype: DType) -> tuple[int, int]:
    bits = 8 * dtype.itemsize
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if dtype.kind == "i" else (0, (1 << bits) - 1)


def show_shape(shape: Shape | None) -> str:
    return "[*]" if shape is None else f"[{', '.join(map(str, shape))}]"


class Quantization(NamedTuple):
    """`real = scale * (stored - zero_point)`, for the whole tensor or along one axis."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    @classmethod
    def per_tensor(cls, scale: float, zero_point: int = 0) -> Quantization:
        return cls((float(scale),), (int(zero_point),))

    @property
    def scale(self) -> float:
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        return self.zero_points[0]


class TensorType(NamedTuple):
    """An element type and a shape. Inside a graph the rank is always known."""

    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def is_static(self) -> bool:
        return static_shape(self.shape) is not None

    def with_shape(self, *shape: Dim) -> TensorType:
        return TensorType(self.dtype, shape)

    def with_extent(self, axis: int, extent: Dim) -> TensorType:
        return self.with_shape(*self.shape[:axis], extent, *self.shape[axis + 1 :])

    def with_dtype(self, dtype: DType) -> TensorType:
        return TensorType(dtype, self.shape)

    def expect_rank(self, rank: int) -> Shape:
        if self.rank != rank:
            raise ShapeError(f"an operand must have {rank} dimensions, but is {self}")
        return self.shape

    def expect_axis(self, axis: int) -> Dim:
        if not 0 <= axis < self.rank:
            raise ShapeError(f"an operand of type {self} has no axis {axis}")
        return self.shape[axis]

    def expect_dtype(self, *dtypes: DType) -> None:
        if self.dtype not in dtypes:
            raise ShapeError(f"an operand must be {' or '.join(map(str, dtypes))}, but is {self}")

    def __str__(self) -> str:
        return f"{self.dtype}{show_shape(self.shape)}"

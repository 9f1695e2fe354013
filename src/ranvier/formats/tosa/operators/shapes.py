"""Constants, and the operators on shapes. A shape is a vector of int64 with symbolic contents."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import add, mul, sub

import numpy as np

from ranvier.formats.tosa.elements import without_repeats
from ranvier.formats.tosa.operators.numbers import scalar
from ranvier.formats.tosa.operators.table import STORED, Site, invalid, operator
from ranvier.formats.tosa.program import Elided
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import is_float, show_shape
from ranvier.ops.tensor import Tensor

_UNARY = "shape:r -> shape:r"
_BINARY = "shape:r shape:r -> shape:r"
_ARITHMETIC: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add_shape": add,
    "sub_shape": sub,
    "mul_shape": mul,
    "max_shape": dims.maximum,
    "min_shape": dims.minimum,
}
_DIVISIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "div_floor_shape": dims.floor_divide,
    "div_ceil_shape": dims.ceil_divide,
    "mod_shape": lambda a, b: a % b,
}
_LARGEST_SIZE = (1 << 62) - 1


@operator("const", "-> T:*", f"{STORED} i4 i48")
@operator("const_shape", "-> shape:*")
def constant(site: Site) -> Tensor:
    values, dtype = site.operation.attributes.get("values"), site.result_dtype
    if isinstance(values, Elided):
        raise UnsupportedError(
            f"the contents of the constant {values.resource!r} were left out of the file",
            remedy="print the model without eliding large constants",
        )
    if not isinstance(values, np.ndarray):
        raise invalid("the constant has no contents")
    # A quantized constant is written as signless integers.
    is_quantized = site.operation.results[0].type.quantization is not None
    if values.dtype != dtype and (is_float(values.dtype) or not is_quantized):
        raise invalid(f"the constant holds {values.dtype}, but its type is {site.result_element}")
    # A splat takes no room in the file, so the builder decides whether it is worth writing out.
    stored = without_repeats(values)
    return Tensor(site.builder, site.builder.constant(stored, dtype)).broadcast_to(*values.shape)


def _arithmetic(function: Callable[[Dim, Dim], Dim], site: Site, a: Tensor, b: Tensor) -> Tensor:
    sizes = list(map(function, site.sizes(a), site.sizes(b)))
    fit = (abs(size) <= _LARGEST_SIZE for size in sizes if isinstance(size, int))
    site.require(*fit, because="the sizes overflow")
    return site.shape(sizes)


def _division(function: Callable[[Dim, Dim], Dim], site: Site, a: Tensor, b: Tensor) -> Tensor:
    site.require(*(size >= 0 for size in site.sizes(a)), because="a dividend cannot be negative")
    site.require(*(size >= 1 for size in site.sizes(b)), because="a divisor must be positive")
    return _arithmetic(function, site, a, b)


for _kind, _function in _ARITHMETIC.items():
    operator(_kind, _BINARY)(partial(_arithmetic, _function))
for _kind, _function in _DIVISIONS.items():
    operator(_kind, _BINARY)(partial(_division, _function))


@operator("dim", "T:* -> shape:1", STORED)
def dim(site: Site, x: Tensor) -> Tensor:
    return site.shape([x.shape[site.axis(x)]])


@operator("concat_shape", "shape:*... -> shape:*")
def concat_shape(site: Site, *shapes: Tensor) -> Tensor:
    parts = [site.sizes(shape) for shape in shapes]
    site.require(all(parts), because="an empty shape cannot be concatenated")
    return site.shape([size for part in parts for size in part])


@operator("slice_shape", "shape:* i32:1 i32:1 -> shape:*")
def slice_shape(site: Site, shape: Tensor, start: Tensor, size: Tensor) -> Tensor:
    first, count = (site.sizes(scalar(site, x, "a slice's bound"))[0] for x in (start, size))
    declared = site.operation.results[0].type.fixed_shape
    assert declared is not None
    count = site.equal(count, declared[0], because="the size must be the result's length")
    site.require(count >= 1, because="a slice cannot be empty")
    return shape.slice(0, first, count)


@operator("exp2_shape", _UNARY)
def exp2_shape(site: Site, shape: Tensor) -> Tensor:
    for size in site.sizes(shape):
        site.require(size >= 0, size <= 62, because=f"the exponent {size} must be 0 to 62")
    return shape.like(1) << shape


def _logarithm(rounds_up: bool, site: Site, shape: Tensor) -> Tensor:
    sizes = site.sizes(shape)
    site.require(*(size >= 1 for size in sizes), because="a logarithm needs a positive size")
    return 64 - (shape - 1).unary("clz") if rounds_up else 63 - shape.unary("clz")


operator("log2_ceil_shape", _UNARY)(partial(_logarithm, True))
operator("log2_floor_shape", _UNARY)(partial(_logarithm, False))


@operator("assert_equal_shape", "shape:r shape:r ->")
def assert_equal_shape(site: Site, a: Tensor, b: Tensor) -> tuple[()]:
    these, those = site.sizes(a), site.sizes(b)
    if site.flag("allow_broadcast"):
        site.builder.facts.broadcast(these, those)
    else:
        because = f"the shapes {show_shape(these)} and {show_shape(those)} must be equal"
        for this, that in zip(these, those, strict=True):
            site.equal(this, that, because=because)
    return ()

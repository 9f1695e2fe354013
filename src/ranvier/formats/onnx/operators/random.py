"""Random tensors. They differ between runs of one execution, and from ONNX Runtime's."""

from __future__ import annotations

import numpy as np

from ranvier.formats.onnx.call import Call, lowers
from ranvier.formats.onnx.document import RANDOM_FILLS
from ranvier.formats.recipes.random import Generator
from ranvier.graph.types import f32, i32, u32, u64
from ranvier.ops.tensor import Tensor


def _generator(call: Call) -> Generator:
    assert call.scope.epoch is not None
    if "seed" in call.attributes:
        seed = int(np.float32(call.real("seed")).view(u32))
    else:
        seed = next(call.scope.serial_numbers) << 32
    return Generator(call.constant(0, u64), seed, stream=call.scope.epoch)


@lowers(*RANDOM_FILLS)
def fill(call: Call) -> Tensor:
    if call.name.endswith("Like"):
        shape, dtype = call[0].shape, call[0].dtype
    else:
        shape, dtype = tuple(call.several("shape", int)), f32
    if "Normal" in call.name:
        result = _generator(call).normal(shape) * call.real("scale", 1) + call.real("mean", 0)
    else:
        low, high = call.real("low", 0), call.real("high", 1)
        result = _generator(call).uniform(shape) * (high - low) + low
    return result.cast(call.dtype("dtype", dtype))


@lowers("Bernoulli")
def bernoulli(call: Call) -> Tensor:
    hits = _generator(call).uniform(call[0].shape).compare("<", call[0].cast(f32))
    return hits.cast(call.dtype("dtype", call[0].dtype))


@lowers("Multinomial")
def multinomial(call: Call) -> Tensor:
    classes = _generator(call).multinomial(call[0], call.integer("sample_size", 1))
    return classes.cast(call.dtype("dtype", i32))

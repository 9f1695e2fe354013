"""Random tensors. They differ between runs of one execution, and from ONNX Runtime's."""

from __future__ import annotations

import numpy as np

from ranvier.formats.onnx.call import Call, lowers
from ranvier.formats.onnx.document import RANDOM_FILLS
from ranvier.formats.recipes.movement import stack
from ranvier.formats.recipes.random import COUNTER_TYPE, Generator, counter_state
from ranvier.graph.builder import Builder
from ranvier.graph.ir import State, Value
from ranvier.graph.types import f32, i32, u32, u64
from ranvier.ops.tensor import Tensor


def first_epoch(builder: Builder) -> Tensor:
    """Two counts of runs, as new inputs: one from 0 for seeded operators, one from anywhere."""
    return stack([Tensor(builder, builder.input(COUNTER_TYPE)) for _ in range(2)], 0)


def next_epoch(epoch: Tensor) -> tuple[list[Value], list[State]]:
    """The outputs and the state that carry the counts to the next run."""
    counts = [(_count(epoch, is_seeded) + 1).value for is_seeded in (True, False)]
    return counts, [counter_state("random"), counter_state("unseeded random", is_seeded=False)]


def _count(epoch: Tensor, is_seeded: bool) -> Tensor:
    return epoch.slice(0, 0 if is_seeded else 1, 1).reshape()


def _generator(call: Call) -> Generator:
    assert call.scope.epoch is not None
    if is_seeded := "seed" in call.attributes:
        seed = int(np.float32(call.real("seed")).view(u32))
    else:
        seed = next(call.scope.serial_numbers) << 32
    return Generator(call.constant(0, u64), seed, stream=_count(call.scope.epoch, is_seeded))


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

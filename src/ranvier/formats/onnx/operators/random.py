"""Random tensors. They differ between runs of one execution, and from ONNX Runtime's."""

from __future__ import annotations

import numpy as np

from ranvier.formats.onnx.document import RANDOM_FILLS, UNSEEDED_COUNT
from ranvier.formats.onnx.operator import OnnxOperator, lowers
from ranvier.formats.recipes.movement import stack
from ranvier.formats.recipes.random import COUNTER_TYPE, Generator, counter_state
from ranvier.graph.builder import Builder
from ranvier.graph.ir import Value
from ranvier.graph.state import State
from ranvier.graph.types import f32, i32, u32, u64
from ranvier.ops.tensor import Tensor


def first_epoch(builder: Builder) -> Tensor:
    """Two counts of runs, as new inputs: one from 0 for seeded operators, one from anywhere."""
    return stack([Tensor(builder, builder.input(COUNTER_TYPE)) for _ in range(2)], 0)


def next_epoch(epoch: Tensor) -> tuple[list[Value], list[State]]:
    """The outputs and the state that carry the counts to the next run."""
    counts = [(_count(epoch, is_seeded) + 1).value for is_seeded in (True, False)]
    return counts, [counter_state("random"), counter_state(UNSEEDED_COUNT, is_seeded=False)]


def _count(epoch: Tensor, is_seeded: bool) -> Tensor:
    return epoch.slice(0, 0 if is_seeded else 1, 1).reshape()


def _generator(op: OnnxOperator) -> Generator:
    assert op.scope.epoch is not None
    if is_seeded := "seed" in op.attributes:
        seed = int(np.float32(op.real("seed")).view(u32))
    else:
        seed = next(op.scope.serial_numbers) << 32
    return Generator(op.constant(0, u64), seed, stream=_count(op.scope.epoch, is_seeded))


@lowers(*RANDOM_FILLS)
def fill(op: OnnxOperator) -> Tensor:
    if op.name.endswith("Like"):
        shape, dtype = op[0].shape, op[0].dtype
    else:
        shape, dtype = tuple(op.several("shape", int)), f32
    if "Normal" in op.name:
        result = _generator(op).normal(shape) * op.real("scale", 1) + op.real("mean", 0)
    else:
        low, high = op.real("low", 0), op.real("high", 1)
        result = _generator(op).uniform(shape) * (high - low) + low
    return result.cast(op.dtype("dtype", dtype))


@lowers("Bernoulli")
def bernoulli(op: OnnxOperator) -> Tensor:
    hits = _generator(op).uniform(op[0].shape).compare("<", op[0].cast(f32))
    return hits.cast(op.dtype("dtype", op[0].dtype))


@lowers("Multinomial")
def multinomial(op: OnnxOperator) -> Tensor:
    classes = _generator(op).multinomial(op[0], op.integer("sample_size", 1))
    return classes.cast(op.dtype("dtype", i32))

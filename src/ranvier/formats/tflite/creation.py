"""Operators that make tensors from sizes, and sizes from tensors."""

from __future__ import annotations

import numpy as np

from ranvier.formats.recipes.indexing import check
from ranvier.formats.recipes.random import Generator
from ranvier.formats.tflite.frame import Complex
from ranvier.formats.tflite.operator import ANY, FLOAT, TfliteOperator, builtin
from ranvier.graph.dims import Shape
from ranvier.graph.types import i64, is_float, u64
from ranvier.ops.tensor import Tensor


def _shape(op: TfliteOperator) -> Shape:
    x = op.held(0)
    return (x.real if isinstance(x, Complex) else op.input(0)).shape


def _sizes(op: TfliteOperator, contents: Shape) -> Tensor:
    return Tensor(op.builder, op.builder.sizes(contents)).cast(op.output.dtype)


@builtin("SHAPE", options="Shape", types=ANY, no_effect=["out_type"])
def shape(op: TfliteOperator) -> Tensor:
    return _sizes(op, _shape(op))


@builtin("RANK", types=ANY)
def rank(op: TfliteOperator) -> Tensor:
    return _sizes(op, (len(_shape(op)),)).reshape()


@builtin("BROADCAST_ARGS", types="int32, int64")
def broadcast_args(op: TfliteOperator) -> Tensor:
    return _sizes(op, op.builder.facts.broadcast(op.sizes(0, low=0), op.sizes(1, low=0)))


@builtin("FILL", types=ANY, partwise=True)
def fill(op: TfliteOperator) -> Tensor:
    return op.input(1).reshape().broadcast_to(*op.sizes(0, low=0))


@builtin("ZEROS_LIKE", types=ANY, partwise=True)
def zeros_like(op: TfliteOperator) -> Tensor:
    return op.input(0).like(0).broadcast_to(*op.input(0).shape)


@builtin("RANGE", types="float32, int32, int64")
def arithmetic_range(op: TfliteOperator) -> Tensor:
    start, limit, step = (op.input(position).reshape() for position in range(3))
    check(step.compare("!=", 0), "a range's step is zero")
    if is_float(start.dtype):
        count = ((limit - start) / step).unary("ceil").cast(i64)
    else:
        count = _whole_steps(*(x.cast(i64) for x in (start, limit, step)))
    (size,) = start.builder.read_sizes(count.value, low=0)
    return start + start.iota(size, start.dtype) * step


def _whole_steps(start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """Each end is divided by itself, because the distance between them may not fit."""
    first, last = start.binary("floor_div", step), limit.binary("floor_div", step)
    rests = (start - first * step) - (limit - last * step)
    return last - first - rests.binary("floor_div", step)


@builtin("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL", options="Random", types=FLOAT)
def draw(op: TfliteOperator) -> Tensor:
    """The generator's counter is state, so each run of an execution draws new numbers."""
    frame, seed, stream = op.frame, op.options.seed, op.options.seed2
    dtype, tensor = op.output.dtype, op.info.outputs[0]
    is_unseeded = seed == stream == 0
    if is_unseeded:
        # Unseeded operators must not all draw the same numbers.
        seed, stream = frame.index + 1, tensor
    name = f"random counter {tensor} of subgraph {frame.index}"
    generator = Generator(
        frame.variable(name, np.zeros((), u64), is_random=is_unseeded), seed, stream
    )
    if op.name == "MULTINOMIAL":
        result = generator.multinomial(op.input(0), *op.sizes(1, count=1, low=0))
    else:
        method = generator.uniform if op.name == "RANDOM_UNIFORM" else generator.normal
        result = method(op.sizes(0, low=0))
    frame.variables[name] = generator.counter
    return result.cast(dtype)

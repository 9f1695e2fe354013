"""Seeded random graphs over every core operator, to compare two ways of running them.

    case = random_graph(seed)
    sizes, inputs = case.sample(0)
    assert_same(other_way(case.graph, inputs, sizes), run(case.graph, inputs, sizes))

Floats that have passed through a sum or a transcendental function are approximate. They reach no
step function, so every integer result is defined to the bit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.evaluate import evaluate
from ranvier.graph.ir import Graph
from ranvier.graph.op import Context
from ranvier.graph.types import (
    Array,
    DType,
    TensorType,
    boolean,
    f32,
    i8,
    i16,
    i32,
    i64,
    is_float,
    u8,
)
from ranvier.ops.tensor import Tensor
from ranvier.testing.moves import LEAST_SIZES, MOVES, Dice, random_array

DTYPES = (f32, f32, f32, f32, i8, i8, u8, i16, i32, i64, boolean)
_MOST_ELEMENTS = 3000


class Case(NamedTuple):
    graph: Graph

    def sample(self, seed: int) -> tuple[dict[str, int], list[Array]]:
        """Sizes for the symbols, and inputs of those sizes."""
        rng = np.random.default_rng(seed)
        sizes = {name: least + int(rng.integers(4)) for name, least in LEAST_SIZES.items()}
        shapes = ((dims.evaluate(v.shape, sizes), v.dtype) for v in self.graph.inputs)
        return sizes, [random_array(rng, shape, dtype) for shape, dtype in shapes]


def random_graph(
    seed: int,
    steps: int = 8,
    *,
    symbolic: str | None = None,
    moves: Sequence[Callable[[Dice, Tensor], Any]] = MOVES,
    dtypes: Sequence[DType] = DTYPES,
) -> Case:
    """`symbolic` is "none", "batch" or "all"; by default the seed chooses."""
    dice = Dice(seed)
    builder = Builder()
    symbolic = symbolic or dice.pick("none", "batch", "all")
    shape: list[Any] = [dice.extent() for _ in range(dice.pick(1, 2, 3, 4, 4, 4))]
    while np.prod(shape) > _MOST_ELEMENTS // 4:
        shape[int(np.argmax(shape))] //= 2
    if symbolic != "none":
        shape[0] = dims.symbol("batch")
    if symbolic == "all" and len(shape) > 1:
        shape[1] = dims.symbol("length")
    for _ in range(dice.pick(1, 1, 2)):
        type = TensorType(dice.pick(*dtypes), tuple(shape))
        dice.tensors.append(Tensor(builder, builder.input(type)))
    outputs: list[Tensor] = []
    for _ in range(20 * steps):
        x = dice.tensors[-1] if dice.chance(0.7) else dice.pick(*dice.tensors)
        start = len(builder.nodes)
        result = dice.pick(*moves)(dice, x)
        dice.note_approximations(builder.nodes[start:])
        if isinstance(result, tuple):
            outputs += result
        elif result is not None and 0 < dice.least(result.type.size) <= _MOST_ELEMENTS:
            dice.tensors.append(result)
        if len(dice.tensors) + len(outputs) > steps:
            break
    outputs += [dice.tensors[-1], *(x for x in dice.tensors[1:-1] if dice.chance(0.15))]
    return Case(builder.finish([x.value for x in outputs]))


def run(
    graph: Graph, inputs: Sequence[Array], sizes: Mapping[str, int] | tuple[()] = ()
) -> list[Array]:
    return evaluate(graph, inputs, Context(dict(sizes)))


def assert_same(found: Sequence[Array], expected: Sequence[Array], tolerance: float = 1e-4) -> None:
    """Integers to the bit; floats relative to each output's largest magnitude, or to 1."""
    types = [[f"{a.dtype}{list(a.shape)}" for a in arrays] for arrays in (found, expected)]
    if types[0] != types[1]:
        raise AssertionError(f"the results are {types[0]}, not {types[1]}")
    for have, want in zip(found, expected, strict=True):
        if is_float(want.dtype):
            scale = np.abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(have, want, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(have, want)

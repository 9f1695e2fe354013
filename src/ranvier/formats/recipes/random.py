"""Random numbers from Philox 4x32-10, drawn as TensorFlow draws them.

Philox is a function from a counter to four random words, so it needs no kernel of its own. A
format keeps the counter as graph state, and each run goes on where the last one stopped.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.control import scan
from ranvier.formats.recipes.elementary import is_finite
from ranvier.formats.recipes.movement import stack
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.state import State
from ranvier.graph.types import TensorType, f32, f64, i32, u32, u64
from ranvier.ops.tensor import Tensor

COUNTER_TYPE = TensorType(u64, ())

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
# A loop copies its words after each step.
_ROUNDS_TOGETHER = 2
# TensorFlow sets this many blocks aside for each word that a multinomial may use.
_RESERVED_BLOCKS = 256


def counter_state(name: str, *, is_seeded: bool = True) -> State:
    """The state behind a generator's counter, which enters the graph as a `COUNTER_TYPE`."""
    return State(name, np.zeros((), u64), is_random=not is_seeded)


@dataclass
class Generator:
    """Each draw replaces `counter`, a uint64 scalar. Seeds are integers or integer scalars."""

    counter: Tensor
    seed: Tensor | int = 0
    stream: Tensor | int = 0

    def uniform(self, shape: Shape) -> Tensor:
        """float32 in [0, 1)."""
        count = dims.product(shape)
        return interleave([_fraction(word) for word in self.words(count)], count).reshape(*shape)

    def normal(self, shape: Shape) -> Tensor:
        """Standard normal float32, by the Box-Muller transform."""
        count = dims.product(shape)
        samples: list[Tensor] = []
        fractions = [_fraction(word) for word in self.words(count)]
        for size, turn in (fractions[:2], fractions[2:]):
            radius = (size.binary("max", 1e-7).unary("log") * -2).unary("sqrt")
            angle = (turn.cast(f64) * (2 * math.pi)).cast(f32)
            samples += angle.unary("sin") * radius, angle.unary("cos") * radius
        return interleave(samples, count).reshape(*shape)

    def multinomial(self, logits: Tensor, samples: Dim) -> Tensor:
        """int32 classes (batch, samples) from logits (batch, classes). Only finite ones count."""
        batch, classes = logits.type.expect_rank(2)
        logits.builder.facts.require(classes >= 1, because="there must be a class to draw")
        start = self.counter
        words = self.words(2 * batch * samples)
        self.counter = start + batch * dims.ceil_divide(samples, 4) * 8 * _RESERVED_BLOCKS
        fractions = [_long_fraction(*words[:2]), _long_fraction(*words[2:])]
        draws = interleave(fractions, batch * samples).reshape(batch, samples)
        finite, wide = is_finite(logits), logits.cast(f64)
        largest = wide.where(finite, -math.inf).reduce("max", [1])
        weights = (wide - largest).unary("exp").where(finite, 0)
        totals = weights.apply(ops.Accumulate("add", 1))
        targets = draws * totals.slice(1, classes - 1, 1)
        passed = totals.unsqueeze(1).compare("<=", targets.unsqueeze(2))
        return passed.cast(i32).reduce("add", [2], keep=False)

    def words(self, count: Dim) -> list[Tensor]:
        """Four vectors of uint32 that hold at least `count` words between them."""
        blocks = dims.ceil_divide(count, 4)
        counters = self.counter + self.counter.iota(blocks, i32).cast(u64)
        self.counter = self.counter + blocks
        streams = (word.broadcast_to(blocks) for word in split_words(self._unsigned(self.stream)))
        rounds = self.counter.iota(_ROUNDS, u32)
        seeds = split_words(self._unsigned(self.seed))
        keys = [seed + rounds * step for seed, step in zip(seeds, _KEY_STEPS, strict=True)]
        steps = _ROUNDS // _ROUNDS_TOGETHER
        keys = [key.reshape(steps, _ROUNDS_TOGETHER) for key in keys]
        return scan(_rounds, steps, [*split_words(counters), *streams], keys)

    def _unsigned(self, seed: Tensor | int) -> Tensor:
        return seed.cast(u64) if isinstance(seed, Tensor) else self.counter.like(seed % (1 << 64))


def _rounds(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
    words, keys = operands[:-2], operands[-2:]
    for number in range(_ROUNDS_TOGETHER):
        words = _round(words, *(key.slice(0, number, 1) for key in keys))
    return words


def _round(words: list[Tensor], first_key: Tensor, second_key: Tensor) -> list[Tensor]:
    first_low, first_high = split_words(words[0].cast(u64) * _MULTIPLIERS[0])
    second_low, second_high = split_words(words[2].cast(u64) * _MULTIPLIERS[1])
    return [
        second_high.binary("xor", words[1]).binary("xor", first_key),
        second_low,
        first_high.binary("xor", words[3]).binary("xor", second_key),
        first_low,
    ]


def split_words(x: Tensor) -> tuple[Tensor, Tensor]:
    """The low and the high word of a uint64."""
    return x.cast(u32), (x >> 32).cast(u32)


def _fraction(word: Tensor) -> Tensor:
    return (word & (1 << 23) - 1).cast(i32).cast(f32) * 2.0**-23


def _long_fraction(high: Tensor, low: Tensor) -> Tensor:
    return (((high & (1 << 20) - 1).cast(u64) << 32) | low.cast(u64)).cast(f64) * 2.0**-52


def interleave(lanes: list[Tensor], count: Dim) -> Tensor:
    """The first `count` elements, taken from each vector in turn."""
    blocks = stack(lanes, 1)
    return blocks.reshape(blocks.type.size).slice(0, 0, count)

"""Chooses the next token from the logits.

Sorting a vocabulary of 150,000 would take as long as a small model's whole step, and a running
total over it a good part of that. Neither is needed: see `_draw` and `_Sampler.__call__`.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from numbers import Integral, Real

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.types import Array

_GROUP = 512
# Lower exponents would give subnormal weights, which are slow. No draw could tell them from zero.
_LEAST_EXPONENT = -80.0
_LEAST_TEMPERATURE = 1e-30


def sampler(temperature: float, top_p: float, seed: int | None) -> Callable[[Array], int]:
    if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
        remedy = "give a number from 0 up, where 0 always takes the likeliest token"
        raise InputError(f"temperature is {temperature!r}", remedy=remedy)
    if not isinstance(top_p, Real) or not 0 <= top_p <= 1:
        raise InputError(f"top_p is {top_p!r}", remedy="give a number from 0 to 1")
    if seed is not None and not isinstance(seed, Integral):
        raise InputError(f"seed is {seed!r}", remedy="give a whole number, or None")
    if temperature < _LEAST_TEMPERATURE or top_p == 0:
        return _likeliest
    chance = random.Random(None if seed is None else int(seed))
    return _Sampler(float(temperature), float(top_p), chance)


def _likeliest(logits: Array) -> int:
    return int(logits.argmax())


class _Sampler:
    def __init__(self, temperature: float, top_p: float, chance: random.Random) -> None:
        self._temperature, self._top_p, self._chance = temperature, top_p, chance
        self._groups = np.zeros((0, _GROUP), np.float32)

    def __call__(self, logits: Array) -> int:
        """A token is in the nucleus if those ahead of it weigh less than `top_p` of the whole.

        So draw from all, and test only the one drawn. If it is outside, so is all behind it.
        """
        best = _likeliest(logits)
        if not math.isfinite(logits[best]):
            return best
        weights = self._weigh(logits, logits[best])
        totals = self._groups.sum(axis=1)
        room = self._top_p * float(totals.sum())
        while True:
            token = self._draw(totals)
            if self._top_p == 1 or token == best:
                return token
            is_ahead = weights > weights[token]
            is_ahead[:token] = weights[:token] >= weights[token]
            ahead = weights * is_ahead
            if float(ahead.sum()) < room:
                return token
            weights[:] = ahead
            totals = self._groups.sum(axis=1)

    def _weigh(self, logits: Array, peak: float) -> Array:
        """In proportion to the probabilities. They are a view of `_groups`."""
        if not self._groups.size:
            self._groups = np.zeros((-(-logits.size // _GROUP), _GROUP), np.float32)
        weights = self._groups.reshape(-1)[: logits.size]
        with np.errstate(over="ignore", under="ignore"):
            np.subtract(logits, peak, out=weights, dtype=np.float32)
            weights *= 1 / self._temperature
        np.exp(np.maximum(weights, _LEAST_EXPONENT, out=weights), out=weights)
        return weights

    def _draw(self, totals: Array) -> int:
        """First a group, then a token in it."""
        group = self._position(totals)
        return group * _GROUP + self._position(self._groups[group])

    def _position(self, weights: Array) -> int:
        running = weights.cumsum(dtype=np.float64)
        return int(running.searchsorted((1 - self._chance.random()) * running[-1]))

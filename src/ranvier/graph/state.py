"""Tensors that last from one run to the next, as a graph declares them."""

from __future__ import annotations

from typing import NamedTuple

from ranvier.graph.dims import Dim
from ranvier.graph.types import Array


class Growth(NamedTuple):
    """The promise that a run only appends to a state tensor, so that it can be updated in place.

    The tensor's extent along `axis` is a symbol for its capacity, which the runtime chooses. The
    state named `length`, an integer scalar, says how much of that is in use. A run writes at most
    `added` entries past the length and nothing before it.
    """

    axis: int
    length: str
    added: Dim


class State(NamedTuple):
    """One that `is_random` starts from the system's entropy, drawn anew whenever it would start
    from `initial`. So no plan, and no cache, holds the seed of an unseeded generator."""

    name: str
    initial: Array
    is_random: bool = False
    growth: Growth | None = None

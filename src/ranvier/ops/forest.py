"""Ensembles of decision trees."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import numpy as np

from ranvier.graph.dims import Dim
from ranvier.graph.facts import Facts
from ranvier.graph.op import PYTHON_STEP, Op
from ranvier.graph.types import Array, TensorType, f32, f64, i32, u32, u64

Aggregation = Literal["add", "min", "max"]
# What a target holds until a tree has voted for it.
NO_VOTE: dict[Aggregation, float] = {"add": 0.0, "min": np.inf, "max": -np.inf}
COMBINE: dict[Aggregation, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
# Two nodes share this many words, so that the second's address is the first's plus one.
PAIR_WORDS = 8


class Field(IntEnum):
    """Where a node's words lie, from its address."""

    COLUMN = 0
    THRESHOLD = 2
    ONWARD = 4
    LEAF = 6


def node_address(number: Any) -> Any:
    return number // 2 * PAIR_WORDS + number % 2


@dataclass(frozen=True)
class Forest(Op):
    """Take each row of unsigned keys down every tree, and combine the leaves, tree by tree.

    There is one kind of node. It leads to its `ONWARD` address, plus one if the row's key in its
    `COLUMN` is over its `THRESHOLD`. A leaf leads to itself, and it alone has the largest threshold
    that there is. The first nodes are the roots.

    The operands after the keys and the nodes are: each tree's usual depth, which only guides a
    kernel; a row of votes for each leaf; and the first of the targets that each row is for. They
    are trusted, so they must be constants that a lowering has checked.
    """

    combine: Aggregation
    targets: int

    def infer(
        self,
        facts: Facts,
        keys: TensorType,
        nodes: TensorType,
        depths: TensorType,
        votes: TensorType,
        starts: TensorType,
    ) -> TensorType:
        (rows, _), (leaves, width) = keys.expect_rank(2), votes.expect_rank(2)
        facts.require(keys.dtype in (u32, u64), because=f"keys cannot be {keys.dtype}")
        facts.require(votes.dtype in (f32, f64), because=f"votes cannot be {votes.dtype}")
        nodes.expect_dtype(keys.dtype)
        depths.expect_dtype(i32)
        starts.expect_dtype(i32)
        facts.same_shape(starts.shape, (leaves,), because="each leaf has a first target")
        facts.require(width <= self.targets, because="a leaf votes for the targets that there are")
        return votes.with_shape(rows, self.targets)

    def reference(
        self, keys: Array, nodes: Array, depths: Array, votes: Array, starts: Array
    ) -> Array:
        rows = np.arange(len(keys))[:, None]
        result = np.full((len(keys), self.targets), NO_VOTE[self.combine], votes.dtype)
        for tree in range(len(depths)):
            at, before = np.full_like(rows, node_address(tree)), rows - len(rows)
            while (at != before).any():
                key = keys[rows, nodes[at + Field.COLUMN].astype(np.intp)]
                onward = nodes[at + Field.ONWARD].astype(np.intp)
                at, before = onward + (key > nodes[at + Field.THRESHOLD]), at
            leaves = nodes[at[:, 0] + Field.LEAF].astype(np.intp)
            places = rows, starts[leaves, None] + np.arange(votes.shape[1])
            result[places] = COMBINE[self.combine](result[places], votes[leaves])
        return result

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        keys, _, depths, *_ = operands_and_results
        return 64 * depths.size * (keys.shape[0] + PYTHON_STEP)

"""Ensembles of trees, in the older spelling with numbered nodes and in the newer."""

from __future__ import annotations

import numpy as np

from ranvier.formats.onnx.operator import OnnxOperator
from ranvier.formats.onnx.operators.classical.common import (
    ROWS,
    TRANSFORMS,
    as_rows,
    best_label,
    both_classes,
    class_labels,
    classical,
    either_label,
    numbers,
    side_by_side,
    sized,
    transformed,
)
from ranvier.formats.recipes.forests import Test, Trees, Votes, Walks
from ranvier.graph.errors import ModelError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import Array, DType, boolean, f32, f64, i64
from ranvier.ops.forest import NO_VOTE, Aggregation
from ranvier.ops.tensor import Tensor

_HINTS = "nodes_hitrates", "nodes_hitrates_as_tensor"
# In the order of their numbers.
_AGGREGATIONS: dict[str, Aggregation] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_LEAF = -1
_MODES = {
    "LEAF": _LEAF,
    **{f"BRANCH_{test.name}": test.value for test in Test if test.name != "MEMBER"},
}


@classical("TreeEnsemble", ranks=ROWS, no_effect=_HINTS)
def ensemble(op: OnnxOperator) -> Tensor:
    x, weights = _features(op), numbers(op, "leaf_weights")
    tests = numbers(op, "nodes_modes", dtype=i64)

    def side(name: str) -> Array:
        nodes = numbers(op, f"nodes_{name}nodeids", dtype=i64)
        is_leaf = sized(numbers(op, f"nodes_{name}leafs"), len(nodes), f"nodes_{name}leafs") != 0
        if (nodes < 0).any():
            raise ModelError("a branch leads to a node that is not there")
        return np.where(is_leaf, ~nodes, nodes)

    trees = Trees(
        tests,
        numbers(op, "nodes_featureids", dtype=i64),
        numbers(op, "nodes_splits"),
        _nan_passes(op, len(tests)),
        side("true"),
        side("false"),
        numbers(op, "tree_roots", dtype=i64),
        len(weights),
        _sets(numbers(op, "membership_values"), tests),
    )
    targets = sized(numbers(op, "leaf_targetids", dtype=i64), len(weights), "leaf_targetids")
    votes = Votes(np.arange(len(weights)), targets, weights.astype(x.dtype))
    scores = _aggregated(
        op, x, trees, votes, _numbered(op, "aggregate_function", [*_AGGREGATIONS], 1)
    )
    return transformed(scores, _numbered(op, "post_transform", [*TRANSFORMS], 0)).cast(op[0].dtype)


@classical("TreeEnsembleRegressor", ranks=ROWS, no_effect=_HINTS)
def regressor(op: OnnxOperator) -> Tensor:
    x, how = _features(op), op.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    scores = _aggregated(op, x, *_numbered_trees(op, "target", x.dtype), how)
    if len(base := _base_values(op)):
        scores = scores + sized(base, op.integer("n_targets"), "base values")
    return transformed(scores, op.choice("post_transform", *TRANSFORMS)).cast(f32)


@classical("TreeEnsembleClassifier", ranks=ROWS, no_effect=_HINTS)
def classifier(op: OnnxOperator) -> list[Tensor]:
    x, labels, base = _features(op), class_labels(op), _base_values(op)
    trees, votes = _numbered_trees(op, "class", x.dtype)
    walks, transform = Walks(x, trees), op.choice("post_transform", *TRANSFORMS)
    if len(labels) == 2:
        is_second, scores = _two_classes(walks, votes, base, transform)
        return [either_label(is_second, labels), scores.cast(f32)]
    scores = candidates = walks.tally(votes, len(labels))
    if len(base):
        scores = candidates = scores + sized(base, len(labels), "base values")
    else:
        candidates = _either(walks.has_votes(votes, len(labels)), scores, scores.like(-np.inf))
    return [best_label(candidates, labels), transformed(scores, transform).cast(f32)]


def _two_classes(walks: Walks, votes: Votes, base: Array, transform: str) -> tuple[Tensor, Tensor]:
    """Whether the second class wins, and the scores.

    Most exporters vote for the first class alone, and mean the second's score by it. If no weight
    is negative, that is a probability.
    """
    if len(base) > 2:
        raise ModelError(f"there are {len(base)} base values for 2 classes")
    is_probability = len(np.unique(votes.targets)) == 1 and bool((votes.weights >= 0).all())
    if votes.targets.any():
        sums, voted = walks.tally(votes, 2), walks.has_votes(votes, 2)
        first, second, has_first, has_second = (
            pair.slice(1, column, 1) for pair in (sums, voted) for column in (0, 1)
        )
    else:
        first, has_first = walks.tally(votes, 1), walks.has_votes(votes, 1)
        second, has_second = first.like(0), first.like(False, boolean)
    zero = first.like(0)
    if len(base) == 2:
        second = first + base[1]
        first = _either(has_second, -second, first + base[0])
    elif len(base):
        first = first + base[0]
    first, second = _either(has_first, first, zero), _either(has_second, second, zero)
    scores = transformed(side_by_side(first, second), transform)
    if len(base) < 2:
        implied = both_classes(first, transform, is_probability=is_probability)
        scores = _either(has_second, scores, implied)
    return _either(has_second, second, first).compare(">", 0.5 * is_probability), scores


def _either(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    known = condition.constant
    if known is not None and known.all() and yes.rank:
        return yes
    if known is not None and not known.any() and no.rank:
        return no
    return yes.where(condition, no)


def _features(op: OnnxOperator) -> Tensor:
    return as_rows(op[0]).cast(f64 if op[0].dtype == f64 else f32)


def _base_values(op: OnnxOperator) -> Array:
    return numbers(op, "base_values_as_tensor", "base_values")


def _nan_passes(op: OnnxOperator, count: int) -> Array:
    """Nodes past the end of the list do not."""
    given = numbers(op, "nodes_missing_value_tracks_true")[:count] != 0
    return np.pad(given, (0, count - len(given)))


def _numbered(op: OnnxOperator, name: str, choices: list[str], default: int) -> str:
    if not 0 <= (number := op.integer(name, default)) < len(choices):
        raise ModelError(f"{name} must be from 0 to {len(choices) - 1}, but is {number}")
    return choices[number]


def _sets(values: Array, tests: Array) -> dict[int, Array]:
    """A NaN ends each set."""
    branches = np.flatnonzero(tests == Test.MEMBER).tolist()
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    if len(sets) < len(branches):
        raise ModelError(f"{len(branches)} branches test for a set, but there are fewer sets")
    return dict(zip(branches, sets, strict=False))


def _aggregated(op: OnnxOperator, x: Tensor, trees: Trees, votes: Votes, how: str) -> Tensor:
    if not 0 < (targets := op.integer("n_targets")) <= MAX_EXTENT:
        raise ModelError(f"n_targets cannot be {targets}")
    combine = _AGGREGATIONS[how]
    scores = Walks(x, trees).tally(votes, targets, combine)
    if combine != "add":
        return scores.where(scores.compare("!=", NO_VOTE[combine]), 0)
    return scores / len(trees.roots) if how == "AVERAGE" else scores


def _numbered_trees(op: OnnxOperator, prefix: str, dtype: DType) -> tuple[Trees, Votes]:
    """Nodes go by their tree's number and their own. A tree's first is its root."""
    try:
        modes = np.array([_MODES[mode] for mode in op.attribute("nodes_modes", list)], i64)
    except (KeyError, TypeError) as error:
        raise ModelError(f"a node has the unknown mode {error}") from None

    def per_node(name: str) -> Array:
        return sized(numbers(op, name, dtype=i64), len(modes), name)

    owners, is_leaf = per_node("nodes_treeids"), modes == _LEAF
    references = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    index, is_branch = _NodeIndex(owners, per_node("nodes_nodeids")), ~is_leaf
    thresholds = sized(numbers(op, "nodes_values_as_tensor", "nodes_values"), len(modes), "values")
    trees = Trees(
        modes[is_branch],
        per_node("nodes_featureids")[is_branch],
        thresholds[is_branch],
        _nan_passes(op, len(modes))[is_branch],
        references[index.find(owners[is_branch], per_node("nodes_truenodeids")[is_branch])],
        references[index.find(owners[is_branch], per_node("nodes_falsenodeids")[is_branch])],
        references[np.sort(np.unique(owners, return_index=True)[1])],
        int(is_leaf.sum()),
        {},
    )
    weights = numbers(op, f"{prefix}_weights_as_tensor", f"{prefix}_weights", dtype=dtype)
    voter_trees, voter_nodes, targets = (
        sized(numbers(op, name, dtype=i64), len(weights), name)
        for name in (f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids")
    )
    voters = references[index.find(voter_trees, voter_nodes)]
    # Old exporters give weights to branches too, which no row stops at.
    counts = voters < 0
    return trees, Votes(~voters[counts], targets[counts], weights[counts])


class _NodeIndex:
    def __init__(self, trees: Array, nodes: Array) -> None:
        self._keys, self._positions = np.unique(self._key(trees, nodes), return_index=True)
        if len(self._keys) < len(nodes):
            raise ModelError("two nodes of a tree have the same number")
        if not len(nodes):
            raise ModelError("there are no trees")

    def find(self, trees: Array, nodes: Array) -> Array:
        """Their positions in the lists."""
        wanted = self._key(trees, nodes)
        places = np.minimum(np.searchsorted(self._keys, wanted), len(self._keys) - 1)
        if len(absent := np.flatnonzero(self._keys[places] != wanted)):
            raise ModelError(f"tree {trees[absent[0]]} has no node {nodes[absent[0]]}")
        return self._positions.take(places)

    @staticmethod
    def _key(trees: Array, nodes: Array) -> Array:
        if any(((part < -(2**31)) | (part >= 2**31)).any() for part in (trees, nodes)):
            raise ModelError("the number of a tree or a node does not fit 32 bits")
        return np.asarray((trees << 32) + nodes)

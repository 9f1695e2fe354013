"""Decision trees of any kind of test, as the one kind that `ops.Forest` has.

Floats become unsigned keys in the same order. Then `x < t` is `key <= key(t) - 1`, the opposite
tests swap their branches, and a test for a set of values is a search among its edges. A NaN gets
the least key or the largest, and a feature whose NaN must go both ways is given two columns.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.graph.errors import ModelError
from ranvier.graph.limits import check_tensor_size
from ranvier.graph.types import Array, DType, f64, i32, i64
from ranvier.ops.forest import COMBINE, NO_VOTE, PAIR_WORDS, Aggregation, Field, node_address
from ranvier.ops.tensor import Tensor


class Test(IntEnum):
    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


class Trees(NamedTuple):
    """The arrays up to `roots` have an item for each branch. Leaf `n` is referred to as `~n`."""

    tests: Array
    features: Array
    thresholds: Array
    # Whether a NaN passes the test. It always passes `NEQ`.
    nan_passes: Array
    passed: Array
    failed: Array
    roots: Array
    leaves: int
    # The values for each branch that is a `MEMBER`.
    sets: Mapping[int, Array]


class Votes(NamedTuple):
    leaves: Array
    targets: Array
    weights: Array


class _Splits(NamedTuple):
    """Branches that ask whether a key is over a threshold."""

    features: Array
    thresholds: Array
    nan_is_over: Array
    under: Array
    over: Array


class Walks:
    """The trees, ready for the rows of `x`, which are float32 or float64."""

    def __init__(self, x: Tensor, trees: Trees) -> None:
        _check_references(trees)
        if len(trees.features):
            least, most = int(trees.features.min()), int(trees.features.max())
            if least < 0:
                raise ModelError(f"a branch reads the feature {least}")
            x.builder.facts.require(x.shape[1] > most, because=f"a tree reads feature {most}")
        splits = _as_splits(trees, x.dtype)
        self._tree_count, self._leaf_count = len(trees.roots), trees.leaves
        self._owners, levels = _descend(splits, trees)
        reached = self._owners >= 0
        self._sizes = np.bincount(self._owners[reached], minlength=self._tree_count)
        sums = np.bincount(self._owners[reached], levels[reached], self._tree_count)
        self._depths = np.ceil(sums / np.maximum(self._sizes, 1)).astype(i32)
        self._keys, columns = _keys_for(x, splits)
        self._nodes = _table(splits, columns, trees.roots)

    def tally(self, votes: Votes, targets: int, combine: Aggregation = "add") -> Tensor:
        """For each row and target, the weights of the leaves reached, combined."""
        if not _within(votes.leaves, 0, self._leaf_count) or not _within(votes.targets, 0, targets):
            raise ModelError(f"a leaf votes for a target that is not one of the {targets}")
        starts = np.full(self._leaf_count, targets, i64)
        np.minimum.at(starts, votes.leaves, votes.targets)
        width = int((votes.targets - starts[votes.leaves]).max(initial=0)) + 1
        starts = np.minimum(starts, targets - width)
        check_tensor_size([self._leaf_count, width], votes.weights.itemsize)
        rows = np.full((self._leaf_count, width), NO_VOTE[combine], votes.weights.dtype)
        places = votes.leaves * width + votes.targets - starts[votes.leaves]
        COMBINE[combine].at(rows.reshape(-1), places, votes.weights)
        tables = self._nodes, self._depths, rows, starts.astype(i32)
        operands = (self._keys.like(table, table.dtype) for table in tables)
        return self._keys.apply(ops.Forest(combine, targets), *operands)

    def has_votes(self, votes: Votes, targets: int) -> Tensor:
        """Whether any leaf reached votes for each target. It is constant if all rows are alike."""
        leaves, chosen = np.divmod(np.unique(votes.leaves * targets + votes.targets), targets)
        reached = self._owners[leaves] >= 0
        pairs, counts = np.unique(
            (self._owners[leaves] * targets + chosen)[reached], return_counts=True
        )
        always = np.zeros(targets, bool)
        always[pairs[counts == self._sizes[pairs // targets]] % targets] = True
        if always[chosen].all() and self._sizes.all():
            return self._keys.like(always[None], always.dtype)
        ones = votes._replace(weights=np.ones_like(votes.weights))
        return self.tally(ones, targets).compare(">", 0)


def ordered(x: Tensor, nan_keys: Array) -> Tensor:
    """Floats' bits, given as unsigned, as keys that compare as the floats do. Zeros are equal."""
    sign, infinity = _bits(x.dtype)
    magnitude = x & ~sign
    keys = (x.like(sign) - magnitude).where(x.compare(">=", sign), magnitude + sign)
    return keys.where(magnitude.compare("<=", infinity), nan_keys)


def keys_of(floats: Array) -> Array:
    """`ordered` for an array, with the least key for a NaN."""
    bits = floats.view(f"u{floats.itemsize}")
    sign, infinity = _bits(bits.dtype)
    magnitude = bits & ~sign
    keys = np.where(bits >= sign, sign - magnitude, sign + magnitude)
    return np.where(magnitude <= infinity, keys, np.zeros_like(keys))


def _bits(key: DType) -> tuple[Array, Array]:
    """Those of the sign, and those of infinity."""
    both = np.array([-0.0, np.inf], f"f{key.itemsize}").view(key)
    return both[0, ...], both[1, ...]


def _within(numbers: Array, low: int, end: int) -> bool:
    return bool(((numbers >= low) & (numbers < end)).all())


def _check_references(trees: Trees) -> None:
    if len({len(column) for column in trees[:6]}) > 1:
        raise ModelError("the lists that describe the branches differ in length")
    if not len(trees.roots):
        raise ModelError("there are no trees")
    references = np.concatenate([trees.passed, trees.failed, trees.roots])
    if not _within(references, -trees.leaves, len(trees.tests)):
        raise ModelError("a branch leads to a node that is not there")
    if not _within(trees.tests, 0, len(Test)):
        raise ModelError("a branch has an unknown mode")


def _as_splits(trees: Trees, dtype: DType) -> _Splits:
    tests, exact = trees.tests, trees.thresholds.astype(f64)
    nearest = exact.astype(dtype)
    # The largest key that is at most the threshold, or that is below it.
    is_strict = (tests == Test.LT) | (tests == Test.GTE)
    steps_down = (nearest > exact) | (is_strict & (nearest == exact))
    thresholds = keys_of(nearest) - steps_down
    over_passes = ((tests == Test.GTE) | (tests == Test.GT)) & ~np.isnan(exact)
    splits = _Splits(
        trees.features,
        thresholds,
        trees.nan_passes == over_passes,
        np.where(over_passes, trees.failed, trees.passed),
        np.where(over_passes, trees.passed, trees.failed),
    )
    return _with_searches(splits, trees, dtype) if (tests >= Test.EQ).any() else splits


def _with_searches(splits: _Splits, trees: Trees, dtype: DType) -> _Splits:
    """Each test for a set is replaced by the first step of a search, and the rest are appended."""
    rows = list(zip(*(column.tolist() for column in splits), strict=True))
    largest = int(np.iinfo(splits.thresholds.dtype).max)
    alone = _member_keys(trees.thresholds, dtype).tolist()
    for branch in np.flatnonzero(trees.tests >= Test.EQ).tolist():
        feature, _, _, inside, outside = rows[branch]
        nan_is_inside = bool(trees.nan_passes[branch])
        if trees.tests[branch] == Test.NEQ:
            inside, outside, nan_is_inside = outside, inside, False
        members = trees.sets.get(branch)
        keys = {alone[branch]} if members is None else set(_member_keys(members, dtype).tolist())
        keys.discard(0)
        # A key is in the set if it is over an odd number of these. A NaN is over them all.
        edges = sorted({key - 1 for key in keys} ^ keys) + [largest - 1] * nan_is_inside
        rows[branch] = _search(rows, feature, edges or [0, 0], (outside, inside))
    columns = zip(*rows, strict=True)
    return _Splits(*(np.array(new, old.dtype) for new, old in zip(columns, splits, strict=True)))


def _member_keys(values: Array, dtype: DType) -> Array:
    """Zero for a value that nothing of the type can equal."""
    nearest = values.astype(dtype)
    return keys_of(np.where(nearest == values, nearest, dtype.type(np.nan)))


def _search(
    rows: list[tuple[int, ...]], feature: int, edges: list[int], ends: tuple[int, int]
) -> tuple[int, ...]:
    """The first branch of a search that leads to `ends[1]` past an odd number of the edges."""
    middle, sides = len(edges) // 2, []
    beyond = ends if middle % 2 else (ends[1], ends[0])
    for rest, exits in ((edges[:middle], ends), (edges[middle + 1 :], beyond)):
        if rest:
            rows.append(_search(rows, feature, rest, exits))
        sides.append(len(rows) - 1 if rest else exits[0])
    return feature, edges[middle], True, *sides


def _descend(splits: _Splits, trees: Trees) -> tuple[Array, Array]:
    """Each leaf's tree and depth. This refuses a circle, which a kernel would never leave.

    If trees share nodes, no leaf is said to belong to any.
    """
    count = len(splits.under)
    children = np.stack([splits.under, splits.over], 1)
    # Leaves are kept from the end backwards, where their references point.
    owners, levels = np.full(count + trees.leaves, -1), np.zeros(count + trees.leaves, i64)
    owners[trees.roots] = np.arange(len(trees.roots))
    is_shared = len(np.unique(trees.roots)) < len(trees.roots)
    parents = np.bincount(children[children >= 0], minlength=count)
    ready, level = np.flatnonzero(parents == 0), 0
    while len(ready):
        level += 1
        reached, heirs = children[ready].ravel(), np.repeat(owners[ready], 2)
        live, heirs = reached[heirs >= 0], heirs[heirs >= 0]
        before = owners[live]
        owners[live], levels[live] = heirs, level
        is_shared |= bool(((owners[live] != heirs) | ((before >= 0) & (before != heirs))).any())
        branches, times = np.unique(reached[reached >= 0], return_counts=True)
        parents[branches] -= times
        ready = branches[parents[branches] == 0]
    if parents.any():
        raise ModelError("a tree's branches lead round in a circle")
    return np.where(is_shared, -1, owners[count:][::-1]), levels[count:][::-1]


def _keys_for(x: Tensor, splits: _Splits) -> tuple[Tensor, Array]:
    """The keys that the branches read, and each one's column in them."""
    key = splits.thresholds.dtype
    if not len(splits.features):
        return x.like(0, key).broadcast_to(x.shape[0], 1), splits.features
    uses, columns = np.unique(2 * splits.features + splits.nan_is_over, return_inverse=True)
    features, is_over = np.divmod(uses, 2)
    nan_keys = is_over.astype(key) * key.type(np.iinfo(key).max)
    bits, width = x.apply(ops.Bitcast(key)), x.shape[1]
    # Converting whole rows is quicker than picking from them, unless few features are used.
    if isinstance(width, int) and width <= 8 * len(uses):
        if len(set(features.tolist())) == len(uses):
            spread = np.zeros(width, key)
            spread[features] = nan_keys
            return ordered(bits, spread), splits.features
        least, most = (ordered(bits, np.array(end, key)) for end in (0, np.iinfo(key).max))
        return least.concat([most], 1), splits.features + width * splits.nan_is_over
    return ordered(bits.gather(features, 1), nan_keys), columns


def _table(splits: _Splits, columns: Array, roots: Array) -> Array:
    """The roots, and then a pair for the two sides of each branch, which may be copies."""
    key, roots = splits.thresholds.dtype, np.resize(roots, len(roots) + len(roots) % 2)
    held = np.concatenate([roots, np.stack([splits.under, splits.over], 1).ravel()])
    addresses, is_leaf = node_address(np.arange(len(held))), held < 0
    check_tensor_size([len(held), PAIR_WORDS // 2], key.itemsize)
    table = np.zeros(len(held) // 2 * PAIR_WORDS, key)
    at, branches = addresses[~is_leaf], held[~is_leaf]
    table[at + Field.COLUMN] = columns[branches]
    table[at + Field.THRESHOLD] = splits.thresholds[branches]
    table[at + Field.ONWARD] = node_address(len(roots) + 2 * branches)
    at = addresses[is_leaf]
    table[at + Field.THRESHOLD] = np.iinfo(key).max
    table[at + Field.ONWARD] = at
    table[at + Field.LEAF] = ~held[is_leaf]
    return table

"""What the domain's operators share: lists of numbers, rows of features, labels and scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from ranvier import ops
from ranvier.formats.onnx.document import CLASSICAL
from ranvier.formats.onnx.operator import OnnxOperator, Ranks, lowers
from ranvier.formats.recipes.reduction import arg_extreme
from ranvier.formats.registry import Lowering
from ranvier.graph.errors import ModelError
from ranvier.graph.types import Array, DType, boolean, f32, i64
from ranvier.ops.tensor import Tensor

# In the order of their numbers.
TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"
# A row of features, or a matrix of them.
ROWS: Ranks = [(1, 2)]
_WINITZKI = 0.147


def classical(
    *names: str, ranks: Ranks = (), no_effect: Collection[str] = ()
) -> Callable[[Lowering], Lowering]:
    return lowers(*(f"{CLASSICAL}.{name}" for name in names), ranks=ranks, no_effect=no_effect)


def numbers(op: OnnxOperator, *names: str, dtype: DType | None = None) -> Array:
    """The first of these attributes that has any, be it a list or a tensor. Else it is empty."""
    found = np.zeros(0, f32)
    for name in reversed(names):
        given = op.attributes.get(name, [])
        array = np.asarray(given).ravel()
        if array.dtype.kind not in "iuf":
            raise ModelError(f"the attribute {name!r} must hold numbers")
        if array.size:
            found = (
                array.astype(f32) if isinstance(given, list) and array.dtype.kind == "f" else array
            )
    return found if dtype is None else found.astype(dtype, copy=False)


def sized(array: Array, count: int, what: str) -> Array:
    if len(array) != count:
        raise ModelError(f"there must be {count:,} {what}, but there are {len(array):,}")
    return array


def as_rows(x: Tensor) -> Tensor:
    return x.unsqueeze(0) if x.rank == 1 else x


def class_labels(op: OnnxOperator) -> Array:
    labels = numbers(op, "classlabels_ints", "classlabels_int64s", dtype=i64)
    if not len(labels):
        raise ModelError("the classifier has no labels")
    return labels


def best_label(scores: Tensor, labels: Array) -> Tensor:
    return scores.like(labels, i64).gather(arg_extreme("max", scores, 1), 0)


def either_label(is_second: Tensor, labels: Array) -> Tensor:
    """For a column of booleans."""
    return is_second.like(labels[1], i64).where(is_second, labels[0]).squeeze(1)


def side_by_side(first: Tensor, second: Tensor) -> Tensor:
    return second.where(first.like(np.arange(2), boolean), first)


def transformed(scores: Tensor, transform: str) -> Tensor:
    """ONNX Runtime leaves a lone column as it is, unless the transform is the probit."""
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return scores.unary("sigmoid")
    if transform == "SOFTMAX":
        return scores.apply(ops.Softmax())
    powers = (scores - scores.reduce("max", [1])).unary("exp")
    powers = powers.where(scores.unary("abs").compare(">", 1e-7), 0)
    return powers / powers.reduce("add", [1])


def both_classes(score: Tensor, transform: str, *, is_probability: bool) -> Tensor:
    """The scores of two classes, given the second's."""
    if transform == "LOGISTIC":
        return side_by_side(-score, score).unary("sigmoid")
    scores = side_by_side(1 - score if is_probability else -score, score)
    return _probit(scores) if transform == "PROBIT" else scores


def _probit(p: Tensor) -> Tensor:
    """By Winitzki's approximation of the inverse error function, as in ONNX Runtime."""
    x = 2 * p - 1
    log = ((1 - x) * (1 + x)).unary("log")
    middle = 0.5 * log + 2 / (math.pi * _WINITZKI)
    # This is `sqrt(middle² - log / a) - middle`, which would cancel near a half.
    excess = log * (-1 / _WINITZKI)
    root = (middle * middle + excess).unary("sqrt")
    square = (excess / (root + middle)).where(middle.compare(">", 0), root - middle)
    size = (2 * square).unary("sqrt")
    return (-size).where(x.compare("<", 0), size)

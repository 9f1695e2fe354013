"""Linear models and support vector machines."""

from __future__ import annotations

import numpy as np

from ranvier import ops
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
    sized,
    transformed,
)
from ranvier.formats.recipes.coupling import coupled
from ranvier.graph.errors import ModelError
from ranvier.graph.limits import check_tensor_size
from ranvier.graph.types import Array, f32, i64
from ranvier.ops.tensor import Tensor

_KERNEL = "kernel_type", "kernel_params"
_LEAST_PROBABILITY = 1e-7


@classical("LinearRegressor", ranks=ROWS)
def linear_regressor(op: OnnxOperator) -> Tensor:
    scores = _affine(op, op.integer("targets", 1))
    return transformed(scores, op.choice("post_transform", *TRANSFORMS))


@classical("LinearClassifier", ranks=ROWS, no_effect=["multi_class"])
def linear_classifier(op: OnnxOperator) -> list[Tensor]:
    labels, transform = class_labels(op), op.choice("post_transform", *TRANSFORMS)
    if len(labels) == 2 and len(numbers(op, "intercepts")) == 1:
        score = _affine(op, 1)
        label = either_label(score.compare(">", 0), labels)
        return [label, both_classes(score, transform, is_probability=True)]
    scores = _affine(op, len(labels))
    return [best_label(scores, labels), transformed(scores, transform)]


# ONNX Runtime applies no transform to the one column.
@classical("SVMRegressor", ranks=ROWS, no_effect=["post_transform", *_KERNEL, "support_vectors"])
def svm_regressor(op: OnnxOperator) -> Tensor:
    x, coefficients = as_rows(op[0]).cast(f32), numbers(op, "coefficients")
    if count := op.integer("n_supports", 0):
        x = _kernel(op, x, count)
    score = _products(x, _matrix(coefficients, 1, "coefficients")) + _first_offset(op)
    return score.like(1).where(score.compare(">", 0), -1) if op.flag("one_class") else score


@classical("SVMClassifier", ranks=ROWS, no_effect=[*_KERNEL, "support_vectors", "prob_a", "prob_b"])
def svm_classifier(op: OnnxOperator) -> list[Tensor]:
    x, labels = as_rows(op[0]).cast(f32), class_labels(op)
    transform, classes = op.choice("post_transform", *TRANSFORMS), len(labels)
    counts = numbers(op, "vectors_per_class", dtype=i64)
    if not counts.any():
        return _against_the_rest(op, x, labels, transform)
    if classes < 2 or sized(counts, classes, "vectors_per_class").min() < 0:
        raise ModelError(f"{classes} classes cannot have {counts.tolist()} support vectors")
    pairs = classes * (classes - 1) // 2
    offsets = sized(numbers(op, "rho"), pairs, "values of rho")
    similarities = _kernel(op, x, sum(counts.tolist()))
    scores = _products(similarities, _pair_weights(op, counts)) + offsets
    if classes == 2:
        label = either_label(~scores.compare(">", 0), labels)
    else:
        label = best_label(_votes(scores, classes), labels)
    if len(slopes := numbers(op, "prob_a")):
        shifts = sized(numbers(op, "prob_b"), pairs, "values of prob_b")
        wins = (-(scores * sized(slopes, pairs, "values of prob_a") + shifts)).unary("sigmoid")
        scores = coupled(wins.clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), classes)
    elif classes == 2:
        return [label, both_classes(scores, transform, is_probability=transform != "NONE")]
    return [label, transformed(scores, transform)]


def _against_the_rest(op: OnnxOperator, x: Tensor, labels: Array, transform: str) -> list[Tensor]:
    """Without support vectors, each class has a row of weights."""
    weights = _matrix(numbers(op, "coefficients"), len(labels), "coefficients")
    scores = _products(x, weights) + _first_offset(op)
    label = best_label(scores, labels)
    if len(labels) == 2:
        # Like one score for two classes, a high one means the second, whichever class has it.
        best = scores.reduce("max", [1], keep=False)
        is_high = best.compare(">=", 0.5) if (weights >= 0).all() else best.compare(">", 0)
        label = label.like(labels[1]).where(is_high, label)
    return [label, transformed(scores, transform)]


def _matrix(values: Array, rows: int, what: str) -> Array:
    if rows < 1 or not len(values) or len(values) % rows:
        raise ModelError(f"{len(values):,} {what} do not make {rows:,} rows")
    return values.reshape(rows, -1)


def _expect_features(x: Tensor, rows: Array) -> None:
    because = f"the model takes {rows.shape[1]:,} features"
    x.builder.facts.equal(x.shape[1], rows.shape[1], because=because)


def _products(x: Tensor, rows: Array) -> Tensor:
    _expect_features(x, rows)
    return x.apply(ops.MatMul(), np.ascontiguousarray(rows.T))


def _affine(op: OnnxOperator, targets: int) -> Tensor:
    weights = _matrix(numbers(op, "coefficients"), targets, "coefficients")
    scores, intercepts = _products(as_rows(op[0]).cast(f32), weights), numbers(op, "intercepts")
    return scores + sized(intercepts, targets, "intercepts") if len(intercepts) else scores


def _first_offset(op: OnnxOperator) -> Array:
    return sized(numbers(op, "rho")[:1], 1, "value of rho")


def _kernel(op: OnnxOperator, x: Tensor, count: int) -> Tensor:
    """How like each support vector each row is."""
    vectors = _matrix(numbers(op, "support_vectors"), count, "values of support vectors")
    kind = op.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    gamma, shift, degree = [*numbers(op, "kernel_params").tolist(), 0.0, 0.0, 0.0][:3]
    if kind == "RBF":
        # Expanding the square into a product would lose what is left of large features.
        _expect_features(x, vectors)
        gaps = x.unsqueeze(2) - np.ascontiguousarray(vectors.T)
        return ((gaps * gaps).reduce("add", [1], keep=False) * -gamma).unary("exp")
    products = _products(x, vectors)
    if kind == "LINEAR":
        return products
    base = products * gamma + shift
    if kind == "SIGMOID":
        return base.unary("tanh")
    return base * base * base if degree == 3 else base.binary("pow", degree)


def _pair_weights(op: OnnxOperator, counts: Array) -> Array:
    """For each pair of classes, the weight of each support vector.

    The file has a row for each of the classes other than the vector's own.
    """
    classes, total = len(counts), int(counts.sum())
    given = sized(numbers(op, "coefficients"), (classes - 1) * total, "coefficients")
    check_tensor_size([classes * (classes - 1) // 2, total], given.itemsize)
    rows, owners = given.reshape(classes - 1, total), np.repeat(np.arange(classes), counts)
    first, second = np.triu_indices(classes, 1)
    of_first, of_second = owners == first[:, None], owners == second[:, None]
    return np.where(of_first, rows[second - 1], np.where(of_second, rows[first], f32.type(0)))


def _votes(scores: Tensor, classes: int) -> Tensor:
    """How many of its pairs each class wins. A positive score is a win for the first."""
    first, second = np.triu_indices(classes, 1)
    check_tensor_size([classes, len(first)], f32.itemsize)
    each = np.arange(classes)
    swings = (each[:, None] == first).astype(f32) - (each[:, None] == second)
    return _products(scores.compare(">", 0).cast(f32), swings) + each

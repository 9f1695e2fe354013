"""Scaling, filling and picking numeric features."""

from __future__ import annotations

import math

from ranvier.formats.onnx.operator import OnnxOperator, at_least
from ranvier.formats.onnx.operators.classical.common import ROWS, as_rows, classical, numbers, sized
from ranvier.formats.recipes.elementary import is_nan
from ranvier.formats.recipes.indexing import check
from ranvier.formats.recipes.movement import join, pad_axis
from ranvier.graph import dims
from ranvier.graph.errors import ModelError
from ranvier.graph.types import Array, f32, f64, i64, is_float
from ranvier.ops.tensor import Tensor


@classical("Scaler", ranks=[at_least(1)])
def scaler(op: OnnxOperator) -> Tensor:
    x = op[0].cast(f64 if op[0].dtype == f64 else f32)
    if len(offset := numbers(op, "offset")):
        x = x - _per_feature(x, offset)
    if len(scale := numbers(op, "scale")):
        x = x * _per_feature(x, scale)
    return x.cast(f32)


@classical("Normalizer", ranks=ROWS)
def normalizer(op: OnnxOperator) -> Tensor:
    x, norm = op[0].cast(f32), op.choice("norm", "MAX", "L1", "L2")
    if norm == "MAX":
        size = x.where(~is_nan(x), -math.inf).reduce("max", [-1])
    elif norm == "L1":
        size = x.unary("abs").reduce("add", [-1])
    else:
        size = (x * x).reduce("add", [-1]).unary("sqrt")
    return x / size.where(size.compare("!=", 0), 1)


@classical(
    "Imputer", ranks=[at_least(1)], no_effect=["replaced_value_float", "replaced_value_int64"]
)
def imputer(op: OnnxOperator) -> Tensor:
    x, fills = op[0], numbers(op, "imputed_value_floats", "imputed_value_int64s")
    if not len(fills):
        raise ModelError("there are no values to impute")
    if fills.dtype.kind == "f":
        missing = op.real("replaced_value_float", 0)
    else:
        missing = op.integer("replaced_value_int64", 0)
    is_missing = is_nan(x) if math.isnan(missing) else x.compare("==", missing)
    return _per_feature(x, fills).where(is_missing, x)


@classical("Binarizer")
def binarizer(op: OnnxOperator) -> Tensor:
    x = op[0] if is_float(op[0].dtype) else op[0].cast(f64)
    check(~is_nan(x), "a feature to be binarized is NaN")
    return x.compare(">", op.real("threshold", 0)).cast(op[0].dtype)


@classical("ArrayFeatureExtractor", ranks=[at_least(1)])
def extractor(op: OnnxOperator) -> Tensor:
    return as_rows(op[0]).gather(op[1].reshape(op[1].type.size), -1)


@classical("FeatureVectorizer")
def vectorizer(op: OnnxOperator) -> Tensor:
    """Each input is cut or padded to its width."""
    widths = sized(numbers(op, "inputdimensions", dtype=i64), op.operand_count, "inputdimensions")
    if (widths < 0).any():
        raise ModelError(f"inputs cannot have the widths {widths.tolist()}")
    parts = []
    for x, width in zip(op, widths.tolist(), strict=True):
        rows, *rest = x.shape if x.rank > 1 else (1, *x.shape)
        kept = dims.minimum(dims.product(rest), width)
        part = x.cast(f32).reshape(rows, dims.product(rest)).slice(1, 0, kept)
        parts.append(pad_axis(part, 1, 0, width - kept))
    return join(parts, 1)


@classical("ZipMap", ranks=ROWS)
def zip_map(op: OnnxOperator) -> Tensor:
    """The scores stay a matrix. Only a session, at its edge, pairs them with their labels."""
    x, count = as_rows(op[0]), len(numbers(op, "classlabels_int64s"))
    op.builder.facts.equal(x.shape[1], count, because="each score needs a label")
    return x


def _per_feature(x: Tensor, values: Array) -> Tensor:
    if len(values) > 1:
        because = f"the model takes {len(values):,} features"
        x.builder.facts.equal(x.shape[-1], len(values), because=because)
    return x.like(values)

"""Looking categories up in tables, and maps as inputs."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.formats.onnx.operator import OnnxOperator
from ranvier.formats.onnx.operators.classical.common import classical, numbers, sized
from ranvier.formats.recipes.forests import keys_of, ordered
from ranvier.formats.recipes.indexing import ascending_order, check
from ranvier.formats.recipes.lookup import find
from ranvier.graph.errors import ModelError, ShapeError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import Array, f32, i32, i64, is_float
from ranvier.ops.tensor import Tensor

# Integers are looked up directly if that takes at most this many entries for each key.
_MOST_SPREAD = 64
_FIRST_TO_MATCH_NAN = 4


@classical("LabelEncoder", "CategoryMapper", no_effect=["default_int64", "default_float"])
def label_encoder(op: OnnxOperator) -> Tensor:
    x, keys = op[0], numbers(op, "keys_tensor", "keys_int64s", "keys_floats")
    values = numbers(op, "values_tensor", "values_int64s", "values_floats")
    sized(values, len(keys), "values")
    if len(keys) and is_float(keys.dtype) != is_float(x.dtype):
        raise ShapeError(f"the keys are {keys.dtype}, but the input is {x.type}")
    if op.version < _FIRST_TO_MATCH_NAN:
        keys, values = keys[keys == keys], values[keys == keys]
    default = numbers(op, "default_tensor")[:1].tolist() or [
        op.real("default_float", -0.0)
        if is_float(values.dtype)
        else op.integer("default_int64", -1)
    ]
    return _mapped(x, keys, np.concatenate([values, np.array(default).astype(values.dtype)]))


@classical("OneHotEncoder")
def one_hot_encoder(op: OnnxOperator) -> Tensor:
    categories = numbers(op, "cats_int64s", dtype=i64)
    if not len(categories):
        raise ModelError("there are no categories")
    each = np.arange(len(categories), dtype=i32)
    # A category that is listed twice has the later place.
    places = _mapped(op[0].cast(i64), categories[::-1], np.append(each[::-1], i32.type(-1)))
    if not op.flag("zeros", True):
        check(places.compare(">=", 0), "a category is not one of those that the model knows")
    return places.unsqueeze(-1).compare("==", each).cast(f32)


@classical("DictVectorizer")
def dict_vectorizer(op: OnnxOperator) -> Tensor:
    (keys, values), listed = _entries(op), numbers(op, "int64_vocabulary", dtype=i64)
    vocabulary, order = np.unique(listed, return_inverse=True)
    places = _mapped(keys, vocabulary, np.arange(len(vocabulary) + 1, dtype=i32))
    return _spread(places, values, len(vocabulary)).gather(order, 0).unsqueeze(0)


@classical("CastMap", no_effect=["max_map"])
def cast_map(op: OnnxOperator) -> Tensor:
    keys, values = _entries(op)
    values = values.cast(f32 if op.choice("cast_to", "TO_FLOAT", "TO_INT64") == "TO_FLOAT" else i64)
    if op.choice("map_form", "DENSE", "SPARSE") == "DENSE":
        return values.gather(ascending_order(keys), 0).unsqueeze(0)
    if not 0 < (count := op.integer("max_map", 1)) < MAX_EXTENT:
        raise ModelError(f"max_map cannot be {count}")
    check(keys.compare(">=", 0), "a map's key is negative")
    return _spread(keys.binary("min", count), values, count).slice(0, 0, count).unsqueeze(0)


def _entries(op: OnnxOperator) -> tuple[Tensor, Tensor]:
    entries = op.held(0)
    if not isinstance(entries, tuple) or len(entries) != 2:
        raise ShapeError("the input must be a map")
    return entries[0], entries[1]


def _spread(places: Tensor, values: Tensor, count: int) -> Tensor:
    """The values at their places among zeros. There is one place more, for those to be dropped."""
    return values.like(0).broadcast_to(count + 1).apply(ops.Scatter(), places, values)


def _mapped(x: Tensor, keys: Array, values: Array) -> Tensor:
    """The value for the first key that equals each element, or the last value if none does."""
    if is_float(x.dtype):
        keys = keys_of(keys.astype(x.dtype))
        x = ordered(x.apply(ops.Bitcast(keys.dtype)), np.zeros((), keys.dtype))
    else:
        x, keys = x.cast(i64), keys.astype(i64)
    keys, firsts = np.unique(keys, return_index=True)
    if not len(keys):
        return x.like(values[-1], values.dtype).broadcast_to(*x.shape)
    span = int(keys[-1]) - int(keys[0]) + 1
    if span <= _MOST_SPREAD * len(keys):
        table = np.full(span + 1, values[-1])
        table[keys - keys[0]] = values[firsts]
        is_inside = x.compare(">=", keys[0]) & x.compare("<=", keys[-1])
        return x.like(table, table.dtype).gather((x - keys[0]).where(is_inside, span).cast(i32), 0)
    found, hits = find(x.reshape(x.type.size), x.like(keys), x.like(values[firsts], values.dtype))
    return found.where(hits, values[-1]).reshape(*x.shape)

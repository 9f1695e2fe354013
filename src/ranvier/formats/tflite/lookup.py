"""Lookups by index, key and hash, and the two older normalizations."""

from __future__ import annotations

from typing import Literal

from ranvier.formats.recipes import hybrid, lookup, normalization
from ranvier.formats.tflite.operator import ANY, FLOAT, TfliteOperator, builtin
from ranvier.formats.tflite.weights import bits_of, in_blocks
from ranvier.graph.errors import ModelError
from ranvier.graph.types import is_float, u8
from ranvier.ops.tensor import Tensor

_COMBINERS: dict[int, Literal["sum", "mean", "root"]] = {0: "sum", 1: "mean", 2: "root"}
_SPARSE, _DENSE = 1, 2


@builtin("EMBEDDING_LOOKUP", types=ANY)
def embedding_lookup(op: TfliteOperator) -> Tensor:
    rows, table = op.input(0), op.input(1)
    if matrix := in_blocks(op, 1) or op.frame.dequantized.get(table.value):
        rows.type.expect_rank(1)
        return matrix.look_up(rows).cast(op.output.dtype)
    bits = bits_of(op, 1)
    if is_float(op.output.dtype) and table.quantization and not any(table.quantization.zero_points):
        table = hybrid.signed(table).quantized_as(table.quantization)
    return lookup.embed(rows, table, op.output.dtype, bits)


@builtin("EMBEDDING_LOOKUP_SPARSE", options="EmbeddingLookupSparse", types=FLOAT)
def embedding_lookup_sparse(op: TfliteOperator) -> Tensor:
    rows, coordinates, _, weights, table = map(op.input, range(5))
    if op.options.combiner not in _COMBINERS:
        raise ModelError(f"{op.options.combiner} is not the code of a combiner")
    # The last coordinate is a row's place inside its bag.
    shape = op.sizes(2)[:-1]
    expected = (*rows.type.expect_rank(1), len(shape) + 1)
    rows.builder.facts.same_shape(coordinates.shape, expected, because="each row needs a place")
    places = coordinates.slice(1, 0, len(shape))
    return lookup.embed_bags(rows, table, weights, places, shape, _COMBINERS[op.options.combiner])


@builtin("HASHTABLE_LOOKUP", types=ANY)
def hashtable_lookup(op: TfliteOperator) -> list[Tensor]:
    rows, hits = lookup.find(op.input(0), op.input(1), op.input(2))
    return [rows, hits.cast(u8)]


@builtin("LSH_PROJECTION", options="LSHProjection", types=ANY)
def lsh_projection(op: TfliteOperator) -> Tensor:
    if op.options.type not in (_SPARSE, _DENSE):
        raise ModelError(f"{op.options.type} is not the code of a projection")
    bits = lookup.hash_bits(op.input(0), op.input(1), op.optional(2))
    return bits.reshape(-1) if op.options.type == _DENSE else lookup.signatures(bits, apart=True)


@builtin("L2_NORMALIZATION", options="L2Norm", types="float32, int8, uint8")
def l2_normalization(op: TfliteOperator) -> Tensor:
    return normalization.l2_normalize(op.input(0))


@builtin("LOCAL_RESPONSE_NORMALIZATION", options="LocalResponseNormalization", types=FLOAT)
def local_response_normalization(op: TfliteOperator) -> Tensor:
    """The window is symmetric, as in TensorFlow. LiteRT's reference kernel ends it one short."""
    response = {name: getattr(op.options, name) for name in ("radius", "bias", "alpha", "beta")}
    return normalization.local_response_normalize(op.input(0), -1, **response)

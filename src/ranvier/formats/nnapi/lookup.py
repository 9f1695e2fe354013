"""Lookups, hashing and sampling."""

from __future__ import annotations

from ranvier.formats.nnapi.codes import OperandType
from ranvier.formats.nnapi.codes import OperationType as Op
from ranvier.formats.nnapi.operator import NnapiOperator, operation
from ranvier.formats.nnapi.signature import (
    FLOATS,
    INT,
    INTEGERS,
    INTS,
    NUMBERS,
    SAME,
    one_of,
)
from ranvier.formats.recipes import lookup
from ranvier.formats.recipes.random import Generator
from ranvier.graph.types import u8, u64
from ranvier.ops.entropy import Entropy
from ranvier.ops.tensor import Tensor

_BYTES = OperandType.TENSOR_QUANT8_ASYMM
_OVERLAPPING_SPARSE, _DENSE, _SPARSE = 1, 2, 3


@operation(Op.EMBEDDING_LOOKUP, NUMBERS, {"lookups": INTS, "values": SAME})
def embedding_lookup(op: NnapiOperator) -> Tensor:
    table = op.input("values")
    return lookup.embed(op.input("lookups"), table, table.dtype)


@operation(
    Op.HASHTABLE_LOOKUP,
    (OperandType.TENSOR_FLOAT32, *INTEGERS, _BYTES),
    {"lookups": INTS, "keys": INTS, "values": SAME},
    {"output": SAME, "hits": one_of(_BYTES)},
)
def hashtable_lookup(op: NnapiOperator) -> tuple[Tensor, Tensor]:
    rows, hits = lookup.find(*map(op.input, ("lookups", "keys", "values")))
    return rows, hits.cast(u8)


@operation(
    Op.LSH_PROJECTION,
    FLOATS,
    {
        "hash": SAME,
        "input": one_of(*FLOATS, *INTEGERS, _BYTES),
        "weights": SAME.optional(),
        "type": INT,
    },
    {"output": INTS},
)
def lsh_projection(op: NnapiOperator) -> Tensor:
    type = op.integer("type")
    op.require(
        type in (_OVERLAPPING_SPARSE, _DENSE, _SPARSE), because=f"{type} is not a projection"
    )
    bits = lookup.hash_bits(op.tensor("hash"), op.input("input"), op.optional("weights"))
    return bits.reshape(-1) if type == _DENSE else lookup.signatures(bits, apart=type == _SPARSE)


@operation(
    Op.RANDOM_MULTINOMIAL,
    FLOATS,
    {"logits": SAME.of_rank(2), "samples": INT, "seeds": INTS},
    {"output": INTS},
)
def random_multinomial(op: NnapiOperator) -> Tensor:
    """The same seeds give the same samples on every run, unless both are 0."""
    logits, seeds = op.tensor("logits"), op.vector("seeds", count=2)
    is_seeded = seeds.compare("!=", 0).reduce("max", [0], keep=False)
    start = seeds.like(0, u64)
    if is_seeded.constant is None or not is_seeded.constant:
        start = start.where(is_seeded, Tensor(op.builder, op.builder.add(Entropy())))
    seed, stream = (seeds.slice(0, part, 1).reshape() for part in range(2))
    return Generator(start, seed, stream).multinomial(logits, op.positive("samples"))

"""Any function of one 8-bit tensor is a table of 256 entries, unless plain arithmetic is less."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array, DType, integer_range, is_float, is_integer
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.matching import broadcast_operands, uniform

_LONGEST_CHAIN = 128
# About as many integer operations as a lookup costs.
_LONGEST_CHEAP_CHAIN = 8
_SLOW_FUNCTIONS = ("div", "rem", "floor_div", "floor_mod", "pow")


def _is_byte(dtype: DType) -> bool:
    return dtype.itemsize == 1 and is_integer(dtype)


def _every_value(dtype: DType) -> Array:
    least, most = integer_range(dtype)
    return np.arange(least, most + 1).astype(dtype)


@rewrite(ops.Elementwise)
def chain_to_table(graph: Rewriter, node: Node[ops.Elementwise]) -> Tensor | None:
    """A costly chain from 8 bits to 8 bits is computed now, by its operators' own references."""
    found = _chain_ending_in(node) if _is_byte(node.output.dtype) else None
    if found is None:
        return None
    source, chain = found
    is_costly = len(chain) > _LONGEST_CHEAP_CHAIN or any(map(_is_costly, chain))
    if not is_costly and not any(isinstance(step.op, ops.Requantize) for step in chain):
        return None
    x, table = graph.tensor(source), _tabulate(source, chain)
    if plain := _as_arithmetic(x, table):
        return plain
    is_done = len(chain) == 1 and isinstance(node.op, ops.Table)
    return x.apply(ops.Table(), x.like(table, table.dtype)) if is_costly and not is_done else None


@rewrite(ops.Table)
def merge_tables(graph: Rewriter, node: Node[ops.Table]) -> Value | None:
    """This also serves 16-bit tables, which `chain_to_table` leaves alone."""
    x, table = node.inputs
    inner = graph.private(x, ops.Table)
    if inner is None or not (table.is_constant and inner.inputs[1].is_constant):
        return None
    return graph.add(node.op, inner.inputs[0], graph.add(node.op, inner.inputs[1], table))


def _chain_ending_in(last: Node[Op]) -> tuple[Value, list[Node[Op]]] | None:
    """The one 8-bit value that the node is a function of, and the nodes between, in order."""
    sources: set[Value] = set()
    chain: dict[Node[Op], None] = {}
    path = [last]
    while path:
        node = path[-1]
        if not _takes_only_numbers(node) or len(chain) + len(path) > _LONGEST_CHAIN:
            return None
        for value in broadcast_operands(node):
            if value.is_constant or value.producer in chain:
                continue
            if _is_byte(value.dtype) and not _is_byte_lookup(value):
                sources.add(value)
            elif value.producer is None:
                return None
            else:
                path.append(value.producer)
                break
        else:
            chain[path.pop()] = None
        if len(sources) > 1:
            return None
    source = next((value for value in sources if value.shape == last.output.shape), None)
    return (source, list(chain)) if source else None


def _is_byte_lookup(value: Value) -> bool:
    lookup = value.produced_by(ops.Table)
    return bool(lookup and _is_byte(lookup.inputs[0].dtype) and lookup.inputs[1].is_constant)


def _takes_only_numbers(node: Node[Op]) -> bool:
    """Whether the node does the same to every element."""
    if isinstance(node.op, ops.Table):
        return node.inputs[1].is_constant and not node.inputs[0].is_constant
    constants = (value for value in node.inputs if value.is_constant)
    return isinstance(node.op, ops.Elementwise) and all(uniform(v) is not None for v in constants)


def _is_costly(node: Node[Op]) -> bool:
    slow = isinstance(node.op, ops.Binary) and node.op.function in _SLOW_FUNCTIONS
    return slow or isinstance(node.op, ops.Table) or is_float(node.output.dtype)


def _tabulate(source: Value, chain: list[Node[Op]]) -> Array:
    arrays = {source: _every_value(source.dtype)}
    for node in chain:
        operands = [arrays[v] if v.constant is None else v.constant for v in node.inputs]
        for position, value in enumerate(broadcast_operands(node)):
            if value.constant is not None:
                operands[position] = np.full(256, value.constant.flat[0], value.dtype)
        with np.errstate(all="ignore"):
            arrays[node.output] = node.op.reference(*operands)
    return arrays[chain[-1].output]


def _as_arithmetic(x: Tensor, table: Array) -> Tensor | None:
    """The lookup as a clamp and an offset, which wraps from one 8-bit type to the other."""
    values = _every_value(x.dtype)
    changes = np.flatnonzero(table[1:] != table[:-1])
    first, last = (changes[0], changes[-1] + 1) if changes.size else (0, 0)
    offsets = table - values.clip(values[first], values[last]).astype(table.dtype)
    if (offsets != offsets[0]).any():
        return None
    return x.clamp(int(values[first]), int(values[last])).cast(table.dtype) + int(offsets[0])

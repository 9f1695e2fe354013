"""Works out the ranks of unranked tensors from the operators round them, in either direction.

Nothing here is an error: where two operators disagree, lowering finds out and says which.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ranvier.formats.tosa.legacy import BROADCASTING, PAD_BY_TENSOR, TRANSPOSE_BY_TENSOR
from ranvier.formats.tosa.module import ACCESSES, Block, Elided, Entry, Name, Operation
from ranvier.formats.tosa.operators import RULES
from ranvier.formats.tosa.operators.signatures import Term
from ranvier.graph.limits import MAX_RANK

_SAME = Term("", scale=1, offset=0)
# How many numbers these operators' second operand has for each axis of the first.
_PER_AXIS = {PAD_BY_TENSOR: 2, TRANSPOSE_BY_TENSOR: 1}


class _Tie(NamedTuple):
    """Ranks that follow from one number, which any of them gives away."""

    terms: Sequence[tuple[Name, Term]]


class _Either(NamedTuple):
    """The result of a branch and its two choices. One choice alone says nothing of the others."""

    names: tuple[Name, Name, Name]


class _Greatest(NamedTuple):
    """A result, and then operands that it has the greatest rank of."""

    names: tuple[Name, ...]


_Link = _Tie | _Either | _Greatest


def infer_ranks(entry: Entry, given: Mapping[Name, int]) -> dict[Name, int]:
    """The rank of every value that has one. That of a shape is its length."""
    ranks: dict[Name, int] = {}
    pending: list[Name] = []
    links: dict[Name, list[_Link]] = {}

    def learn(name: Name, rank: int) -> None:
        if name not in ranks and (0 <= rank <= MAX_RANK or name.type.element == "shape"):
            ranks[name] = rank
            pending.append(name)

    def watch(new: Iterable[_Link]) -> None:
        for link in new:
            names = (name for name, _ in link.terms) if isinstance(link, _Tie) else link.names
            for name in names:
                links.setdefault(name, []).append(link)

    for name, rank in given.items():
        learn(name, rank)
    for name in dict.fromkeys([*entry.variables.values(), *entry.outputs, *_names(entry.body)]):
        if name.type.shape is not None:
            is_shape = name.type.element == "shape"
            learn(name, name.type.shape[0] or 0 if is_shape else len(name.type.shape))
    for operation in entry.body.walk():
        names = operation.operands + operation.results
        if not operation.regions and all(name in ranks for name in names):
            continue
        for name, rank in _fixed_ranks(operation):
            learn(name, rank)
        watch(_links(entry, operation))
    watch(_same(entry.body.results, entry.outputs))

    settled: set[int] = set()
    for name in pending:
        for link in links.get(name, ()):
            if isinstance(link, _Either):
                result, first, second = link.names
                if name is result or ranks.get(first) == ranks.get(second):
                    for other in link.names:
                        learn(other, ranks[name])
            elif isinstance(link, _Greatest):
                if all(operand in ranks for operand in link.names[1:]):
                    learn(link.names[0], max(ranks[operand] for operand in link.names[1:]))
            elif id(link) not in settled:
                settled.add(id(link))
                term = next(term for other, term in link.terms if other is name)
                number = (ranks[name] - (term.offset or 0)) // term.scale
                for other, term in link.terms:
                    learn(other, term.scale * number + (term.offset or 0))
    return ranks


def _names(block: Block) -> Iterator[Name]:
    yield from block.parameters + block.results
    for operation in block.operations:
        yield from operation.operands + operation.results
        for region in operation.regions:
            yield from _names(region)


def _fixed_ranks(operation: Operation) -> Iterator[tuple[Name, int]]:
    if operation.kind not in RULES:
        return
    for name, term in RULES[operation.kind].traits.terms(operation):
        if not term.scale and term.offset is not None:
            yield name, term.offset
    values, order = operation.attributes.get("values"), operation.attributes.get("perms")
    if operation.kind == "const" and isinstance(values, np.ndarray):
        yield operation.results[0], values.ndim
    elif operation.kind == "const" and isinstance(values, Elided):
        yield operation.results[0], len(values.type.shape or ())
    elif operation.kind == "transpose" and isinstance(order, list):
        yield operation.operands[0], len(order)
    elif operation.kind in _PER_AXIS and (shape := operation.operands[1].type.fixed_shape):
        yield operation.operands[0], math.prod(shape) // _PER_AXIS[operation.kind]


def _same(*rows: Sequence[Name]) -> Iterator[_Tie]:
    return (_Tie([(name, _SAME) for name in names]) for names in zip(*rows, strict=True))


def _links(entry: Entry, operation: Operation) -> Iterator[_Link]:
    if operation.kind in RULES:
        terms = RULES[operation.kind].traits.terms(operation)
        if tied := [(name, term) for name, term in terms if term.scale]:
            is_loose = entry.rules.is_legacy and operation.kind in BROADCASTING
            yield _Greatest(tuple(name for name, _ in reversed(tied))) if is_loose else _Tie(tied)
    elif operation.kind == "while_loop":
        test, step = operation.regions
        rows = test.parameters, step.parameters, step.results
        yield from _same(operation.operands, operation.results, *rows)
    elif operation.kind == "cond_if":
        first, second = operation.regions
        yield from _same(operation.operands[1:], first.parameters, second.parameters)
        yield from map(_Either, zip(operation.results, first.results, second.results, strict=True))
    elif operation.kind in ACCESSES:
        variable = entry.variables[operation.attributes["name"]]
        yield from _same(operation.operands + operation.results, [variable])

"""Signatures: the operands that an operation takes, by name, type and rank.

An operation has one of a few element types, and the types of its other operands follow from that.
A form lists operands in order. Matching one names them, so no lowering counts positions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ranvier.formats.nnapi.codes import OperandType
from ranvier.formats.nnapi.network import Operand
from ranvier.graph.errors import InputError
from ranvier.graph.limits import MAX_RANK

Types: TypeAlias = tuple[OperandType, ...]

FLOATS: Types = (OperandType.TENSOR_FLOAT32, OperandType.TENSOR_FLOAT16)
QUANTIZED: Types = (OperandType.TENSOR_QUANT8_ASYMM, OperandType.TENSOR_QUANT8_ASYMM_SIGNED)
INTEGERS: Types = (OperandType.TENSOR_INT32,)
BOOLEANS: Types = (OperandType.TENSOR_BOOL8,)
PER_CHANNEL: Types = (OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL,)
REALS = FLOATS + QUANTIZED
NUMBERS = REALS + INTEGERS
TENSORS: Types = tuple(type for type in OperandType if type.name.startswith("TENSOR_"))


class Kind(NamedTuple):
    """What may stand in one place of a form."""

    # The types allowed, given the operation's own. None allows just that type, and decides it.
    types: Callable[[OperandType], Types] | None = None
    ranks: range = range(MAX_RANK + 1)
    may_be_omitted: bool = False
    # A kind that repeats takes up the operands that the rest of the form leaves, at least so many.
    repeats_from: int | None = None

    def of_rank(self, least: int, most: int | None = None) -> Kind:
        return self._replace(ranks=range(least, (most or least) + 1))

    def optional(self) -> Kind:
        return self._replace(may_be_omitted=True)

    def repeated(self, least: int = 1) -> Kind:
        return self._replace(repeats_from=least)


def one_of(*types: OperandType) -> Kind:
    return Kind(lambda own: types)


def same_unless_quantized(*types: OperandType) -> Kind:
    return Kind(lambda own: types if own in QUANTIZED else (own,))


def _real_scalar(own: OperandType) -> Types:
    return (OperandType.FLOAT16 if own is OperandType.TENSOR_FLOAT16 else OperandType.FLOAT32,)


SAME = Kind()
UP_TO_4D = SAME.of_rank(1, 4)
IMAGE = SAME.of_rank(4)
INT = one_of(OperandType.INT32)
FLAG = one_of(OperandType.BOOL)
INTS = one_of(*INTEGERS)
MASK = one_of(*BOOLEANS)
REAL = Kind(_real_scalar)
# A scalar that holds one stored element of the operation's type.
ELEMENT = Kind(lambda own: _real_scalar(own) if own in FLOATS else (OperandType.INT32,))
BIAS = same_unless_quantized(*INTEGERS)

Form: TypeAlias = dict[str, Kind]
# An operand's name, and what it must be.
Slot: TypeAlias = tuple[str, Kind]


def trailing(form: Form, *groups: Form) -> list[Form]:
    """The form, then with each further group of operands, any of which may be omitted."""
    forms = [form]
    for group in groups:
        forms.append(forms[-1] | {name: kind.optional() for name, kind in group.items()})
    return forms


class Signature(NamedTuple):
    types: Types
    inputs: list[Form]
    outputs: list[Form]

    def match(self, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> tuple[Slot, ...]:
        """The slot of each input, in the form that these operands fit."""
        candidates = [
            (taken, self._faults([*taken, *given], [*inputs, *outputs]))
            for taken in _sized(self.inputs, len(inputs), "input")
            for given in _sized(self.outputs, len(outputs), "output")
        ]
        slots, faults = min(candidates, key=lambda candidate: len(candidate[1]))
        if faults:
            position, fault = faults[0]
            place = f"input {position}"
            if position >= len(inputs):
                place = f"output {position - len(inputs)}"
            raise InputError(f"{place} {fault}")
        return tuple(slots)

    def _faults(self, slots: list[Slot], operands: list[Operand]) -> list[tuple[int, str]]:
        pairs = list(zip(slots, operands, strict=True))
        deciding = (operand.type for (_, kind), operand in pairs if kind.types is None)
        own = next(deciding, self.types[0])
        faults = []
        for position, ((name, kind), operand) in enumerate(pairs):
            if own in self.types:
                allowed = kind.types(own) if kind.types else (own,)
            else:
                allowed = (operand.type,) if kind.types else self.types
            if operand.type not in allowed:
                listed = " or ".join(type.name for type in allowed)
                faults.append((position, f"({name}) must be {listed}, but is {operand}"))
            elif operand.rank is not None and operand.rank not in kind.ranks:
                faults.append((position, f"({name}) {rank_rule(kind)}, but is {operand}"))
        return faults


def rank_rule(kind: Kind) -> str:
    least, most = kind.ranks[0], kind.ranks[-1]
    return f"must have {least if least == most else f'{least} to {most}'} dimensions"


def _sized(forms: list[Form], count: int, role: str) -> list[list[Slot]]:
    """The forms that can have this many operands, with repeats written out."""
    found, counts = [], set()
    for form in forms:
        slots: list[Slot] = []
        fewest = sum(1 if k.repeats_from is None else k.repeats_from for k in form.values())
        for name, kind in form.items():
            copies = 1 if kind.repeats_from is None else kind.repeats_from + count - fewest
            slots += [(name, kind)] * copies
        repeats = any(kind.repeats_from is not None for kind in form.values())
        counts.add((fewest, " or more" if repeats else ""))
        if count >= fewest and len(slots) == count:
            found.append(slots)
    if not found:
        listed = " or ".join(f"{fewest}{more}" for fewest, more in sorted(counts))
        raise InputError(f"the number of {role}s must be {listed}, but is {count}")
    return found

"""Flattens a schedule into a list of steps, each with the conditions under which it is taken."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from ranvier.backends.wgsl import dispatches
from ranvier.backends.wgsl.dispatches import Shaded
from ranvier.graph import dims
from ranvier.graph.dims import Condition, Dim
from ranvier.graph.errors import DataError, Error
from ranvier.graph.types import boolean
from ranvier.schedule import statements
from ranvier.schedule.statements import Address, Assign, Block, Buffer, ReadSizes, Require

# Each with the answer that it must have. A later one may be undefined unless the earlier hold.
Conditions: TypeAlias = tuple[tuple[Condition, bool], ...]


class Step(NamedTuple):
    statement: Shaded | Require | ReadSizes | Assign
    conditions: Conditions
    # The bytes of each growing buffer. A branch reserves its results at sizes of its own.
    reserved: Mapping[Buffer, Dim]


def are_met(conditions: Conditions, sizes: Mapping[str, int]) -> bool:
    return all(test.given(sizes) is answer for test, answer in conditions)


def flatten(block: Block) -> list[Step]:
    return list(_steps(block, (), ChainMap(), itertools.count()))


def _steps(
    block: Block, conditions: Conditions, reserved: ChainMap[Buffer, Dim], flags: Iterator[int]
) -> Iterator[Step]:
    for statement in block:
        match statement:
            case statements.Move():
                yield Step(dispatches.moving(statement), conditions, reserved)
            case statements.WriteSizes():
                yield Step(dispatches.writing(statement), conditions, reserved)
            case Require(Address() as flag, Error() as error):
                yield Step(dispatches.checking(flag, error), conditions, reserved)
            case Shaded() | Require() | ReadSizes() | Assign():
                yield Step(statement, conditions, reserved)
            case statements.Reserve(buffer, type):
                reserved[buffer] = type.nbytes
            case statements.Branch(test, then, otherwise):
                if isinstance(test, Address):
                    # The host decides, so it reads the flag as it would a size.
                    symbol = dims.symbol(f"flag#{next(flags)}", 0, 1)
                    reading = ReadSizes((symbol,), test, boolean, DataError("a flag is not 0 or 1"))
                    yield Step(reading, conditions, reserved)
                    test = Condition(symbol, ">=", 1)
                for inner, answer in ((then, True), (otherwise, False)):
                    yield from _steps(
                        inner, (*conditions, (test, answer)), reserved.new_child(), flags
                    )
            case _:
                raise AssertionError(statement)

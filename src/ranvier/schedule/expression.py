"""What a kernel computes for one element, as data. Equal expressions share their code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ranvier.graph.dims import Dim, Shape
from ranvier.graph.op import Op
from ranvier.graph.types import DType


class Access(NamedTuple):
    """A `View` as a kernel sees it: the offset is in the address that argument `slot` holds."""

    slot: int
    dtype: DType
    strides: Shape
    # (index, stride, extent to check the index against)
    lookups: tuple[tuple[Access, Dim, Dim | None], ...] = ()
    # The argument is a number, and the element is its own address.
    counts: bool = False
    # What the address is known to be a multiple of, on targets that care.
    alignment: int = 1

    def layouts(self) -> Iterator[Shape]:
        yield self.strides
        for index, _, _ in self.lookups:
            yield from index.layouts()

    def along(self, axes: Sequence[int]) -> Access:
        """With only these axes, in this order."""
        lookups = tuple((i.along(axes), stride, extent) for i, stride, extent in self.lookups)
        return self._replace(strides=tuple(self.strides[axis] for axis in axes), lookups=lookups)

    def is_scattered(self, axis: int) -> bool:
        """Whether neighbours along the axis must be fetched one by one."""
        indices_move = any(s[axis] != 0 for index, _, _ in self.lookups for s in index.layouts())
        return indices_move or (self.strides[axis] not in (0, 1) and not self.counts)


@dataclass(frozen=True)
class Load:
    access: Access

    @property
    def dtype(self) -> DType:
        return self.access.dtype


@dataclass(frozen=True)
class Immediate:
    """A scalar constant. It is held as bytes so that NaN equals itself."""

    data: bytes
    dtype: DType


@dataclass(frozen=True)
class AnchorResult:
    """What the kernel's own loop nest has computed."""

    dtype: DType


@dataclass(frozen=True)
class Apply:
    """An elementwise operator on earlier steps. A `Table` has its table in argument `table`."""

    op: Op
    operands: tuple[int, ...]
    dtype: DType
    table: int | None = None


Step = Load | Immediate | AnchorResult | Apply
_LONG_FUNCTIONS = {"exp", "expm1", "log", "tanh", "sigmoid", "erf", "sin", "cos", "pow", "atan2"}
# What one of those, or a table, costs in plain steps.
_LONG_STEP = 12


class Expression(NamedTuple):
    """Steps in order. The last is the result, which goes to `destination` if there is one."""

    steps: tuple[Step, ...]
    destination: Access | None = None

    @property
    def dtype(self) -> DType:
        return self.steps[-1].dtype

    @property
    def accesses(self) -> list[Access]:
        loads = [step.access for step in self.steps if isinstance(step, Load)]
        return [*loads, self.destination] if self.destination else loads

    @property
    def layouts(self) -> list[Shape]:
        return [strides for access in self.accesses for strides in access.layouts()]

    @property
    def dtypes(self) -> set[DType]:
        return {step.dtype for step in self.steps}

    @property
    def widest(self) -> int:
        """The bytes in the widest lane that it computes with."""
        computes = any(isinstance(step, Apply) for step in self.steps)
        return max(
            4 if computes and s.dtype.kind in "fV" and s.dtype.itemsize < 4 else s.dtype.itemsize
            for s in self.steps
        )

    @property
    def effort(self) -> int:
        """Roughly the instructions for one vector."""
        return sum(_LONG_STEP if _is_long(step) else 1 for step in self.steps)

    @property
    def is_heavy(self) -> bool:
        """Whether it has a long chain of instructions, each of which waits for the last."""
        return any(map(_is_long, self.steps))

    def along(self, axes: Sequence[int]) -> Expression:
        steps = tuple(Load(s.access.along(axes)) if isinstance(s, Load) else s for s in self.steps)
        return Expression(steps, self.destination and self.destination.along(axes))

    def cost(self, axis: int, lanes: int) -> int:
        """The effort for one vector along the axis, with that of fetching scattered operands."""
        return self.effort + sum(2 * lanes for a in self.accesses if a.is_scattered(axis))


def _is_long(step: Step) -> bool:
    if not isinstance(step, Apply):
        return False
    return step.table is not None or getattr(step.op, "function", "") in _LONG_FUNCTIONS

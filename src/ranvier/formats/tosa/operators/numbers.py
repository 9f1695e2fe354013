"""Zero points, accumulators and NaNs, which several families of operators treat alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ranvier import ops
from ranvier.formats.tosa.module import invalid
from ranvier.formats.tosa.operators.table import TosaOperator
from ranvier.graph.types import f32, i32, is_float
from ranvier.ops.tensor import Tensor

_ACCUMULATORS = {
    "i8": ("i32",),
    "f8E4M3FN": ("f16",),
    "f8E5M2": ("f16",),
    "f16": ("f16", "f32"),
    "bf16": ("f32",),
    "f32": ("f32",),
}
# The draft adds these, by the type of the result.
_DRAFT_ACCUMULATORS = {"f16": ("bf16", "f32"), "f32": ("f32",)}


def check_accumulator(op: TosaOperator, for_16_bits: str) -> None:
    """An operator must ask for an accumulator that suits its input. Ours are at least as wide."""
    element = op.operation.operands[0].type.element
    allowed = (for_16_bits,) if element == "i16" else _ACCUMULATORS.get(element)
    if allowed is None:
        op.no_effect("acc_type")
        return
    if op.rules.is_draft and is_float(op.result_dtype):
        allowed = tuple(dict.fromkeys([*allowed, *_DRAFT_ACCUMULATORS.get(op.result_element, ())]))
    op.enumeration("acc_type", allowed, allowed[0] if op.rules.is_text else None)


def widened(x: Tensor) -> Tensor:
    """The tensor in 32 bits, unless it has more."""
    return x if x.dtype.itemsize >= 4 else x.cast(f32 if is_float(x.dtype) else i32)


def scalar(op: TosaOperator, x: Tensor, what: str) -> Tensor:
    if x.constant is not None and x.constant.size == 1:
        return Tensor(x.builder, x.builder.constant(x.constant.reshape(())))
    op.equal(x.type.size, 1, because=f"{what} must be one number")
    return x.reshape()


def expect_among(x: Tensor, allowed: tuple[int, ...], what: str) -> None:
    """Refuse a scalar that has another value: now if it is known, or else when the model runs."""
    cause = f"{what} must be {' or '.join(map(str, allowed))}"
    if x.constant is not None:
        if x.constant.item() not in allowed:
            raise invalid(f"{cause}, but is {x.constant.item()}")
        return
    found = x.compare("==", np.array(allowed)).reduce("max", [0])
    found.apply_many(ops.Check(cause))


def zero_point(op: TosaOperator, operand: Tensor, position: int, what: str) -> Tensor | int:
    """The operand at this position as a zero point: an integer, or else an int32 scalar."""
    element, title = op.operation.operands[position].type.element, f"the {what} zero point"
    contents = operand.constant
    if contents is not None and contents.size == 1 and contents.item() == 0:
        return 0
    point = scalar(op, operand, title)
    if element not in ("i8", "ui8"):
        expect_among(point, (0,), f"{title} of {element}")
        return 0
    return known(point)


def known(point: Tensor) -> Tensor | int:
    return point.cast(i32) if point.constant is None else int(point.constant)


def shifted(x: Tensor, offset: Tensor | int, sign: int) -> Tensor:
    """`x + sign * offset`, with no node for a zero."""
    if isinstance(offset, int) and not offset:
        return x
    return x.binary("add" if sign > 0 else "sub", x.like(offset).cast(x.dtype))


def ignores_nans(op: TosaOperator, x: Tensor) -> bool:
    mode = op.enumeration("nan_mode", ("PROPAGATE", "IGNORE"), "PROPAGATE")
    return mode == "IGNORE" and is_float(x.dtype)


def is_number(x: Tensor) -> Tensor:
    return x.compare("==", x)


def extreme(op: TosaOperator, x: Tensor, largest: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function that takes maxima, under the operator's rule for NaNs."""
    if not ignores_nans(op, x):
        return largest(x)
    wide = widened(x)
    numbers = is_number(wide)
    found = largest(wide.where(numbers, -np.inf))
    return found.where(largest(numbers.cast(f32)).compare(">", 0), np.nan).cast(x.dtype)

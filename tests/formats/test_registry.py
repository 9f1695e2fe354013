"""Nothing that a file sets on an operator can be ignored in silence."""

import pytest

from ranvier.formats.operator import Operator
from ranvier.formats.registry import Registry
from ranvier.graph.builder import Builder
from ranvier.graph.errors import UnsupportedError
from ranvier.ops.tensor import Tensor

RULES = Registry()


@RULES.register("Scale", traits=None, versions=range(1, 3), no_effect=["hint", 2])
def scale(op):
    if op.has(1) or "unknown" in op.attributes:  # Asking is not reading.
        return op.input(0)
    return op.input(0) * op.real("factor", 1)


def lower(operands, version=1, **attributes):
    builder = Builder()
    tensors = [None if x is None else Tensor(builder, builder.constant(x)) for x in operands]
    return RULES.lower(Operator("Scale", builder, tensors, attributes, version=version)).constant


def test_what_is_read_omitted_or_without_effect_is_accepted():
    assert lower([2.0, None, 7.0], version=2, factor=3.0, hint="fast") == 6


@pytest.mark.parametrize(
    ("operands", "given", "named"),
    [
        ([2.0], {"unknown": 5}, "the attribute unknown = 5"),
        ([2.0, 3.0], {}, "input 1"),
        ([2.0], {"version": 3}, "version 3 of Scale"),
    ],
)
def test_the_rest_is_refused_by_name(operands, given, named):
    with pytest.raises(UnsupportedError, match=named):
        lower(operands, **given)

"""An integer multiplier stands in for a float64 one only where no sum can tell them apart."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.backends.llvm.lowering import integral
from ranvier.graph.types import f64, i8, i32
from ranvier.rewrites.engine import apply_rules, rules_of
from ranvier.testing.graphs import assert_same, run
from tests.support.tracing import graph_of, typed

SUMS = np.r_[-(1 << 31), -300_000:300_000, (1 << 31) - 1].astype(i32)


@pytest.mark.parametrize(
    ("multiplier", "is_replaced"),
    [(0.000731, True), (0.3141, True), (1.7e-9, True), (0.9, False), (2.0**-9, False)],
)
def test_every_sum_gives_the_same_byte(multiplier, is_replaced):
    op = ops.Requantize(ops.Rounding.REAL, i8, 5)
    before = graph_of(
        lambda x: x.apply(op, x.like(multiplier, f64), 0), typed(len(SUMS), dtype=i32)
    )
    after = apply_rules(before, rules_of(integral))
    assert_same(run(after, [SUMS]), run(before, [SUMS]))
    assert (after.nodes[0].op.rounding is ops.Rounding.SINGLE) == is_replaced

"""The base of the ways to arrange a product or a pool for a kernel family."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.lowering.arithmetics import Arithmetic, Form
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import Array
from ranvier.ops.linear import NO_PADDING, Padding
from ranvier.ops.tensor import Tensor


class Layer:
    """Nodes that become one kernel's anchor. The first is a product or a pool."""

    @property
    def nodes(self) -> tuple[Node[Op], ...]:
        raise NotImplementedError

    @property
    def form(self) -> Form:
        """How its input is stored."""
        raise NotImplementedError

    @property
    def padding(self) -> Padding:
        """The border that is stored with its input."""
        op = self.nodes[0].op
        if isinstance(op, ops.Conv2d | ops.DepthwiseConv2d | ops.Pool2d):
            return op.window.padding
        return NO_PADDING

    @property
    def reads_past_rows(self) -> bool:
        """Only integers may, because a zero weight does not cancel a NaN."""
        return False

    def lower(self, x: Tensor, *weights: Tensor) -> Tensor:
        """The last node's result, from the stored input."""
        raise NotImplementedError


@dataclass(frozen=True)
class ProductLayer(Layer):
    arithmetic: Arithmetic

    @classmethod
    def offer(cls, arithmetic: Arithmetic) -> ProductLayer | None:
        """The layer, if this way suits the arithmetic's product."""
        raise NotImplementedError

    @property
    def nodes(self) -> tuple[Node[Op], ...]:
        return self.arithmetic.nodes

    @property
    def form(self) -> Form:
        return self.arithmetic.form

    @property
    def reads_past_rows(self) -> bool:
        product = self.nodes[0]
        # A convolution's weights have the depth of one of its groups.
        depth = product.inputs[int(isinstance(product.op, ops.Conv2d))].shape[-1]
        return depth % self.arithmetic.dot.group != 0


def in_order(columns: Tensor, order: Array) -> Tensor:
    """The last axis, padded with zeros and then picked from."""
    untouched = [(0, 0)] * (columns.rank - 1)
    whole = columns.pad([*untouched, (0, order.size - columns.shape[-1])])
    is_sorted = np.array_equal(order.ravel(), np.arange(order.size))
    return whole if is_sorted else whole.gather(order.ravel(), -1)

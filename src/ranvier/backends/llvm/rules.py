"""What the kernel families can fuse, as the scheduler asks it."""

from __future__ import annotations

from ranvier import ops
from ranvier.backends.llvm.block_ops import BlockGemm
from ranvier.backends.llvm.families.pools import TwoPassPool
from ranvier.backends.llvm.machine_ops import Gemm, Rebias, Stencil, Winograd
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import is_float
from ranvier.schedule.views import View


class FusionRules:
    def is_anchor(self, op: Op) -> bool:
        reads_dense = isinstance(op, ops.Normalize | TwoPassPool)
        return self.reads_rows(op) or reads_dense or isinstance(op, ops.Reduce | ops.ArgReduce)

    def reads_rows(self, op: Op) -> bool:
        return isinstance(op, Gemm | Stencil | Winograd | BlockGemm | ops.Attention)

    def is_free(self, op: Op) -> bool:
        return isinstance(op, Rebias)

    def may_fuse(self, anchor: Node[Op], node: Node[Op]) -> bool:
        # Floats would be computed in the mode of an anchor that rounds down.
        op = anchor.op
        rescale = op.rescale if isinstance(op, Gemm | Stencil | Winograd) else None
        rounds_down = rescale is not None and rescale.rounds_down
        return not rounds_down or not any(is_float(v.dtype) for v in (*node.inputs, *node.outputs))

    def may_write(self, part: View) -> bool:
        return True

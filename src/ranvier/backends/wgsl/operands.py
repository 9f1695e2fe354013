"""Describes one task's views and groups as the accesses and expressions that kernels read."""

from __future__ import annotations

from ranvier import ops
from ranvier.backends.wgsl.builder import Shader
from ranvier.backends.wgsl.memory import Memory
from ranvier.graph.dims import Shape
from ranvier.graph.errors import DataError, Error
from ranvier.graph.ir import Value
from ranvier.graph.origin import Origin
from ranvier.graph.types import DType
from ranvier.ops.indexing import INDEX_OUT_OF_RANGE
from ranvier.schedule.backend import Operands
from ranvier.schedule.expression import (
    Access,
    AnchorResult,
    Apply,
    Expression,
    Immediate,
    Load,
    Step,
)
from ranvier.schedule.fusion import Group
from ranvier.schedule.statements import Address
from ranvier.schedule.views import View


class Slots:
    """The addresses that one task touches."""

    def __init__(self) -> None:
        self.addresses: list[Address] = []
        self._faults: dict[int, Error] = {}

    def at(self, address: Address, dtype: DType, strides: Shape) -> Access:
        self.addresses.append(address)
        return Access(len(self.addresses) - 1, dtype, strides, counts=address.buffer is None)

    def blame(self, indices: Access, origin: Origin) -> None:
        self._faults[indices.slot] = DataError(INDEX_OUT_OF_RANGE, where=origin)

    def memory(self, shader: Shader) -> Memory:
        return Memory(shader, self.addresses, self._faults)


class GraphSlots(Slots):
    def __init__(self, operands: Operands) -> None:
        super().__init__()
        self._operands, self.fusion = operands, operands.fusion

    def access(self, view: View, dtype: DType) -> Access:
        lookups = []
        for lookup in view.lookups:
            indices = self.access(lookup.indices, lookup.dtype)
            self.blame(indices, lookup.origin)
            lookups.append((indices, lookup.stride, lookup.extent))
        start = Address(None, view.offset) if view.base is None else self._operands.start(view)
        return self.at(start, dtype, view.strides)._replace(lookups=tuple(lookups))

    def read(self, value: Value, shape: Shape | None = None) -> Access:
        view = self.fusion.view(value)
        return self.access(view if shape is None else view.broadcast_to(shape), value.dtype)

    def whole(self, value: Value) -> Access:
        return self.access(View.whole(value), value.dtype)

    def expression(self, group: Group, destination: View | None = None) -> Expression:
        steps: list[Step] = []
        known: dict[Value, int] = {}

        def add(value: Value, step: Step) -> None:
            known[value] = len(steps)
            steps.append(step)

        def operand(value: Value) -> int:
            if value not in known:
                add(value, self._leaf(value, group.result.shape))
            return known[value]

        if group.anchor:
            add(group.anchor.output, AnchorResult(group.anchor.output.dtype))
        for node in reversed(group.nodes):
            is_table = isinstance(node.op, ops.Table)
            operands = tuple(map(operand, node.inputs[:1] if is_table else node.inputs))
            table = self.read(node.inputs[1]).slot if is_table else None
            add(node.output, Apply(node.op, operands, node.output.dtype, table))
        operand(group.result)
        written = None if destination is None else self.access(destination, group.result.dtype)
        return Expression(tuple(steps), written)

    def _leaf(self, value: Value, shape: Shape) -> Step:
        if value.type.size == 1 and (constant := value.constant) is not None:
            return Immediate(constant.tobytes(), value.dtype)
        return Load(self.read(value, shape))

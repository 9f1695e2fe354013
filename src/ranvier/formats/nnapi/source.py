"""A finished model as the runtime's `Source`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ranvier.formats.nnapi.network import NAME, Network
from ranvier.formats.nnapi.operator import signature_of
from ranvier.formats.nnapi.walk import lower_network, operand_name
from ranvier.formats.recipes import ranks
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.errors import ShapeError
from ranvier.graph.ir import Graph
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument, Conventions, NeedsValues, Port
from ranvier.graph.types import TensorType
from ranvier.ops.tensor import Tensor


@dataclass(frozen=True)
class NnapiSource:
    network: Network
    is_relaxed: bool = False
    # True only where the program has asked for its model to be cached.
    is_on_disk: bool = False

    @property
    def conventions(self) -> Conventions:
        # NNAPI's contract gives every loop this long by default.
        return Conventions(loop_timeout=2.0, is_relaxed=self.is_relaxed)

    @property
    def name(self) -> str:
        return NAME

    @property
    def fingerprint(self) -> str:
        return self.network.fingerprint

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(map(self._port, self.network.inputs))

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(map(self._port, self.network.outputs))

    @property
    def operators(self) -> tuple[Origin, ...]:
        return tuple(map(self.network.origin, range(len(self.network.operations))))

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        builder = Builder()
        tensors: list[Tensor | None] = []
        for port, argument in zip(self.inputs, arguments, strict=True):
            shape = (0,) if argument is None else argument.shape
            value = builder.input(TensorType(port.dtype, shape), port.name)
            if argument is not None and argument.value is not None:
                value = builder.constant(argument.value, name=port.name)
            tensors.append(None if argument is None else Tensor(builder, value, port.quantization))
        try:
            outputs = lower_network(self.network, builder, tensors)
        except ShapeError:
            # An input that will be omitted is often declared with a shape that fits nothing, so
            # asking for its value makes the verdict wait for an execution.
            if (position := self._may_yet_be_omitted(arguments)) is not None:
                raise NeedsValues(frozenset([position])) from None
            raise
        return ranks.finish(builder, [x.value if isinstance(x, Tensor) else x for x in outputs])

    def _port(self, index: int) -> Port:
        operand, name = self.network.operands[index], operand_name(index)
        shape = tuple(
            extent or dims.symbol(f"{name}_dim{axis}")
            for axis, extent in enumerate(operand.extents)
        )
        known = None if operand.rank is None else shape
        return Port(name, operand.dtype, known, operand.quantization)

    def _may_yet_be_omitted(self, arguments: Sequence[Argument | None]) -> int | None:
        """The position of an optional input, unless these arguments come from an execution."""
        if any(argument is None or argument.value is not None for argument in arguments):
            return None
        network = self.network
        positions = {index: position for position, index in enumerate(network.inputs)}
        optional = []
        for type, inputs, outputs in network.operations:
            slots = signature_of(type).match(network.select(inputs), network.select(outputs))
            for index, (_, kind) in zip(inputs, slots, strict=True):
                if kind.may_be_omitted and kind.repeats_from is None and index in positions:
                    optional.append(positions[index])
        return max(optional, default=None)

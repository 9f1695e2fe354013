"""Lowers the operators of one subgraph in order, keeping the value of each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ranvier import ops
from ranvier.formats.tflite import constants
from ranvier.formats.tflite.operation import RULES, Operation
from ranvier.formats.tflite.reader import OMITTED, ModelFile, OperatorInfo, TensorInfo
from ranvier.graph.builder import Builder
from ranvier.graph.errors import LimitError, ModelError
from ranvier.graph.ir import State, Value
from ranvier.graph.limits import MAX_OPERATORS
from ranvier.graph.types import Array, TensorType, i8
from ranvier.ops.tensor import Tensor


class Complex(NamedTuple):
    """A complex tensor. Graphs compute on its parts, and join them only at the model's edge."""

    real: Tensor
    imaginary: Tensor

    @classmethod
    def split(cls, x: Tensor) -> Complex:
        pairs = x.apply(ops.Bitcast(np.finfo(x.dtype).dtype))
        return cls(*(pairs.slice(-1, part, 1).squeeze(-1) for part in range(2)))

    def joined(self) -> Tensor:
        pairs = self.real.unsqueeze(-1).concat([self.imaginary.unsqueeze(-1)], -1)
        return pairs.apply(ops.Bitcast(np.result_type(self.real.dtype, np.complex64)))


class Resource(NamedTuple):
    """The handle of a variable. Which variable it names is known before the model runs."""

    name: str


Held: TypeAlias = Tensor | Complex | Resource


def held(x: Tensor) -> Held:
    return Complex.split(x) if x.dtype.kind == "c" else x


class Program:
    """What the frames of one lowering share."""

    def __init__(self, file: ModelFile, initial: dict[str, Array]) -> None:
        self.file, self.builder = file, Builder()
        # What variables start as, where the model's initializers say.
        self.initial = initial
        self.state: list[State] = []
        # Variables first met inside a branch or a loop, which could not be carried into it.
        self.missed: dict[str, Array] = {}
        self.constants: dict[tuple[int, int], Value] = {}
        self.operators_lowered = 0

    def add_state(self, name: str, initial: Array) -> Tensor:
        self.state.append(State(name, initial))
        type = TensorType(initial.dtype, initial.shape)
        return Tensor(self.builder, self.builder.input(type, name))


class Frame:
    """One call of a subgraph. `variables` has the present value of all state, by name."""

    def __init__(
        self,
        program: Program,
        index: int,
        builder: Builder,
        variables: dict[str, Tensor],
        *,
        is_main: bool = False,
    ) -> None:
        self.program, self.index, self.builder = program, index, builder
        self.variables, self.is_main = variables, is_main
        self.graph = program.file.subgraph(index)
        self._values: dict[int, Held] = {}

    def run(self, arguments: Sequence[Held], outputs: Sequence[int] | None = None) -> list[Held]:
        """The subgraph's results, or the values that these tensors end with."""
        if len(arguments) != len(self.graph.inputs):
            raise ModelError(
                f"subgraph {self.index} takes {len(self.graph.inputs)} inputs, not {len(arguments)}"
            )
        # Calls have been counted already, but a loop's body is lowered several times.
        self.program.operators_lowered += 1 + len(self.graph.operators)
        if self.program.operators_lowered > 4 * MAX_OPERATORS:
            raise LimitError(f"the model's calls expand to over {4 * MAX_OPERATORS:,} operators")
        for index, argument in zip(self.graph.inputs, arguments, strict=True):
            self._write(index, argument)
        origins = self.program.file.origins(self.index, self.is_main)
        # What is lowered in line into the main graph counts as the operator that called for it.
        is_inlined = not self.is_main and self.builder is self.program.builder
        for operator, origin in zip(self.graph.operators, origins, strict=True):
            with self.builder.at(self.builder.facts.origin if is_inlined else origin):
                self._lower(operator)
        return [self.read(index) for index in (self.graph.outputs if outputs is None else outputs)]

    def call(self, index: int, arguments: Sequence[Held]) -> list[Held]:
        """Lower another subgraph in line."""
        return Frame(self.program, index, self.builder, self.variables).run(arguments)

    def read(self, index: int) -> Held:
        if index in self._values:
            return self._values[index]
        tensor = self.graph.tensors[index]
        if tensor.is_variable:
            value = self.variable(variable_name(self.index, index), tensor).value
        elif len(tensor.data) or tensor.sparsity or 0 in tensor.shape:
            if (self.index, index) not in self.program.constants:
                constant = self.builder.constant(constants.contents(tensor), name=tensor.name)
                self.program.constants[self.index, index] = constant
            value = self.program.constants[self.index, index]
        else:
            raise ModelError(f"tensor {index} ({tensor.name!r}) is read before it has a value")
        return held(Tensor(self.builder, value, tensor.integer_quantization))

    def variable(self, name: str, declared: TensorInfo | Array) -> Tensor:
        """The present value of a variable, which becomes state when it is first met."""
        if name not in self.variables:
            initial = self.program.initial.get(name, declared)
            initial = blank(initial) if isinstance(initial, TensorInfo) else initial
            if self.builder is self.program.builder:
                self.variables[name] = self.program.add_state(name, initial)
            else:
                # This graph will be dropped, so a value from nowhere will do.
                self.program.missed[name] = initial
                stand_in = Value(TensorType(initial.dtype, initial.shape))
                self.variables[name] = Tensor(self.builder, stand_in)
        return self.variables[name]

    def update(self, index: int, value: Tensor) -> None:
        tensor, name = self.graph.tensors[index], variable_name(self.index, index)
        value.type.expect_dtype(tensor.dtype)
        self.variables[name] = value.reshape(*self.variable(name, tensor).shape)

    def _lower(self, operator: OperatorInfo) -> None:
        rule = RULES[operator.name]
        operands = [None if index == OMITTED else self.read(index) for index in operator.inputs]

        def lower(operands: Sequence[Held | None]) -> Sequence[Held]:
            results = rule.lower(Operation(self, operator, operands))
            return [results] if isinstance(results, Held) else results

        if rule.partwise and any(isinstance(operand, Complex) for operand in operands):
            real = lower([x.real if isinstance(x, Complex) else x for x in operands])
            imaginary = lower([x.imaginary if isinstance(x, Complex) else x for x in operands])
            results: Sequence[Held] = list(map(Complex, _tensors(real), _tensors(imaginary)))
        else:
            results = lower(operands)
        if len(results) != len(operator.outputs):
            raise ModelError(f"it has {len(operator.outputs)} outputs, but gives {len(results)}")
        for index, result in zip(operator.outputs, results, strict=True):
            self._write(index, result)

    def _write(self, index: int, value: Held) -> None:
        tensor = self.graph.tensors[index]
        if isinstance(value, Tensor):
            found = value.dtype.name
            if value.quantization is not tensor.integer_quantization:
                value = value.quantized_as(tensor.integer_quantization)
            value.value.name = value.value.name or tensor.name
        elif isinstance(value, Complex):
            found = f"complex{16 * value.real.dtype.itemsize}"
        else:
            found = "resource"
        if found != tensor.type and found != tensor.dtype.name:
            raise ModelError(f"tensor {tensor.name!r} is declared {tensor.type}, but gets {found}")
        if tensor.is_variable and isinstance(value, Tensor):
            self.update(index, value)
        else:
            self._values[index] = value


def variable_name(subgraph: int, tensor: int) -> str:
    """The name of the state that a variable tensor holds."""
    return f"tensor {tensor} of subgraph {subgraph}"


def blank(tensor: TensorInfo) -> Array:
    """What a variable holds after a reset: zero bytes, except that int8 holds real zeros."""
    constants.check_size(tensor)
    quantization = tensor.quantization
    fill = quantization.zero_point if quantization and tensor.dtype == i8 else 0
    return np.broadcast_to(np.int64(fill).astype(tensor.dtype), tensor.shape)


def _tensors(values: Sequence[Held]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]

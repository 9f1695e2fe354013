"""The values of a subgraph's tensors, and of the model's variables, while it is lowered."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.blockwise import BlockedMatrix
from ranvier.formats.recipes.ranks import Alternatives, Option
from ranvier.formats.tflite import constants
from ranvier.formats.tflite.reader import ModelFile, TensorInfo
from ranvier.graph.builder import Builder
from ranvier.graph.errors import ModelError
from ranvier.graph.ir import Value
from ranvier.graph.state import State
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


Held: TypeAlias = Tensor | Alternatives | Complex | Resource


def held(x: Tensor) -> Held:
    return Complex.split(x) if x.dtype.kind == "c" else x


class Translation:
    """What the frames of one lowering share."""

    def __init__(self, file: ModelFile, initial: dict[str, Array]) -> None:
        self.file, self.builder = file, Builder()
        # What variables start as, where the model's initializers say.
        self.initial = initial
        self.state: list[State] = []
        # Variables first met inside a branch or a loop, which could not be carried into it.
        self.missed: dict[str, State] = {}
        self.constants: dict[tuple[int, int], Value] = {}
        self.operators_lowered = 0

    def add_state(self, state: State) -> Tensor:
        self.state.append(state)
        type = TensorType(state.initial.dtype, state.initial.shape)
        return Tensor(self.builder, self.builder.input(type, state.name))


class Frame:
    """One call of a subgraph. `variables` has the present value of all state, by name."""

    def __init__(
        self,
        translation: Translation,
        index: int,
        builder: Builder,
        variables: dict[str, Tensor],
        *,
        is_main: bool = False,
    ) -> None:
        self.translation, self.index, self.builder = translation, index, builder
        self.variables, self.is_main = variables, is_main
        self.graph = translation.file.subgraph(index)
        # The packed matrices behind floats, which a layer or a lookup can use as they are.
        self.dequantized: dict[Value, BlockedMatrix] = {}
        self._values: dict[int, Held] = {}

    def read(self, index: int) -> Held:
        if index in self._values:
            return self._values[index]
        tensor = self.graph.tensors[index]
        if tensor.is_variable:
            value = self.variable(variable_name(self.index, index), tensor).value
        elif tensor.data.length or tensor.sparsity or 0 in tensor.shape:
            if (self.index, index) not in self.translation.constants:
                constant = self.builder.constant(constants.contents(tensor), name=tensor.name)
                self.translation.constants[self.index, index] = constant
            value = self.translation.constants[self.index, index]
        else:
            raise ModelError(f"tensor {index} ({tensor.name!r}) is read before it has a value")
        return held(Tensor(self.builder, value, tensor.integer_quantization))

    def variable(
        self, name: str, declared: TensorInfo | Array, *, is_random: bool = False
    ) -> Tensor:
        """The present value of a variable, which becomes state when it is first met."""
        if name not in self.variables:
            initial = self.translation.initial.get(name, declared)
            initial = blank(initial) if isinstance(initial, TensorInfo) else initial
            state = State(name, initial, is_random)
            if self.builder is self.translation.builder:
                self.variables[name] = self.translation.add_state(state)
            else:
                # This graph will be dropped, so a value from nowhere will do.
                self.translation.missed[name] = state
                stand_in = Value(TensorType(initial.dtype, initial.shape))
                self.variables[name] = Tensor(self.builder, stand_in)
        return self.variables[name]

    def update(self, index: int, value: Tensor) -> None:
        tensor, name = self.graph.tensors[index], variable_name(self.index, index)
        value.type.expect_dtype(tensor.dtype)
        self.variables[name] = value.reshape(*self.variable(name, tensor).shape)

    def write(self, index: int, value: Held) -> None:
        tensor = self.graph.tensors[index]
        if isinstance(value, Tensor):
            found = value.dtype.name
            if value.quantization is not tensor.integer_quantization:
                value = value.quantized_as(tensor.integer_quantization)
            value.value.name = value.value.name or tensor.name
        elif isinstance(value, Alternatives):
            found, quantization = value.dtype.name, tensor.integer_quantization
            options = (Option(when, x.quantized_as(quantization)) for when, x in value.options)
            value = Alternatives(tuple(options))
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

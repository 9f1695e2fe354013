"""One operation as its lowering sees it, and the walk that lowers a model's operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ranvier.formats.nnapi.network import Network, blaming, operand_place, referenced
from ranvier.formats.nnapi.operands import Operand
from ranvier.formats.nnapi.signature import OPERATIONS, Kind, rank_rule
from ranvier.formats.recipes.quantization import FUSED_ACTIVATIONS, Bounds, Encoding
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Shape
from ranvier.graph.errors import InputError, ResultCode, ShapeError, UnsupportedError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import f16, f32
from ranvier.ops.tensor import Tensor


class Input(NamedTuple):
    name: str
    kind: Kind
    operand: Operand
    tensor: Tensor | None


@dataclass(frozen=True)
class Call:
    """Inputs are found by their names in the signature.

    float16 tensors arrive as float32, and results are rounded back, so no lowering meets them.
    """

    builder: Builder
    inputs: list[Input]
    outputs: list[Operand]

    @property
    def output(self) -> Encoding:
        """How the first result is to be stored."""
        return self.result(0)

    def result(self, position: int) -> Encoding:
        operand = self.outputs[position]
        return Encoding(f32 if operand.dtype == f16 else operand.dtype, operand.quantization)

    @property
    def activation(self) -> Bounds:
        code = self.integer("activation")
        self.require(0 <= code < len(FUSED_ACTIVATIONS), f"{code} is not a fused activation's code")
        return FUSED_ACTIVATIONS[code]

    def has(self, name: str) -> bool:
        """Whether the form has this input, and it is not omitted."""
        return any(entry.name == name and entry.tensor is not None for entry in self.inputs)

    def operand(self, name: str) -> Operand:
        return next(entry.operand for entry in self.inputs if entry.name == name)

    def model(self, name: str) -> Network:
        return referenced(self.operand(name))

    def every(self, name: str) -> list[Tensor | None]:
        """The inputs of a kind that repeats, as they are stored."""
        return [entry.tensor for entry in self.inputs if entry.name == name]

    def stored(self, name: str) -> Tensor:
        tensor = self.every(name)[0]
        if tensor is None:
            raise omitted(name)
        return tensor

    def tensor(self, name: str) -> Tensor:
        tensor = self.stored(name)
        return tensor.cast(f32) if tensor.dtype == f16 else tensor

    def optional(self, name: str) -> Tensor | None:
        return self.tensor(name) if self.has(name) else None

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self.real(name, default))

    def real(self, name: str, default: float | None = None) -> float:
        """A scalar, which must be known before the model runs."""
        if default is not None and not self.has(name):
            return default
        return float(self.builder.static(self.stored(name).value, name).item())

    def flag(self, name: str) -> bool:
        return self.integer(name, default=0) != 0

    def integers(self, name: str, count: int | None = None) -> list[int]:
        """A vector that decides the structure of the graph."""
        vector = self.vector(name, count)
        return list(self.builder.static(vector.value, name).tolist())

    def sizes(self, name: str, count: int | None = None, low: int = -MAX_EXTENT - 1) -> Shape:
        """A vector that decides shapes. One that the model computes is read as it runs."""
        return self.read(self.vector(name, count), low)

    def read(self, tensor: Tensor, low: int) -> Shape:
        if tensor.value.producer is None:
            try:
                return tuple(self.builder.static(tensor.value).ravel().tolist())
            except UnsupportedError:
                pass  # It changes from one pass of a loop to the next.
        return self.builder.read_sizes(tensor.value, low)

    def positive(self, name: str, default: int | None = None) -> int:
        value = self.integer(name, default)
        self.require(value > 0, f"{name} must be positive, but is {value}")
        return value

    def image(self, name: str = "input") -> Tensor:
        """An input in the layout that the operation states, as NHWC."""
        image = self.tensor(name)
        return image.transpose(0, 2, 3, 1) if self.flag("nchw") else image

    def in_layout(self, image: Tensor) -> Tensor:
        """An NHWC result in the layout that the operation states."""
        return image.transpose(0, 3, 1, 2) if self.flag("nchw") else image

    def require(self, condition: bool | dims.Condition, because: str) -> None:
        self.builder.facts.require(condition, because=because)

    def vector(self, name: str, count: int | None = None) -> Tensor:
        vector = self.stored(name)
        self.require(vector.rank == 1, f"{name} must be a vector, but is {vector.type}")
        if count is not None:
            because = f"{name} must have {count} elements"
            self.builder.facts.equal(vector.shape[0], count, because=because)
        return vector


def omitted(name: str) -> InputError:
    return InputError(f"{name} is omitted, but is not optional", remedy="give it a value")


def lower_network(
    network: Network, builder: Builder, arguments: Sequence[Tensor | None], subgraph: str = ""
) -> list[Tensor]:
    """The model's outputs, where an argument of None is omitted."""
    tensors: dict[int, Tensor] = {}
    for index, operand in network.constants.items():
        value = builder.constant(operand.value, name=operand_name(index))
        tensors[index] = Tensor(builder, value, operand.quantization)
    for index, argument in zip(network.inputs, arguments, strict=True):
        if argument is not None:
            with blaming(operand_place(index)):
                _check_declared_shape(network.operands[index], argument)
            tensors[index] = argument

    for position in network.order:
        operation = network.operations[position]
        signature = OPERATIONS[operation.type]
        operands, outputs = network.select(operation.inputs), network.select(operation.outputs)
        slots = signature.match(operands, outputs)
        inputs = [
            Input(*slot, operand, tensors.get(index))
            for slot, operand, index in zip(slots, operands, operation.inputs, strict=True)
        ]
        with builder.at(network.origin(position, subgraph)):
            for entry in inputs:
                _check_input(entry)
            made = signature.lower(Call(builder, inputs, outputs))
            results = [made] if isinstance(made, Tensor) else made
            # A lowering may give optional outputs that the operation leaves off.
            for index, operand, result in zip(operation.outputs, outputs, results, strict=False):
                tensors[index] = _as_declared(operand, result, index)
    return [tensors[index] for index in network.outputs]


def operand_name(index: int) -> str:
    return f"operand_{index}"


def _check_input(entry: Input) -> None:
    if entry.tensor is None:
        if not entry.kind.may_be_omitted and entry.operand.model is None:
            raise omitted(entry.name)
    elif entry.tensor.rank not in entry.kind.ranks:
        raise ShapeError(f"{entry.name} {rank_rule(entry.kind)}, but is {entry.tensor.type}")


def _check_declared_shape(operand: Operand, tensor: Tensor) -> None:
    if operand.rank is None:
        return
    facts = tensor.builder.facts
    because = f"an operand that is declared {operand} cannot be {tensor.type}"
    facts.require(tensor.rank == operand.rank, because=because)
    for declared, extent in zip(operand.extents, tensor.shape, strict=True):
        if declared:
            facts.require(dims.equals(extent, declared), because=because)


def _as_declared(operand: Operand, result: Tensor, index: int) -> Tensor:
    if operand.is_tensor and result.rank == 0:
        result = result.reshape(1)
    try:
        _check_declared_shape(operand, result)
        if result.quantization and operand.quantization != result.quantization:
            raise ShapeError(
                f"the result keeps the scale {result.quantization.scale:g} and the zero point"
                f" {result.quantization.zero_point}, but is declared {operand}",
                remedy=f"give operand {index} the same",
            )
    except ShapeError as error:
        error.code = ResultCode.OP_FAILED
        raise
    if operand.extents:
        pairs = zip(operand.extents, result.shape, strict=True)
        result = result.reshape(*(declared or extent for declared, extent in pairs))
    result = result.cast(operand.dtype).quantized_as(operand.quantization)
    result.value.name = result.value.name or operand_name(index)
    return result

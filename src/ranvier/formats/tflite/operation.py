"""What the lowering of one TFLite operator sees, and the registry of those lowerings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from ranvier import ops
from ranvier.formats.recipes.quantization import FUSED_ACTIVATIONS, Bounds, Encoding
from ranvier.formats.tflite.reader import OperatorInfo, TensorInfo
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import ModelError, ShapeError, UnsupportedError
from ranvier.graph.ir import Value
from ranvier.graph.lazy import cached_property
from ranvier.graph.limits import MAX_EXTENT, MAX_RANK
from ranvier.graph.types import is_integer
from ranvier.ops.tensor import Tensor

if TYPE_CHECKING:
    from ranvier.formats.tflite.frame import Frame, Held

Results: TypeAlias = "Held | Sequence[Held]"
Lowering = TypeVar("Lowering", bound="Callable[[Operation], Results]")

# Sets of element types, as the table of operators shows them.
FLOAT = "float32"
QUANTIZED = "float32, int8, uint8, int16"
NUMBERS = "float32, int8, uint8, int16, int32, int64"
INTEGERS = "int8, uint8, int16, uint16, int32, uint32"
ANY = "any"

_DEEPEST_JOIN = 8


class Rule(NamedTuple):
    """How to lower an operator. `options` names its table in `schema.OPTIONS`.

    One that is `partwise` treats a complex tensor as it would its two parts, each alone.
    """

    lower: Callable[[Operation], Results]
    types: str
    options: str = ""
    is_custom: bool = False
    partwise: bool = False


RULES: dict[str, Rule] = {}


def builtin(
    *names: str, types: str, options: str = "", partwise: bool = False
) -> Callable[[Lowering], Lowering]:
    """Register a function as the lowering of these builtin operators."""

    def register(lower: Lowering) -> Lowering:
        RULES.update(dict.fromkeys(names, Rule(lower, types, options, partwise=partwise)))
        return lower

    return register


def custom(*names: str, types: str) -> Callable[[Lowering], Lowering]:
    """Register a function as the lowering of these custom operators."""

    def register(lower: Lowering) -> Lowering:
        RULES.update(dict.fromkeys(names, Rule(lower, types, is_custom=True)))
        return lower

    return register


class Operation:
    """One operator being lowered. Operands are addressed by their position in its own lists."""

    def __init__(self, frame: Frame, info: OperatorInfo, operands: Sequence[Held | None]) -> None:
        self.frame, self.info, self.operands = frame, info, operands
        self.name = info.name

    @cached_property
    def options(self) -> SimpleNamespace:
        return self.info.read_options(RULES[self.name].options)

    @cached_property
    def custom_options(self) -> dict[str, float]:
        """The numbers among a custom operator's options, where those are a flexbuffer map."""
        from ranvier.formats.tflite.flexbuffer import read_map

        return read_map(self.info.custom_options)

    def count(self, name: str, most: int = MAX_EXTENT, *, least: int = 1, default: int = 0) -> int:
        """A custom option that is a whole number."""
        value = self.custom_options.get(name, default)
        if not least <= value <= most:
            raise ModelError(f"its option {name} must be from {least} to {most:,}, not {value}")
        return int(value)

    @property
    def activation(self) -> Bounds:
        code = self.options.activation
        if not 0 <= code < len(FUSED_ACTIVATIONS):
            raise UnsupportedError(
                f"the fused activation {code} is not one that this operator can have",
                remedy="export the activation as an operator of its own",
            )
        bounds: Bounds = FUSED_ACTIVATIONS[code]
        return bounds

    @property
    def inputs(self) -> list[Tensor]:
        """Every operand, of which there is at least one."""
        return [self.input(position) for position in range(max(len(self.operands), 1))]

    def held(self, position: int) -> Held:
        """An operand that need not be a real tensor."""
        operand = self.operands[position] if position < len(self.operands) else None
        if operand is None:
            raise ModelError(f"input {position} is missing")
        return operand

    def input(self, position: int) -> Tensor:
        operand = self.held(position)
        if not isinstance(operand, Tensor):
            raise UnsupportedError(
                f"input {position} cannot have the type {self.declared(position).type}",
                remedy="export the model with real numbers here",
            )
        return operand

    def optional(self, position: int) -> Tensor | None:
        given = position < len(self.operands) and self.operands[position] is not None
        return self.input(position) if given else None

    def integers(self, position: int, what: str) -> list[int]:
        """The elements of an operand that decides the graph's structure, such as an axis."""
        operand = self.input(position)
        if not is_integer(operand.dtype):
            raise ShapeError(f"{what} must be given in integers, not as {operand.type}")
        elements: list[int] = operand.builder.static(operand.value, what).ravel().tolist()
        return elements

    def integer(self, position: int, what: str) -> int:
        elements = self.integers(position, what)
        if len(elements) != 1:
            raise ShapeError(f"{what} must be one integer, not {len(elements)}")
        return elements[0]

    def sizes(self, position: int, count: int | None = None, low: int = -MAX_EXTENT - 1) -> Shape:
        """The elements of an operand as dimensions, which may be known only at run time."""
        operand = self.input(position)
        sizes = _read_sizes(operand.builder, operand.value, low)
        if count is not None and len(sizes) != count:
            raise ShapeError(f"input {position} must hold {count} integers, not {len(sizes)}")
        return sizes

    def pairs(self, position: int) -> list[tuple[Dim, Dim]]:
        """An operand that holds (before, after) for some axes."""
        sizes = self.sizes(position, low=0)
        if len(sizes) % 2:
            raise ShapeError(f"input {position} must hold pairs, but has {len(sizes)} integers")
        return list(zip(sizes[::2], sizes[1::2], strict=True))

    def declared(self, position: int) -> TensorInfo:
        """An operand as the file declares it."""
        self.held(position)
        return self.frame.graph.tensors[self.info.inputs[position]]

    def block_scales(self, position: int) -> Tensor | None:
        """(rows, blocks, 1), for a matrix that has a scale for each run along its rows."""
        blocks = self.declared(position).blocks
        if blocks is None:
            return None
        is_listed = 0 <= blocks.scales < len(self.frame.graph.tensors)
        scales = self.frame.read(blocks.scales) if is_listed else None
        if not isinstance(scales, Tensor) or blocks.size < 1:
            raise ModelError(f"input {position} is quantized in blocks, but has no scales")
        rows, columns = self.input(position).type.expect_rank(2)
        scales.builder.facts.equal(columns % blocks.size, 0, because="blocks must divide the rows")
        return scales.reshape(rows, columns // blocks.size, 1)

    def declared_result(self, position: int = 0) -> TensorInfo:
        if position >= len(self.info.outputs):
            raise ModelError(f"output {position} is missing")
        return self.frame.graph.tensors[self.info.outputs[position]]

    @property
    def output(self) -> Encoding:
        """How the first result is to be stored."""
        return self.result(0)

    def result(self, position: int) -> Encoding:
        tensor = self.declared_result(position)
        return Encoding(tensor.dtype, tensor.integer_quantization)

    @property
    def intermediates(self) -> list[TensorInfo]:
        """Tensors that only carry the quantization of steps inside the operator."""
        return [self.frame.graph.tensors[index] for index in self.info.intermediates]

    def update(self, position: int, value: Tensor) -> None:
        """Give a new value to an operand that is a variable tensor, such as a cell's state."""
        if not self.declared(position).is_variable:
            raise ModelError(f"input {position} holds state, so it must be a variable tensor")
        self.frame.update(self.info.inputs[position], value)


def _read_sizes(builder: Builder, value: Value, low: int, depth: int = 0) -> Shape:
    """A shape is often a run-time size joined to constants. Reading it in parts keeps those."""
    node, size = value.producer, value.type.size
    is_small = isinstance(size, int) and size <= 2 * MAX_RANK
    is_joined = node and (isinstance(node.op, ops.Reshape) or node.op == ops.Concat(0))
    if node is None or not (is_small and is_joined) or depth == _DEEPEST_JOIN:
        return builder.read_sizes(value, low)
    parts = (part for part in node.inputs if part.type.size != 0)
    return tuple(size for part in parts for size in _read_sizes(builder, part, low, depth + 1))

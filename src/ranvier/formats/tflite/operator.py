"""What the lowering of one TFLite operator sees, and the registry of those lowerings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ranvier import ops
from ranvier.formats.operator import Attributes, Key, Operator
from ranvier.formats.recipes.quantization import FUSED_ACTIVATIONS, Bounds, Encoding
from ranvier.formats.registry import Lowering, Registry
from ranvier.formats.tflite import schema
from ranvier.formats.tflite.frame import Frame, Held
from ranvier.formats.tflite.options import defaults_of, given_options
from ranvier.formats.tflite.reader import OperatorInfo, TensorInfo
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import ModelError, ShapeError, UnsupportedError
from ranvier.graph.ir import Value
from ranvier.graph.limits import MAX_EXTENT, MAX_RANK
from ranvier.ops.tensor import Tensor

# Sets of element types, as the table of operators shows them.
FLOAT = "float32"
QUANTIZED = "float32, int8, uint8, int16"
NUMBERS = "float32, int8, uint8, int16, int32, int64"
INTEGERS = "int8, uint8, int16, uint16, int32, uint32"
ANY = "any"

_DEEPEST_JOIN = 8


class Traits(NamedTuple):
    """`options` names a layout in `schema`. A custom operator without one has a flexbuffer map.

    One that is `partwise` treats a complex tensor as it would its two parts, each alone.
    """

    types: str
    options: str = ""
    is_custom: bool = False
    partwise: bool = False


class Options:
    """An operator's options as fields, with the schema's defaults."""

    def __init__(self, given: Attributes, defaults: Mapping[str, Any]) -> None:
        self._given, self._defaults = given, defaults

    def __getattr__(self, name: str) -> Any:
        if name not in self._defaults:
            raise AttributeError(name)
        return self._given.get(name, self._defaults[name])


def details_of(position: int) -> str:
    """The attribute that an operator has if this operand's quantization has details."""
    return f"quantization of input {position}"


class TfliteOperator(Operator[Held]):
    """Beside its options, its attributes are its intermediates and any quantization's details."""

    attribute_noun = "option"

    def __init__(self, frame: Frame, info: OperatorInfo, operands: Sequence[Held | None]) -> None:
        layout, tensors = RULES[info.name].traits.options, frame.graph.tensors
        given = given_options(info, layout)
        if info.intermediates:
            given["intermediates"] = info.intermediates
        for position, (index, operand) in enumerate(zip(info.inputs, operands, strict=True)):
            if operand is not None and tensors[index].details:
                given[details_of(position)] = tensors[index].details
        for position, index in enumerate(info.outputs):
            if tensors[index].details:
                given[f"quantization of output {position}"] = tensors[index].details
        super().__init__(info.name, frame.builder, operands, given, version=info.version)
        self.frame, self.info = frame, info
        self.options = Options(self.attributes, defaults_of(layout))

    def number(self, name: str, default: float = 0) -> float:
        """An option in a flexbuffer, where writers do not keep integers and floats apart."""
        value = self.attributes.get(name, default)
        if not isinstance(value, int | float):
            raise ModelError(f"its option {name} must be a number")
        return value

    def count(self, name: str, most: int = MAX_EXTENT, *, least: int = 1, default: int = 0) -> int:
        """A custom option that is a whole number."""
        value = self.number(name, default)
        if not least <= value <= most:
            raise ModelError(f"its option {name} must be from {least} to {most:,}, not {value}")
        return int(value)

    def code(self, name: str, count: int) -> int:
        """An option that is one of so many codes."""
        code: int = getattr(self.options, name)
        if not 0 <= code < count:
            raise UnsupportedError(
                f"its option {name} has the code {code}, which Ranvier does not know",
                remedy="try a newer Ranvier, or export the model with an older converter",
            )
        return code

    @property
    def has_same_padding(self) -> bool:
        return self.code("padding", 2) == 0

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

    def not_a_tensor(self, key: Key) -> UnsupportedError:
        return UnsupportedError(
            f"input {key} cannot have the type {self.declared(int(key)).type}",
            remedy="export the model with real numbers here",
        )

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
        return [self.frame.graph.tensors[at] for at in self.attributes.get("intermediates", ())]

    def update(self, position: int, value: Tensor) -> None:
        """Give a new value to an operand that is a variable tensor, such as a cell's state."""
        if not self.declared(position).is_variable:
            raise ModelError(f"input {position} holds state, so it must be a variable tensor")
        self.frame.update(self.info.inputs[position], value)


RULES = Registry[TfliteOperator, Held | Sequence[Held], Traits]()


def builtin(
    *names: str,
    types: str,
    options: str = "",
    partwise: bool = False,
    no_effect: Collection[Key] = (),
) -> Callable[[Lowering], Lowering]:
    """Register a function as the lowering of these builtin operators."""

    def register(lower: Lowering) -> Lowering:
        traits = Traits(types, options, partwise=partwise)
        for name in names:
            versions = range(1, schema.NEWEST_VERSIONS.get(name, 1) + 1)
            RULES.register(name, traits=traits, versions=versions, no_effect=no_effect)(lower)
        return lower

    return register


def custom(
    name: str, *, types: str, options: str = "", version: int = 1, no_effect: Collection[Key] = ()
) -> Callable[[Lowering], Lowering]:
    """Register a function as the lowering of a custom operator."""
    traits = Traits(types, options, is_custom=True)
    return RULES.register(name, traits=traits, versions=[version], no_effect=no_effect)


def _read_sizes(builder: Builder, value: Value, low: int, depth: int = 0) -> Shape:
    """A shape is often a run-time size joined to constants. Reading it in parts keeps those."""
    node, size = value.producer, value.type.size
    is_small = isinstance(size, int) and size <= 2 * MAX_RANK
    is_joined = node and (isinstance(node.op, ops.Reshape) or node.op == ops.Concat(0))
    if node is None or not (is_small and is_joined) or depth == _DEEPEST_JOIN:
        return builder.read_sizes(value, low)
    parts = (part for part in node.inputs if part.type.size != 0)
    return tuple(size for part in parts for size in _read_sizes(builder, part, low, depth + 1))

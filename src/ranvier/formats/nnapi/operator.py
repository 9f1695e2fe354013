"""What the lowering of one NNAPI operation sees, and the registry of those lowerings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ranvier.formats.nnapi.codes import OperationType
from ranvier.formats.nnapi.network import Network, Operand, referenced
from ranvier.formats.nnapi.signature import SAME, Form, Signature, Types
from ranvier.formats.operator import Key, Operator
from ranvier.formats.recipes.quantization import FUSED_ACTIVATIONS, Bounds, Encoding
from ranvier.formats.recipes.ranks import Ranked
from ranvier.formats.registry import Lowering, Registry
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Shape
from ranvier.graph.errors import InputError, UnsupportedError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import f16, f32
from ranvier.ops.tensor import Tensor

T = TypeVar("T")


class NnapiOperator(Operator[Tensor | Network]):
    """Operands are found by their names in the signature. Its attributes are scalar operands.

    `tensor` gives float16 as float32, and results are rounded back, so no arithmetic meets it.
    """

    def __init__(
        self,
        code: OperationType,
        builder: Builder,
        names: Sequence[str],
        held: Sequence[Tensor | Network | None],
        declared: Sequence[Operand],
        outputs: Sequence[Operand],
    ) -> None:
        super().__init__(code.name, builder, held, {}, operand_names=names)
        self.declared, self.outputs = dict(zip(names, declared, strict=True)), outputs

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
        self.require(
            0 <= code < len(FUSED_ACTIVATIONS), because=f"{code} is not a fused activation's code"
        )
        return FUSED_ACTIVATIONS[code]

    def missing(self, key: Key) -> InputError:
        return omitted(key)

    def model(self, name: str) -> Network:
        self.held(name)
        return referenced(self.declared[name])

    def every(self, name: str) -> list[Tensor | None]:
        """The inputs of a kind that repeats, as they are stored."""
        return [self.input(at) if self.has(at) else None for at in self.positions(name)]

    def tensor(self, key: Key) -> Tensor:
        tensor = self.input(key)
        return tensor.cast(f32) if tensor.dtype == f16 else tensor

    def optional(self, key: Key) -> Tensor | None:
        return self.tensor(key) if self.has(key) else None

    def attribute(self, name: str, kind: type[T], default: T | None = None) -> T:
        if default is not None and not self.has(name):
            return default
        convert: Callable[[Any], T] = kind
        return convert(self.static(name, name).item())

    def integers(self, name: str, count: int | None = None) -> list[int]:
        """A vector that decides the structure of the graph."""
        self.vector(name, count)
        return self.static_integers(name, name)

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
        self.require(value > 0, because=f"{name} must be positive, but is {value}")
        return value

    def image(self, name: str = "input") -> Tensor:
        """An input in the layout that the operation states, as NHWC."""
        image = self.tensor(name)
        return image.transpose(0, 2, 3, 1) if self.flag("nchw") else image

    def in_layout(self, image: Tensor) -> Tensor:
        """An NHWC result in the layout that the operation states."""
        return image.transpose(0, 3, 1, 2) if self.flag("nchw") else image

    def vector(self, name: str, count: int | None = None) -> Tensor:
        vector = self.input(name)
        self.require(vector.rank == 1, because=f"{name} must be a vector, but is {vector.type}")
        if count is not None:
            because = f"{name} must have {count} elements"
            self.builder.facts.equal(vector.shape[0], count, because=because)
        return vector


def omitted(name: Key) -> InputError:
    return InputError(f"{name} is omitted, but is not optional", remedy="give it a value")


OPERATIONS = Registry[NnapiOperator, Ranked | Sequence[Ranked], Signature]()


def operation(
    code: OperationType,
    types: Types,
    inputs: Form | list[Form],
    outputs: Form | list[Form] | None = None,
) -> Callable[[Lowering], Lowering]:
    """Register a lowering. By default there is one output, of the operation's own type."""
    forms = (f if isinstance(f, list) else [f] for f in (inputs, outputs or {"output": SAME}))
    return OPERATIONS.register(code.name, traits=Signature(types, *forms))


def signature_of(code: OperationType) -> Signature:
    return OPERATIONS[code.name].traits

"""One entry point of a TFLite file, as the runtime sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from ranvier.formats.tflite.reader import OPAQUE_TYPES, ModelFile, Subgraph, TensorInfo
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import Error, InputError
from ranvier.graph.forks import unforked
from ranvier.graph.lazy import cached_property
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument, Conventions, Port

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph

_AXIS_NAMES = {
    1: ("length",),
    2: ("batch", "length"),
    3: ("batch", "length", "features"),
    4: ("batch", "height", "width", "channels"),
}


class TfliteSource:
    """The main graph, or the graph of a signature with its names and order for the ports.

    `extra_outputs` are indices of further tensors to give after the graph's own outputs.
    """

    conventions: ClassVar = Conventions(reduces_batches=True)

    def __init__(
        self,
        file: ModelFile,
        signature: str | None = None,
        extra_outputs: tuple[int, ...] = (),
        has_own_outputs: bool = True,
    ) -> None:
        self.file, self.signature = file, signature
        self.extra_outputs, self.has_own_outputs = extra_outputs, has_own_outputs

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def is_on_disk(self) -> bool:
        return self.file.contents.path is not None

    @cached_property
    def fingerprint(self) -> str:
        own = self.file.contents.fingerprint(self.signature)
        is_plain = self.has_own_outputs and not self.extra_outputs
        return own if is_plain else f"{own} outputs {self.output_indices}"

    @property
    def signatures(self) -> tuple[str, ...]:
        return tuple(self.file.signatures)

    def for_signature(self, key: str) -> TfliteSource:
        if key not in self.file.signatures:
            known = ", ".join(map(repr, self.signatures))
            raise InputError(
                f"the model has no signature {key!r}",
                where=self.name,
                remedy=f"name one of {known}" if known else "name none: it has no signatures",
            )
        return TfliteSource(self.file, key)

    def with_extra_outputs(self, indices: Sequence[int]) -> TfliteSource:
        count = len(self.subgraph.tensors)
        for index in indices:
            if not 0 <= index < count:
                raise InputError(
                    f"there is no tensor {index}",
                    where=self.name,
                    remedy=f"give an index from 0 to {count - 1}",
                )
        return TfliteSource(
            self.file, self.signature, tuple(map(int, indices)), self.has_own_outputs
        )

    def tapped(self) -> tuple[TfliteSource, tuple[int, ...]]:
        """A variant whose only outputs are every operator's results, and each one's operator."""
        tensors = self.subgraph.tensors
        makers = {
            index: position
            for position, operator in enumerate(self.subgraph.operators)
            for index in operator.outputs
            if tensors[index].type not in OPAQUE_TYPES
        }
        variant = TfliteSource(self.file, self.signature, tuple(makers), has_own_outputs=False)
        return variant, tuple(makers.values())

    @property
    def subgraph_index(self) -> int:
        return 0 if self.signature is None else self.file.signatures[self.signature].subgraph

    @property
    def subgraph(self) -> Subgraph:
        return self.file.subgraphs[self.subgraph_index]

    @property
    def input_indices(self) -> tuple[int, ...]:
        return self.subgraph.inputs

    @property
    def output_indices(self) -> tuple[int, ...]:
        if not self.has_own_outputs:
            return self.extra_outputs
        if self.signature is None:
            return self.subgraph.outputs + self.extra_outputs
        return (*self.file.signatures[self.signature].outputs.values(), *self.extra_outputs)

    @cached_property
    def inputs(self) -> tuple[Port, ...]:
        names = self.file.signatures[self.signature].inputs if self.signature is not None else {}
        aliases = {index: name for name, index in names.items()}
        taken: set[str] = set()
        return tuple(
            self._port(index, aliases.get(index), position, taken)
            for position, index in enumerate(self.input_indices)
        )

    @cached_property
    def outputs(self) -> tuple[Port, ...]:
        names = self.file.signatures[self.signature].outputs if self.signature is not None else {}
        aliases = dict(enumerate(names if self.has_own_outputs else ()))
        # An output's unknown extents are its own: only lowering can tie them to the inputs'.
        taken = set(dims.symbols_of(dim for port in self.inputs for dim in port.shape or ()))
        return tuple(
            self._port(index, aliases.get(position), len(self.inputs) + position, taken)
            for position, index in enumerate(self.output_indices)
        )

    @cached_property
    def operators(self) -> tuple[Origin, ...]:
        return self.file.origins(self.subgraph_index, is_main=True)

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        # A start from the compile cache lowers nothing, so it need not import the operators.
        with unforked:
            from ranvier.formats.tflite.translate import lower_graph

        return lower_graph(self.file, self.subgraph_index, arguments, self.output_indices)

    def _port(self, index: int, alias: str | None, position: int, taken: set[str]) -> Port:
        tensor = self.subgraph.tensors[index]
        try:
            dtype = tensor.dtype
        except Error as error:
            error.where = self.name
            raise
        shape = tuple(_extent(tensor, axis, position, taken) for axis in range(len(tensor.shape)))
        is_unranked = not shape and not tensor.has_rank and self._declares_ranks
        known = None if is_unranked else shape
        return Port(alias or tensor.name, dtype, known, tensor.integer_quantization)

    @cached_property
    def _declares_ranks(self) -> bool:
        """Older files cannot tell a scalar from a tensor of unknown rank."""
        return any(tensor.has_rank for tensor in self.subgraph.tensors)


def _extent(tensor: TensorInfo, axis: int, position: int, taken: set[str]) -> Dim:
    """The declared extent, or a symbol of its own.

    The file does not say that two inputs share a batch. Where they must, the shape rules find out.
    """
    if tensor.shape_signature[axis] >= 0:
        return tensor.shape[axis]
    names = _AXIS_NAMES.get(len(tensor.shape))
    name = names[axis] if names else f"axis{axis}" if axis else "batch"
    if name in taken:
        name = f"{name}_{position}"
    taken.add(name)
    return dims.symbol(name)

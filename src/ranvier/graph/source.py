"""What a format hands to the runtime: a model that lowers itself for given inputs.

Lowering on demand is what lets a graph always know its ranks. An input of unknown rank, an
omitted one, or an attribute that arrives as an input each just ask for another lowering.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ranvier.graph.dims import Shape
from ranvier.graph.origin import Origin
from ranvier.graph.strings import Vocabulary
from ranvier.graph.types import Array, DType, Quantization

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph


class Port(NamedTuple):
    """An input or output of a model. The shape is None if even the rank is unknown."""

    name: str
    dtype: DType
    shape: Shape | None
    quantization: Quantization | None = None
    # For strings, whose codes the port's elements then are.
    vocabulary: Vocabulary | None = None


class Argument(NamedTuple):
    """What one lowering may assume about an input. `value` is given where it was asked for."""

    shape: Shape
    value: Array | None = None


class NeedsValues(Exception):
    """Lowering cannot go on without the contents of the inputs at these positions."""

    def __init__(self, positions: frozenset[int]) -> None:
        super().__init__(positions)
        self.positions = positions


class Conventions(NamedTuple):
    """What a format's own runtime promises, beyond the meaning of its operators."""

    # An operator that reduces over the first axis goes on doing so when that axis is resized.
    reduces_batches: bool = False
    # The seconds that a while loop may take unless the caller says otherwise.
    loop_timeout: float | None = None
    # The model allows its float32 to be computed as coarsely as float16.
    is_relaxed: bool = False


def conventions_of(source: Source) -> Conventions:
    return getattr(source, "conventions", Conventions())


class Source(Protocol):
    """One entry point of a model, in its own format. It pickles.

    It may also have `conventions`, if they are not the defaults, and `is_on_disk`, if its weights
    are in a file already and so may be written to the cache.
    """

    @property
    def name(self) -> str:
        """What errors call the model."""

    @property
    def fingerprint(self) -> str:
        """A digest of everything that lowering reads, for the compile cache."""

    @property
    def inputs(self) -> tuple[Port, ...]:
        """As declared, with a symbol for each unknown extent."""

    @property
    def outputs(self) -> tuple[Port, ...]:
        """As declared. The lowered graph knows their shapes better."""

    @property
    def operators(self) -> tuple[Origin, ...]:
        """The operators of the main graph, in the file's order."""

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        """The graph for these arguments, where None omits an optional input.

        It has one input per argument, used or not (an omitted one has the shape `(0,)`), then
        one per state tensor. Raises `NeedsValues` to be called again with more values.
        """

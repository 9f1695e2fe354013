"""A compiled step, as plain data."""

from __future__ import annotations

from typing import NamedTuple

from ranvier.graph.dims import Dim
from ranvier.graph.errors import Error
from ranvier.graph.facts import Requirement
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, TensorType
from ranvier.native.builtin import BuiltinOffsets
from ranvier.native.weights import Weight

# An error as it stands, a requirement to describe with the sizes, or a loop that timed out.
Failure = Error | Requirement | Origin


class Output(NamedTuple):
    type: TensorType
    # The growing buffer that holds it, if the caller cannot know its size.
    buffer: int | None


class Probe(NamedTuple):
    """A launch whose time is counted."""

    kernel: str
    origins: tuple[Origin, ...]
    multiply_accumulates: Dim
    bytes_moved: Dim


class HeapFunctions(NamedTuple):
    """Offsets in the code. `run` is the entry, with working memory borrowed round it."""

    run: int
    grow: int
    release: int
    settle: int


class Image(NamedTuple):
    code: bytes
    entry_offset: int
    # None if Python does not call the step, if it has one thread, and if it borrows no memory.
    builtins: BuiltinOffsets | None
    worker_offset: int | None
    heap: HeapFunctions | None
    constants: Array
    weights: tuple[Weight, ...]
    arena_bytes: int
    # Those that hold outputs come last.
    growing_buffers: int
    free_symbols: frozenset[str]
    # Each symbol's word in the frame.
    symbols: dict[str, int]
    outputs: tuple[Output, ...]
    failures: tuple[Failure, ...]
    probes: tuple[Probe, ...]
    # The positions of an input and an output that may be one array.
    in_place: tuple[tuple[int, int], ...]

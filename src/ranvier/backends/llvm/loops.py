"""The shapes of loop that kernel families share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Vec, llvm_type
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr, Shape
from ranvier.graph.types import u64


@contextmanager
def nest(k: Kernel, ranges: Sequence[tuple[Dim, Dim]], *, runs: bool = True) -> Iterator[list[Dim]]:
    """Loops inside one another, outermost first."""
    with ExitStack() as loops:
        yield [loops.enter_context(k.loop(start, stop, runs=runs)) for start, stop in ranges]


def sweep(k: Kernel, extent: Dim, lanes: int) -> Iterator[tuple[Dim, int]]:
    """Visit each position once, as (start, lanes). The body is generated once per width."""
    whole = extent // lanes * lanes
    if whole != 0:
        with k.loop(0, whole, lanes) as start:
            yield start, lanes
    rest = extent - whole
    if isinstance(rest, Expr):
        with k.loop(whole, extent) as start:
            yield start, 1
    elif rest:
        yield whole, rest


def cover(
    k: Kernel, begin: Dim, end: Dim, extent: Dim, width: int, ragged: bool = False
) -> Iterator[tuple[Dim, int]]:
    """Visit `begin:end` of an axis as (start, width), for work that may be done twice.

    The last step overlaps the one before, so there is no second copy of the body for a tail.
    The range is made of whole steps, but for the axis's end, unless it is `ragged`.
    """
    fits = extent >= width
    if fits is not False:
        with k.when(fits), k.loop(begin, end, width, runs=True) as start:
            if ragged:
                start = k.let(dims.maximum(dims.minimum(start, end - width), 0))
            elif extent % width != 0:
                start = k.let(dims.minimum(start, end - width))
            yield start, width
    if fits is not True:
        with k.when(extent < width), k.loop(begin, end, runs=True) as start:
            yield start, 1


def lane_bits(flags: Vec) -> Vec:
    """Up to 64 booleans as the bits of one number, the first lane's lowest."""
    whole = flags.padded(max(8, 1 << (flags.lanes - 1).bit_length()))
    dtype = np.dtype(f"u{whole.lanes // 8}")
    return Vec(flags.k, flags.k.llvm.bitcast(whole.llvm, llvm_type(dtype)), dtype).cast(u64)


@contextmanager
def each_true(bits: Vec) -> Iterator[Dim]:
    """A loop over the numbers of the bits that are set, from the lowest."""
    k = bits.k
    left = k.variable(bits)
    with k.forever() as leave_if:
        now = left.value
        leave_if(now.compare("==", 0))
        left.value = now & now - 1
        yield k.symbol(now.generic("cttz", k.holds(True)), 0, bits.bits - 1)


def unflatten(position: Dim, shape: Shape) -> list[Dim]:
    place: list[Dim] = []
    for extent in reversed(shape[1:]):
        outer = position // dims.maximum(extent, 1)
        place.append(position - outer * extent)
        position = outer
    return [position, *reversed(place)] if shape else []

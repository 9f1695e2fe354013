"""What an instruction set supplies to the kernel families, with a portable definition of each.

An override must give the same bits as the definition here.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np

from ranvier.backends.llvm.codegen import quads
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec, concatenate
from ranvier.graph.types import DType, i16, i32, i64, integer_range
from ranvier.native.systems.conventions import LINUX, Convention


class Tuning(NamedTuple):
    """What guides lowering. No kernel may read it, as they are kept by their target's name."""

    # One core's second-level cache.
    cache_bytes: int = 512 << 10
    # Whether float products may be done in 16-bit integers.
    rounds_products: bool = False
    # Whether idle adders may do part of the multiplying: see `dots.CrossedDot`.
    crosses_products: bool = False
    # Whether weights may be made several times as large to save multiplications.
    expands_weights: bool = True
    # Whether prefetching into the first cache leaves it room to wait for the kernel's own loads.
    prefetches_near: bool = False


_USUAL_TUNING = Tuning()
_LOOKED_UP_TOGETHER = 8


class Target:
    """The portable target: plain LLVM vectors, and no instruction past a platform's baseline."""

    name = "portable"
    processor = ""
    features = ""
    # Settings for LLVM. They last for the process, so none may affect another instruction set.
    llvm_options: tuple[str, ...] = ()
    word: DType = i64
    vector_bytes = 16
    registers = 16
    stack_alignment = 16
    # Whether a scalar may be loaded from any address. If not, kernels keep track of alignment.
    unaligned_scalars = True
    # Whether an instruction can add any constant to an address.
    has_long_offsets = False
    # How many steps of a product `repeat_groups` serves with one load.
    steps_per_load = 1
    # Whether a widening product can read either half of a register.
    multiplies_halves = False
    # Whether `multiply_high` is an instruction or two.
    multiplies_high = False
    # The most pixels in a depthwise tile of narrow integers, which have a pair of sums each.
    paired_pixels = 4
    # How many vectors of sums go through a product's epilogue as one.
    finished_together = 1
    # How many vectors to take through a long chain side by side, to hide its latency.
    side_by_side = 1
    # Whether `float_mode` can make float arithmetic, fused multiply-add included, round down.
    can_round_down = False
    # Whether any short vector can be shuffled in an instruction or two.
    shuffles_freely = False
    # Whether kernels gain by asking for memory before they need it.
    prefetches = False
    # Copies go in blocks of this many bytes, if the processor has an instruction for that.
    copied_block = 0
    # Whether float16 converts to and from float32 in hardware.
    converts_halves = False
    # The ways to multiply 8- and 16-bit integers, fastest first.
    matrix_dots: tuple[Dot, ...] = (Dot(i16, i16, i32),)
    depthwise_dots: tuple[Dot, ...] = (Dot(i16, i16, i32),)

    def __init__(
        self, triple: str, tuning: Tuning = _USUAL_TUNING, convention: Convention = LINUX
    ) -> None:
        self.triple, self.tuning, self.convention = triple, tuning, convention
        self.architecture = triple.partition("-")[0]

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def has_vectors_of(self, dtypes: Iterable[DType]) -> bool:
        """If not, an expression with these types is computed one element at a time."""
        return True

    def loop_lanes(self, widest: int) -> int:
        """The lanes for an elementwise loop whose widest type has this many bytes."""
        return self.vector_bytes // widest

    def tile_cost(self, dot: Dot, rows: int, vectors: int, steps: int) -> float | None:
        """The cost of one tile of a product, if the usual estimate does not suit the processor."""
        return None

    def builder(self, k: Kernel, llvm: Any) -> Any:
        """What a kernel emits its instructions through, given llvmlite's builder."""
        return llvm

    def dot(self, total: Vec, a: Vec, b: Vec) -> Vec:
        """The total plus, in each lane, the products of that lane's group of `a` and `b`."""
        group = a.lanes // total.lanes
        if group == 1:
            return a.cast(total.dtype).multiply_add(b.cast(total.dtype), total)
        products = a.cast(total.dtype) * b.cast(total.dtype)
        for member in range(group):
            total = total + products.shuffle(range(member, a.lanes, group))
        return total

    def multiply_pairs(self, a: Vec, b: Vec) -> Vec:
        """The int16 sums of neighbouring products of uint8 and int8, which must fit."""
        return self.dot(a.k.constant(0, i16, a.lanes // 2), a, b)

    def add_pairs(self, total: Vec, halves: Vec) -> Vec:
        """int32 plus, in each lane, two neighbouring int16."""
        return self.dot(total, halves, halves.like(1))

    def repeat_group(self, first: Ptr, group: int, lanes: int) -> Vec:
        """An operand of `dot` with the same group of neighbours in every lane."""
        word = np.dtype(f"i{group * first.dtype.itemsize}")
        return first.of(word).load().splat(lanes).bitcast(first.dtype)

    def repeat_groups(self, first: Ptr, group: int, lanes: int, count: int) -> Iterator[Vec]:
        """`repeat_group` for each of `count` steps in turn, emitted only as it is asked for."""
        for start in (first + step * group for step in range(count)):
            yield self.repeat_group(start, group, lanes) if group > 1 else start.load().splat(lanes)

    def pair_order(self, lanes: int) -> list[int]:
        """Which of `2 * lanes` channels each lane of a pair of sums holds.

        `interleave` deals channels out in this order, and `narrow` puts them back.
        """
        return list(range(2 * lanes))

    def interleave(self, members: Sequence[Vec]) -> tuple[Vec, Vec]:
        """Vectors of channels as two operands of `dot`, each group with a lane of every member."""
        channels, order = members[0].lanes, self.pair_order(members[0].lanes // 2)
        picked = [c + member * channels for c in order for member in range(len(members))]
        joined = members[0] if len(members) == 1 else concatenate(members[: len(members) // 2])
        rest = concatenate(members[len(members) // 2 :]) if len(members) > 1 else None
        middle = len(picked) // 2
        return joined.shuffle(picked[:middle], rest), joined.shuffle(picked[middle:], rest)

    def unpair(self, first: Vec, second: Vec) -> Vec:
        """A pair of sums as one vector in the channels' own order."""
        return first.shuffle(np.argsort(self.pair_order(first.lanes)).tolist(), second)

    def narrow(self, first: Vec, second: Vec) -> Vec:
        """`unpair`, saturated to int16."""
        return self.unpair(first, second).clamp(-32768, 32767).cast(i16)

    def narrow_to_bytes(self, first: Vec, second: Vec, dtype: DType) -> Vec:
        """int16 saturated to bytes, from 128 bits of each in turn."""
        return quads.by_segment(first, second).clamp(*integer_range(dtype)).cast(dtype)

    def multiply_high(self, x: Vec, multiplier: Vec, *, rounded: bool) -> Vec:
        """The low 32 bits of `x * multiplier / 2**31`, rounded half up or else down."""
        return (x.cast(i64) * multiplier.cast(i64) + (rounded << 30) >> 31).cast(i32)

    def shift_rounding(self, x: Vec, count: Vec) -> Vec:
        """int32 shifted right by 1 to 31 bits, rounded half up, without overflow."""
        doubled = x >> count - 1
        return doubled - (doubled >> 1)

    def round(self, x: Vec, mode: Literal["floor", "ceil", "trunc", "roundeven"]) -> Vec:
        # Adding this leaves no bits for a fraction.
        whole = 2.0 ** np.finfo(x.dtype).nmant
        nearest = (abs(x) < whole).select(abs(x) + whole - whole, abs(x))
        if mode == "trunc":
            nearest = (nearest > abs(x)).select(nearest - 1, nearest)
        result = nearest.generic("copysign", x)
        if mode == "floor":
            return (result > x).select(result - 1, result)
        return (result < x).select(result + 1, result) if mode == "ceil" else result

    def round_to_int32(self, x: Vec) -> Vec:
        """float32 that fits, rounded as arithmetic is: to even, or as `float_mode` says."""
        return self.round(x, "roundeven").cast(i32)

    def scale_by_power_of_two(self, x: Vec, exponent: Vec) -> Vec:
        """`x * 2**exponent`, for an integer exponent of x's width within twice the normal range."""
        info = np.finfo(x.dtype)
        half = exponent >> 1
        for part in (half, exponent - half):
            x = x * (part + (info.maxexp - 1) << info.nmant).bitcast(x.dtype)
        return x

    def look_up(self, table: Ptr, indices: Vec) -> Vec:
        """`table[index]` for each lane of 8- or 16-bit indices."""
        k, lanes = table.k, indices.lanes
        if lanes == 1:
            return (table + k.symbol(indices, -32768)).load()
        # Lanes come and go more cheaply through memory than one by one from a register.
        spilled, found = k.stack(indices.dtype, lanes), k.stack(table.dtype, lanes)
        spilled.store(indices)
        # A load must wait for stores that are narrower than it.
        together = math.gcd(lanes, _LOOKED_UP_TOGETHER) if self.shuffles_freely else 1
        with k.loop(0, lanes, step := math.gcd(lanes, max(together, 4))) as first:
            for start in (first + i for i in range(0, step, together)):
                places = (k.symbol((spilled + start + i).load(), -32768) for i in range(together))
                (found + start).store(concatenate([(table + place).load() for place in places]))
        return found.load(lanes)

    def any(self, flags: Vec) -> Vec:
        name = f"llvm.vector.reduce.or.v{flags.lanes}i1"
        return flags if flags.lanes == 1 else flags.k.intrinsic(name, flags.dtype, 1, flags)

    @contextmanager
    def float_mode(self, k: Kernel, *, round_down: bool = False) -> Iterator[None]:
        """Inside the block, subnormals may count as zero, which keeps them from being slow."""
        assert not round_down
        yield

    def pause(self, k: Kernel) -> None:
        """Tell the processor that this is a spin loop."""

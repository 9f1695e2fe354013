"""The x86-64 instruction sets."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Ptr, Vec, concatenate
from ranvier.graph.types import DType, f32, i8, i16, i32, i64, u8, u64

_FLUSH_SUBNORMALS = 0x9FC0
_ROUND_DOWN = 0x2000
# Each instruction by the 32-bit lanes of its registers.
_MULTIPLY_BYTES = {
    4: "llvm.x86.ssse3.pmadd.ub.sw.128",
    8: "llvm.x86.avx2.pmadd.ub.sw",
    16: "llvm.x86.avx512.pmaddubs.w.512",
}
_MULTIPLY_HALVES = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}
_PACK = {
    4: "llvm.x86.sse2.packssdw.128",
    8: "llvm.x86.avx2.packssdw",
    16: "llvm.x86.avx512.packssdw.512",
}


class Avx2(Target):
    name = "avx2"
    processor = "x86-64-v3"
    # Regrouping sums shortens chains that a tile already overlaps, and makes it spill.
    llvm_options = ("-x86-machine-combiner=false",)
    vector_bytes = 32
    stack_alignment = 64
    has_long_offsets = True
    side_by_side = 2
    can_round_down = True
    converts_halves = True
    prefetches = True
    # `rep movs` writes whole cache lines without reading them first, but is slow to start.
    copied_block = 1 << 16
    shuffles_freely = True
    matrix_dots: tuple[Dot, ...] = (
        Dot(u8, i8, i32, group=4, temporaries=2, weight_range=(-64, 64)),
        Dot(i16, i16, i32, group=2, temporaries=1),
    )
    depthwise_dots: tuple[Dot, ...] = (Dot(i16, i16, i32, group=2, temporaries=1),)

    def dot(self, total: Vec, a: Vec, b: Vec) -> Vec:
        if not self._has_dot(total, a):
            return super().dot(total, a, b)
        if a.dtype == u8:
            a = self.multiply_pairs(a, b)
            b = a.like(1)
        return total + total.k.intrinsic(_MULTIPLY_HALVES[total.lanes], i32, total.lanes, a, b)

    def multiply_pairs(self, a: Vec, b: Vec) -> Vec:
        return a.k.intrinsic(_MULTIPLY_BYTES[a.lanes // 4], i16, a.lanes // 2, a, b)

    def pair_order(self, lanes: int) -> list[int]:
        # Packing and unpacking work inside each 128 bits.
        if lanes % 4:
            return super().pair_order(lanes)
        return [c for half in (0, 1) for c in range(2 * lanes) if c // 4 % 2 == half]

    def narrow(self, first: Vec, second: Vec) -> Vec:
        if not self._is_register(first):
            return super().narrow(first, second)
        return first.k.intrinsic(_PACK[first.lanes], i16, 2 * first.lanes, first, second)

    def narrow_to_bytes(self, first: Vec, second: Vec, dtype: DType) -> Vec:
        name = _PACK[first.lanes // 2].replace("ssdw", "uswb" if dtype == u8 else "sswb")
        return first.k.intrinsic(name, dtype, 2 * first.lanes, first, second)

    def multiply_high(self, x: Vec, multiplier: Vec, *, rounded: bool) -> Vec:
        if x.lanes % 2:
            return super().multiply_high(x, multiplier, rounded=rounded)
        # The widening multiply reads even lanes, so taking even and odd apart needs no packing.
        products = []
        for parity in (0, 1):
            picked = [lane - lane % 2 + parity for lane in range(x.lanes)]
            a, b = (v.shuffle(picked).bitcast(i64) << 32 >> 32 for v in (x, multiplier))
            products.append((a * b + (rounded << 30)).bitcast(u64))
        # LLVM would fold a shift to the left into a constant multiplier, which then has 33 bits.
        even, odd = (products[0] >> 31).bitcast(i32), (products[1] + products[1]).bitcast(i32)
        return even.shuffle((lane + lane % 2 * x.lanes for lane in range(x.lanes)), odd)

    def round(self, x: Vec, mode: Literal["floor", "ceil", "trunc", "roundeven"]) -> Vec:
        return x.generic(mode)

    def round_to_int32(self, x: Vec) -> Vec:
        most = self.lanes(f32)
        if x.lanes > most and x.lanes % most == 0:
            return concatenate([self.round_to_int32(part) for part in x.split(most)])
        if x.lanes not in (4, 8):
            return x.generic("rint").cast(i32)
        name = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256"}[x.lanes]
        return x.k.intrinsic(f"llvm.x86.{name}", i32, x.lanes, x)

    def look_up(self, table: Ptr, indices: Vec) -> Vec:
        if indices.bits != 8 or table.dtype not in (i8, u8) or indices.lanes < 8:
            return super().look_up(table, indices)
        lanes = 16 if indices.lanes <= 16 else 32
        whole = indices.padded(-(-indices.lanes // lanes) * lanes)
        found = self._look_up_bytes(table, whole.split(lanes))
        return concatenate(found).part(0, indices.lanes)

    def _look_up_bytes(self, table: Ptr, parts: list[Vec]) -> list[Vec]:
        """Shuffle each row of 16 entries by the low bits, then choose a row by the high ones.

        A shuffle gives zero where the top bit is set, so that bit chooses for less than a blend.
        """
        lanes, upper_half = parts[0].lanes, -128 if parts[0].is_signed else 128
        name = "llvm.x86." + ("ssse3.pshuf.b.128" if lanes == 16 else "avx2.pshuf.b")

        def shuffled(start: int, indices: Vec) -> Vec:
            row = (table + start).load(16).shuffle(lane % 16 for lane in range(lanes))
            return table.k.intrinsic(name, table.dtype, lanes, row, indices)

        def choose(first: int, bit: int) -> list[Vec]:
            if bit == 3:
                return [shuffled(first, x) | shuffled(first + upper_half, x ^ 128) for x in parts]
            clear, raised = choose(first, bit - 1), choose(first + (1 << bit), bit - 1)
            flags = ((x.bitcast(i16) << 7 - bit).bitcast(i8) < 0 for x in parts)
            return [*map(Vec.select, flags, raised, clear)]

        return choose(0, 6)

    @contextmanager
    def float_mode(self, k: Kernel, *, round_down: bool = False) -> Iterator[None]:
        saved, wanted = k.stack(i32, 1), k.stack(i32, 1)
        k.effect("llvm.x86.sse.stmxcsr", saved)
        wanted.store(_FLUSH_SUBNORMALS | (_ROUND_DOWN if round_down else 0))
        k.effect("llvm.x86.sse.ldmxcsr", wanted)
        yield
        k.effect("llvm.x86.sse.ldmxcsr", saved)

    def pause(self, k: Kernel) -> None:
        k.effect("llvm.x86.sse2.pause")

    def _has_dot(self, total: Vec, a: Vec) -> bool:
        fills_lanes = a.lanes * a.bits == total.lanes * 32
        return a.dtype in (u8, i16) and fills_lanes and self._is_register(total)

    def _is_register(self, words: Vec) -> bool:
        return words.dtype == i32 and words.lanes in (4, 8, self.lanes(i32))


class Avx512(Avx2):
    name = "avx512"
    processor = "x86-64-v4"
    vector_bytes = 64
    registers = 32

    def round_to_int32(self, x: Vec) -> Vec:
        if x.lanes != 16:
            return super().round_to_int32(x)
        k = x.k
        unmasked, current_mode = (k.constant(0, i32, 16), k.constant(-1, i16)), k.constant(4, i32)
        return k.intrinsic("llvm.x86.avx512.mask.cvtps2dq.512", i32, 16, x, *unmasked, current_mode)

    def scale_by_power_of_two(self, x: Vec, exponent: Vec) -> Vec:
        if x.dtype != f32 or x.lanes % 16:
            return super().scale_by_power_of_two(x, exponent)
        k, name = x.k, "llvm.x86.avx512.mask.scalef.ps.512"
        unmasked, current_mode = k.constant(-1, i16), k.constant(4, i32)
        pairs = zip(x.split(16), exponent.cast(f32).split(16), strict=True)
        return concatenate(
            [k.intrinsic(name, f32, 16, a, b, a, unmasked, current_mode) for a, b in pairs]
        )

    def look_up(self, table: Ptr, indices: Vec) -> Vec:
        if indices.bits != 8 or table.dtype not in (i8, u8) or indices.lanes < 8:
            return super().look_up(table, indices)
        if indices.lanes % 64:
            words = indices.padded(-(-indices.lanes // 32) * 32).cast(i16)
            found = [self._look_up_low(table, part, indices.is_signed) for part in words.split(32)]
            return concatenate(found).cast(table.dtype).part(0, indices.lanes)
        found = []
        for part in indices.bitcast(i16).split(32):
            even, odd = (self._look_up_low(table, x, indices.is_signed) for x in (part, part >> 8))
            found.append(even & 255 | odd << 8)
        return concatenate(found).bitcast(table.dtype)

    def _look_up_low(self, table: Ptr, words: Vec, is_signed: bool) -> Vec:
        """For each word's low byte, its entry as the low byte. One shuffle picks from 64 pairs."""
        name, halves = "llvm.x86.avx512.vpermi2var.hi.512", []
        for start in (0, -128 if is_signed else 128):
            first, second = (table + start).load(128).bitcast(i16).split(32)
            halves.append(table.k.intrinsic(name, i16, 32, first, words >> 1, second))
        pairs = (words & 128).compare("==", 0).select(*halves)
        return (words & 1).compare("==", 0).select(pairs, pairs >> 8)


class Vnni(Avx2):
    """Adds the instructions that multiply and accumulate integers in one step."""

    matrix_dots = (Dot(u8, i8, i32, group=4), Dot(i16, i16, i32, group=2))
    depthwise_dots: tuple[Dot, ...] = (Dot(i16, i16, i32, group=2),)

    def dot(self, total: Vec, a: Vec, b: Vec) -> Vec:
        if not self._has_dot(total, a):
            return super().dot(total, a, b)
        name = f"llvm.x86.avx512.{'vpdpbusd' if a.dtype == u8 else 'vpdpwssd'}.{32 * total.lanes}"
        return total.k.intrinsic(name, i32, total.lanes, total, a, b)


class AvxVnni(Vnni):
    name = "avx-vnni"
    features = "+avxvnni"


class Avx512Vnni(Vnni, Avx512):
    name = "avx512-vnni"
    features = "+avx512vnni"
    # Bytes have four sums to a pixel, which needs all these registers.
    depthwise_dots = (Dot(u8, i8, i32, group=4), *Vnni.depthwise_dots)

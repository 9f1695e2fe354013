"""Measures what one core of this processor can do at best, for profiles to be set against."""

from __future__ import annotations

import ctypes
import time
from functools import cache

import numpy as np

from ranvier.backends.llvm.codegen.compiler import compile_object
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.devices.cpu import CpuDevice
from ranvier.graph.types import Array, f32, i32, u8
from ranvier.native.arrays import aligned_bytes
from ranvier.native.linker import link
from ranvier.native.memory import Code
from ranvier.native.systems import system

_ROWS, _VECTORS = 6, 2
_STEPS = 100_000
# More than most processors' caches hold.
_MEMORY_BYTES = 256 << 20
_TRIES = 7


@cache
def measure() -> tuple[float, float, float]:
    """Multiply-accumulates per second in float32 and on any int8 weights, and bytes per second."""
    target = target_named(CpuDevice().target, system.architecture, system.convention)
    memory = np.ones(_MEMORY_BYTES, u8)
    # A load across two cache lines would count as two.
    rates, operands = [], aligned_bytes(4096)
    operands[:] = 0
    for dot in (Dot(f32, f32, f32), next(d for d in target.matrix_dots if not d.weight_range)):
        products = _STEPS * _ROWS * _VECTORS * target.lanes(dot.sums) * dot.group
        rates.append(products / _fastest(target, _products(target, dot), operands))
    return rates[0], rates[1], _MEMORY_BYTES / _fastest(target, _reads(target), memory)


def _products(target: Target, dot: Dot) -> Kernel:
    """A register tile over operands that never leave the first-level cache."""
    k, lanes = Kernel(target, "probe"), target.lanes(dot.sums)
    size, zero = lanes * dot.group, k.constant(0, dot.sums, lanes)
    sums = [[k.variable(zero) for _ in range(_VECTORS)] for _ in range(_ROWS)]
    with k.loop(0, _STEPS) as step:
        start = step % 2 * size
        weights = [
            (k.words.of(dot.weights) + (start + v * size)).load(size) for v in range(_VECTORS)
        ]
        for row, totals in enumerate(sums):
            x = (k.words.of(dot.inputs) + (start + (row + 4) * size)).load(size)
            for total, w in zip(totals, weights, strict=True):
                total.value = target.dot(total.value, x, w)
    for position, total in enumerate(total for totals in sums for total in totals):
        (k.words.of(dot.sums) + position * lanes).store(total.value)
    return k


def _reads(target: Target) -> Kernel:
    k, lanes = Kernel(target, "probe"), 4 * target.lanes(i32)
    total = k.variable(k.constant(0, i32, lanes))
    with k.loop(0, _MEMORY_BYTES // 4, lanes) as position:
        total.value = total.value + (k.words.of(i32) + position).load(lanes)
    k.words.of(i32).store(total.value)
    return k


def _fastest(target: Target, k: Kernel, memory: Array) -> float:
    image = link([compile_object(target, [str(k.finish())])])
    code = Code(image.code)
    probe = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address + image.offsets["probe"])
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        probe(memory.ctypes.data)
        times.append(time.perf_counter() - started)
    return min(times)

"""Estimates the NEON products' speed with llvm-mca's models of Arm cores. Nothing is run.

    python -m benchmarks.neon           the tile that Ranvier chooses for a large product
    python -m benchmarks.neon --all     every tile that fits the registers

A figure is the multiply-accumulates per cycle of the innermost loop, with all operands in cache.
"""

import argparse
import re
import subprocess
from typing import NamedTuple
from unittest import mock

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.compiler import assembly
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.emit import emit_listing
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.backends.llvm.families.gemm import GemmKernel
from ranvier.backends.llvm.lowering import products
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, f32, i8
from ranvier.ops.tensor import Tensor

# LLVM gives the Cortex-A76 the A57's model. Its server twin, the Neoverse N1, has its own.
CORES = {
    "Cortex-A53": "cortex-a53",
    "Cortex-A55": "cortex-a55",
    "Cortex-A76": "neoverse-n1",
    "Neoverse V1": "neoverse-v1",
}
DEPTH, ITERATIONS = 512, 40
# Every tile divides these.
ROWS, COLUMNS = 840, 480


class Product(NamedTuple):
    instruction: str
    # The multiply-accumulates in one instruction.
    size: int
    target: str
    dtype: np.dtype
    cores: list[str]


PRODUCTS = [
    Product("fmla", 4, "neon", f32, [*CORES]),
    Product("smlal", 4, "neon", i8, [*CORES]),
    Product("sdot", 16, "neon-dot", i8, [*CORES][1:]),
    Product("smmla", 32, "neon-i8mm", i8, [*CORES][3:]),
]


def kernel_of(product, rows, columns):
    builder = Builder()
    x = Tensor(builder, builder.input(TensorType(product.dtype, (rows, DEPTH))))
    sums = x.apply(ops.MatMul(), np.ones((DEPTH, columns), product.dtype))
    target = target_named(product.target, "aarch64")
    kernels = emit_listing(target, builder.finish([sums.value]), EntryOptions()).kernels
    return next(kernel for kernel in kernels if isinstance(kernel, GemmKernel))


def inner_loop(product, tile):
    with mock.patch.object(products, "choose_tile", return_value=tile):
        kernel = kernel_of(product, 4 * tile[0], 8 * tile[1])
    target = target_named(product.target, "aarch64")
    blocks = re.findall(
        r"(\.LBB\w+):.*\n((?:\t.*\n)+)", assembly(target, [kernel.generate(target)])
    )
    loops = [body.partition(label + "\n")[0] for label, body in blocks if label + "\n" in body]
    return max(loops, key=lambda loop: loop.count(product.instruction)) + "loop\n"


def rates(product, loops, core):
    regions = "".join(f"# LLVM-MCA-BEGIN\n{loop}# LLVM-MCA-END\n" for loop in loops)
    command = "llvm-mca-19", "-mtriple=aarch64", f"-mcpu={CORES[core]}", f"-iterations={ITERATIONS}"
    report = subprocess.run(command, input=regions, text=True, capture_output=True, check=True)
    cycles = map(int, re.findall(r"Total Cycles: +(\d+)", report.stdout))
    work = (loop.count(product.instruction) * product.size * ITERATIONS for loop in loops)
    return [done / taken for done, taken in zip(work, cycles, strict=True)]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.neon", description=__doc__)
    parser.add_argument("--all", action="store_true", help="list every tile, and star the chosen")
    lists_all = parser.parse_args().all
    print("| Instruction | Tile |", " | ".join(CORES), "|")
    print("| --- | --- |", " | ".join("---:" for _ in CORES), "|")
    for product in PRODUCTS:
        op = kernel_of(product, ROWS, COLUMNS).op
        tiles = [chosen := (op.rows, op.vectors)]
        if lists_all:
            shapes = ((rows, vectors) for rows in range(2, 9) for vectors in range(1, 7))
            tiles = [(rows, vectors) for rows, vectors in shapes if 8 <= rows * vectors <= 24]
        loops = [inner_loop(product, tile) for tile in tiles]
        found = {core: rates(product, loops, core) for core in product.cores}
        for number, tile in enumerate(tiles):
            notes = " *" * (lists_all and tile == chosen) + " (spills)" * ("[sp" in loops[number])
            cells = (f"{found[core][number]:.1f}" if core in found else "" for core in CORES)
            shape = f"{tile[0]} × {4 * tile[1]}{notes}"
            print(f"| `{product.instruction}` | {shape} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

"""The AVX-512 and VNNI targets, for a processor that has only AVX2.

The kernels are generated exactly as for the real target. Each instruction that AVX2 lacks is then
supplied as a function that does what Intel's manual says it does.
"""

import re

from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.targets import TARGETS
from ranvier.backends.llvm.codegen.values import concatenate
from ranvier.graph.types import i32

# These work on each half of a register alone.
_HALVES = {
    "pmaddw.d.512": "avx2.pmadd.wd",
    "pmaddubs.w.512": "avx2.pmadd.ub.sw",
    "packssdw.512": "avx2.packssdw",
    "packsswb.512": "avx2.packsswb",
    "packuswb.512": "avx2.packuswb",
    "mask.cvtps2dq.512": "avx.cvt.ps2dq.256",
}


def imitate(monkeypatch, name):
    """Register an imitation of the named target, and give its name."""
    real = Kernel.intrinsic

    def intrinsic(k, called, dtype, lanes, *arguments):
        short = called.removeprefix("llvm.x86.avx512.")
        if short == called:
            return real(k, called, dtype, lanes, *arguments)
        if re.fullmatch(r"vpdp(busd|wssd)\.\d+", short):
            return Target.dot(k.target, *arguments)
        if short == "mask.scalef.ps.512":
            return Target.scale_by_power_of_two(k.target, arguments[0], arguments[1].cast(i32))
        if short == "vpermi2var.hi.512":
            (first, indices, second), table = arguments, k.stack(dtype, 2 * lanes)
            table.store(concatenate([first, second]))
            return Target.look_up(k.target, table, indices & 2 * lanes - 1)
        operands = [x.split(x.lanes // 2) for x in arguments[: 1 if "mask" in short else 2]]
        halves = zip(*operands, strict=True)
        return concatenate(
            [real(k, f"llvm.x86.{_HALVES[short]}", dtype, lanes // 2, *half) for half in halves]
        )

    imitation = f"imitated-{name}"
    attributes = {"name": imitation, "processor": TARGETS["avx2"].processor, "features": ""}
    monkeypatch.setattr(Kernel, "intrinsic", intrinsic)
    monkeypatch.setitem(TARGETS, imitation, type("Imitation", (TARGETS[name],), attributes))
    return imitation

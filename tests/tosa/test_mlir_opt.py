"""What `--emit mlir` writes, judged by Debian's `mlir-opt` on seeded random modules."""

import os
import re

import pytest

from ranvier.formats.tosa import emit_file
from tests.support.tosa_modules import GENERIC, SHAPE, RandomModule, mlir_opt

SEEDS = range(int(os.environ.get("TOSA_SEEDS", "60")))
RESULT = re.compile(r"test\.id = (\d+) : i64\} : \(.*\) -> tensor<((?:[\d?*]+x)*)")


def refined(texts):
    written = [emit_file(text.encode(), f"seed {seed}") for seed, text in enumerate(texts)]
    for before, after in zip(texts, written, strict=True):
        assert SHAPE.sub("", after) == SHAPE.sub("", before)
    return written


def is_as_precise(ours, theirs):
    if "*" in ours + theirs:
        return "*" in theirs
    return all(b in ("?", a) for a, b in zip(ours.split("x"), theirs.split("x"), strict=True))


@pytest.mark.parametrize("syntax", ["generic", "custom"])
@pytest.mark.parametrize("foreign", [False, True], ids=["tosa", "mixed"])
def test_mlir_accepts_our_types_and_knows_no_more(foreign, syntax):
    modules = [RandomModule(seed, foreign=foreign) for seed in SEEDS]
    options = ["--mlir-print-debuginfo", *[GENERIC] * (syntax == "generic")]
    texts = mlir_opt([module.text for module in modules], *options)
    written = refined(texts)
    ours = mlir_opt(written, GENERIC)
    theirs = mlir_opt(texts, "--tosa-infer-shapes", "--verify-each=false", GENERIC)
    compared, vaguer = 0, []
    for seed, (module, *printed) in enumerate(zip(modules, ours, theirs, strict=True)):
        found, wanted = (dict(RESULT.findall(text)) for text in printed)
        numbers = [number for number in wanted if int(number) not in module.shared]
        vaguer += [(seed, n) for n in numbers if not is_as_precise(found[n], wanted[n])]
        compared += len(numbers)
    assert compared > 5 * len(SEEDS)
    assert vaguer == []

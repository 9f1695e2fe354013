"""Runs cases from Arm's TOSA test generator, and prints a table by operator.

    python conformance/tosa.py [--device reference] [--device cpu] [--match REGEX] [--seeds N]

Integers must equal the reference model's, floats must satisfy Arm's verifier, and an invalid
model must be refused when it is loaded. It needs the package tosa-tools.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

from tests.support import tosa_oracle  # noqa: E402


def sweep(operator, settings, failures):
    """How many cases there were and how many passed, by column."""
    counts = Counter()
    for seed in range(1, settings.seeds + 1):
        for negative in (False, True):
            columns = ["refused"] if negative else settings.device
            choice = {"seed": seed, "negative": negative, "large": seed % 3 == 0}
            with tempfile.TemporaryDirectory() as folder:
                for case in tosa_oracle.cases(folder, operator, settings.each, **choice):
                    counts["invalid" if negative else "valid"] += 1
                    for column, problem in zip(
                        columns, tosa_oracle.check(case, columns), strict=True
                    ):
                        counts[column] += problem is None
                        if problem:
                            failures.append(f"{case.name} (seed {seed}, {column}): {problem}")
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", action="append", help="default: reference and cpu")
    parser.add_argument("--match", default="", help="only operators whose names match this")
    parser.add_argument("--seeds", type=int, default=3, help="every third has large tensors")
    parser.add_argument("--each", type=int, default=2, help="cases for each combination of types")
    settings = parser.parse_args()
    settings.device = settings.device or ["reference", "cpu"]
    columns = ["valid", *settings.device, "invalid", "refused"]

    def show(title, cells):
        print(f"{title:24}" + "".join(f"{cell:>11}" for cell in cells), flush=True)

    show("operator", columns)
    totals, failures = Counter(), []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RANVIER_CACHE"] = cache
        for operator in filter(re.compile(settings.match).search, tosa_oracle.OPERATORS):
            counts = sweep(operator, settings, failures)
            show(operator, (counts[column] for column in columns))
            totals += counts
    show("all", (totals[column] for column in columns))
    for failure in failures:
        print(failure)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

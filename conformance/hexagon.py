"""Runs every NNAPI case of the DSP's operators on the emulator, and then random quantized layers.

    python conformance/hexagon.py [--match TEXT] [--layers N]

What the DSP refuses of a case runs on the reference device. Nothing falls back after a failure.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

from ranvier.devices.hexagon.support import OPERATORS  # noqa: E402
from ranvier.testing.graphs import assert_same, run  # noqa: E402
from tests.support.dsp import check_nnapi_case, run_on_dsp  # noqa: E402
from tests.support.nnapi_cases import load_cases, main_operation, operations_of  # noqa: E402
from tests.support.random_layers import random_layers  # noqa: E402


def check_cases(match):
    tallies, reasons = Counter(), Counter()
    for case in load_cases(ROOT.parent / "shared" / "conformance" / "nnapi"):
        is_relevant = operations_of(case) & OPERATORS.keys() and not case["expect_failure"]
        if not is_relevant or match not in case["name"]:
            continue
        try:
            refusals = check_nnapi_case(case)
            outcome = "refused" if refusals else "passed"
            reasons.update({refusal.needs for refusal in refusals})
        except Exception as error:
            print(f"{case['name']} failed: {error!r}", file=sys.stderr, flush=True)
            outcome = "failed"
        tallies.update((row, outcome) for row in (main_operation(case), "all cases"))
    columns = "passed", "refused", "failed"
    print(f"{'operation':<30}" + "".join(f"{column:>9}" for column in columns))
    for row in sorted({row for row, _ in tallies}):
        print(f"{row:<30}" + "".join(f"{tallies[row, column]:>9}" for column in columns))
    for needs, count in reasons.most_common():
        print(f"{count:>5} refused in whole or part: the DSP needs {needs}")
    return tallies["all cases", "failed"]


def check_layers(count):
    failures = 0
    for seed in range(count):
        graph, inputs = random_layers(seed)
        try:
            assert_same(run_on_dsp(graph, inputs), run(graph, inputs))
        except Exception as error:
            print(f"random layers {seed} failed: {error!r}", file=sys.stderr, flush=True)
            failures += 1
    print(f"{count - failures} of {count} random chains of layers equal the reference", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", default="", help="only cases whose names contain this")
    parser.add_argument("--layers", type=int, default=200, help="how many random chains")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RANVIER_CACHE"] = cache
        return check_cases(arguments.match) + check_layers(arguments.layers) > 0


if __name__ == "__main__":
    sys.exit(main())

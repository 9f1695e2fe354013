"""Runs NNAPI's conformance cases through the public API, and prints a table by operation.

    python conformance/nnapi.py [--device reference] [--device cpu] [--match TEXT] [--sample N]
                                [--library]

The cases, and the rules and tolerances used here, are in ../shared/conformance/nnapi.
"""

import argparse
import ctypes
import os
import random
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CASES = ROOT.parent / "shared" / "conformance" / "nnapi"
sys.path[0] = str(ROOT)

from ranvier.tools.nnapi_library import write_library  # noqa: E402
from tests.support import nnapi_client  # noqa: E402
from tests.support.nnapi_cases import check_case, load_cases, operations_of  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", action="append", help="default: reference and cpu")
    parser.add_argument("--match", default="", help="only cases whose names contain this")
    parser.add_argument("--sample", type=int, help="only this many cases, chosen at random")
    parser.add_argument("--library", action="store_true", help="through libneuralnetworks.so")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=Path, default=CASES, help="the folder of cases")
    arguments = parser.parse_args()
    devices = arguments.device or ["reference", "cpu"]
    cases = [case for case in load_cases(arguments.cases) if arguments.match in case["name"]]
    if not cases:
        sys.exit(f"there are no such cases in {arguments.cases}")
    if arguments.sample:
        cases = random.Random(arguments.seed).sample(cases, min(arguments.sample, len(cases)))

    totals, passed = Counter(), Counter()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RANVIER_CACHE"] = cache
        check = check_case
        if arguments.library:
            library = ctypes.CDLL(write_library(Path(cache, "lib")).library)
            check = partial(nnapi_client.check_case, library)
        for case in cases:
            rows = [*operations_of(case), "all cases"]
            totals.update(rows)
            for device in devices:
                try:
                    check(case, device, thorough=True)
                except Exception as error:
                    notes = " ".join(getattr(error, "__notes__", [f"in {case['name']}"]))
                    print(f"{device} failed {notes}: {error!r}", file=sys.stderr, flush=True)
                else:
                    passed.update((row, device) for row in rows)

    print(f"{'operation':<30}{'cases':>7}" + "".join(f"{device:>11}" for device in devices))
    for row in sorted(totals):
        counts = "".join(f"{passed[row, device]:>11}" for device in devices)
        print(f"{row:<30}{totals[row]:>7}{counts}")
    return 0 if all(passed["all cases", device] == len(cases) for device in devices) else 1


if __name__ == "__main__":
    sys.exit(main())

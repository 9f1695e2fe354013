"""Checks every one-operator TFLite model of the tests against LiteRT, and counts by operator.

python conformance/tflite.py [--device reference] [--device cpu] [--match TEXT]
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ranvier
from tests.support.tflite_models import DEVICES
from tests.tflite.fuzzing import seed_cases


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", action="append", help="default: reference and cpu")
    parser.add_argument("--match", default="", help="only cases whose names contain this")
    arguments = parser.parse_args()

    cases, passed = [case for case in seed_cases() if arguments.match in str(case)], Counter()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RANVIER_CACHE"] = cache
        for case in cases:
            try:
                case.check(arguments.device or DEVICES)
                passed[case.name] += 1
            except (AssertionError, ranvier.Error) as error:
                print(f"FAILED {case}: {error}", flush=True)
    for name, count in sorted(Counter(case.name for case in cases).items()):
        print(f"{name:32}{passed[name]:4} of {count}")
    print(f"{'all':32}{passed.total():4} of {len(cases)}")
    return passed.total() < len(cases)


if __name__ == "__main__":
    sys.exit(main())

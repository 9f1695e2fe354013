"""Damages TFLite models at random, and reports any exception that is not a `ranvier.Error`.

    python conformance/tflite_fuzz.py [--seed N] [--count N] [MODEL.tflite ...]

Without files, it damages the one-operator models of the tests.
"""

import argparse
import sys
import traceback
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.tflite.fuzzing import damage_bytes, damaged_models, exercise


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("files", type=Path, nargs="*")
    arguments = parser.parse_args()

    random, originals = (
        np.random.default_rng(arguments.seed),
        [p.read_bytes() for p in arguments.files],
    )
    models = damaged_models(arguments.seed, arguments.count)
    if originals:
        models = (
            damage_bytes(random, originals[n % len(originals)]) for n in range(arguments.count)
        )
    ran = escaped = 0
    for number, data in enumerate(models):
        try:
            ran += exercise(data)
        except Exception:
            escaped += 1
            print(f"model {number}: {traceback.format_exc(limit=-3)}", flush=True)
    print(f"{arguments.count} damaged models: {ran} ran, {escaped} raised a foreign exception")
    return bool(escaped)


if __name__ == "__main__":
    sys.exit(main())

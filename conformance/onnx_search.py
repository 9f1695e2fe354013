"""Compares seeded random ONNX graphs with ONNX Runtime, with nothing allowed to fall back.

    python conformance/onnx_search.py [--first N] [--count N] [--device NAME] [--show]

It prints each finding with its seed. `--first N --count 1 --show` repeats one, and prints its
graph and its feeds. It needs the packages that the tests need.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from tests.support.onnx_search import random_graph, search  # noqa: E402
from tests.support.onnx_text import onnx  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--show", action="store_true", help="print each finding's graph and feeds")
    settings = parser.parse_args()
    os.environ["RANVIER_CACHE_MB"] = "0"

    findings = 0
    for seed in range(settings.first, settings.first + settings.count):
        if problem := search(seed, settings.device):
            findings += 1
            print(f"seed {seed}: {' '.join(problem.split())}", flush=True)
            if settings.show:
                model, feeds, _ = random_graph(seed)
                print(onnx.printer.to_text(model.graph), *feeds, sep="\n")
    print(f"graphs: {settings.count}, findings: {findings}")
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())

"""Runs the `onnx` package's node tests on numeric tensors, and prints a table by operator.

    python conformance/onnx.py [--device reference] [--device cpu] [--match REGEX]

A case is "disputed" if ONNX Runtime misses its expected outputs too, and Ranvier agrees with ONNX
Runtime. It is "handed over", and not counted as passed, if the device declines an operator and
leaves it to the reference. Nothing falls back after a failure.
The exit status is 1 if any other answer is wrong.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

# This file must not stand in for the package of the same name.
sys.path[0] = str(Path(__file__).resolve().parents[1])

from tests.support import onnx_nodes  # noqa: E402

PEER = "onnxruntime"


def verdicts(case, devices):
    found = {PEER: onnx_nodes.on_onnxruntime(case).verdict}
    for device in devices:
        verdict, detail = onnx_nodes.on_ranvier(case, device)
        if verdict == "wrong" and onnx_nodes.is_disputed(case, device):
            verdict = "disputed"
        if verdict != "passed":
            print(
                f"{case.name} on {device}: {verdict}: {' '.join(detail.split())}", file=sys.stderr
            )
        found[device] = verdict
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", action="append", help="by default, reference and cpu")
    parser.add_argument("--match", default="", help="a regular expression for the cases' names")
    settings = parser.parse_args()
    devices = settings.device or ["reference", "cpu"]
    rows = defaultdict(list)
    for name, case in onnx_nodes.cases().items():
        model = onnx_nodes.model_of(case)
        if re.search(settings.match, name) and onnx_nodes.is_numeric(model):
            nodes = model.graph.node
            operator = nodes[0].op_type if len(nodes) == 1 else "(several)"
            rows[operator].append(verdicts(case, devices))
    every = [found for row in rows.values() for found in row]
    print(f"{'passed':28}{'cases':>12}" + "".join(f"{name:>12}" for name in (PEER, *devices)))
    for operator, row in [*sorted(rows.items()), ("all", every)]:
        counts = (sum(found[name] == "passed" for found in row) for name in (PEER, *devices))
        print(f"{operator:28}{len(row):12}" + "".join(f"{count:12}" for count in counts))
    theirs = [found for found in every if found[PEER] == "passed"]
    for device in devices:
        shared = sum(found[device] == "passed" for found in theirs)
        tally = dict(Counter(found[device] for found in every))
        print(f"{device}: {shared} of the {len(theirs)} that ONNX Runtime passes; in all {tally}")
    return any(found[device] == "wrong" for found in every for device in devices)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RANVIER_CACHE"] = cache
        sys.exit(main())

"""Every operator of ONNX and TFLite alone, through the drop-ins, against the runtime they mirror.

A call passes the inputs, runs the model and gives new arrays, as a program's does.
"""

import gc
import re
import statistics

import numpy as np

from benchmarks.operators.sizes import SIZES
from benchmarks.tables import CHECK, Table, duration, ratio, text
from ranvier import Error
from ranvier.tools.measuring.timing import turn

_ROUNDS = 3
# A round of one runtime takes this part of `--seconds`.
_TURN = 0.001

TABLE = Table(
    "Single operators, worst first",
    [text("Case", 90, "model"), duration("Ranvier", "ranvier"), duration("Peer", "peer"),
     ratio("Ratio", "ratio"), CHECK],
)  # fmt: skip


def tables():
    """Each format's module of cases. Importing one imports its peer."""
    from benchmarks.operators import onnx_table, tflite_table

    return {"onnx": onnx_table, "tflite": tflite_table}


def all_cases():
    """Each case by its label: the format, the kind, the size, the operator and its operands."""
    found = {}
    for format, table in tables().items():
        for kind, size in ((kind, size) for kind in table.KINDS for size in SIZES):
            for case in kind(size):
                label = f"{format} {kind.__name__} {size.name} {case}"
                while label in found:
                    label += "'"
                found[label] = case
    return found


def measure(settings):
    chosen = {k: case for k, case in all_cases().items() if re.search(settings.filter, k)}
    rows = [compare(*item, settings.threads[0], settings.seconds) for item in chosen.items()]
    return sorted(rows, key=lambda row: row.get("ratio", 0))


def compare(label, case, threads, seconds):
    try:
        ours, theirs, oracles = case.start(threads)
        found = ours()
    except Error as error:
        return {"model": label, "error": str(error)}
    correct = any(_agree(found, oracle(), case.tolerance) for oracle in oracles)
    gc.disable()
    try:
        turns = [[turn(call, seconds * _TURN) for call in (ours, theirs)] for _ in range(_ROUNDS)]
    finally:
        gc.enable()
    # The best round is the one that the rest of the machine disturbed least.
    own, peer = (min(map(statistics.median, rounds)) for rounds in zip(*turns, strict=True))
    row = {"model": label, "threads": threads, "ranvier": own, "peer": peer}
    return row | {"ratio": peer / own, "correct": correct}


def _agree(found, expected, tolerance):
    """The tolerance is a part of the largest float, or of a byte's range. All else is equal."""
    for have, want in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        if (have.dtype, have.shape) != (want.dtype, want.shape):
            return False
        if tolerance is None:
            continue
        scale = 255 * (want.dtype.name in ("int8", "uint8"))
        if want.dtype.kind in "fc":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        if not np.allclose(have, want, rtol=0, atol=tolerance * scale, equal_nan=True):
            return False
    return True

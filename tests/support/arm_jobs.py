"""Runs on the Arm Python: reads pickled jobs, and writes their pickled outputs."""

import pickle
import sys

import numpy as np

from ranvier.devices.protocol import Control
from ranvier.graph import dims
from tests.support.native import guarded


def outputs_of(executable, inputs, sizes):
    outputs = [
        guarded(np.ones(dims.evaluate(type.shape, sizes), type.dtype)) if buffer is None else None
        for type, buffer in executable.image.outputs
    ]
    bound = [guarded(np.asarray(x)) for x in inputs]
    call = executable.workspace(Control()).bind(bound, outputs, dict(sizes))
    if status := call.launch():
        raise call.failure(status)
    return [result.copy() for result in call.results()]


if __name__ == "__main__":
    pickle.dump([outputs_of(*job) for job in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)

"""Running graphs on the emulated DSP, with no runtime and so no fallback in between."""

import numpy as np

from ranvier.devices.hexagon import HexagonDevice
from ranvier.devices.protocol import Control, Options
from ranvier.graph import dims
from ranvier.model import internals
from tests.support.nnapi_cases import build, check_outputs, inputs_of, signed_twin


def run_on_dsp(graph, inputs, sizes=()):
    sizes = dict(sizes)
    outputs = [np.empty(dims.evaluate(v.shape, sizes), v.dtype) for v in graph.outputs]
    workspace = HexagonDevice().prepare(graph, Options()).workspace(Control())
    call = workspace.bind([np.ascontiguousarray(x) for x in inputs], outputs, sizes)
    if status := call.launch():
        raise call.failure(status)
    return call.results()


def check_nnapi_case(case):
    """Run the case and its signed twin. Gives the refusals, which are empty if the DSP took all."""
    refusals = []
    for variant in filter(None, (case, signed_twin(case))):
        compiled = build(variant).compile(["hexagon", "reference"], fallback=False)
        inputs = inputs_of(variant)
        placement = internals.plan(compiled, inputs).placement
        refusals += [place.refusals["hexagon"] for place in placement if place.refusals]
        try:
            check_outputs(variant, compiled.run(*inputs))
        except Exception as error:
            error.add_note(f"in {case['name']}")
            raise
    return refusals

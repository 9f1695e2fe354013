"""The instruction packets that a run takes on the emulated DSP. Its time would mean nothing."""

import numpy as np

import ranvier
from benchmarks.cases import matching, tflite_case
from benchmarks.tables import CHECK, Column, Table, text
from ranvier.model import internals

MODELS = r"mlperf_(ad|kws|resnet8|vww)_int8|mobilenet.*int8|yamnet_int8"
TABLE = Table(
    "Packets on the Hexagon DSP, counted by the emulator",
    [
        text("Model", 35, "model"),
        Column("Operators on it", 15, lambda row: f"{row['on_dsp']} of {row['operators']}"),
        Column("Packets", 11, lambda row: f"{row['packets']:,}"),
        Column("MACs a packet", 13, lambda row: f"{row['macs'] / row['packets']:.1f}"),
        CHECK,
    ],
)


def measure(settings):
    for path in matching("tflite", ".tflite", MODELS, settings.filter):
        try:
            yield {"model": path.stem, **_count(ranvier.load(path), tflite_case(path).inputs)}
        except ranvier.Error as error:
            yield {"model": path.stem, "error": str(error)}


def _count(model, inputs):
    compiled = internals.profiled(model.compile(["hexagon", "cpu"], fallback=False))
    execution = compiled.execution()
    for position, array in enumerate(inputs):
        execution.set_input(position, array)
    execution.compute()
    expected = model.compile(["cpu"]).run(*inputs)
    samples = [sample for device, sample in internals.samples(execution) if device == "hexagon"]
    # The model's own products count, not those that fill up vectors or that pad its windows.
    plan = internals.plan(compiled, inputs)
    graphs = zip(plan.steps, internals.step_graphs(compiled, inputs), strict=True)
    nodes = [
        node
        for step, graph in graphs
        if step.device == "hexagon"
        for node in graph.substitute(dict.fromkeys(graph.free_symbols, 1)).nodes
    ]
    return {
        "operators": len(compiled.placement),
        "on_dsp": sum(place.device == "hexagon" for place in compiled.placement),
        "packets": sum(sample.cost for sample in samples),
        "macs": sum(node.multiply_accumulates for node in nodes),
        "correct": all(np.array_equal(execution.output(i), x) for i, x in enumerate(expected)),
    }

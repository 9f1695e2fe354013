"""TOSA networks against their TFLite namesakes on Ranvier, and against Arm's reference model."""

from functools import partial

import numpy as np

import ranvier
from benchmarks.cases import MODELS, matching, tflite_case
from ranvier.tools.timing import interleave


def measure(settings):
    from tosa_tools import tosa_reference_model

    for path in matching("tosa", ".tosa", settings.filter):
        namesake = tflite_case(MODELS / "tflite" / f"{path.stem}.tflite")
        example = dict(np.load(path.with_suffix(".npz")))
        try:
            ours, twin = (
                ranvier.load(file).compile(threads=settings.threads[0])
                for file in (path, namesake.path)
            )
            (output,) = ours.run(example["input"])
        except ranvier.Error as error:
            yield {"model": path.stem, "error": str(error)}
            continue
        contestants = {
            "tosa": partial(ours.run, example["input"]),
            "tflite": partial(twin.run, *namesake.inputs),
            "reference": partial(tosa_reference_model.run, path.read_bytes(), [example["input"]]),
        }
        latencies = interleave(contestants, settings.seconds)
        yield {
            "model": path.stem,
            "correct": np.array_equal(output, example["output"]),
            "seconds": latencies["tosa"].median,
            "over_namesake": latencies["tosa"].median / latencies["tflite"].median,
            "reference_seconds": latencies["reference"].median,
        }

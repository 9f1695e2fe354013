"""Ten times the batch, or ten times the pixels, should take at most ten times as long."""

from functools import partial

import numpy as np

import ranvier
from benchmarks.cases import litert_oracle, matching, tflite_case
from ranvier.tools.difference import worst
from ranvier.tools.measuring.peers import Job
from ranvier.tools.measuring.timing import interleave

BATCH = 10
STRETCH = (2, 5)
BATCHED = r"mobilenet_v2_224_(int8|f16)|mlperf_(vww|resnet8)_(f32|int8)"
# These take pictures of any size.
STRETCHED = r"mobilenet_v2_224_(int8|f16)"


def measure(settings):
    for path in matching("tflite", ".tflite", BATCHED, settings.filter):
        yield _row(path, "batch of 10", tflite_case(path, batch=BATCH), _one_at_a_time, settings)
    for path in matching("tflite", ".tflite", STRETCHED, settings.filter):
        large = tflite_case(path, stretch=STRETCH)
        yield _row(path, "10× the pixels", large, litert_oracle, settings)


def _one_at_a_time(job):
    (batch,) = job.inputs
    results = [litert_oracle(job._replace(inputs=[item[None]])) for item in batch]
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def _row(path, change, large, oracle, settings):
    row = {"model": path.stem, "change": change}
    try:
        compiled = ranvier.load(path).compile(threads=settings.threads[0])
        small = partial(compiled.run, *tflite_case(path).inputs)
        big = partial(compiled.run, *large.inputs)
        correct = worst(big(), oracle(Job(path, large.inputs))).within()
    except ranvier.Error as error:
        return {**row, "error": str(error)}
    latencies = interleave({"small": small, "large": big}, settings.seconds)
    before, after = latencies["small"].median, latencies["large"].median
    return {**row, "correct": correct, "before": before, "after": after, "ratio": after / before}

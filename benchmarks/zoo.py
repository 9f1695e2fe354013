"""Large networks: at full precision against peers in float32, and fast against their defaults."""

import os
import re
import statistics
from functools import partial
from typing import NamedTuple

import numpy as np

import ranvier
from benchmarks import cases, tables
from ranvier.tools.difference import FAST_TOLERANCE, FLOAT_TOLERANCE, worst
from ranvier.tools.measuring import peers
from ranvier.tools.measuring.timing import interleave

PEERS = ("onnxruntime", "openvino")
FOLDERS = ("resnet50", "efficientnet", "dinov2", "distilbert")
QUANTIZED = ("resnet50_int8",)


class Contest(NamedTuple):
    precision: str
    peers_keep_defaults: bool
    tolerance: float


FLOAT_CONTESTS = {
    "full, peers in float32": Contest("full", False, FLOAT_TOLERANCE),
    "fast, peers' defaults": Contest("fast", True, FAST_TOLERANCE),
}
# The oracle sums in floats, which tips a rounding here and there. That grows to a few output steps.
QUANTIZED_CONTESTS = {"int8, peers' defaults": Contest("full", True, 0.03)}

TABLE = tables.Table(
    "Large networks",
    [
        tables.text("Model", 14, "model"),
        tables.text("Precision", 22, "contest"),
        tables.text("Threads", 7, "threads"),
        *tables.runtime_columns(PEERS),
        tables.ratio("Scaling", "over_fewest_threads"),
        tables.OUR_ERROR,
    ],
)
SUMMARY = tables.Table(
    "Large networks, over the fastest peer",
    [
        tables.text("Precision", 22, "contest"),
        tables.text("Threads", 7, "threads"),
        tables.text("Count", 5, "models"),
        tables.ratio("Mean", "mean"),
        tables.ratio("Median", "median"),
        tables.ratio("Least", "least"),
    ],
)


def measure(settings):
    if settings.zoo is None:
        print("The suite `zoo` needs --zoo FOLDER, as ../shared/tools/zoo fills it.")
        return
    for case in _cases(settings):
        try:
            contests = QUANTIZED_CONTESTS if case.name in QUANTIZED else FLOAT_CONTESTS
            yield from _measure(case, contests, settings)
        except ranvier.Error as error:
            yield {"model": case.name, "error": str(error)}


def summarize(rows):
    groups = {}
    for row in rows:
        ratios = [of["ratio"] for name, of in row.get("runtimes", {}).items() if name != "ranvier"]
        if ratios:
            groups.setdefault((row["contest"], row["threads"]), []).append(min(ratios))
    return [
        {
            "contest": contest,
            "threads": threads,
            "models": len(found),
            "mean": statistics.geometric_mean(found),
            "median": statistics.median(found),
            "least": min(found),
        }
        for (contest, threads), found in groups.items()
    ]


def _cases(settings):
    for name in (*FOLDERS, *QUANTIZED):
        if re.search(settings.filter, name):
            path = settings.zoo / name / "model.onnx"
            if not path.exists():
                raise SystemExit(f"there is no {path}: run ../shared/tools/zoo {settings.zoo}")
            with np.load(path.with_name("inputs.npz")) as feed:
                inputs = [feed[port.name] for port in ranvier.load(path).inputs]
            oracle = _unoptimized if name in QUANTIZED else cases.onnx_oracle
            yield cases.Case(name, path, inputs, oracle)
    if re.search(settings.filter, "minilm"):
        yield from (case._replace(name="minilm") for case in cases.onnx_cases("onnx_minilm$"))


def _unoptimized(job):
    """Without VNNI, the byte products of ONNX Runtime's optimized graph saturate."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(job.path), options, ["CPUExecutionProvider"])
    names = (port.name for port in session.get_inputs())
    return session.run(None, dict(zip(names, job.inputs, strict=True)))


def _measure(case, contests, settings):
    """A row for each contest and thread count, all timed in the same turns."""
    model = ranvier.load(case.path)
    job = peers.Job(case.path, case.inputs, [port.name for port in model.outputs])
    expected, rows, contestants, errors = case.oracle(job), [], {}, {}
    for title, contest in contests.items():
        for threads in settings.threads:
            compiled = model.compile(threads=threads, precision=contest.precision)
            entries, refused = {"ranvier": f"ranvier/{threads}/{contest.precision}"}, {}
            contestants[entries["ranvier"]] = run = partial(compiled.run, *case.inputs)
            errors[entries["ranvier"]] = error = worst(run(), expected)
            for peer in (peer for peer in PEERS if peer in settings.against):
                is_default = contest.peers_keep_defaults and peer in peers.ROUND_BY_DEFAULT
                entry = f"{peer}/{threads}/{is_default}"
                try:
                    if entry not in contestants:
                        theirs = job._replace(threads=threads, keeps_defaults=is_default)
                        contestants[entry], outputs = peers.start(peer, theirs)
                        errors[entry] = worst(outputs, expected)
                    entries[peer] = entry
                except ranvier.Error as refusal:
                    refused[peer] = refusal.cause
            slow = sorted({p.name for p in compiled.placement if p.device == "reference"})
            row = {"model": case.name, "contest": title, "threads": threads, "on_reference": slow}
            row |= {"correct": error.within(contest.tolerance), "refused": refused}
            rows.append((row, entries))
    latencies, first = interleave(contestants, settings.seconds), {}
    for row, entries in rows:
        ours = latencies[entries["ranvier"]].median
        row["runtimes"] = {
            name: latencies[entry]._asdict()
            | {"ratio": latencies[entry].median / ours, "error": str(errors[entry])}
            for name, entry in entries.items()
        }
        yield row | {"over_fewest_threads": first.setdefault(row["contest"], ours) / ours}

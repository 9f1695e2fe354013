"""Whole calls from Python, Ranvier against its peers."""

import re
import statistics
from functools import partial

import ranvier
from benchmarks.cases import GROUPS
from ranvier.tools.difference import worst
from ranvier.tools.measuring import peers
from ranvier.tools.measuring.startup import empty_cache, start
from ranvier.tools.measuring.timing import interleave
from ranvier.tools.subject import Subject


def measure(case, against, settings):
    """One row for each thread count, all timed in the same turns."""
    try:
        with empty_cache():
            return _measure(case, against, settings)
    except ranvier.Error as error:
        return [{"model": case.name, "error": str(error)}]


def _measure(case, against, settings):
    # The first run is included, so that nothing left for it goes uncounted.
    started = start(Subject(case.path, threads=settings.threads[0]), case.inputs)
    cold = started.compile_seconds + started.first_run_seconds
    model = ranvier.load(case.path)
    job = peers.Job(case.path, case.inputs, [port.name for port in model.outputs])
    expected = case.oracle(job)
    rows, contestants = {}, {}
    for threads in settings.threads:
        compiled = model.compile(threads=threads)
        run = partial(compiled.run, *case.inputs)
        error = worst(run(), expected)
        rows[threads] = row = {
            "model": case.name,
            "threads": threads,
            "cold_compile_seconds": cold,
            "correct": error.within(case.tolerance),
            "on_reference": sorted({p.name for p in compiled.placement if p.device == "reference"}),
            "runtimes": {"ranvier": {"error": str(error)}},
            "refused": {},
        }
        contestants[f"ranvier/{threads}"] = run
        for peer in against:
            try:
                run, outputs = peers.start(peer, job._replace(threads=threads))
            except ranvier.Error as refusal:
                row["refused"][peer] = refusal.cause
            else:
                contestants[f"{peer}/{threads}"] = run
                row["runtimes"][peer] = {"error": str(worst(outputs, expected))}
    latencies = interleave(contestants, settings.seconds)
    for threads, row in rows.items():
        ours = latencies[f"ranvier/{threads}"].median
        for name, figures in row["runtimes"].items():
            latency = latencies[f"{name}/{threads}"]
            figures.update(latency._asdict(), ratio=latency.median / ours)
        row["over_fewest_threads"] = latencies[f"ranvier/{settings.threads[0]}"].median / ours
    return list(rows.values())


def geometric_means(rows):
    """Ranvier's speed over each peer's, by group of models and thread count."""
    ratios = {}
    for group, pattern in GROUPS.items():
        for row in rows:
            if re.fullmatch(pattern, row["model"]):
                for peer, figures in row.get("runtimes", {}).items():
                    ratios.setdefault((group, row["threads"], peer), []).append(figures["ratio"])
    return [
        {
            "group": group,
            "threads": threads,
            "peer": peer,
            "models": len(found),
            "ratio": statistics.geometric_mean(found),
            "least": min(found),
        }
        for (group, threads, peer), found in ratios.items()
        if peer != "ranvier"
    ]

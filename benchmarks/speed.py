"""Whole calls from Python, Ranvier against its peers."""

import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import ranvier
from benchmarks.cases import GROUPS
from ranvier.tools import peers
from ranvier.tools.difference import worst
from ranvier.tools.timing import interleave

# The first run is included, so that nothing left for it goes uncounted.
COLD_START = """
import pickle, sys, time
import ranvier
path, inputs, threads = pickle.load(sys.stdin.buffer)
started = time.perf_counter()
ranvier.load(path).compile(threads=threads).run(*inputs)
print(time.perf_counter() - started)
"""


def cold_compile_seconds(case, threads):
    """From the file to the first result, in a new process, which fills the empty cache."""
    request = pickle.dumps((case.path, case.inputs, threads))
    done = subprocess.run([sys.executable, "-c", COLD_START], input=request, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode().strip().splitlines()[-3:] or [f"exit {done.returncode}"]
        raise ranvier.Error(" ".join(line.strip() for line in reason))
    return float(done.stdout)


def measure(case, settings):
    """One row for each thread count, all timed in the same turns."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RANVIER_CACHE"] = cache
        try:
            return _measure(case, settings)
        except ranvier.Error as error:
            return [
                {"model": case.name, "threads": n, "error": str(error)} for n in settings.threads
            ]
        finally:
            del os.environ["RANVIER_CACHE"]


def _measure(case, settings):
    cold = cold_compile_seconds(case, settings.threads[0])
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
            "correct": error.within(),
            "on_reference": sorted({p.name for p in compiled.placement if p.device == "reference"}),
            "runtimes": {"ranvier": {"error": str(error)}},
            "refused": {},
        }
        contestants[f"ranvier/{threads}"] = run
        for peer in (name for name in case.peers if name in settings.against):
            try:
                run, outputs = peers.start(peer, job._replace(threads=threads))
            except ranvier.Error as refusal:
                row["refused"][peer] = refusal.cause
            else:
                contestants[f"{peer}/{threads}"] = run
                error = worst(outputs, expected) if len(outputs) == len(expected) else "unlike"
                row["runtimes"][peer] = {"error": str(error)}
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

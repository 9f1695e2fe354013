"""Time Ranvier against its peers, check its outputs, and print the figures.

The exit status is 1 if a model failed or gave a wrong output.
"""

import argparse
import json
import os
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

from benchmarks import (
    batch,
    cases,
    gpu,
    headline,
    hexagon,
    nnapi,
    operators,
    overhead,
    pages,
    scaling,
    speed,
    start,
    tables,
    tosa,
    trees,
    zoo,
)
from benchmarks.language import suite as language
from ranvier.tools.measuring import machine

PACKAGES = (
    "ranvier",
    "llvmlite",
    "ai-edge-litert",
    "openvino",
    "onnxruntime",
    "onnxruntime-genai",
    "llama_cpp_python",
)


def speed_suite(title, find_cases, peers, settings):
    peers = [peer for peer in peers if peer in settings.against]
    found = find_cases(settings.filter)
    contests = [speed.EQUAL, speed.DEFAULTS]
    rows = (row for case in found for row in speed.measure(case, peers, contests, settings))
    return tables.speed(title, peers, settings.threads), rows


def zoo_suite(settings):
    return tables.speed("Large networks", zoo.PEERS, settings.threads), zoo.measure(settings)


def peak_suite(settings):
    return tables.PEAK, [machine.roofline()._asdict()]


SUITES = {
    "tflite": partial(speed_suite, "TFLite models", cases.tflite_cases, ["litert", "openvino"]),
    "onnx": partial(speed_suite, "ONNX models", cases.onnx_cases, ["onnxruntime"]),
    "zoo": zoo_suite,
    "operators": lambda settings: (operators.TABLE, operators.measure(settings)),
    "language": lambda settings: (language.TABLE, language.measure(settings)),
    "trees": lambda settings: (trees.TABLE, trees.measure(settings)),
    "scaling": lambda settings: (tables.SCALING, scaling.measure(settings)),
    "tosa": lambda settings: (tables.TOSA, tosa.measure(settings)),
    "tosa-text": lambda settings: (tables.figures("TOSA text"), tosa.measure_loading(settings)),
    "overhead": lambda settings: (tables.figures("Overheads"), overhead.measure(settings)),
    "nnapi": lambda settings: (nnapi.TABLE, nnapi.measure(settings)),
    "start": lambda settings: (start.TABLE, start.measure(settings)),
    "batch": lambda settings: (tables.figures("Batches of pictures"), batch.measure(settings)),
    "gpu": lambda settings: (gpu.TABLE, gpu.measure(settings)),
    "hexagon": lambda settings: (hexagon.TABLE, hexagon.measure(settings)),
    "peak": peak_suite,
}


def parse_settings():
    def names(text):
        return text.split(",")

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", help="a regular expression for the models' names")
    add(
        "--suite",
        type=names,
        default=["tflite", "peak"],
        help=f"all, or some of {','.join(SUITES)}",
    )
    add("--threads", type=lambda text: [int(n) for n in names(text)], default=[1], help="as 1,2")
    add("--against", type=names, default=list(tables.PEER_TITLES), help="peers, as litert,openvino")
    add("--seconds", type=float, default=1.0, help="how long to time each runtime on each model")
    add("--zoo", type=Path, metavar="FOLDER", help="the models of `zoo`, `language` and `start`")
    add("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    add("--read", type=Path, nargs="+", metavar="FILE", help="measure nothing: sum up these files")
    add("--write-docs", action="store_true", help="put the summary in the README and the manual")
    settings = parser.parse_args()
    if settings.suite == ["all"]:
        settings.suite = list(SUITES)
    for given, known in ((settings.suite, SUITES), (settings.against, tables.PEER_TITLES)):
        if unknown := set(given) - set(known):
            parser.error(f"{', '.join(unknown)} is not one of {', '.join(known)}")
    return settings


def describe_machine():
    installed = {found.name: found.version for found in metadata.distributions()}
    return {
        "processor": machine.processor(),
        "cores": os.cpu_count(),
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
    }


def show(table, rows):
    """Print the rows as they are measured, and return them."""
    shown = []
    for row in rows:
        if not shown:
            print(table.heading())
        print(table.line(table.cells(row)), flush=True)
        shown.append(row)
    return shown


def measure(settings):
    """Each suite's rows, by its name."""
    results = {name: show(*SUITES[name](settings)) for name in settings.suite}
    if settings.filter and not any("model" in row for rows in results.values() for row in rows):
        raise SystemExit(f"no model's name matches {settings.filter!r}")
    return results


def read(paths):
    """The machine and the results of earlier runs on it, joined."""
    results = {}
    for path in paths:
        report = json.loads(path.read_text("utf-8"))
        facts = report.pop("machine")
        for name, rows in report.items():
            results.setdefault(name, []).extend(rows)
    return facts, results


def main():
    settings = parse_settings()
    if settings.read:
        facts, results = read(settings.read)
    else:
        facts = describe_machine()
        print(f"{facts['processor']}, {facts['cores']} cores")
        results = measure(settings)
    if settings.json:
        settings.json.write_text(json.dumps({"machine": facts, **results}, indent=1) + "\n")
    if standings := headline.standings(results):
        summary = headline.summarize(standings)
        show(headline.table(summary), summary)
        if settings.write_docs:
            pages.write(facts, standings)
    every_row = (row for rows in results.values() for row in rows)
    return any("error" in row or not row.get("correct", True) for row in every_row)


if __name__ == "__main__":
    sys.exit(main())

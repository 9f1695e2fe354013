"""Time Ranvier against its peers, check its outputs, and print the figures.

The exit status is 1 if a model failed or gave a wrong output.
"""

import argparse
import json
import os
import re
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

from benchmarks import (
    batch,
    cases,
    chart,
    hexagon,
    nnapi,
    operators,
    overhead,
    scaling,
    speed,
    tables,
    tosa,
    trees,
    zoo,
)
from benchmarks.language import suite as language
from ranvier.tools.measuring import machine

DOCS = Path(__file__).resolve().parents[1] / "docs"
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
    rows = (row for case in found for row in speed.measure(case, peers, settings))
    return tables.speed(title, peers, settings.threads), rows


def peak_suite(settings):
    return tables.PEAK, [machine.roofline()._asdict()]


SUITES = {
    "tflite": partial(speed_suite, "TFLite models", cases.tflite_cases, ["litert", "openvino"]),
    "onnx": partial(speed_suite, "ONNX models", cases.onnx_cases, ["onnxruntime"]),
    "zoo": lambda settings: (zoo.TABLE, zoo.measure(settings)),
    "operators": lambda settings: (operators.TABLE, operators.measure(settings)),
    "language": lambda settings: (language.TABLE, language.measure(settings)),
    "trees": lambda settings: (trees.TABLE, trees.measure(settings)),
    "scaling": lambda settings: (tables.SCALING, scaling.measure(settings)),
    "tosa": lambda settings: (tables.TOSA, tosa.measure(settings)),
    "tosa-text": lambda settings: (tables.figures("TOSA text"), tosa.measure_loading(settings)),
    "overhead": lambda settings: (tables.figures("Overheads"), overhead.measure(settings)),
    "nnapi": lambda settings: (nnapi.TABLE, nnapi.measure(settings)),
    "batch": lambda settings: (tables.figures("Batches of pictures"), batch.measure(settings)),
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
    add("--zoo", type=Path, metavar="FOLDER", help="the models of the suites `zoo` and `language`")
    add("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    add("--write-docs", action="store_true", help="put tables and chart in docs/performance.md")
    settings = parser.parse_args()
    if settings.suite == ["all"]:
        settings.suite = list(SUITES)
    for given, known in ((settings.suite, SUITES), (settings.against, tables.PEER_TITLES)):
        if unknown := set(given) - set(known):
            parser.error(f"{', '.join(unknown)} is not one of {', '.join(known)}")
    return settings


def describe_machine():
    installed = {found.name: found.version for found in metadata.distributions()}
    facts = {
        "processor": machine.processor(),
        "cores": os.cpu_count(),
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
    }
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return facts, f"{facts['processor']}, {facts['cores']} cores, with {versions}."


def show(table, rows):
    """Print the rows as they are measured, and return them."""
    shown = []
    for row in rows:
        if not shown:
            print(table.heading())
        print(table.line(table.cells(row)), flush=True)
        shown.append(row)
    return shown


def write_docs(sentence, sections, speeds):
    """Replace what stands between the page's two markers, and leave its prose alone."""
    page = DOCS / "performance.md"
    options = re.sub(r" --json[ =]\S+", "", " ".join(["", *sys.argv[1:]])).strip()
    options = re.sub(r"--zoo[ =]\S+", "--zoo FOLDER", options)
    parts = [f"Measured with `python -m benchmarks {options}` on {sentence}"]
    if timed := [row for row in speeds if "runtimes" in row]:
        first = [row for row in timed if row["threads"] == timed[0]["threads"]]
        (DOCS / "performance.svg").write_text(chart.svg(first), "utf-8")
        parts.append("![Speed over each peer, by model](performance.svg)")
    parts += [table.markdown(rows) for table, rows in sections if rows]
    between = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.S)
    figures = "\n\n".join(parts) + "\n"
    page.write_text(between.sub(lambda _: figures, page.read_text("utf-8")), "utf-8")


def main():
    settings = parse_settings()
    facts, sentence = describe_machine()
    print(sentence)
    results, sections = {}, []
    for name in settings.suite:
        table, rows = SUITES[name](settings)
        results[name] = show(table, rows)
        if name == "operators":
            # There are too many cases for a page, which has only their medians and the worst.
            summary = show(operators.SUMMARY, operators.summarize(results[name]))
            sections.append((operators.SUMMARY, summary))
        else:
            sections.append((table, results[name]))
        if name == "zoo":
            sections.append((zoo.SUMMARY, show(zoo.SUMMARY, zoo.summarize(results[name]))))
    every_row = [row for rows in results.values() for row in rows]
    if settings.filter and not any("model" in row for row in every_row):
        raise SystemExit(f"no model's name matches {settings.filter!r}")
    speeds = results.get("tflite", []) + results.get("onnx", [])
    means = show(tables.MEANS, speed.geometric_means(speeds))
    if settings.json:
        report = {"machine": facts, "geometric_means": means, **results}
        settings.json.write_text(json.dumps(report, indent=1) + "\n")
    if settings.write_docs:
        write_docs(sentence, [(tables.MEANS, means), *sections], speeds)
    return any("error" in row or not row.get("correct", True) for row in every_row)


if __name__ == "__main__":
    sys.exit(main())

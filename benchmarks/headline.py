"""Ranvier's speed over the fastest peer's: the median and the worst case of each class."""

import statistics
from typing import NamedTuple

from benchmarks import speed
from benchmarks.tables import Column, Table, text
from ranvier.tools.units import several

# A model is small if the fastest peer needs less than this for it on the fewest threads.
SMALL_SECONDS = 1e-3
SMALL, MOBILE, LARGE = "Small", "Mobile", "Large"
PROMPTS, DECODING, LOOPS = "Language: prompts", "Language: decoding", "Language: `ranvier.ort`"
OPERATORS = {"onnx": "Operators of ONNX", "tflite": "Operators of TFLite"}
CLASSES = (SMALL, MOBILE, LARGE, PROMPTS, DECODING, LOOPS, *OPERATORS.values())


class Standing(NamedTuple):
    kind: str
    contest: str
    case: str
    threads: int
    ratio: float


def standings(results):
    """Where Ranvier stands in each case of the suites that have peers."""
    return [
        *_models(results.get("tflite", []) + results.get("onnx", [])),
        *_models(results.get("zoo", []), LARGE),
        *_language(results.get("language", [])),
        *_operators(results.get("operators", [])),
    ]


def summarize(standings):
    """A row for each class and contest, with its figures by thread count."""
    groups = {}
    for standing in sorted(standings, key=lambda standing: CLASSES.index(standing.kind)):
        groups.setdefault((standing.kind, standing.contest), []).append(standing)
    return [
        {
            "class": kind,
            "contest": contest,
            "cases": len({standing.case for standing in group}),
            "worst_case": min(group, key=lambda standing: standing.ratio).case,
            "threads": {
                threads: _spread([each.ratio for each in group if each.threads == threads])
                for threads in {standing.threads for standing in group}
            },
        }
        for (kind, contest), group in groups.items()
    ]


def table(rows):
    columns = [text("Models", 24, "class"), text("Precision", 24, "contest")]
    columns.append(text("Cases", 5, "cases"))
    for threads in sorted({count for row in rows for count in row["threads"]}):
        title = f"Median, {several(threads, 'thread')}"
        columns += [_figure(title, threads, "median"), _figure("Worst", threads, "worst")]
    columns.append(text("The worst case", 40, "worst_case"))
    return Table("Speed over the fastest peer", columns)


def _figure(title, threads, name):
    def cell(row):
        return f"{row['threads'][threads][name]:.2f}×" if threads in row["threads"] else "-"

    return Column(title, len(title) + 1, cell)


def _spread(ratios):
    return {"median": statistics.median(ratios), "worst": min(ratios)}


def _models(rows, kind=None):
    kinds = {}
    for row in rows:
        if peers := [of for name, of in row.get("runtimes", {}).items() if name != "ranvier"]:
            fastest = min(peers, key=lambda figures: figures["median"])
            by_time = SMALL if fastest["median"] < SMALL_SECONDS else MOBILE
            found = kinds.setdefault(row["model"], kind or by_time)
            yield Standing(found, row["contest"], row["model"], row["threads"], fastest["ratio"])


def _language(rows):
    for row in rows:
        figure = row.get("figure", "")
        if row.get("gain") and (row["unit"] == "tokens/s" or "first token" in figure):
            generating = PROMPTS if "prompt" in figure else DECODING
            kind = LOOPS if figure.startswith("ort: ") else generating
            case = f"{row['model']}, {figure.removeprefix('ort: ')}"
            yield Standing(kind, speed.DEFAULTS.title, case, row["threads"], row["gain"])


def _operators(rows):
    for row in (row for row in rows if "ratio" in row):
        format, _, case = row["model"].split(" ", 2)
        yield Standing(OPERATORS[format], speed.DEFAULTS.title, case, row["threads"], row["ratio"])

"""Results as rows of text, for the terminal and for Markdown."""

from collections.abc import Callable
from typing import NamedTuple

from ranvier.tools.units import count, seconds, size

PEER_TITLES = {
    "litert": "LiteRT",
    "openvino": "OpenVINO",
    "onnxruntime": "ONNX Runtime",
    "genai": "GenAI",
    "llama": "llama.cpp",
}


class Column(NamedTuple):
    title: str
    width: int
    cell: Callable[[dict], object]


class Table(NamedTuple):
    title: str
    columns: list[Column]

    def cells(self, row):
        if "error" in row:
            return [row["model"], "FAILED: " + " ".join(row["error"].split())]
        return [str(column.cell(row)) for column in self.columns]

    def line(self, cells):
        first, *rest = cells
        aligned = (cell.rjust(c.width) for cell, c in zip(rest, self.columns[1:], strict=False))
        return "  ".join([first.ljust(self.columns[0].width), *aligned])

    def heading(self):
        return f"\n{self.title}\n" + self.line([column.title for column in self.columns])

    def markdown(self, rows):
        titles = [column.title for column in self.columns]
        rule = ["---"] + ["---:"] * (len(titles) - 1)
        lines = [f"| {' | '.join(cells)} |" for cells in [titles, rule, *map(self.cells, rows)]]
        return "\n".join(lines)


def text(title, width, key):
    return Column(title, width, lambda row: row[key])


def duration(title, key):
    return Column(title, max(9, len(title)), lambda row: seconds(row[key]))


def ratio(title, key):
    return Column(title, max(7, len(title)), lambda row: f"{row[key]:.2f}×")


CHECK = Column("Outputs", 7, lambda row: "right" if row["correct"] else "WRONG")


def _runtime(name, title, width, show):
    def cell(row):
        return show(row["runtimes"][name]) if name in row["runtimes"] else "-"

    return Column(title, width, cell)


def _latency(figures):
    return f"{seconds(figures['median'])} ±{figures['spread'] / 2:.0%}"


def _verdict(row):
    verdict = row["runtimes"]["ranvier"]["error"] + ("" if row["correct"] else " WRONG")
    slow = ", ".join(row["on_reference"])
    return f"{verdict}; on reference: {slow}" if slow else verdict


OUR_ERROR = Column("Our error", 9, _verdict)


def runtime_columns(peers):
    columns = [_runtime("ranvier", "Ranvier", 13, _latency)]
    for peer in peers:
        columns += [
            _runtime(peer, PEER_TITLES[peer], 13, _latency),
            _runtime(peer, "Ratio", 6, lambda figures: f"{figures['ratio']:.2f}×"),
            _runtime(peer, "Its error", 9, lambda figures: figures["error"]),
        ]
    return columns


def speed(title, peers, threads):
    columns = [text("Model", 35, "model"), text("Precision", 24, "contest")]
    columns += [text("Threads", 7, "threads"), *runtime_columns(peers)]
    if len(threads) > 1:
        columns.append(ratio("Scaling", "over_fewest_threads"))
    columns += [duration("Compile", "cold_compile_seconds"), OUR_ERROR]
    return Table(title, columns)


SCALING = Table(
    "Larger inputs",
    [
        text("Model", 35, "model"),
        text("Change", 14, "change"),
        duration("Before", "before"),
        duration("After", "after"),
        ratio("Time", "ratio"),
        CHECK,
    ],
)
PEAK = Table(
    "The measured peak of one core",
    [
        Column("float32", 12, lambda row: f"{count(row['float_macs'])}MAC/s"),
        Column("8 bits", 12, lambda row: f"{count(row['int8_macs'])}MAC/s"),
        Column("Memory", 12, lambda row: f"{size(row['memory_bytes'])}/s"),
    ],
)
TOSA = Table(
    "TOSA models",
    [
        text("Model", 35, "model"),
        duration("Ranvier", "seconds"),
        ratio("Time over its TFLite namesake", "over_namesake"),
        duration("Arm's reference model", "reference_seconds"),
        Column("Ratio", 7, lambda row: f"{row['reference_seconds'] / row['seconds']:.0f}×"),
        CHECK,
    ],
)
_UNITS = {"seconds": seconds, "bytes": size, "a second": lambda n: f"{count(n)}/s"}


def figures(title):
    """For rows that each measure something else, some with no counterpart in LiteRT."""

    def cell(row, key):
        return _UNITS[row["unit"]](row[key]) if key in row else "-"

    def quotient(row):
        return f"{row['ranvier'] / row['litert']:.2f}×" if "litert" in row else "-"

    columns = [
        text("Measure", 60, "measure"),
        Column("Ranvier", 9, lambda row: cell(row, "ranvier")),
        Column("LiteRT", 9, lambda row: cell(row, "litert")),
        Column("Ranvier over LiteRT", 19, quotient),
    ]
    return Table(title, columns)

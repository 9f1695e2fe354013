"""Puts the headline figures in the README and in docs/performance.md."""

import re
from pathlib import Path

from benchmarks import chart, headline, speed

ROOT = Path(__file__).resolve().parents[1]
_FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.S)


def write(machine, standings):
    rows = headline.summarize(standings)
    full = headline.table(rows)
    brief = full._replace(columns=full.columns[:-1])
    where = f"Measured on {machine['processor']}, {machine['cores']} cores"
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    _fill(ROOT / "README.md", brief.markdown(rows), f"{where}.")
    _fill(
        ROOT / "docs" / "performance.md",
        full.markdown(rows),
        f"{where}, with {versions}.",
        "![Speed over the fastest peer, by model](performance.svg)",
    )
    (ROOT / "docs" / "performance.svg").write_text(chart.svg(_charted(standings)), "utf-8")


def _charted(standings):
    fewest = min(standing.threads for standing in standings)
    shown = [
        standing
        for standing in standings
        if standing.threads == fewest
        and (
            standing.contest == speed.EQUAL.title
            or standing.kind in (headline.PROMPTS, headline.DECODING)
        )
    ]
    return sorted(shown, key=lambda each: (headline.CLASSES.index(each.kind), each.ratio))


def _fill(page, *paragraphs):
    """Replace what stands between the page's two markers, and leave its prose alone."""
    figures = "\n\n".join(paragraphs) + "\n"
    page.write_text(_FIGURES.sub(lambda _: figures, page.read_text("utf-8")), "utf-8")

"""A bar chart of each model's speed over its peers', as SVG."""

import math
from xml.sax.saxutils import escape

from benchmarks.tables import PEER_TITLES
from ranvier.tools.units import several

COLOURS = {"litert": "#2563eb", "openvino": "#f59e0b", "onnxruntime": "#059669"}
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 860, 270, 60, 64, 9, 7


def svg(rows):
    """Bars start at 1× on a logarithmic axis, so a loss points left and weighs as a gain does."""
    ratios = {
        row["model"]: {p: row["runtimes"][p]["ratio"] for p in COLOURS if p in row["runtimes"]}
        for row in rows
    }
    powers = [math.log2(ratio) for bars in ratios.values() for ratio in bars.values()]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    height = TOP + sum(BAR * len(bars) + GAP for bars in ratios.values()) + GAP

    def x(ratio):
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (math.log2(ratio) - low) / (high - low), 1)

    title = f"Ranvier's speed over each peer's, {several(rows[0]['threads'], 'thread')}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" font-size="12" fill="#111827">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="16" y="24" font-size="15" font-weight="bold">{title}</text>',
    ]
    shown = [peer for peer in COLOURS if any(peer in bars for bars in ratios.values())]
    for position, peer in enumerate(shown):
        left = 480 + 110 * position
        parts.append(f'<rect x="{left}" y="14" width="10" height="10" fill="{COLOURS[peer]}"/>')
        parts.append(f'<text x="{left + 15}" y="23">{PEER_TITLES[peer]}</text>')
    for tick in (2**power for power in range(low, high + 1)):
        colour = "#111827" if tick == 1 else "#e5e7eb"
        parts.append(f'<path d="M{x(tick)} {TOP - 6}V{height - GAP}" stroke="{colour}"/>')
        parts.append(f'<text x="{x(tick)}" y="{TOP - 12}" text-anchor="middle">{tick:g}×</text>')
    y = TOP
    for model, bars in ratios.items():
        middle = y + BAR * len(bars) / 2 + 4
        parts.append(f'<text x="{LEFT - 10}" y="{middle}" text-anchor="end">{escape(model)}</text>')
        for peer, ratio in bars.items():
            start, end = sorted((x(1), x(ratio)))
            parts += [
                f'<path d="M{start} {y}H{end}v{BAR - 1}H{start}z" fill="{COLOURS[peer]}"/>',
                f'<text x="{end + 4}" y="{y + BAR - 1}" font-size="9">{ratio:.2f}</text>',
            ]
            y += BAR
        y += GAP
    return "\n".join([*parts, "</svg>\n"])

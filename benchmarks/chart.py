"""A bar chart of each model's speed over the fastest peer's, as SVG."""

import math
from xml.sax.saxutils import escape

from ranvier.tools.units import several

COLOURS = ("#2563eb", "#f59e0b", "#059669", "#9333ea", "#dc2626")
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 860, 300, 60, 84, 11, 4


def svg(standings):
    """Bars start at 1× on a logarithmic axis, so a loss points left and weighs as a gain does."""
    powers = [math.log2(standing.ratio) for standing in standings]
    low, high = math.floor(min([0, *powers])), math.ceil(max([1, *powers]))
    height = TOP + (BAR + GAP) * len(standings) + GAP
    colours = dict(zip(dict.fromkeys(each.kind for each in standings), COLOURS, strict=False))

    def x(ratio):
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (math.log2(ratio) - low) / (high - low), 1)

    threads = several(standings[0].threads, "thread")
    title = f"Ranvier's speed over the fastest peer's, at equal precision, on {threads}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" font-size="12" fill="#111827">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="16" y="24" font-size="15" font-weight="bold">{title}</text>',
    ]
    for position, (kind, colour) in enumerate(colours.items()):
        left = 16 + 150 * position
        parts.append(f'<rect x="{left}" y="38" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{left + 15}" y="47">{escape(kind)}</text>')
    for tick in (2**power for power in range(low, high + 1)):
        colour = "#111827" if tick == 1 else "#e5e7eb"
        parts.append(f'<path d="M{x(tick)} {TOP - 6}V{height - GAP}" stroke="{colour}"/>')
        parts.append(f'<text x="{x(tick)}" y="{TOP - 12}" text-anchor="middle">{tick:g}×</text>')
    for position, (kind, _, case, _, ratio) in enumerate(standings):
        y, (start, end) = TOP + (BAR + GAP) * position, sorted((x(1), x(ratio)))
        parts += [
            f'<text x="{LEFT - 10}" y="{y + BAR - 1}" text-anchor="end">{escape(case)}</text>',
            f'<path d="M{start} {y}H{end}v{BAR}H{start}z" fill="{colours[kind]}"/>',
            f'<text x="{end + 4}" y="{y + BAR - 2}" font-size="10">{ratio:.2f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])

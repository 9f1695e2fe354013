"""One offline HTML page that draws a model's graph."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from ranvier.tools import units
from ranvier.tools.operators import Operator, Tensor
from ranvier.tools.plain import to_json
from ranvier.tools.reports.explain import Explanation, Placed, Refused
from ranvier.tools.reports.profile import Profile, Row
from ranvier.tools.subject import Subject

# Each of a row's operators repeats its title, which names them all.
_LONGEST_TITLE = 200


class Box(NamedTuple):
    """An input or an operator. `after` has the keys of the boxes that feed it."""

    key: str
    title: str
    subtitle: str
    facts: list[tuple[str, str]]
    after: Sequence[str] = ()
    device: str = ""
    refusals: Sequence[Refused] = ()
    share: float = 0.0
    cost: str = ""


def page(
    subject: Subject,
    operators: Sequence[Operator],
    explanation: Explanation,
    profile: Profile | None = None,
) -> str:
    boxes = [
        Box(f"input {position}", f"input {position}", str(tensor), _facts([tensor]))
        for position, tensor in enumerate(map(Tensor.of, subject.ports))
    ]
    placed = {operator.position: operator for operator in explanation.operators}
    drawn = {o.position: _box(o, placed[o.position]) for o in operators if not o.constant}
    summary = explanation.summary
    if profile:
        _add_costs(drawn, profile)
        summary += f"; {profile.summary}"
    data = {
        "model": explanation.model,
        "summary": summary,
        "timed": profile is not None,
        "boxes": [*boxes, *drawn.values()],
    }
    assets = resources.files("ranvier.tools.reports") / "viewer"
    html, style, script = (
        (assets / name).read_text("utf-8") for name in ("page.html", "page.css", "page.js")
    )
    # With no "<" left in it, no name can end the element that holds the data.
    embedded = to_json(data).replace("<", "\\u003c")
    return html.format(style=style, script=script, data=embedded)


def _facts(tensors: Sequence[Tensor], label: str = "") -> list[tuple[str, str]]:
    types = (f"{tensor}\n{units.quantization(tensor.quantization)}".strip() for tensor in tensors)
    names = dict.fromkeys(filter(None, [label, *(tensor.name for tensor in tensors)]))
    return [("Gives", "\n".join(types)), ("Name", "\n".join(names))]


def _box(operator: Operator, placed: Placed) -> Box:
    facts = []
    if operator.multiply_accumulates != 0:
        work = units.scaled(operator.multiply_accumulates, units.count)
        facts.append(("Multiply-accumulates", work))
    if operator.weight_bytes:
        facts.append(("Constants", units.size(operator.weight_bytes)))
    return Box(
        key=str(operator.position),
        title=f"{operator.position} {operator.name}",
        subtitle=", ".join(map(str, operator.outputs)),
        facts=facts + _facts(operator.outputs, operator.label),
        after=[*(f"input {position}" for position in operator.inputs), *map(str, operator.after)],
        device=placed.device,
        refusals=placed.refusals,
    )


def _add_costs(boxes: dict[int, Box], profile: Profile) -> None:
    """Fused operators split their kernel's cost by their work, or else evenly."""
    work = {o.position: o.multiply_accumulates for o in profile.operators}
    costs: dict[int, float] = {}
    details: dict[int, list[str]] = {}
    for row in profile.rows:
        # An operator's products are in its first kernel. A later one only finishes its result.
        positions = [p for p in dict.fromkeys(row.positions + row.inside) if p in boxes]
        left = {position: work.pop(position, 0) for position in positions}
        weights = {position: n if isinstance(n, int) else 0 for position, n in left.items()}
        whole = sum(weights.values())
        detail = _detail(row)
        for position, weight in weights.items():
            part, box = weight / whole if whole else 1 / len(weights), boxes[position]
            costs[position] = costs.get(position, 0) + part * row.cost
            details.setdefault(position, []).append(detail)
            cost = units.cost(costs[position], row.unit)
            boxes[position] = box._replace(share=box.share + part * row.share, cost=cost)
    for position, lines in details.items():
        boxes[position].facts.insert(0, ("Cost", "\n".join(lines)))


def _detail(row: Row) -> str:
    text = f"{units.cost(row.cost, row.unit)} for {textwrap.shorten(row.title, _LONGEST_TITLE)}"
    if row.floor_seconds and row.cost:
        text += f"\n{row.floor_seconds / row.cost:.0%} of the roofline ({row.bound})"
    return text

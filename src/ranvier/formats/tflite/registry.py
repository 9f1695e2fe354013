"""Every operator that has a lowering, and the error for those that have none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

# Importing a family registers its operators.
from ranvier.formats.tflite import (  # noqa: F401
    activations,
    arithmetic,
    control,
    conversion,
    creation,
    detection,
    indexing,
    layers,
    lookup,
    mediapipe,
    movement,
    recurrent,
    reductions,
    schema,
    signal,
    stablehlo,
    warps,
)
from ranvier.formats.tflite.operator import RULES
from ranvier.formats.tflite.reader import ModelFile, OperatorInfo
from ranvier.graph.errors import UnsupportedError

# The element types that each operator takes, by name.
OPERATORS = {name: RULES[name].traits.types for name in sorted(RULES)}

_MOST_PLACES_SHOWN = 4


def check_supported(file: ModelFile, main: int, initializers: Sequence[int]) -> None:
    """If this entry point needs an unsupported operator, report all that the file has."""
    if all(_is_supported(operator) for operator in _reachable(file, [main, *initializers])):
        return
    places: dict[str, list[str]] = {}
    remedies: dict[str, None] = {}
    for index, subgraph in enumerate(file.subgraphs):
        for position, operator in enumerate(subgraph.operators):
            if not _is_supported(operator):
                inside = "" if index == main else f" of subgraph {index}"
                places.setdefault(operator.name, []).append(f"{position}{inside}")
                remedies[_remedy(operator)] = None
    listed = ", ".join(f"{name} ({_show_places(found)})" for name, found in places.items())
    raise UnsupportedError(
        f"the model has unsupported operators: {listed}",
        where=file.name,
        remedy="; ".join(remedies),
    )


def _is_supported(operator: OperatorInfo) -> bool:
    return operator.name in RULES and RULES[operator.name].traits.is_custom == operator.is_custom


def _reachable(file: ModelFile, roots: Sequence[int]) -> Iterator[OperatorInfo]:
    """The operators of these subgraphs, and of all that they call."""
    seen, pending = set(roots), list(roots)
    while pending:
        for operator in file.subgraph(pending.pop()).operators:
            yield operator
            called = set(callees(operator)) - seen
            pending += called
            seen |= called


def callees(operator: OperatorInfo) -> list[int]:
    """The subgraphs that the operator names, but for CALL_ONCE's, which runs apart."""
    layout = RULES[operator.name].traits.options if _is_supported(operator) else ""
    if (
        layout not in schema.OPTIONS
        or layout == "CallOnce"
        or "subgraph" not in schema.OPTIONS[layout][1]
    ):
        return []
    options = operator.read_options(layout)
    fields = (value for name, value in options.items() if "subgraph" in name)
    return [index for field in fields for index in (field if isinstance(field, tuple) else [field])]


def _show_places(places: list[str]) -> str:
    shown, more = ", ".join(places[:_MOST_PLACES_SHOWN]), len(places) - _MOST_PLACES_SHOWN
    noun = "operator" if len(places) == 1 else "operators"
    return f"{noun} {shown}" + (f" and {more} more" if more > 0 else "")


def _remedy(operator: OperatorInfo) -> str:
    if not operator.is_custom:
        return "export the model without these builtin operators (docs/operators.md lists the rest)"
    if operator.name.startswith("Flex"):
        return (
            "Flex operators need TensorFlow itself: export with "
            "converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS], "
            "without SELECT_TF_OPS"
        )
    if operator.name.startswith("edgetpu"):
        return (
            "this file was compiled for the Edge TPU: export it without that step, "
            "or use the .tflite file that was given to edgetpu_compiler"
        )
    return "export the model with builtin operators in place of custom ones (allow_custom_ops off)"

"""Turns a folder's graph into a model that takes new tokens, and gives the logits of the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ranvier.graph.errors import UnsupportedError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.source import Argument, Port, Source, conventions_of
from ranvier.graph.types import Array, i64
from ranvier.language.folder import Folder
from ranvier.model import Model, internals, load
from ranvier.model.caching import CachedDecoder
from ranvier.model.carrying import Carrying, carried_shape
from ranvier.model.derived import SomeOutputs

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph

# Inputs that only choose what the graph does.
_SWITCHES = {"use_cache_branch": 1, "num_logits_to_keep": 1, "logits_to_keep": 1}
_LAYER_ROLES = (
    ("past_key_names", "present_key_names"),
    ("past_value_names", "present_value_names"),
    ("past_names", "present_names"),
)


class Wiring(NamedTuple):
    model: Model
    has_cache: bool
    can_wind_back: bool
    takes_one_token: bool


def wire(folder: Folder) -> Wiring:
    source = internals.unopened_source(load(folder.graph))
    inputs = {port.name: port for port in source.inputs}
    outputs = [port.name for port in source.outputs]
    ids, mask, positions, logits = map(
        folder.tensor_name, ("input_ids", "attention_mask", "position_ids", "logits")
    )
    pairs = _cache_pairs(folder, list(inputs), outputs)
    switches = {name: _switch(inputs[name]) for name in _SWITCHES if name in inputs}
    unknown = [name for name in inputs if name not in {ids, mask, positions, *pairs, *switches}]
    if unknown or ids not in inputs or logits not in outputs:
        has = f"takes {unknown[0]!r}" if unknown else f"lacks {ids!r} or {logits!r}"
        raise UnsupportedError(
            f"the graph {has}, so it is not a decoder from tokens to logits",
            where=folder.graph,
            remedy="export it for text-generation-with-past, or run it with ranvier.load",
        )
    # That of a convolution, say, which keeps its size.
    carried = {past: now for past, now in pairs.items() if carried_shape(inputs[past])}
    cached = CachedDecoder(
        Carrying(source, carried) if carried else source,
        pairs={past: now for past, now in pairs.items() if past not in carried},
        mask=mask if mask in inputs else None,
        positions=positions if positions in inputs else None,
        constants=switches,
    )
    only_logits = SomeOutputs(cached, [[port.name for port in cached.outputs].index(logits)])
    # Where an exporter wrote one graph for the prompt and one for the steps, it traced the second
    # with a single token. That one may accept more, but has no causal mask for them.
    is_for_steps = "use_cache_branch" in inputs or (inputs[ids].shape or ())[1:] == (1,)
    model = Model(NextLogits(only_logits))
    return Wiring(model, bool(pairs), not carried, bool(pairs) and is_for_steps)


class NextLogits:
    """A `Source` whose one output, of (batch, tokens, vocabulary), keeps only its last token.

    It gains a second, constant output with the graph's `_turning_points`. So a plan from the cache
    has them too, and no warm start need parse the model.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.name, self.inputs, self.operators = source.name, source.inputs, source.operators
        self.outputs = source.outputs[0]._replace(shape=None), Port("turning points", i64, None)
        self.fingerprint = f"{source.fingerprint} next logits"
        self.conventions = conventions_of(source)
        self.is_on_disk = getattr(source, "is_on_disk", False)

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        from ranvier.graph.builder import Builder
        from ranvier.rewrites.last_row import last_row

        graph = self._source.lower(arguments)
        points = Builder().constant(_turning_points(graph), i64)
        graph = last_row(graph, 0, -2) if len(graph.outputs[0].shape) > 1 else graph
        return replace(graph, outputs=(graph.outputs[0], points, *graph.outputs[1:]))


def _turning_points(graph: Graph) -> list[int]:
    """The lengths past which the graph treats the whole text differently, as LongRoPE does.

    A folder does not state them, but the graph compares one number with each.
    """
    from ranvier.ops import Compare

    comparisons = (node for node in graph.nodes if isinstance(node.op, Compare))
    operands = (x for node in comparisons if node.output.type.size == 1 for x in node.inputs)
    numbers = (x.constant.item() for x in operands if x.constant is not None)
    return sorted({int(number) for number in numbers if 1 < number < MAX_EXTENT})


def _cache_pairs(folder: Folder, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """For each input that holds something of the past, the output that continues it."""
    stated = {
        folder.tensor_name(past).replace("%d", layer): folder.tensor_name(now).replace("%d", layer)
        for past, now in _LAYER_ROLES
        for layer in map(str, range(len(inputs)))
    }
    pairs: dict[str, str] = {}
    for name in inputs:
        usual = name.replace("past_key_values", "present"), name.replace("past", "present")
        for output in stated.get(name, ""), *usual:
            if output in outputs and output != name:
                pairs.setdefault(name, output)
    return pairs


def _switch(port: Port) -> Array:
    return np.full([1] * len(port.shape or ()), _SWITCHES[port.name], port.dtype)

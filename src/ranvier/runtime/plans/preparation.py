"""Turns a graph into a plan: partitions it, and prepares each step on its device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ranvier import ops
from ranvier.devices.protocol import Device, Options, Refusal, is_host, is_last_resort
from ranvier.graph.errors import DeviceError, Error
from ranvier.graph.ir import Graph
from ranvier.graph.origin import Origin
from ranvier.graph.source import Source
from ranvier.native import cache
from ranvier.rewrites import simplify
from ranvier.runtime.failures import blaming, is_device_fault, log_fallback
from ranvier.runtime.guard import guarded
from ranvier.runtime.partitioning.assignment import Part, Refusals, origins_of, partition
from ranvier.runtime.partitioning.extraction import Piece, extract
from ranvier.runtime.plans import lowering
from ranvier.runtime.plans.plan import Placement, Plan, Step, Tensor
from ranvier.runtime.plans.variants import Admission, Variant

_UPDATES = ops.UpdateSlice, ops.Scatter


def compile_variant(
    source: Source,
    variant: Variant,
    lowered: Graph,
    devices: Sequence[Device],
    options: Options,
    fallback: bool,
) -> tuple[Plan, bool]:
    with guarded(source.name):
        graph = simplify(lowered)
        admission = lowering.admission(variant, lowered, graph)
        return make_plan(graph, admission, source.operators, devices, options, fallback)


def make_plan(
    graph: Graph,
    admission: Admission,
    operators: Sequence[Origin],
    devices: Sequence[Device],
    options: Options,
    fallback: bool,
) -> tuple[Plan, bool]:
    """The plan, and whether it is settled: a device that failed may do better next time.

    With `fallback`, an accelerator that fails to prepare is planned around. A host that does is
    at fault, and nothing would be gained by hiding that behind a far slower one.
    """
    excluded: dict[str, Refusal] = {}
    while True:
        parts, refusals, is_settled = partition(graph, devices, excluded)
        values, pieces = extract(graph, [(is_host(part.device), part.nodes) for part in parts])
        steps: list[Step] = []
        try:
            for part, piece in zip(parts, pieces, strict=True):
                steps.append(_prepare(graph, part, piece, options))
            break
        except Error as error:
            failed = parts[len(steps)].device
            is_last = all(device is failed or device.name in excluded for device in devices)
            if is_last or not fallback or is_host(failed) or not is_device_fault(error, False):
                raise
            action = f"{failed.name} could not prepare its step, so it is planned around"
            log_fallback(action, error)
            excluded[failed.name] = Refusal("to prepare its step", error.cause, error.remedy)

    homes = {origin: step.device for step in steps for origin in step.origins}
    plan = Plan(
        admission,
        [Tensor(value.name, value.type) for value in values],
        input_count=len(graph.inputs),
        output_count=len(graph.outputs),
        state=graph.state,
        updates=_updates(graph),
        ranks=[(position, str(symbol)) for position, symbol in graph.ranks],
        steps=steps,
        placement=_placement(
            operators, homes, refusals, [d for d in devices if d.name not in excluded]
        ),
        outline=_outline(graph) if len(steps) > 1 else "",
    )
    return plan, is_settled and not excluded


def step_graphs(source: Source, plan: Plan) -> list[Graph]:
    """The graphs that the plan's steps were prepared from."""
    graph = lowering.simplified(source, plan.admission.variant)
    if len(plan.steps) > 1 and _outline(graph) != plan.outline:
        raise DeviceError("the model no longer lowers to the graph that was planned")
    _, pieces = extract(graph, [(step.is_host, step.nodes) for step in plan.steps])
    return [piece.graph for piece in pieces]


def _outline(graph: Graph) -> str:
    origins = [node.origin for node in graph.nodes]
    return cache.digest(ascii((str(graph), origins)).encode())


def _updates(graph: Graph) -> dict[int, int]:
    inputs, found = {value: slot for slot, value in enumerate(graph.inputs)}, {}
    for slot, output in enumerate(graph.outputs, len(graph.inputs)):
        value, is_updated = output, False
        while (node := value.producer) and isinstance(node.op, (*_UPDATES, ops.Reshape)):
            value, is_updated = node.inputs[0], is_updated or isinstance(node.op, _UPDATES)
        is_alike = value.type == output.type
        # A cache is first lengthened, unless it has room enough.
        if is_alike and (pad := value.produced_by(ops.Pad)):
            value = pad.inputs[0]
        if is_updated and is_alike and value in inputs:
            found[slot] = inputs.pop(value)
    return found


def _prepare(graph: Graph, part: Part, piece: Piece, options: Options) -> Step:
    origins, device = origins_of(graph, part.nodes), part.device
    if not getattr(device, "defers_weights", False):
        _read_constants(piece.graph)
    with blaming(device.name, is_host(device), origins):
        executable = device.prepare(piece.graph, options)
    positions: dict[int, list[int]] = {}
    for position, slot in enumerate(piece.inputs + piece.outputs):
        positions.setdefault(slot, []).append(position)
    return Step(
        device.name,
        is_host(device),
        executable,
        origins,
        part.seconds,
        piece.inputs,
        piece.outputs,
        positions,
        needs=piece.graph.free_symbols,
        binds=tuple(symbol for node in piece.graph.nodes for symbol in node.op.binds),
        nodes=part.nodes,
    )


def _read_constants(graph: Graph) -> None:
    """For a device that may keep the graph, which must then outlive the model's files."""
    for value in (*graph.outputs, *(value for node in graph.nodes for value in node.inputs)):
        value.data = value.constant
    for node in graph.nodes:
        for subgraph in node.op.subgraphs:
            _read_constants(subgraph)


def _placement(
    operators: Sequence[Origin],
    homes: Mapping[Origin, str],
    refusals: Mapping[Origin, Refusals],
    devices: Sequence[Device],
) -> list[Placement]:
    """An operator that was folded away goes with a neighbour, but never to the last resort."""
    resorts = {device.name for device in devices if is_last_resort(device)}
    host = next(filter(is_host, devices), devices[0]).name
    ran = {(origin.subgraph, origin.position): origin for origin in homes}
    neighbour = next((device for device in homes.values() if device not in resorts), host)
    found = []
    for operator in operators:
        origin = ran.get((operator.subgraph, operator.position))
        device = neighbour if origin is None else homes[origin]
        neighbour = neighbour if device in resorts else device
        reasons = {} if origin is None else dict(refusals.get(origin, {}))
        found.append(Placement(operator.position, operator.operator, device, reasons))
    if all(entry.device not in resorts for entry in found):
        # A function that was inlined is no operator of the main graph, but must not go unseen.
        found += (
            Placement(o.position, f"{o.operator} of {o.subgraph}", device, dict(refusals[o]))
            for o, device in homes.items()
            if device in resorts and o.subgraph and o in refusals
        )
    return found

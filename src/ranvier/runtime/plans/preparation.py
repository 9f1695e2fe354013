"""Turns a graph into a plan: partitions it, and prepares each step on its device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ranvier.devices.protocol import Device, Options, Refusal
from ranvier.devices.registry import HOSTS, REFERENCE
from ranvier.graph.errors import DeviceError, Error
from ranvier.graph.ir import Graph
from ranvier.graph.origin import Origin
from ranvier.native import cache
from ranvier.runtime.failures import attributed, is_device_fault, log_fallback
from ranvier.runtime.partitioning.assignment import Part, Refusals, origins_of, partition
from ranvier.runtime.partitioning.extraction import Piece, extract
from ranvier.runtime.plans.plan import Placement, Plan, Step, Tensor
from ranvier.runtime.plans.variants import Admission


def make_plan(
    graph: Graph,
    admission: Admission,
    operators: Sequence[Origin],
    devices: Sequence[Device],
    options: Options,
    excluded: dict[str, Refusal],
    fallback: bool,
) -> Plan:
    """With `fallback`, a device that fails to prepare is added to `excluded` and planned around."""
    while True:
        parts, refusals = partition(graph, devices, excluded)
        values, pieces = extract(graph, [(part.device.name, part.nodes) for part in parts])
        steps: list[Step] = []
        try:
            for part, piece in zip(parts, pieces, strict=True):
                steps.append(_prepare(graph, part, piece, options))
            break
        except Error as error:
            failed = parts[len(steps)].device.name
            is_last = all(device.name == failed or device.name in excluded for device in devices)
            if is_last or not fallback or not is_device_fault(error, failed):
                raise
            log_fallback(f"{failed} could not prepare its step, so it is planned around", error)
            excluded[failed] = Refusal("to prepare its step", error.cause, error.remedy)

    homes = {origin: step.device for step in steps for origin in step.origins}
    return Plan(
        admission,
        [Tensor(value.name, value.type) for value in values],
        input_count=len(graph.inputs),
        output_count=len(graph.outputs),
        state=[(state.name, state.initial) for state in graph.state],
        steps=steps,
        placement=_placement(operators, homes, refusals, _host(devices, excluded)),
        outline=_outline(graph) if len(steps) > 1 else "",
    )


def step_graphs(plan: Plan) -> list[Graph]:
    """The graphs that the plan's steps were prepared from."""
    graph = plan.graph
    if len(plan.steps) > 1 and _outline(graph) != plan.outline:
        raise DeviceError("the model no longer lowers to the graph that was planned")
    _, pieces = extract(graph, [(step.device, step.nodes) for step in plan.steps])
    return [piece.graph for piece in pieces]


def _outline(graph: Graph) -> str:
    origins = [node.origin for node in graph.nodes]
    return cache.digest(ascii((str(graph), origins)).encode())


def _prepare(graph: Graph, part: Part, piece: Piece, options: Options) -> Step:
    origins = origins_of(graph, part.nodes)
    try:
        executable = part.device.prepare(piece.graph, options)
    except Exception as error:
        failure = attributed(error, part.device.name, origins)
        raise failure from failure.__cause__
    return Step(
        part.device.name,
        executable,
        origins,
        part.seconds,
        piece.inputs,
        piece.outputs,
        needs=piece.graph.free_symbols,
        binds=tuple(symbol for node in piece.graph.nodes for symbol in node.op.binds),
        nodes=part.nodes,
    )


def _placement(
    operators: Sequence[Origin],
    homes: Mapping[Origin, str],
    refusals: Mapping[Origin, Refusals],
    host: str,
) -> list[Placement]:
    """An operator that was folded away goes with a neighbour, but never to the last resort."""
    ran = {(origin.subgraph, origin.position): origin for origin in homes}
    neighbour = next((device for device in homes.values() if device != REFERENCE), host)
    found = []
    for operator in operators:
        origin = ran.get((operator.subgraph, operator.position))
        device = neighbour if origin is None else homes[origin]
        neighbour = neighbour if device == REFERENCE else device
        reasons = {} if origin is None else dict(refusals.get(origin, {}))
        found.append(Placement(operator.position, operator.operator, device, reasons))
    if all(entry.device != REFERENCE for entry in found):
        # A function that was inlined is no operator of the main graph, but must not go unseen.
        found += (
            Placement(o.position, f"{o.operator} of {o.subgraph}", REFERENCE, dict(refusals[o]))
            for o, device in homes.items()
            if device == REFERENCE and o.subgraph and o in refusals
        )
    return found


def _host(devices: Sequence[Device], excluded: Mapping[str, Refusal]) -> str:
    names = [device.name for device in devices if device.name not in excluded]
    return next((name for name in names if name in HOSTS), names[0])

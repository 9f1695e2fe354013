"""Turns a graph into a plan: partitions it, and prepares each step on its device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ranvier.devices.protocol import Device, Options, Refusal
from ranvier.devices.registry import HOSTS
from ranvier.graph.errors import Error
from ranvier.graph.ir import Graph
from ranvier.graph.origin import Origin
from ranvier.runtime.failures import attributed, is_device_fault, log_fallback
from ranvier.runtime.partitioning.assignment import Part, origins_of, partition, placement
from ranvier.runtime.partitioning.extraction import Piece, cut, outline
from ranvier.runtime.plans.plan import Plan, Step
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
        tensors, pieces = cut(graph, [(part.device.name, part.nodes) for part in parts])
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
        tensors,
        input_count=len(graph.inputs),
        output_count=len(graph.outputs),
        state=[(state.name, state.initial) for state in graph.state],
        steps=steps,
        placement=placement(operators, homes, refusals, _host(devices, excluded)),
        outline=outline(graph) if len(steps) > 1 else "",
    )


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


def _host(devices: Sequence[Device], excluded: Mapping[str, Refusal]) -> str:
    names = [device.name for device in devices if device.name not in excluded]
    return next((name for name in names if name in HOSTS), names[0])

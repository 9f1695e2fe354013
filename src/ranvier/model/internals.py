"""What the project's own tools, faces and tests may ask of the public classes.

These are functions rather than methods because whatever those classes show stays supported. No
other module reads their private attributes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ranvier.devices.protocol import Sample
from ranvier.model import Model
from ranvier.runtime.compiled import CompiledModel
from ranvier.runtime.execution import Execution
from ranvier.runtime.plans.plan import Plan
from ranvier.runtime.ports import Shapes

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph
    from ranvier.graph.source import Source


def source(model: Model) -> Source:
    """The model in its own format."""
    return model._file.opened if model._file else model._source


def metadata(model: Model) -> dict[str, Any]:
    """What the file says about itself. After a warm load, this does not parse it."""
    return model._file.summary.metadata if model._file else getattr(model._source, "metadata", {})


def lower(model: Model, shapes: Shapes | None = None) -> Graph:
    """The graph, not yet simplified, for these input shapes."""
    from ranvier.runtime.plans.lowering import lower_ports

    return lower_ports(model._source, model._reshaped(shapes))


def plan(compiled: CompiledModel, arrays: Sequence[Any] | None = None) -> Plan:
    """The plan behind `placement`, or that for these inputs."""
    if arrays is None:
        return compiled._principal_plan()
    return compiled._repertoire.choose(compiled._inputs.arrays(arrays)).plan


def profiled(compiled: CompiledModel) -> CompiledModel:
    """A twin whose executions have `samples`."""
    return CompiledModel(compiled._source, compiled._settings._replace(profile=True))


def samples(execution: Execution) -> list[tuple[str, Sample]]:
    """Each kernel's cost so far, with its device."""
    return execution._engine.samples()


def with_loop_timeout(compiled: CompiledModel, seconds: float | None) -> CompiledModel:
    """A twin, sharing all code, whose `run` gives loops this long."""
    twin = object.__new__(CompiledModel)
    settings = compiled._settings._replace(loop_timeout=seconds)
    vars(twin).update(vars(compiled), _settings=settings, _runners=deque())
    return twin

"""What the project's own tools, faces and tests may ask of the public classes.

These are functions rather than methods because whatever those classes show stays supported. No
other module reads their private attributes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ranvier.devices.protocol import Sample
from ranvier.model import Model
from ranvier.model.derived import SomeOutputs
from ranvier.runtime.compiled import CompiledModel, Settings
from ranvier.runtime.execution import Execution
from ranvier.runtime.plans.plan import Plan
from ranvier.runtime.ports import Shapes

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph
    from ranvier.graph.source import Source


def source(model: Model) -> Source:
    """The model in its own format."""
    return model._file.opened if model._file else model._source


def unopened_source(model: Model) -> Source:
    """What to build another model on. After a warm load, it is parsed only if it is lowered."""
    return model._source


def metadata(model: Model) -> dict[str, Any]:
    """What the file says about itself. After a warm load, this does not parse it."""
    return model._file.summary.metadata if model._file else getattr(model._source, "metadata", {})


def stored_bytes(model: Model) -> int | None:
    """The size of the files that it has read, if it came from any."""
    file = model._file.file if model._file else None
    return sum(each.size for each in (file, *file.neighbours.values())) if file else None


def lower(model: Model, shapes: Shapes | None = None) -> Graph:
    """The graph, not yet simplified, for these input shapes."""
    from ranvier.runtime.plans.lowering import lower_ports

    return lower_ports(model._source, model._reshaped(shapes))


def plan(compiled: CompiledModel, arrays: Sequence[Any] | None = None) -> Plan:
    """The plan behind `placement`, or that for these inputs."""
    if arrays is None:
        return compiled._principal_plan()
    return compiled._plans.choose(compiled._inputs.arrays(arrays)).plan


def has_plan(compiled: CompiledModel) -> bool:
    """Whether one plan serves the declared inputs."""
    return compiled._plans.declared() is not None


def simplified(compiled: CompiledModel, arrays: Sequence[Any] | None = None) -> Graph:
    """The graph that `plan` was made from, lowered again."""
    from ranvier.runtime.plans import lowering

    return lowering.simplified(compiled._source, plan(compiled, arrays).admission.variant)


def step_graphs(compiled: CompiledModel, arrays: Sequence[Any] | None = None) -> list[Graph]:
    """The graphs that the steps of `plan` were prepared from."""
    from ranvier.runtime.plans import preparation

    return preparation.step_graphs(compiled._source, plan(compiled, arrays))


def compile_with(model: Model, shapes: Shapes | None = None, **settings: Any) -> CompiledModel:
    """`Model.compile`, with any of the `Settings`."""
    return model._compile(Settings(model._reshaped(shapes), **settings))


def with_outputs(model: Model, positions: Sequence[int]) -> Model:
    """The model with only these outputs."""
    return Model(SomeOutputs(model._source, positions))


def profiled(compiled: CompiledModel) -> CompiledModel:
    """A twin whose executions have `samples`."""
    return CompiledModel(compiled._source, compiled._settings._replace(profile=True))


def samples(execution: Execution) -> list[tuple[str, Sample]]:
    """Each kernel's cost so far, with its device."""
    return execution._workspaces.samples()

"""Takes one file through the public API, and raises unless all that goes wrong is its own fault."""

import hashlib
import math

import numpy as np

import ranvier
from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.errors import UndecidedError
from ranvier.model import internals
from tests.support.native import guarded

STAGES = ("tried", "loaded", "lowered", "distinct", "compiled", "ran", "compared")
# A valid model that would take more steps than this is compiled, but not run.
_MOST_WORK = 1 << 22
# One that would take the reference more than this is run, but not compared.
_MOST_PYTHON_STEPS = 20_000
_LOOP_SECONDS = 0.02
_UNKNOWN_EXTENT = 4


def attempt(data, seen, reach):
    """Call `reach` with each stage that is passed. `seen` holds graphs not to compile again."""
    try:
        _go_through(data, seen, reach)
    except ranvier.Error as error:
        # A device's stray exception leaves as a DeviceError, and any other as an InternalError.
        if not isinstance(error.__cause__, ranvier.Error | MemoryError | None):
            raise error.__cause__ from None
        if isinstance(error, ranvier.InternalError):
            raise


def _go_through(data, seen, reach):
    reach("tried")
    model = ranvier.load(data)
    reach("loaded")
    graph = _lowered(model)
    reach("lowered")
    identity = _identity(graph) if graph else data
    if identity in seen:
        return
    seen.add(identity)
    reach("distinct")
    # Without fallback, a failure of the compiler's cannot hide behind the reference device.
    compiled = model.compile(["cpu"], threads=1, fallback=False)
    reach("compiled")
    shapes = [_concrete(port.shape or ()) for port in compiled.inputs]
    if sum(map(math.prod, shapes)) > _MOST_WORK or (graph and _work(graph) > _MOST_WORK):
        return
    random = np.random.default_rng(0)
    inputs = [
        guarded(random.integers(0, 3, shape).astype(port.dtype))
        for port, shape in zip(compiled.inputs, shapes, strict=True)
    ]
    found = _run(compiled, inputs)
    reach("ran")
    if graph and _has_only_integers(graph) and _python_steps(graph) <= _MOST_PYTHON_STEPS:
        expected = _run(model.compile(["reference"]), inputs)
        for have, want in zip(found, expected, strict=True):
            np.testing.assert_array_equal(have, want, strict=True)
        reach("compared")


def _lowered(model):
    """The graph, or None if it depends on the shapes or values of the inputs."""
    try:
        return internals.lower(model)
    except UndecidedError:
        return None
    except ranvier.UnsupportedError as error:
        if error.remedy not in ("give its shape", "run the model"):
            raise
        return None


def _run(compiled, inputs):
    return next(compiled.execution(_LOOP_SECONDS).burst([tuple(inputs)]))


def _concrete(shape):
    return dims.evaluate(shape, dict.fromkeys(dims.symbols_of(shape), _UNKNOWN_EXTENT))


def _values(graph):
    yield from graph.inputs
    for node in graph.walk():
        yield from (*node.inputs, *node.outputs)
    yield from graph.outputs


def _work(graph):
    amounts = [
        *(dims.product(dims.maximum(n, 1) for n in value.shape) for value in _values(graph)),
        *(node.multiply_accumulates for node in graph.walk()),
        *(math.prod(node.op.size) for node in graph.walk() if isinstance(node.op, ops.Pool2d)),
    ]
    return max(_concrete(tuple(amounts)), default=0)


def _has_only_integers(graph):
    return all(value.dtype.kind in "biu" for value in _values(graph))


def _python_steps(graph):
    """The nodes that the reference evaluates in scans, which NumPy cannot take at once."""
    scans = [node.op for node in graph.walk() if isinstance(node.op, ops.Scan)]
    return sum(_concrete(tuple(scan.steps * len(scan.body.nodes) for scan in scans)))


def _identity(graph):
    """Equal for graphs that differ only in their names and their weights."""
    operators = [type(node.op) if node.op.subgraphs else node.op for node in graph.walk()]
    small = [v.constant.tobytes() for v in _values(graph) if v.is_constant and v.type.size <= 8]
    types = [value.type for value in _values(graph)]
    return hashlib.sha256(repr((operators, small, types)).encode()).digest()

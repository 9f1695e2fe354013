"""Branches, loops, calls and state, over several runs, against LiteRT."""

import numpy as np
import pytest

import ranvier
from ranvier.formats.tflite import open_source, translate
from ranvier.graph.source import Argument
from ranvier.graph.types import f32, i32
from tests.support.tflite_models import Model, Spec, check, run_ranvier
from tests.tflite.cases import PLAIN_KERNELS, c64

FLAG, COUNT, VECTOR = Spec((), bool), Spec((), i32), Spec((3,))
HANDLE = Spec(type="RESOURCE")
VALUES = np.array([1.5, -2, 3], f32)


def applying(model, name, spec=VECTOR):
    graph = model.subgraph()
    return graph.outputs(graph.op(name, [graph.input(spec)], spec))


def counting_loop(model, carried, step):
    """`step(body, tensors)`, as many times as the model's last input says."""
    specs = [COUNT, COUNT, *carried.values()]
    test, body = model.subgraph(), model.subgraph()
    done, limit, *_ = map(test.input, specs)
    test.outputs(test.op("LESS", [done, limit], FLAG))
    done, limit, *tensors = map(body.input, specs)
    body.outputs(body.op("ADD", [done, body.constant(1)], COUNT), limit, *step(body, tensors))
    operands = [model.constant(0), model.input(COUNT), *carried]
    indices = {"condSubgraphIndex": test.index, "bodySubgraphIndex": body.index}
    return model.op("WHILE", operands, specs, **indices)[2:]


def handle(graph):
    return graph.op("VAR_HANDLE", [], HANDLE, container="c", sharedName="total")


def accumulate(graph, variable, addend):
    total = graph.op("ADD", [graph.op("READ_VARIABLE", [variable], VECTOR), addend], VECTOR)
    graph.op("ASSIGN_VARIABLE", [variable, total], [])
    return total


def initialized(model, *graphs):
    start = model.subgraph()
    start.op("ASSIGN_VARIABLE", [handle(start), start.constant([10.0, 20.0, 30.0])], [])
    for graph in (model, *graphs):
        graph.op("CALL_ONCE", [], [], initSubgraphIndex=start.index)
    return model


def test_branches_may_give_different_shapes():
    model = Model()
    negated, doubled = applying(model, "NEG"), model.subgraph()
    doubled.outputs(doubled.op("TILE", [doubled.input(VECTOR), doubled.constant([2])]))
    indices = {"thenSubgraphIndex": negated.index, "elseSubgraphIndex": doubled.index}
    model.outputs(model.op("IF", [model.input(FLAG), model.input(VECTOR)], **indices))
    check(model.to_bytes(), [np.array(True), VALUES], [np.array(False), VALUES])


def test_case_takes_its_last_branch_for_an_index_out_of_range():
    model = Model()
    branches = [applying(model, name).index for name in ("NEG", "SQUARE", "RELU")]
    operands = [model.input(COUNT), model.input(VECTOR)]
    model.outputs(model.op("STABLEHLO_CASE", operands, VECTOR, branchSubgraphIndices=branches))
    runs = ([np.array(index, i32), VALUES] for index in (0, 1, 2, 3, -1))
    check(model.to_bytes(), *runs, resolver=PLAIN_KERNELS)


def test_a_loop_may_grow_what_it_carries():
    def append_double(body, tensors):
        doubled = body.op("ADD", tensors * 2)
        return [body.op("CONCATENATION", [tensors[0], doubled])]

    model = Model()
    model.outputs(*counting_loop(model, {model.input(VECTOR): VECTOR}, append_double))
    check(model.to_bytes(), *([VALUES, np.array(count, i32)] for count in (2, 0, 3)))


def test_a_loop_carries_complex_numbers():
    model, spec = Model(), Spec((3,), c64)
    carried = {model.input(spec): spec}
    model.outputs(*counting_loop(model, carried, lambda body, z: [body.op("MUL", z * 2, spec)]))
    check(model.to_bytes(), [(VALUES + 0.5j).astype(c64), np.array(2, i32)])


def test_a_composite_runs_as_its_decomposition():
    model = Model()
    options = {"name": "odml.square", "compositeAttributes": [0, 0, 1]}
    options["decompositionSubgraphIndex"] = applying(model, "SQUARE").index
    model.outputs(model.op("STABLEHLO_COMPOSITE", [model.input(VECTOR)], VECTOR, **options))
    check(model.to_bytes(), [VALUES])
    placement = ranvier.load(model.to_bytes()).compile(devices=["reference"]).placement
    assert [(p.name, p.device) for p in placement] == [("STABLEHLO_COMPOSITE", "reference")]


def test_a_variable_lasts_from_run_to_run():
    model = initialized(Model())
    model.outputs(accumulate(model, handle(model), model.input(VECTOR)))
    *_, (last,) = check(model.to_bytes(), [VALUES], [VALUES], [-VALUES * 3])
    np.testing.assert_array_equal(last, [8.5, 22, 27])


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_loop_changes_a_variable(is_passed):
    def step(body, tensors):
        accumulate(body, tensors[1] if is_passed else handle(body), tensors[0])
        return tensors

    model = initialized(Model())
    variable = handle(model)
    carried = {model.input(VECTOR): VECTOR} | ({variable: HANDLE} if is_passed else {})
    counting_loop(model, carried, step)
    model.outputs(model.op("READ_VARIABLE", [variable], VECTOR))
    check(model.to_bytes(), *([VALUES, np.array(count, i32)] for count in (2, 0, 1)))


def test_only_the_branch_that_is_taken_changes_a_variable():
    model = initialized(Model())
    adding, other = model.subgraph(), applying(model, "NEG")
    adding.outputs(accumulate(adding, handle(adding), adding.input(VECTOR)))
    indices = {"thenSubgraphIndex": adding.index, "elseSubgraphIndex": other.index}
    model.outputs(model.op("IF", [model.input(FLAG), model.input(VECTOR)], VECTOR, **indices))
    check(model.to_bytes(), *([np.array(flag), VALUES] for flag in (True, False, True)))


def test_signatures_give_a_shared_variable_one_name():
    model = Model()
    reader = model.subgraph()
    initialized(model, reader)
    addend = model.input(VECTOR)
    total = accumulate(model, handle(model), addend)
    current = reader.op("READ_VARIABLE", [handle(reader)], VECTOR)
    model.signature("add", model.outputs(total), {"addend": addend}, {"total": total})
    model.signature("read", reader.outputs(current), {}, {"current": current})
    source = open_source(model.to_bytes(), "model")

    adding, reading = source.for_signature("add"), source.for_signature("read")
    assert [port.name for port in adding.inputs + adding.outputs] == ["addend", "total"]
    (first,), (second,) = adding.lower([Argument((3,))]).state, reading.lower([]).state
    assert first.name == second.name
    np.testing.assert_array_equal(second.initial, [10, 20, 30])
    with pytest.raises(ranvier.InputError, match="'add', 'read'"):
        source.for_signature("write")


def test_a_large_variable_takes_no_memory_until_it_is_run():
    model, large = Model(), Spec((1 << 29,))
    summing = model.subgraph()
    contents = summing.op("READ_VARIABLE", [handle(summing)], large)
    summing.outputs(summing.op("SUM", [summing.op("NEG", [contents]), summing.constant([0])]))
    indices = {"thenSubgraphIndex": summing.index, "elseSubgraphIndex": summing.index}
    model.outputs(model.op("IF", [model.input(FLAG)], **indices))
    (state,) = open_source(model.to_bytes(), "model").lower([Argument(())]).state
    assert (state.initial.shape, state.initial.strides) == (large.shape, (0,))


def test_an_axis_cannot_come_from_a_variable():
    model = Model()
    axis = model.op("READ_VARIABLE", [handle(model)], COUNT)
    model.outputs(model.op("SUM", [model.input(VECTOR), axis]))
    with pytest.raises(ranvier.UnsupportedError, match="comes from a variable"):
        ranvier.load(model.to_bytes()).compile().run(VALUES)


def test_an_initializer_cannot_loop_for_ever(monkeypatch):
    model = Model()
    start, test, body = (model.subgraph() for _ in range(3))
    test.input(VECTOR)
    test.outputs(test.constant(True))
    body.outputs(body.op("NEG", [body.input(VECTOR)], VECTOR))
    indices = {"condSubgraphIndex": test.index, "bodySubgraphIndex": body.index}
    never = start.op("WHILE", [start.constant(VALUES)], VECTOR, **indices)
    start.op("ASSIGN_VARIABLE", [handle(start), never], [])
    model.op("CALL_ONCE", [], [], initSubgraphIndex=start.index)
    monkeypatch.setattr(translate, "_INITIALIZER_LOOP_SECONDS", 0.01)
    with pytest.raises(ranvier.DeadlineError, match="a loop ran for more than"):
        open_source(model.to_bytes(), "model").lower([])


def test_random_numbers_go_on_from_run_to_run():
    model = Model()
    model.outputs(model.op("RANDOM_UNIFORM", [model.constant([5])], seed=3, seed2=4))
    first, second = check(model.to_bytes(), [], [])
    assert not np.array_equal(first, second)


def test_unseeded_operators_draw_different_numbers():
    model = Model()
    model.outputs(*(model.op("RANDOM_UNIFORM", [model.constant([5])]) for _ in range(2)))
    ((first, second),) = run_ranvier(ranvier.load(model.to_bytes()), [[]], "reference")
    assert not np.array_equal(first, second)
    ((afresh, _),) = run_ranvier(ranvier.load(model.to_bytes()), [[]], "reference")
    assert not np.array_equal(first, afresh)

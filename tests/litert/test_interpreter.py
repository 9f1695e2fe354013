"""One suite for both classes. Expected values come from LiteRT's reference kernels."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ranvier
from ranvier import litert as ours
from ranvier.runtime.plans import preparation
from ranvier.testing.moves import random_array
from tests.support import needs
from tests.support.tflite_models import Model, Spec, assert_same, litert

MODELS = needs.shared("models", "tflite")
# An autoencoder of ten dense int8 layers, with any batch.
DENSE, INPUT, BOTTLENECK, OUTPUT = "mlperf_ad_int8", 0, 25, 30


@pytest.fixture(params=[litert, ours], ids=["litert", "ranvier"])
def api(request):
    return request.param


def create(api, model, **keywords):
    source = {"model_content": model} if isinstance(model, bytes) else {"model_path": path(model)}
    resolver = api.OpResolverType.BUILTIN_REF
    return api.Interpreter(**source, experimental_op_resolver_type=resolver, **keywords)


def path(name):
    return MODELS / f"{name}.tflite"


def allocated(api, model, **keywords):
    interpreter = create(api, model, **keywords)
    interpreter.allocate_tensors()
    return interpreter


def features(batch, seed=0):
    return random_array(np.random.default_rng(seed), (batch, 640), np.dtype(np.int8))


def run(interpreter, x, output=None):
    index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(index, x)
    interpreter.invoke()
    return interpreter.get_tensor(output or interpreter.get_output_details()[0]["index"])


def expected(x, index=OUTPUT):
    return run(create(litert, DENSE, experimental_preserve_all_tensors=True), x, index)


def random_input(details, seed):
    return random_array(np.random.default_rng(seed), details["shape"], np.dtype(details["dtype"]))


def assert_identical(found, wanted):
    """Down to the order of keys and the types of numbers."""
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        found, wanted = list(found.values()), list(wanted.values())
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_identical(*pair)
    elif isinstance(wanted, np.ndarray):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert found.tobytes() == wanted.tobytes()
    else:
        assert found == wanted


@pytest.mark.parametrize("name", sorted(file.stem for file in MODELS.glob("*.tflite")))
def test_details_are_litert_s(name):
    found, wanted = (api.Interpreter(str(path(name))) for api in (ours, litert))
    for method in ("get_input_details", "get_output_details", "get_signature_list"):
        assert_identical(getattr(found, method)(), getattr(wanted, method)())
    assert found.num_subgraphs() == wanted.num_subgraphs()
    for subgraph in range(wanted.num_subgraphs()):
        assert_identical(found.get_tensor_details(subgraph), wanted.get_tensor_details(subgraph))


@pytest.mark.parametrize("name", [DENSE, "mnist_lstm_f32", "ssd_mobilenet_v1_uint8"])
def test_operators_details_are_litert_s(name):
    found, expected = (create(api, name)._get_ops_details() for api in (ours, litert))
    assert repr(found) == repr(expected)


def test_details_follow_a_resize(api):
    interpreter = allocated(api, DENSE)
    interpreter.resize_tensor_input(INPUT, [3, 640], strict=True)
    assert interpreter.get_input_details()[0]["shape"].tolist() == [3, 640]
    interpreter.allocate_tensors()
    (output,) = interpreter.get_output_details()
    assert (output["shape"].tolist(), output["shape_signature"].tolist()) == ([3, 640], [-1, 640])
    assert interpreter.get_tensor_details()[BOTTLENECK]["shape"].tolist() == [3, 8]


def test_bare_indices_and_copies(api):
    interpreter, x = allocated(api, DENSE), features(1)
    given = np.asfortranarray(np.repeat(x, 2, axis=1))[:, ::2]
    interpreter.set_tensor(np.int32(INPUT), given)
    given[...] = 0
    interpreter.allocate_tensors()
    interpreter.invoke()
    first = interpreter.get_tensor(OUTPUT)
    run(interpreter, features(1, seed=1))
    assert_same(first, expected(x))


def test_a_constant_can_be_read_before_allocating(api):
    assert_identical(create(api, DENSE).get_tensor(11), allocated(litert, DENSE).get_tensor(11))


def test_a_different_batch_for_every_call(api):
    interpreter = create(api, DENSE)
    for batch in (3, 1, 7, 2, 3):
        assert_same(run(interpreter, x := features(batch, batch)), expected(x))


def test_outputs_may_be_resized_along_with_inputs(api):
    interpreter = allocated(api, DENSE)
    interpreter.resize_tensor_input(OUTPUT, [3, 640])
    assert_same(run(interpreter, features(3)), expected(features(3)))


def test_a_view_follows_its_tensor_through_a_resize(api):
    interpreter = allocated(api, DENSE)
    view = interpreter.tensor(OUTPUT)
    for batch in (1, 3, 1):
        result = run(interpreter, features(batch))
        assert_same(view().copy(), result)


def test_an_input_may_change_its_rank(api):
    interpreter, x = allocated(api, DENSE), features(2)
    assert_same(run(interpreter, x.reshape(2, 1, 640)), expected(x))


def test_views_read_and_write_in_place(api):
    interpreter, x = allocated(api, DENSE), features(1)
    source, result = interpreter.tensor(INPUT), interpreter.tensor(OUTPUT)
    for _ in range(2):
        source()[0] = x[0]
        interpreter.invoke()
        assert_same(result(), expected(x))
        x = ~x


def test_a_held_view_blocks_the_interpreter_until_it_is_dropped(api):
    interpreter = allocated(api, DENSE)
    row = interpreter.tensor(INPUT)()[0].view(np.uint8)[::2]
    for call in (interpreter.invoke, interpreter.allocate_tensors):
        interpreter.tensor(INPUT)().fill(0)
        with pytest.raises(RuntimeError, match="reference to internal data"):
            call()
    del row
    interpreter.invoke()


def test_all_tensors_are_preserved(api):
    interpreter, x = create(api, DENSE, experimental_preserve_all_tensors=True), features(2)
    run(interpreter, x)
    for index in range(21, 31):
        assert_same(interpreter.get_tensor(index), expected(x, index))


def test_the_tensor_before_the_last_layer_can_be_read_unannounced(api):
    interpreter = create(api, DENSE)
    for batch in (1, 4):
        assert_same(run(interpreter, x := features(batch), OUTPUT - 1), expected(x, OUTPUT - 1))
        assert_same(interpreter.get_tensor(OUTPUT), expected(x))


def accumulator():
    """A recurrent cell with a variable tensor, and a layer after it."""
    model = Model()
    x, state = model.input(Spec((1, 2))), model.tensor(Spec((1, 2), is_variable=True))
    identity, bias = model.constant(np.eye(2, dtype=np.float32)), model.constant([0.0, 0.0])
    total = model.op("RNN", [x, identity, identity, bias, state], Spec((1, 2)), table="RNN")
    model.outputs(model.op("NEG", [total], Spec((1, 2))))
    return model.to_bytes(), state, total


def test_variables_last_until_they_are_reset(api):
    data, state, total = accumulator()
    interpreter, x = allocated(api, data), np.float32([[1, 2]])
    assert [run(interpreter, x)[0, 1] for _ in range(3)] == [-2, -4, -6]
    assert interpreter.get_tensor(total).tolist() == [[3, 6]]
    assert interpreter.get_tensor(state).tolist() == [[3, 6]]
    interpreter.set_tensor(state, 10 * x)
    assert run(interpreter, x).tolist() == [[-11, -22]]
    interpreter.reset_all_variables()
    assert run(interpreter, x).tolist() == [[-1, -2]]


def test_resource_variables_outlast_a_reset(api):
    pair = [allocated(kind, "microwakeword_okay_nabu_int8") for kind in (api, litert)]
    (details,) = pair[1].get_input_details()
    for seed in range(6):
        assert_same(*(run(interpreter, random_input(details, seed)) for interpreter in pair))
        for interpreter in pair:
            interpreter.reset_all_variables()


def two_signatures():
    model = Model()
    a, b = model.input(Spec((-1,))), model.input(Spec((-1,)))
    difference = model.op("SUB", [a, b], Spec((-1,)))
    model.signature("subtract", model.outputs(difference), {"b": b, "a": a}, {"out": difference})
    other = model.subgraph()
    x = other.input(Spec((-1,)))
    found = other.op("WHERE", [x], Spec((-1, 1), np.int64))
    total = other.op("SUM", [x, other.constant([0])], Spec(()))
    model.signature("survey", other.outputs(found, total), {"x": x}, {"sum": total, "at": found})
    return model.to_bytes()


def test_signature_runners_resize_by_themselves(api):
    interpreter = create(api, two_signatures())
    subtract, survey = map(interpreter.get_signature_runner, ("subtract", "survey"))
    for x in (np.float32([0, 2, 3]), np.float32([4])):
        assert_identical(subtract(b=x, a=3 * x), {"out": 2 * x})
        assert_identical(survey(x=x), {"at": np.argwhere(x), "sum": x.sum()})
        assert survey.get_output_details()["at"]["shape"].tolist() == [np.count_nonzero(x), 1]
    assert list(subtract.get_input_details()) == ["a", "b"]
    for mistake in (
        lambda: subtract(a=x),
        lambda: subtract(a=x, c=x),
        lambda: subtract(a=x, b=x.astype(float)),
        lambda: interpreter.get_signature_runner(),
        lambda: interpreter.get_signature_runner("add"),
    ):
        with pytest.raises(ValueError):
            mistake()


def test_an_input_that_decides_a_shape(api):
    model = Model()
    x, axis = model.input(Spec((2, 3))), model.input(Spec((1,), np.int32))
    interpreter = allocated(api, model.outputs(model.op("SUM", [x, axis], Spec((1,)))).to_bytes())
    interpreter.set_tensor(x, np.ones((2, 3), np.float32))
    for number, sums in ((1, [3, 3]), (0, [2, 2, 2])):
        interpreter.set_tensor(axis, np.int32([number]))
        interpreter.invoke()
        assert interpreter.get_tensor(2).tolist() == sums


# LiteRT's half-made delegate fails once more when it is collected.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_missing_delegate_can_be_done_without(api):
    with pytest.raises(OSError, match="libmissing_delegate"):
        api.load_delegate("libmissing_delegate.so.1", {"device": "usb"})
    assert_same(run(create(api, DENSE, experimental_delegates=[]), x := features(1)), expected(x))


def test_an_interpreter_for_each_thread(api):
    def work(batch):
        interpreter = create(api, DENSE)
        return [run(interpreter, features(batch, seed)) for seed in range(5)][-1]

    with ThreadPoolExecutor(4) as pool:
        for batch, result in enumerate(pool.map(work, range(1, 5)), 1):
            assert_same(result, expected(features(batch, 4)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_interpreter_survives_a_fork(api):
    interpreter, x = create(api, DENSE, num_threads=2 if api is ours else 1), features(64)
    wanted = run(interpreter, x)
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = int(not np.array_equal(run(interpreter, x[:33]), wanted[:33]))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"model_path": "no such file.tflite"},
        {"model_content": b"not a model at all"},
        {"model_content": path(DENSE).read_bytes()[:5000]},
        {"model_path": path(DENSE), "model_content": b"both"},
        {"model_path": path(DENSE), "num_threads": 0},
        {"model_path": path(DENSE), "num_threads": 1.5},
        {"model_path": path(DENSE), "experimental_op_resolver_type": 7},
    ],
)
def test_a_bad_constructor_argument_is_a_value_error(api, keywords):
    with pytest.raises(ValueError):
        api.Interpreter(**keywords)


MISTAKES = {
    "wrong type": (ValueError, lambda i: i.set_tensor(INPUT, features(1).astype(np.float32))),
    "wrong rank": (ValueError, lambda i: i.set_tensor(INPUT, features(1)[0])),
    "wrong extent": (ValueError, lambda i: i.set_tensor(INPUT, features(2))),
    "list": (ValueError, lambda i: i.set_tensor(INPUT, features(1).tolist())),
    "nothing": (ValueError, lambda i: i.set_tensor(INPUT, None)),
    "no such tensor": (ValueError, lambda i: i.get_tensor(99)),
    "negative index": (ValueError, lambda i: i.set_tensor(-1, features(1))),
    "name for an index": (TypeError, lambda i: i.get_tensor("input")),
    "no such subgraph": (ValueError, lambda i: i.get_tensor(INPUT, 3)),
    "details of no subgraph": (ValueError, lambda i: i.get_tensor_details(3)),
    "view of no tensor": (ValueError, lambda i: i.tensor(99)()),
    "resize of no tensor": (RuntimeError, lambda i: i.resize_tensor_input(99, [1])),
    "strict resize": (RuntimeError, lambda i: i.resize_tensor_input(INPUT, [1, 5], strict=True)),
    "nested shape": (ValueError, lambda i: i.resize_tensor_input(INPUT, [[1, 640]])),
    "no signature": (ValueError, lambda i: i.get_signature_runner()),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_litert_s_type_and_does_no_harm(api, name):
    kind, mistake = MISTAKES[name]
    interpreter = allocated(api, DENSE)
    with pytest.raises(kind) as caught:
        mistake(interpreter)
    assert api is litert or isinstance(caught.value, ranvier.Error)
    assert_same(run(interpreter, x := features(2)), expected(x))


def test_tensors_must_be_allocated_first(api):
    fresh, resized = create(api, DENSE), allocated(api, DENSE)
    resized.resize_tensor_input(INPUT, [2, 640])
    for interpreter, batch in ((fresh, 1), (resized, 2)):
        with pytest.raises(RuntimeError):
            interpreter.invoke()
        with pytest.raises(ValueError, match="allocate_tensors"):
            interpreter.set_tensor(INPUT, features(batch))


def test_an_impossible_shape_fails_when_allocating(api):
    model = Model()
    total = model.op("ADD", [model.input(Spec((1, 2))), model.constant([1.0, 2.0])], Spec((1, 2)))
    interpreter = allocated(api, model.outputs(total).to_bytes())
    interpreter.resize_tensor_input(0, [1, 3])
    with pytest.raises(RuntimeError, match="broadcast"):
        interpreter.allocate_tensors()
    assert run(interpreter, np.ones((2, 2), np.float32)).tolist() == [[2, 3]] * 2


def test_an_unknown_operator_fails_when_allocating(api):
    model = Model()
    model.outputs(model.op("Homemade", [model.input(Spec((1,)))], Spec((1,)), custom=b""))
    interpreter = create(api, model.to_bytes())
    with pytest.raises(RuntimeError, match="Homemade"):
        interpreter.allocate_tensors()


def test_bad_data_fails_when_invoking(api):
    model = Model()
    index = model.input(Spec((1,), np.int32))
    model.outputs(model.op("GATHER", [model.constant([5.0, 6.0]), index], Spec((1,))))
    interpreter = create(api, model.to_bytes())
    with pytest.raises(RuntimeError):
        run(interpreter, np.int32([2]))
    assert run(interpreter, np.int32([1])).tolist() == [6]


# What follows goes beyond LiteRT.


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Grows by one for each compile, starting from an empty cache."""
    monkeypatch.setenv("RANVIER_CACHE", str(tmp_path))
    seen, original = [], preparation.make_plan
    monkeypatch.setattr(preparation, "make_plan", lambda *args: seen.append(1) or original(*args))
    return seen


def chain(length, batch):
    """Tensor i is the input plus i."""
    model = Model()
    x = model.input(Spec((batch, 2)))
    links = [model.tensor(Spec((batch, 2))) for _ in range(length)]
    for link in links:
        model.op("ADD", [x, model.constant([1.0])])
        model.table.operators[-1].outputs, x = [link], link
    return model.outputs(x).to_bytes()


@pytest.mark.parametrize(("batch", "most"), [(-1, 1), (1, 2)])
def test_resizing_compiles_once_at_most(compiles, batch, most):
    interpreter = create(ours, chain(2, batch))
    for size in (4, 1, 9, 2, 30):
        assert run(interpreter, np.zeros((size, 2), np.float32)).tolist() == [[2, 2]] * size
    assert len(compiles) == most


def test_every_intermediate_tensor_can_be_read_with_few_compiles(compiles):
    interpreter = create(ours, chain(20, 1))
    for start in (0, 100):
        run(interpreter, np.full((1, 2), start, np.float32))
        assert [interpreter.get_tensor(i)[0, 0] - start for i in range(21)] == list(range(21))
    assert len(compiles) == 6


def test_threads_share_one_compile(compiles):
    data = chain(3, 1)
    with ThreadPoolExecutor(4) as pool:
        interpreters = list(pool.map(lambda _: allocated(ours, data), range(4)))
    assert (len(interpreters), len(compiles)) == (4, 1)


def test_a_batch_that_was_baked_into_a_reshape_can_change():
    model = Model()
    flat = model.op("RESHAPE", [model.input(Spec((1, 2, 2))), model.constant([1, 4])], Spec((1, 4)))
    data = model.outputs(model.op("SOFTMAX", [flat], Spec((1, 4)), beta=1.0)).to_bytes()
    interpreter, x = create(ours, data), np.arange(12, dtype=np.float32).reshape(3, 2, 2) ** 0.5
    alone = np.concatenate([run(create(litert, data), item[None]) for item in x])
    for size in (3, 1, 2):
        assert_same(run(interpreter, x[:size]), alone[:size])
        assert_same(interpreter.get_tensor(flat), x[:size].reshape(size, 4))


def test_a_delegate_fails_with_a_value_error_too_and_a_given_one_is_left_out():
    with pytest.raises(ValueError, match="go on without it"):
        ours.load_delegate("libedgetpu.so.1")
    with pytest.warns(UserWarning, match="without the given delegates"):
        create(ours, DENSE, experimental_delegates=[object()])


def test_a_constant_cannot_be_written():
    interpreter = allocated(ours, DENSE)
    with pytest.raises(ValueError, match="a constant cannot be set"):
        interpreter.set_tensor(11, interpreter.get_tensor(11))
    assert not interpreter.tensor(11)().flags.writeable


@pytest.mark.parametrize("through_view", [False, True])
def test_the_first_reading_of_an_intermediate_tensor_is_of_the_last_run(through_view):
    interpreter = ours.Interpreter(model_content=chain(8, 1))
    interpreter.allocate_tensors()
    for start in (10, 20):
        interpreter.set_tensor(0, np.full((1, 2), start, np.float32))
        interpreter.invoke()
    for _ in range(2):
        if through_view:
            interpreter.tensor(0)()[...] = 99
        else:
            interpreter.set_tensor(0, np.full((1, 2), 99, np.float32))
    assert [interpreter.get_tensor(index)[0, 0] for index in range(9)] == [99, *range(21, 29)]
    interpreter.invoke()
    assert [interpreter.get_tensor(index)[0, 0] for index in range(9)] == [*range(99, 108)]

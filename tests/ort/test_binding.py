"""`OrtValue` and `IOBinding`."""

import weakref

import numpy as np
import pytest

import ranvier.ort
from ranvier.runtime import memory
from tests.support.onnx_text import assert_agree, floats, oracle, parse

NEGATE = "(float[n, m] x) => (float[n, m] y, float[n, m] z) { y = Neg(x)  z = Abs(y) }"


def test_a_value_shares_its_arrays_memory(ort):
    x = floats(2, 3)
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert value.data_ptr() == x.ctypes.data == np.from_dlpack(value).ctypes.data
    assert np.shares_memory(value.numpy(), x)
    assert np.shares_memory(np.asarray(value), x)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes()) == ("cpu", 24)
    assert (value.has_value(), value.is_tensor(), value.is_sparse_tensor()) == (True, True, False)
    value.update_inplace(np.ones((3, 2), np.float32).T)
    assert (x == 1).all()
    for tensor in (x, x.__dlpack__()):
        assert ort.OrtValue.from_dlpack(tensor).data_ptr() == x.ctypes.data


def test_other_ways_to_make_a_value(ort):
    make = ort.OrtValue
    assert make.ortvalue_from_numpy(np.arange(4)[::2]).numpy().tolist() == [0, 2]
    for element_type in (np.int32, 6):
        assert make.ortvalue_from_shape_and_type([2, 1], element_type).numpy().dtype == np.int32
    halves = make.ortvalue_from_numpy_with_onnx_type(np.zeros(2, np.uint16), 16)
    assert halves.data_type() == "tensor(bfloat16)"


def test_a_bad_value_is_refused(ort, raises):
    for arguments in ([[1.0]], [np.array(["a"])], [floats(2), "cuda"]):
        with raises(RuntimeError):
            ort.OrtValue.ortvalue_from_numpy(*arguments)
    with raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(floats(2)).update_inplace(floats(3))


@pytest.mark.parametrize("shape", [(2, 3), (300, 300), (0, 3)])
def test_runs_read_and_write_the_callers_memory(ort, open_text, shape):
    session, x = open_text(NEGATE), floats(*shape)
    y, z, binding = np.empty_like(x), np.empty_like(x), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_output("z", ort.OrtValue.ortvalue_from_numpy(z))
    binding.bind_output("y", "cpu", 0, 1, y.shape, y.ctypes.data)
    for _ in range(3):
        x += 1
        session.run_with_iobinding(binding)
        assert_agree([y, z], [-x, abs(x)])
    assert_agree(binding.copy_outputs_to_cpu(), [z, y])


@pytest.mark.parametrize("ort", [ranvier.ort], ids=["ranvier"])
def test_bound_memory_is_not_copied(ort, open_text, monkeypatch):
    session, x = open_text("(float[n] x) => (float[n] y) { y = Neg(x) }"), floats(1 << 16)
    y, binding = np.empty_like(x), session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    monkeypatch.setattr(memory, "aligned_bytes", lambda size: pytest.fail(f"{size} more bytes"))
    session.run_with_iobinding(binding)
    assert_agree([y], [-x])


@pytest.mark.parametrize("size", [100, 1 << 16])
def test_an_output_may_be_bound_to_its_inputs_memory(ort, open_text, size):
    session, x = open_text("(float[n] x) => (float[n] y) { y = Add(x, x) }"), floats(size)
    binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(x)
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert_agree([x], [8 * floats(size)])


@pytest.mark.parametrize("shape", [(2, 3), (300, 300)])
def test_outputs_without_memory_get_their_own(open_text, shape):
    session, kept = open_text(NEGATE), []
    x = floats(*shape)
    for _ in range(3):
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
        assert not binding.get_outputs()[0].has_value()
        x += 1
        session.run_with_iobinding(binding)
        kept.append((binding.get_outputs()[0], -x))
    assert_agree([value.numpy() for value, _ in kept], [expected for _, expected in kept])
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].data_ptr() == kept[-1][0].data_ptr()


@pytest.mark.parametrize("ort", [ranvier.ort], ids=["ranvier"])
def test_each_run_may_have_other_memory_which_is_not_kept(ort, open_text):
    session, size = open_text("(float[n] x) => (float[n] y) { y = Neg(x) }"), 1 << 16
    apart, overlapping, same, strided = slice(size, None), slice(5, size + 5), slice(size), None
    for place in (apart, apart, overlapping, apart, same, strided, apart):
        pool, binding = floats(2 * size), session.io_binding()
        x, y = (pool[:size], pool[place]) if place else (pool[::2], pool[:size])
        expected = -x
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
        session.run_with_iobinding(binding)
        assert_agree([y], [expected])
        alive = weakref.ref(pool)
        del pool, binding, x, y
        assert alive() is None


def test_a_run_follows_whatever_was_bound_last(ort, open_text, raises):
    session, value = open_text(NEGATE), ort.OrtValue.ortvalue_from_numpy
    first, second, y, other = (floats(300, 300, seed=n) for n in range(4))
    binding = session.io_binding()

    def run():
        for _ in range(2):
            session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    binding.bind_cpu_input("x", first)
    binding.bind_ortvalue_output("y", value(y))
    assert_agree(run(), [-first])
    binding.bind_cpu_input("x", second)
    assert_agree(run(), [-second])
    binding.bind_ortvalue_output("y", value(other))
    second += 1
    assert_agree([*run(), y], [-second, -floats(300, 300, seed=1)])
    binding.bind_output("z")
    assert_agree(run(), [-second, abs(second)])
    binding.clear_binding_inputs()
    with raises(RuntimeError):
        run()


def test_an_output_is_fed_back_as_it_grows(ort, open_text):
    session = open_text("(float[n] x) => (float[m] y) { y = Concat<axis = 0>(x, x) }")
    binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(floats(1))
    for _ in range(4):
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        (value,) = binding.get_outputs()
    assert_agree([value.numpy()], [floats(1).repeat(16)])


def test_an_output_whose_shape_comes_from_data(ort, open_text):
    session = open_text("(float[3] x) => (int64[1, n] y) { y = NonZero(x) }")
    binding, y = session.io_binding(), np.zeros((1, 2), np.int64)
    binding.bind_cpu_input("x", np.array([0, 1, 1], np.float32))
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    assert y.tolist() == [[1, 2]]


MISTAKES = {
    "no output": lambda binding, value: binding.clear_binding_outputs(),
    "no input": lambda binding, value: binding.clear_binding_inputs(),
    "an output's name": lambda binding, value: binding.bind_output("other"),
    "an input's name": lambda binding, value: binding.bind_cpu_input("other", floats(1)),
    "an input's type": lambda binding, value: binding.bind_cpu_input("x", np.ones((2, 3))),
    "an output's shape": lambda binding, value: binding.bind_ortvalue_output("y", value(3, 2)),
    "an output's rank": lambda binding, value: binding.bind_ortvalue_output("y", value(6)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_bad_binding_is_refused(ort, open_text, raises, mistake):
    session = open_text(NEGATE)
    binding = session.io_binding()
    binding.bind_cpu_input("x", floats(2, 3))
    binding.bind_output("y")
    with raises(RuntimeError):
        MISTAKES[mistake](binding, lambda *shape: ort.OrtValue.ortvalue_from_numpy(floats(*shape)))
        session.run_with_iobinding(binding)


def test_a_binding_serves_one_session(open_text, raises):
    with raises(ValueError):
        open_text(NEGATE).run_with_iobinding(open_text(NEGATE).io_binding())


def test_a_cache_is_shared_between_past_and_present(ort, open_text):
    text = """(float[1, s, 32] q, float[1, 2, p, 16] pk, float[1, 2, p, 16] pv, int32[1] last,
               bool[t] mask) => (float[1, s, 32] y, float[1, 2, u, 16] nk, float[1, 2, u, 16] nv) {
        size = Size(mask)  total = Cast<to = 6>(size)
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            q, q, q, pk, pv, last, total)
    }"""
    session, whole = open_text(text), floats(1, 4, 32)
    binding, rows = session.io_binding(), []
    caches = [np.zeros((1, 2, 2048, 16), np.float32) for _ in range(2)]
    for past, present, cache in zip(("pk", "pv"), ("nk", "nv"), caches, strict=True):
        binding.bind_ortvalue_input(past, value := ort.OrtValue.ortvalue_from_numpy(cache))
        binding.bind_ortvalue_output(present, value)
    for step in range(4):
        binding.bind_cpu_input("q", whole[:, step : step + 1])
        binding.bind_cpu_input("last", np.array([step], np.int32))
        binding.bind_cpu_input("mask", np.ones(step + 1, bool))
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        rows.append(binding.copy_outputs_to_cpu()[2])
    empty = np.zeros((1, 2, 0, 16), np.float32)
    at_once = {"q": whole, "pk": empty, "pv": empty, "last": [3], "mask": [True] * 4}
    expected = oracle(parse(text)).run(None, at_once)
    assert_agree([np.concatenate(rows, 1), *(cache[:, :, :4] for cache in caches)], expected)

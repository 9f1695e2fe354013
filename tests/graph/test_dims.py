import operator
import pickle
import random
from unittest import mock

import pytest

from ranvier.graph import dims
from ranvier.graph.dims import Condition
from ranvier.graph.errors import LimitError, ShapeError

N, H, W = (dims.symbol(name) for name in "nhw")
SIGNED = dims.symbol("s", -9, 9)

# Each operation on dimensions, beside the same on plain integers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.floor_divide, operator.floordiv),
    (dims.floor_divide, operator.floordiv),
    (dims.minimum, min),
    (dims.maximum, max),
]


def random_dim(rng, sizes, depth):
    """A dimension and the value that it should have."""
    if depth == 0 or rng.random() < 0.2:
        leaf = rng.choice([N, H, SIGNED, rng.randint(-4, 8), rng.randint(1, 4)])
        return leaf, sizes.get(str(leaf), leaf)
    symbolic, plain = rng.choice(OPERATIONS)
    (a, x), (b, y) = (random_dim(rng, sizes, depth - 1) for _ in range(2))
    # By design `n * h // n` is `h`, whatever `n` is.
    if symbolic is dims.floor_divide and y == 0:
        return a, x
    return symbolic(a, b), plain(x, y)


def samples(count):
    for seed in range(count):
        rng = random.Random(seed)
        sizes = {"n": rng.randint(0, 4), "h": rng.randint(0, 40), "s": rng.randint(-9, 9)}
        yield rng, sizes


def test_simplifying_keeps_the_value_and_the_range_holds_it():
    for rng, sizes in samples(3000):
        dim, value = random_dim(rng, sizes, 3)
        assert dims.substitute(dim, sizes) == value, dim
        assert dims.range_of(dim)[0] <= value <= dims.range_of(dim)[1], dim


def test_symbols_can_be_replaced_one_at_a_time():
    for rng, sizes in samples(1000):
        dim, value = random_dim(rng, sizes, 3)
        for name in rng.sample(sorted(sizes), 3):
            dim = dims.substitute(dim, {name: sizes[name]})
        assert dim == value


def test_a_decided_comparison_is_right():
    relations = [
        (dims.at_least, operator.ge),
        (dims.equals, operator.eq),
        (dims.one_or_equals, lambda a, b: a in (1, b)),
    ]
    for rng, sizes in samples(1000):
        (a, x), (b, y) = (random_dim(rng, sizes, 2) for _ in range(2))
        for symbolic, plain in relations:
            answer = symbolic(a, b)
            assert (answer.given(sizes) if isinstance(answer, Condition) else answer) == plain(x, y)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((N + 1) * (H - 1), H * N + H - N - 1),
        (N + 3 - N, 3),
        (N * H * 6 // (2 * H), 3 * N),
        ((H + 1) * (W + 2) // (W + 2), H + 1),
        ((4 * H + 2) // 2, 2 * H + 1),
        (H // 2 // 3, H // 6),
        (((H - 1) // 2 + 1 - 1) // 2 + 1, dims.ceil_divide(H, 4)),
        (6 * H % 3, 0),
        (dims.maximum(H, 0), H),
        (dims.minimum(dims.minimum(H, W), W), dims.minimum(W, H)),
        (dims.broadcast(dims.broadcast(H, W), H), dims.broadcast(W, H)),
        (dims.broadcast(H, 1), H),
        (dims.broadcast(H, 5), 5),
    ],
)
def test_equal_dimensions_have_one_form(a, b):
    assert a == b
    assert hash(a) == hash(b)
    assert type(a) is type(b)


def test_ranges_and_parity_decide_what_they_can():
    assert (H + 1 >= 1) is True
    assert (H < 0) is False
    assert dims.equals(2 * H, 2 * W + 1) is False
    assert (H >= 3) == Condition(H, ">=", 3)


def test_an_open_condition_is_not_a_boolean():
    with pytest.raises(ShapeError, match="whether h >= 3 must be known"):
        bool(H >= 3)


def test_evaluation_waits_for_every_symbol():
    assert dims.evaluate((N, H + 1), {"n": 2}) is None
    assert dims.evaluate((N, H + 1), {"n": 2, "h": 4}) == (2, 5)


def test_dimensions_read_as_people_write_them():
    assert str((H - 3) // 2) == "(h - 3) // 2"
    assert str(2 * H * W - 1) == "2 * h * w - 1"
    assert str((H + 2) % 3) == "(h + 2) % 3"


def test_python_gives_the_value_of_what_is_written():
    for rng, sizes in samples(1000):
        dim, value = random_dim(rng, sizes, 3)
        assert eval(str(dim), dict(sizes)) == value, dim


def test_a_part_that_repeats_is_worked_out_once(monkeypatch):
    dim, value, depth = H, 1000, 9
    for _ in range(depth):
        dim, value = dims.maximum(dim, 3 * dim - 2001), max(value, 3 * value - 2001)
    assert dim.weight > 2**depth
    maximum, spell = mock.Mock(wraps=dims.maximum), mock.Mock(wraps=dims._spell_atom)
    monkeypatch.setitem(dims._FUNCTIONS, "max", maximum)
    monkeypatch.setattr(dims, "_spell_atom", spell)
    assert dims.substitute(dim, {"h": 1000}) == eval(str(dim), {"h": 1000}) == value
    assert maximum.call_count == depth
    assert spell.call_count <= depth + 1


def test_dimensions_pickle():
    dim = dims.maximum(H // 2, W) * N
    assert pickle.loads(pickle.dumps(dim)) == dim


def test_an_exploding_expression_is_refused():
    with pytest.raises(LimitError, match="terms"):
        dims.product(dims.symbol(f"x{i}") + 1 for i in range(40))


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (2, 2), (3, 2), (5, 3)])
def test_same_padding_keeps_sizes_short_through_many_layers(size, stride):
    extent = height = dims.symbol("height")
    for _ in range(8):
        total = dims.maximum((dims.ceil_divide(extent, stride) - 1) * stride + size - extent, 0)
        extent = (extent + total - size) // stride + 1
    assert extent == dims.ceil_divide(height, stride**8)

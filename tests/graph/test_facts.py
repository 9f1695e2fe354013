import itertools
from unittest import mock

import numpy as np
import pytest

from ranvier.graph import dims
from ranvier.graph.errors import ShapeError
from ranvier.graph.facts import Facts
from ranvier.graph.origin import Origin

A, B, C = (dims.symbol(name) for name in "abc")


@pytest.fixture
def facts():
    facts = Facts()
    facts.solvable = {"a", "b"}
    return facts


def test_a_false_condition_fails_at_once_and_a_true_one_is_forgotten(facts):
    facts.require(True, A >= 0, because="no reason")
    assert not facts.requirements
    with pytest.raises(ShapeError, match="it must"):
        facts.require(False, because="it must")


def test_an_open_condition_is_checked_later_and_names_its_operator(facts):
    facts.origin = Origin("model", 3, "CONV_2D")
    facts.require(A >= 7, because="the window must fit")
    (requirement,) = facts.requirements.values()
    requirement.check({"a": 7})
    with pytest.raises(ShapeError, match=r"(?s)operator 3 \(CONV_2D\).*needs a >= 7, but a is 6"):
        requirement.check({"a": 6})


def test_equalities_solve_input_symbols(facts):
    facts.equal(A, B, because="they are added")
    assert facts.resolve(A) == facts.resolve(B)
    facts.equal(2 * B + 1, 9, because="the weights say so")
    assert facts.resolve(A * B) == 16


@pytest.mark.parametrize("order", [1, -1])
def test_a_long_chain_of_equal_symbols_is_solved_link_by_link(facts, order, monkeypatch):
    chain = [dims.symbol(f"x{i:03}") for i in range(200)][::order]
    facts.solvable = set(map(str, chain))
    substitute = mock.Mock(wraps=dims.substitute)
    monkeypatch.setattr(dims, "substitute", substitute)
    for a, b in itertools.pairwise([*chain, 7]):
        facts.equal(a, b, because="they are added")
    assert substitute.call_count < 10 * len(chain)
    assert set(map(facts.resolve, chain)) == {7}


def test_a_size_from_data_is_never_solved(facts):
    facts.equal(C, 4, because="the weights say so")
    assert facts.resolve(C) == C
    assert len(facts.requirements) == 1


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_contradiction_names_both_operators(facts, order):
    conditions = [A >= 7, dims.equals(A, 5)]
    with pytest.raises(ShapeError) as caught:
        for position in order:
            facts.origin = Origin("model", position, "OP")
            facts.require(conditions[position], because="of the shapes")
    assert "operator 0" in str(caught.value) and "operator 1" in str(caught.value)


def test_symbolic_broadcasting_agrees_with_numpy():
    facts = Facts()
    shape = facts.broadcast((A, 1), (B, C), (3,))
    for a, b, c in itertools.product(range(4), repeat=3):
        sizes = {"a": a, "b": b, "c": c}
        accepted = all(condition.given(sizes) for condition in facts.requirements)
        try:
            expected = np.broadcast_shapes((a, 1), (b, c), (3,))
        except ValueError:
            assert not accepted
        else:
            assert accepted and dims.evaluate(shape, sizes) == expected

"""Branches, loops and variables."""

import numpy as np
import pytest

import ranvier
from ranvier.formats.tosa import emit_mlir
from ranvier.model import internals
from tests.support import tosa_oracle
from tests.support.tosa_text import compiled_on, load, run

T = "tensor<*xf32>"
DOUBLED = f"%d = tosa.concat %a, %a axis(0) : ({T}, {T}) -> {T}\n tosa.yield %d : {T}"
SAME = f"tosa.yield %a : {T}"
BRANCHES = {
    "arguments": f"tosa.cond_if %c (%a = %x) : tensor<i1> ({T}) -> {T} {{ ^bb0(%a: {T}): "
    f"{DOUBLED} }} else {{ ^bb0(%a: {T}): {SAME} }}",
    "captures": f"tosa.cond_if %c : tensor<i1> -> {T} {{ {DOUBLED} }} else {{ {SAME} }}",
    "older": f"tosa.cond_if %c -> ({T}) {{ {DOUBLED} }} else {{ {SAME} }}",
    "generic": f'"tosa.cond_if"(%c, %x) ({{ ^bb0(%a: {T}): {DOUBLED} }}, '
    f"{{ ^bb0(%a: {T}): {SAME} }}) : (tensor<i1>, {T}) -> {T}",
}
GROWING = f"""func.func @main(%n: tensor<i32>, %x: tensor<2x3xf32>) -> ({T}, {T}) {{
  %u = tosa.identity %x : (tensor<2x3xf32>) -> {T}
  %r:3 = tosa.while_loop (%i = %n, %a = %u, %b = %u) : (tensor<i32>, {T}, {T}) -> (tensor<i32>, {T}, {T}) {{
    %zero = tosa.const values(dense<0> : tensor<i32>) : () -> tensor<i32>
    %go = tosa.greater %i, %zero : (tensor<i32>, tensor<i32>) -> tensor<*xi1>
    tosa.yield %go : tensor<*xi1>
  }} do {{
  ^bb0(%i: tensor<i32>, %a: {T}, %b: {T}):
    %one = tosa.const values(dense<1> : tensor<i32>) : () -> tensor<i32>
    %j = tosa.sub %i, %one : (tensor<i32>, tensor<i32>) -> tensor<i32>
    %longer = tosa.concat %a, %x axis(0) : ({T}, tensor<2x3xf32>) -> {T}
    %sum = tosa.add %b, %x : ({T}, tensor<2x3xf32>) -> {T}
    tosa.yield %j, %longer, %sum : tensor<i32>, {T}, {T}
  }}
  return %r#1, %r#2 : {T}, {T}
}}"""  # noqa: E501
V = "tensor<1xf32>"
ACCUMULATOR = f"""module {{
  tosa.variable @total = dense<1.5> : {V}
  func.func @main(%x: {V}, %c: tensor<i1>) -> {V} {{
    %r = tosa.cond_if %c (%a = %x) : tensor<i1> ({V}) -> {V} {{
    ^bb0(%a: {V}):
      %old = tosa.variable_read @total : {V}
      %new = tosa.add %old, %a : ({V}, {V}) -> {V}
      tosa.variable_write @total, %new : {V}
      tosa.yield %a : {V}
    }} else {{
    ^bb0(%a: {V}):
      tosa.yield %a : {V}
    }}
    %now = tosa.variable_read @total : {V}
    return %now : {V}
  }}
}}"""
COUNTING_CONDITION = f"""tosa.variable @calls : {V}
func.func @main(%limit: {V}) -> {V} {{
  %r = tosa.while_loop (%a = %limit) : ({V}) -> {V} {{
    %one = tosa.const values(dense<1.0> : {V}) : () -> {V}
    %old = tosa.variable_read @calls : {V}
    %new = tosa.add %old, %one : ({V}, {V}) -> {V}
    tosa.variable_write @calls, %new : {V}
    %go = tosa.greater %a, %new : ({V}, {V}) -> tensor<1xi1>
    tosa.yield %go : tensor<1xi1>
  }} do {{
  ^bb0(%a: {V}):
    tosa.yield %a : {V}
  }}
  %now = tosa.variable_read @calls : {V}
  return %now : {V}
}}"""

devices = pytest.mark.parametrize("device", ["reference", "cpu"])


def branching(spelling, type="tensor<1x2xf32>"):
    branch = BRANCHES[spelling]
    return f"""func.func @main(%c: tensor<i1>, %in: {type}) -> {T} {{
      %x = tosa.identity %in : ({type}) -> {T}
      %r = {branch if "^bb0" in branch else branch.replace("%a", "%x")}
      return %r : {T}
    }}"""


@pytest.mark.parametrize("spelling", BRANCHES)
@devices
def test_branches_keep_the_extents_that_they_agree_on(spelling, device):
    model, x = load(branching(spelling)), np.float32([[1, 2]])
    rows, columns = model.outputs[0].shape
    assert (isinstance(rows, int), columns) == (False, 2)
    compiled = compiled_on(model, device)
    assert [len(compiled.run(np.array(flag), x)[0]) for flag in (True, False)] == [2, 1]


def test_an_unranked_input_passes_through_a_branch():
    text = branching("arguments", T)
    assert load(text).outputs[0].shape is None
    assert run(text, np.array(True), np.zeros((2, 3, 4), np.float32))[0].shape == (4, 3, 4)


def test_branches_of_different_ranks_give_an_unranked_result():
    flat = f"%d = tosa.argmax %a axis(0) : ({T}) -> tensor<*xi32>\n"
    flat += f"%e = tosa.cast %d : (tensor<*xi32>) -> {T}\n tosa.yield %e : {T}"
    text = branching("arguments").replace(DOUBLED, flat)
    assert load(text).outputs[0].shape is None
    shapes = [run(text, np.array(flag), np.float32([[1, 2]]))[0].shape for flag in (True, False)]
    assert shapes == [(2,), (1, 2)]


def test_a_branch_that_is_never_taken_is_still_checked():
    text = branching("arguments").replace("%c: tensor<i1>, ", "").replace("axis(0)", "axis(5)")
    never = "%c = tosa.const values(dense<false> : tensor<i1>) : () -> tensor<i1>\n %x ="
    with pytest.raises(ranvier.ShapeError, match=r"operator 0 of tosa\.cond_if 2"):
        load(text.replace("%x =", never))


@devices
def test_a_loop_is_inferred_to_a_fixed_point(device):
    growing, steady = (port.shape for port in load(GROWING).outputs)
    assert (isinstance(growing[0], int), growing[1], steady) == (False, 3, (2, 3))
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    longer, total = run(GROWING, np.int32(2), x, device=device)
    assert (longer.tolist(), total.tolist()) == (x.tolist() * 3, (3 * x).tolist())


@pytest.mark.parametrize(
    "text", [GROWING, *map(branching, ["arguments", "captures", "generic"]), ACCUMULATOR]
)
def test_mlir_accepts_the_refined_module(text):
    refined = emit_mlir(internals.source(load(text)))
    assert "*x" not in refined
    printed = tosa_oracle.call("tosa-opt", input=refined.encode())
    assert str(ranvier.load(printed).outputs) == str(load(text).outputs)


@pytest.mark.parametrize(
    "form",
    [
        str.encode,
        tosa_oracle.serialized,
        lambda text: tosa_oracle.call("tosa-opt", "--mlir-print-op-generic", input=text.encode()),
        lambda text: emit_mlir(
            internals.source(ranvier.load(tosa_oracle.serialized(text)))
        ).encode(),
    ],
    ids=["custom", "flatbuffer", "generic", "emitted"],
)
@devices
def test_a_variable_lasts_from_run_to_run(form, device):
    execution, seen = compiled_on(ranvier.load(form(ACCUMULATOR)), device).execution(), []
    for flag in (True, False, True):
        execution.set_input(0, np.float32([2]))
        execution.set_input(1, np.array(flag))
        execution.compute()
        seen += execution.output(0).tolist()
    assert seen == [3.5, 3.5, 5.5]
    assert execution.state["total"].tolist() == [5.5]


def test_reading_a_variable_adds_no_result_to_an_operator():
    source = internals.source(ranvier.load(tosa_oracle.serialized(ACCUMULATOR)))
    assert source.tapped()[1] == (0, 1)


@devices
def test_a_loops_condition_may_write_a_variable(device):
    assert run(COUNTING_CONDITION, np.float32([4]), device=device)[0].tolist() == [4]


def test_a_variable_keeps_its_shape():
    with pytest.raises(ranvier.ShapeError, match="'old' is declared as tensor<1xf32>"):
        load(ACCUMULATOR.replace(f"dense<1.5> : {V}", "dense<1.5> : tensor<2xf32>"))


ROWS = "tensor<1x?x1xf32>"
FOURTH_ROW = f"""%i = tosa.const values(dense<3> : tensor<1x1xi32>) : () -> tensor<1x1xi32>
  %g = tosa.gather %a, %i : ({ROWS}, tensor<1x1xi32>) -> {ROWS}
  tosa.yield %g : {ROWS}"""
FIRST_FOUR = f"""%s = tosa.const_shape values(dense<0> : tensor<3xindex>) : () -> !tosa.shape<3>
  %n = tosa.const_shape values(dense<[1, 4, 1]> : tensor<3xindex>) : () -> !tosa.shape<3>
  %g = tosa.slice %a, %s, %n : ({ROWS}, !tosa.shape<3>, !tosa.shape<3>) -> {ROWS}
  tosa.yield %g : {ROWS}"""
PERHAPS = {
    "branch": f"""tosa.cond_if %c (%a = %x) : tensor<i1> ({ROWS}) -> {ROWS}
      {{ BODY }} else {{ tosa.yield %a : {ROWS} }}""",
    "loop": f"""tosa.while_loop (%a = %x) : ({ROWS}) -> {ROWS}
      {{ tosa.yield %c : tensor<i1> }} do {{ ^bb0(%a: {ROWS}): BODY }}""",
}


@pytest.mark.parametrize("shapes", [None, {"x": (1, 2, 1)}], ids=["open", "fixed"])
@pytest.mark.parametrize("body", [FOURTH_ROW, FIRST_FOUR], ids=["gather", "slice"])
@pytest.mark.parametrize("form", PERHAPS)
@devices
def test_a_region_that_does_not_suit_the_input_fails_only_if_it_runs(form, body, shapes, device):
    model = load(f"""func.func @main(%c: tensor<i1>, %x: {ROWS}) -> {ROWS} {{
      %r = {PERHAPS[form].replace("BODY", body)}
      return %r : {ROWS}
    }}""")
    compiled, x = compiled_on(model, device, shapes=shapes), np.float32([[[1], [2]]])
    assert compiled.run(np.array(False), x)[0].tolist() == x.tolist()
    with pytest.raises((ranvier.ShapeError, ranvier.DataError)):
        compiled.run(np.array(True), x)


@devices
def test_a_constant_index_out_of_range_fails_only_if_it_runs(device):
    table = f"%a = tosa.const values(dense<1.0> : tensor<1x2x1xf32>) : () -> {ROWS}"
    text = f"""func.func @main(%c: tensor<i1>, %x: {ROWS}) -> {ROWS} {{
      %r = tosa.cond_if %c : tensor<i1> -> {ROWS}
        {{ {table} {FOURTH_ROW} }} else {{ tosa.yield %x : {ROWS} }}
      return %r : {ROWS}
    }}"""
    x = np.float32([[[5]]])
    assert run(text, np.array(False), x, device=device)[0].tolist() == x.tolist()
    with pytest.raises(ranvier.DataError):
        run(text, np.array(True), x, device=device)


@devices
def test_a_loop_of_no_trips_gives_back_its_operands(device):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert [y.tolist() for y in run(GROWING, np.int32(0), x, device=device)] == [x.tolist()] * 2

"""Reading MLIR text."""

import pickle

import numpy as np
import pytest

import ranvier
from ranvier.formats.tosa import emit_mlir
from ranvier.graph.types import Quantization
from ranvier.model import internals
from ranvier.tools.operators import operators
from tests.support.tosa_text import load, run

POOLS = {
    "generic": '"tosa.max_pool2d"(%x) <{kernel = array<i64: 2, 2>, stride = array<i64: 1, 1>, '
    "pad = array<i64: 0, 0, 0, 0>, nan_mode = #tosa.nan_mode<IGNORE>}>",
    "dictionary": "tosa.max_pool2d %x {kernel = array<i64: 2, 2>, stride = array<i64: 1, 1>, "
    "pad = array<i64: 0, 0, 0, 0>, nan_mode = IGNORE}",
    "keywords": "tosa.max_pool2d %x kernel([2, 2]) stride([1, 1]) pad([0, 0, 0, 0]) "
    'nan_mode<IGNORE> {my.note = "}"}',
    "strings": '"tosa.max_pool2d"(%x) {kernel = [2, 2], stride = [1, 1], pad = [0, 0, 0, 0], '
    'nan_mode = "IGNORE"}',
}
ANNOTATED = """// A comment with "a quote, a { and a %value.
#place = loc("model.py":3:4)
#map = affine_map<(d0) -> (d0)>
!row = tensor<2xf32>
module @named attributes {tosa.target_env = #tosa.target_env<level = "8k", profiles = [pro_fp]>, m = #map} {
  func.func private @declared(!row) -> !row
  func.func private @twice(%a: tensor<?xf32>) -> tensor<?xf32> {
    %0 = tosa.add %a, %a : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>  // trailing
    return %0 : tensor<?xf32> loc(unknown)
  } loc(#later)
  func.func @main(%x: !row {tosa.tensor_name = "na\\C3\\AFve \\"x\\""} loc("x"))
      -> (tensor<*xf32> {tosa.tensor_name = "y"}) attributes {flag} {
    %0 = tensor.cast %x : !row to tensor<?xf32>
    %1 = call @twice(%0) : (tensor<?xf32>) -> tensor<?xf32> loc(fused["a)"("f":1:1), #place])
    %2 = func.call @twice(%1) : (tensor<?xf32>) -> tensor<?xf32>
    %3 = tosa.abs %2 : (tensor<?xf32>) -> tensor<*xf32> loc(callsite(#place at #later))
    func.return %3 : tensor<*xf32>
  }
  func.func @other(%x: !row) -> !row { return %x : !row }
}
#later = loc("model.py":9:1)
"""  # noqa: E501


def constant(literal, type, after=""):
    stored = type.replace("!quant.uniform<u8:f32, 0.5>", "i8")
    return f"""func.func @main() -> {type} {{
      %0 = "tosa.const"() <{{values = {literal} : {stored}}}> : () -> {type}
      return %0 : {type}
    }}{after}"""


@pytest.mark.parametrize("spelling", POOLS)
def test_every_spelling_of_an_operator(spelling):
    text = f"""func.func @main(%x: tensor<1x2x2x1xf32>) -> tensor<*xf32> {{
      %0 = {POOLS[spelling]} : (tensor<1x2x2x1xf32>) -> tensor<*xf32>
      return %0 : tensor<*xf32>
    }}"""
    (result,) = run(text, np.float32([1, np.nan, 3, 2]).reshape(1, 2, 2, 1))
    assert result.tolist() == [[[[3]]]]


@pytest.mark.parametrize(
    "saved", [ANNOTATED, ANNOTATED.replace("\n", "\r\n"), "\ufeff" + ANNOTATED]
)
def test_functions_aliases_locations_and_comments(saved):
    model = pickle.loads(pickle.dumps(load(saved)))
    assert [port.name for port in model.inputs + model.outputs] == ['naïve "x"', "y"]
    assert model.outputs[0].shape == (2,)
    assert model.compile(["reference"]).run(np.float32([1, -2]))[0].tolist() == [4, 8]


def test_each_copy_of_a_called_operator_is_an_operator_of_its_own():
    listed = [(o.position, o.name, o.label, len(o.outputs)) for o in operators(load(ANNOTATED), {})]
    assert listed == [
        (0, "tensor.cast", "%0", 1),
        (1, "tosa.add", "%0 in @twice", 1),
        (2, "tosa.add", "%0 in @twice", 1),
        (3, "tosa.abs", "%3", 1),
    ]


def test_a_function_can_be_chosen():
    model = load(ANNOTATED, signature="other")
    assert model.compile(["reference"]).run(np.float32([1, -2]))[0].tolist() == [1, -2]
    with pytest.raises(ranvier.InputError, match="'twice', 'main', 'other'"):
        load(ANNOTATED, signature="absent")


BLOB = '{-# dialect_resources: { builtin: { a: "0x0400000001", "b.c": "0x040000000100FFFF" } } #-}'


@pytest.mark.parametrize(
    ("literal", "type", "expected"),
    [
        ("dense<[[1, -2], // why\n [3, 255]]>", "tensor<2x2xi8>", [[1, -2], [3, -1]]),
        ("dense<7>", "tensor<3xi48>", [7, 7, 7]),
        ("dense<-1.5e-01>", "tensor<f64>", -0.15),
        ("dense<[0xFF800000, 2.0]>", "tensor<2xf32>", [-np.inf, 2]),
        ("dense<[true, false]>", "tensor<2xi1>", [True, False]),
        ('dense<"0x0100FEFF">', "tensor<2xi16>", [1, -2]),
        ('dense<"0xC03F">', "tensor<2xbf16>", [1.5, 1.5]),
        ('dense<"0x010F">', "tensor<2xi4>", [1, -1]),
        ('dense<"0x010000000000FEFFFFFFFFFF">', "tensor<2xi48>", [1, -2]),
        ('dense<"0x0101">', "tensor<9xi1>", [True] + [False] * 7 + [True]),
        ('dense<"0x000101">', "tensor<3xi1>", [False, True, True]),
        ("dense<[0.5, 448.0]>", "tensor<2xf8E4M3FN>", [0.5, 448]),
        ("dense<[-1, 3]>", "tensor<2x!quant.uniform<u8:f32, 0.5>>", [255, 3]),
        ('dense_resource<"b.c">', "tensor<2xi16>", [1, -1]),
        ("dense_resource<a>", "tensor<1xi8>", [1]),
    ],
)
def test_constants(literal, type, expected):
    assert run(constant(literal, type, BLOB))[0].tolist() == expected


@pytest.mark.parametrize(
    "literal",
    ["[1, 2]", "[1, 2, 3, 4]", "[1, 2, 256]", "[1, 2.5, 3]", "[1, , 3]", "[1, -, 3]", "[1 2, 3]",
     "[1, 2, 3,]", "[[1, 2, 3]", "", '"0x0102"', '"0x01020"', '"0x01020G"', "[1, 2, x]"],
)  # fmt: skip
def test_a_damaged_constant_is_refused(literal):
    with pytest.raises(ranvier.ModelError, match="line 2, column 38"):
        load(constant(f"dense<{literal}>", "tensor<3xi8>"))


@pytest.mark.parametrize("bound", [200, 10**19 * 2])
def test_a_bound_past_its_type_means_the_same_when_written_back(bound):
    text = f"""func.func @main(%x: tensor<1xi8>) -> tensor<1xi8> {{
      %0 = tosa.clamp %x {{min_val = 0, max_val = {bound}}} : (tensor<1xi8>) -> tensor<1xi8>
      return %0 : tensor<1xi8>
    }}"""
    assert run(emit_mlir(internals.source(load(text))), np.int8([127]))[0].tolist() == [127]


def test_elided_weights_have_shapes_but_cannot_run():
    model = load(constant("dense_resource<__elided__>", "tensor<2x3xf32>"))
    assert model.outputs[0].shape == (2, 3)
    with pytest.raises(ranvier.UnsupportedError, match="left out"):
        model.compile(["reference"])


@pytest.mark.parametrize(
    ("element", "dtype", "quantization"),
    [
        ("u8<1:255>:f32, 0.5:3", np.uint8, Quantization((0.5,), (3,))),
        ("i8:f32:0, {5.0E-1:-3, 0.25}", np.int8, Quantization((0.5, 0.25), (-3, 0), 0)),
    ],
)
def test_quantized_types(element, dtype, quantization):
    type = f"tensor<2x!quant.uniform<{element}>>"
    model = load(f"func.func @main(%x: {type}) -> {type} {{ return %x : {type} }}")
    for port in model.inputs + model.outputs:
        assert (port.dtype, port.quantization) == (dtype, quantization)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%a, %a :", "%a %a :", "line 8, column 22\n.*expected ':', but found '%'"),
        ("abs %2", "abs %9", "line 16, column 19\n.*%9 is not defined"),
        ("%2 = func", "%1 = func", "line 15, column 5\n.*%1 is defined twice"),
        ("abs %2 : (tensor<?xf32>", "abs %2 : (tensor<?xi8>", "is used as a tensor<\\?xi8>"),
        ("!row = ", "!other = ", "line 6, column 31\n.*!row is unknown"),
        ("= call @twice", "= call @absent", "no body for @absent"),
        ("%3 = tosa.abs", "^( tosa.abs", "line 16, column 5\n.*expected a block's label"),
        ("%3 = tosa.abs", "abs", "line 16, column 5\n.*expected an operator"),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_mistakes_are_located(old, new, message, line_end):
    with pytest.raises(ranvier.Error, match=message):
        load(ANNOTATED.replace(old, new).replace("\n", line_end))


def test_every_unknown_operator_is_named():
    text = ANNOTATED.replace("tosa.add", "tosa.rotate").replace("tosa.abs", "my.abs")
    with pytest.raises(ranvier.UnsupportedError, match=r"tosa\.rotate, my\.abs"):
        load(text).compile(["reference"])


def test_types_outside_every_profile_have_shapes_but_cannot_run():
    model = load(ANNOTATED.replace("f32", "i8"))
    assert model.outputs[0].shape == (2,)
    with pytest.raises(ranvier.UnsupportedError, match=r"no profile .* for i8"):
        model.compile(["reference"])

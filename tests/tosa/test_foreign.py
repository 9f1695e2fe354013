"""TOSA among other dialects. `mlir-opt` vouches for each text, before and after we refine it."""

import pytest

import ranvier
from ranvier.cli import main
from ranvier.formats.tosa import emit_file, emit_mlir
from ranvier.model import internals
from tests.support import needs
from tests.support.commands import runner
from tests.support.tosa_modules import GENERIC, SHAPE, mlir_opt
from tests.support.tosa_text import load

Y = "tensor<?x?xf32>"
AROUND = f"""#same = affine_map<(i, j) -> (i, j)>
#half = affine_set<(i)[n] : (i >= 0, n - i >= 0)>
!pair = tuple<i32, f32>
func.func private @elsewhere({Y}) -> {Y}
func.func @main(%x: tensor<2x5xf32>, %n: index, %flag: i1) -> tensor<*xf32> {{
  %y = tosa.exp %x : (tensor<2x5xf32>) -> {Y}
  %zero = arith.constant 0 : index
  BETWEEN
  %z = tosa.reduce_sum %y {{axis = 1 : i32}} : ({Y}) -> tensor<*xf32>
  %w = tosa.abs %z : (tensor<*xf32>) -> tensor<*xf32>
  return %w : tensor<*xf32>
}}"""
FOREIGN = {
    "tensor.dim": f"%d = tensor.dim %y, %n : {Y}",
    "tensor.extract": f"%e = tensor.extract %y[%n, %zero] : {Y}",
    "math.sqrt": f"%r = math.sqrt %y fastmath<fast> : {Y} "
    f"%s = tosa.abs %r : ({Y}) -> tensor<*xf32>",
    "arith.cmpf": f"%b = arith.cmpf olt, %y,\n %y : {Y}\n"
    f"%s = tosa.select %b, %y, %y : (tensor<?x?xi1>, {Y}, {Y}) -> tensor<*xf32>",
    "arith.addui_extended": "%i, %carry = arith.addui_extended %flag, %flag : i1, i1",
    "arith.constant": "%c = arith.constant dense<(1.0, 2.0)> : tensor<2xcomplex<f32>>\n"
    "%v = arith.constant dense<1> : vector<4xi32> %big = arith.constant 0x1FFFFFFFFFFFFFFFF : i128",
    "scf.for": f"%r:2 = scf.for %i = %zero to %n step %n iter_args(%a = %y, %k = %n)"
    f" -> ({Y}, index) {{\n%b = tosa.abs %a : ({Y}) -> {Y}\n"
    f"scf.yield %b, %i : {Y}, index }} {{unroll}}\n"
    f"%s = tosa.abs %r#0 : ({Y}) -> tensor<*xf32>",
    "scf.if": f"scf.if %flag {{ %t = tosa.abs %y : ({Y}) -> tensor<*xf32> }} else {{ }}",
    "scf.while": "%r = scf.while (%i = %n) : (index) -> index {\n"
    "scf.condition(%flag) %i : index\n} do {\n^bb0(%i: index):\nscf.yield %i : index\n}",
    "affine.if": "affine.for %i = 0 to 4 {\n affine.if #half(%i)[%n] {\n }\n}",
    "linalg.generic": "%g = linalg.generic {indexing_maps = [#same, #same], "
    f'iterator_types = ["parallel", "parallel"]}} ins(%y : {Y}) outs(%y : {Y}) {{\n'
    f"^bb0(%in: f32, %out: f32):\n linalg.yield %in : f32\n}} -> {Y}",
    "memref.store": "%m = memref.alloc(%n) : memref<?xi1, strided<[1]>>\n"
    "memref.store %flag, %m[%zero] : memref<?xi1, strided<[1]>>",
    "cf.assert": 'cf.assert %flag, "a } and a %y // in a string"',
    "call 'elsewhere'": f"%r = call @elsewhere(%y) : ({Y}) -> {Y}",
    "call 'main'": "%r = call @main(%x, %n, %flag)"
    " : (tensor<2x5xf32>, index, i1) -> tensor<*xf32>",
    "call_indirect": f"%f = func.constant @elsewhere : ({Y}) -> {Y}\n"
    f"%r = call_indirect %f(%y) : ({Y}) -> {Y}",
    "cf.br": f"cf.br ^make\n^use:\n %u = tosa.abs %m : ({Y}) -> tensor<*xf32>\n cf.br ^last\n"
    f"^make:\n %m = tosa.abs %y : ({Y}) -> {Y}\n cf.br ^use\n^last:",
    "my.operator": '%o:2 = "my.operator"(%y) ({ ^entry(%p: !my.type<"a>b", [1]>): '
    '"my.jump"(%p)[^next] : (!my.type<"a>b", [1]>) -> () ^next: "my.end"() : () -> () }) '
    "{a = #my.attr<{x = 1}> : i32, b = @a::@b, c = distinct[0]<unit>, "
    f"d = sparse<[[0]], [1]> : tensor<4xi8>}} : ({Y}) -> (!pair, tensor<0x?xi7>)",
    "tosa.custom 'mine'": '%c = tosa.custom %y {operator_name = "mine", domain_name = "me", '
    f'implementation_attrs = ""}} : ({Y}) -> {Y}',
}  # fmt: skip


@pytest.fixture(scope="module")
def spellings():
    """Each text as it is written above, and as MLIR prints it in either syntax."""
    texts = [AROUND.replace("BETWEEN", between) for between in FOREIGN.values()]
    printed = mlir_opt(texts), mlir_opt(texts, GENERIC, "--mlir-print-debuginfo")
    return dict(zip(FOREIGN, zip(texts, *printed, strict=True), strict=True))


def refined(text):
    return emit_file(text.encode(), "model")


@pytest.mark.parametrize("name", FOREIGN)
def test_inference_goes_round_an_operator_that_cannot_run(name, spellings):
    for text in spellings[name]:
        model = load(text)
        assert model.outputs[0].shape == (2, 1) or name == "cf.br"
        with pytest.raises(ranvier.UnsupportedError, match=name):
            model.compile(["reference"])
        assert "(tensor<2x5xf32>) -> tensor<2x1xf32>" in refined(text).replace("?x?", "2x5")
        assert SHAPE.sub("", refined(text)) == SHAPE.sub("", text)


def test_mlir_accepts_what_we_write_round_them(spellings):
    mlir_opt([refined(text) for texts in spellings.values() for text in texts])


def test_a_foreign_operator_keeps_its_types_and_what_follows_is_refined(spellings):
    text = refined(spellings["scf.for"][0])
    assert f"tosa.exp %x : (tensor<2x5xf32>) -> {Y}" in text
    assert f"%s = tosa.abs %r#0 : ({Y}) -> {Y}" in text
    assert "%t = tosa.abs %y : (tensor<2x5xf32>) -> tensor<2x5xf32>" in refined(
        spellings["scf.if"][0]
    )


def test_a_type_that_a_foreign_operator_needs_cannot_be_resized():
    text = AROUND.replace("BETWEEN", "%r = math.sqrt %x : tensor<2x5xf32>")
    with pytest.raises(ranvier.UnsupportedError, match="%x would become a tensor<3x5xf32>"):
        emit_mlir(internals.source(load(text)), {"x": (3, 5)})


def test_a_function_that_is_never_called_does_not_stop_a_run():
    text = f"""func.func @main(%x: {Y}) -> {Y} {{ return %x : {Y} }}
    func.func private @twice(%n: i32) -> i32 {{ %m = arith.addi %n, %n : i32 return %m : i32 }}
    llvm.func @declared(i32) -> i32
    ml_program.global private mutable @g(dense<1> : tensor<i32>) : tensor<i32>
    module @inner {{ func.func @main() {{ return }} }}"""
    mlir_opt([text])
    assert load(text).compile(["reference"]).run([[1.5]])[0].tolist() == [[1.5]]


CALLS = """func.func private @f(%a: tensor<*xf32>) -> tensor<*xf32> {
  %b = tosa.abs %a : (tensor<*xf32>) -> tensor<*xf32>
  return %b : tensor<*xf32>
}
func.func @main(%x: tensor<2x5xf32>) -> tensor<*xf32> {
  %y = tosa.exp %x : (tensor<2x5xf32>) -> tensor<*xf32>
  %r = call @f(%y) : (tensor<*xf32>) -> tensor<*xf32>
  %z = tosa.reduce_max %r {axis = 0 : i32} : (tensor<*xf32>) -> tensor<*xf32>
  %s = call @f(%z) : (tensor<*xf32>) -> tensor<*xf32>
  %t = tosa.abs %s : (tensor<*xf32>) -> tensor<*xf32>
  return %t : tensor<*xf32>
}"""


@pytest.mark.parametrize(
    ("old", "new", "shared"),
    [
        ("", "", "?x5x"),
        ("private ", "", "*x"),
        ("func.func @m", '"my.use"() {f = @f} : () -> ()\nfunc.func @m', "*x"),
    ],
    ids=["private", "public", "referred to"],
)
def test_a_callee_gets_the_types_that_suit_all_its_callers(old, new, shared):
    text = refined(CALLS.replace(old, new))
    mlir_opt([text])
    assert f"@f(%a: tensor<{shared}f32>) -> tensor<{shared}f32>" in text
    assert "return %t : tensor<1x5xf32>" in text


def test_aliases_and_encodings_survive():
    text = """!q = !quant.uniform<i8:f32, 0.5:1>
    !t = tensor<?x!q, "layout">
    !signature = (!t) -> !t
    func.func @main(%x: tensor<3x!q>) -> (!t, !t) {
      %y = tosa.identity %x : (tensor<3x!q>) -> !t
      %a = tosa.identity %x : (tensor<3x!q>) -> !t
      %b = "tosa.identity"(%a) : !signature
      return %y, %b : !t, !t
    }"""
    mlir_opt([refined(text)])
    assert '-> (tensor<3x!q, "layout">, !t) {' in refined(text)


def test_a_broadcast_with_a_value_that_stays_unranked_is_accepted():
    text = refined("""func.func @main(%x: tensor<2x5xf32>, %b: tensor<1x5xf32>) {
      %y = tosa.exp %x : (tensor<2x5xf32>) -> tensor<*xf32>
      "my.use"(%y) : (tensor<*xf32>) -> ()
      %z = tosa.add %y, %b : (tensor<*xf32>, tensor<1x5xf32>) -> tensor<*xf32>
      %w = tosa.abs %z : (tensor<*xf32>) -> tensor<*xf32>
      return
    }""")
    mlir_opt([text])
    assert "(tensor<?x5xf32>) -> tensor<2x5xf32>" in text


def piped(data, *options):
    result = runner().invoke(main, ["inspect", "-", *options], data, catch_exceptions=False)
    return result.stdout_bytes + result.stderr_bytes


def test_a_pipe_keeps_every_other_byte():
    text = b"""\xef\xbb\xbf// caf\xe9 tensor<*xf32>\r
    module attributes {my.tag = "keep"} { func.func @f(%x: tensor<?xf32> {my.id = "x"}) -> TYPE {\r
      %0 = tosa.clamp %x {max_val = 6.0 : f32, min_val = 0.0 : f32, nan_mode = "IGNORE"}
\t: (tensor<?xf32>) -> TYPE loc("stem/relu6")
      return %0 : TYPE } }"""
    given = text.replace(b"TYPE", b"tensor<*xf32>")
    wanted = text.replace(b"TYPE", b"tensor<?xf32>")
    assert piped(given, "--emit", "mlir") == wanted
    assert piped(given, "--emit", "mlir", "--shape", "7") == wanted.replace(b"<?x", b"<7x")
    assert b"1 tosa.clamp" in piped(given)
    assert b"<stdin>, line 3" in piped(given.replace(b"%0 =", b"%0 = ="), "--emit", "mlir")


@pytest.mark.parametrize("text", [b"module {\n}\n", b"func.func private @f(i32)\n"])
def test_a_module_with_nothing_to_load_passes_down_a_pipe(text):
    assert piped(text, "--emit", "mlir") == text
    with pytest.raises(ranvier.UnsupportedError, match="no function"):
        ranvier.load(text)


def test_a_network_that_mlir_has_partly_lowered():
    text = needs.shared("models", "tosa", "mlperf_vww_int8.generic.mlir").read_text()
    passes = "--pass-pipeline=builtin.module(func.func(tosa-to-linalg-named,tosa-to-tensor))"
    (lowered,) = mlir_opt([text], passes)
    assert all(name in lowered for name in ("linalg.generic", "tensor.pad", "tosa.rescale"))
    assert load(lowered).outputs[0].shape == load(text).outputs[0].shape
    assert refined(lowered) == lowered

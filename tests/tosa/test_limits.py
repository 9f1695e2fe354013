"""Past a limit a file is refused before its operators are read, and a small one stays small."""

import itertools

import numpy as np
import pytest

import ranvier
from ranvier.formats.tosa import binary
from ranvier.formats.tosa.mlir import parser, reader
from ranvier.graph.limits import MAX_NESTING, MAX_OPERATORS
from tests.support import tosa_oracle
from tests.support.tosa_flatbuffer import Block, Operator, Tensor, write
from tests.support.tosa_text import load
from tests.tosa.test_damage import TEXTS

T = "tensor<f32>"


@pytest.fixture
def nothing_is_read(monkeypatch):
    monkeypatch.setattr(binary._Reader, "_block", lambda *_: pytest.fail("a block was read"))
    monkeypatch.setattr(parser.Parser, "file", lambda _: pytest.fail("the text was parsed"))


@pytest.mark.parametrize(
    "operator",
    [
        f"%y=tosa.abs%x:({T})->{T}",
        f'\t%y:1 = "tosa.abs"(%x)\r\n  : ({T}) -> {T} // "\r\n',
        f"tosa.variable_write @v, %x : {T} ",
        "call @f() : () -> () ",
    ],
)
def test_too_many_operators_in_text_however_they_are_laid_out(operator, nothing_is_read):
    with pytest.raises(ranvier.LimitError, match="200,000 operators"):
        load(f"func.func @main(%x: {T}) {{ {operator * MAX_OPERATORS} return }}")


def test_the_quick_count_is_never_too_high(monkeypatch):
    decoys = '// tosa.yield : () -> ()\n#a = "\\" return : ("\n#return = @func.func\n'
    generic = tosa_oracle.call("tosa-opt", "--mlir-print-op-generic", input=TEXTS[0].encode())
    for sample in (*TEXTS, generic.decode()):
        parsed = parser.Parser(decoys + sample, "sample")
        parsed.file()
        monkeypatch.setattr(reader, "MAX_OPERATORS", parsed._count)
        assert reader._operators_at_least(decoys * 9 + sample) <= parsed._count


def absolutes(name, count):
    tensors, step = [Tensor("x", [1]), Tensor("y", [1])], Operator("abs", ["x"], ["y"])
    return Block(name, tensors, [step] * count, ["x"], ["y"])


def branches(depth, *, doubling):
    """Each level branches to the next, or else to a last one that takes the absolute value."""
    names = ["main", *(f"level{i}" for i in range(1, depth)), "last"]
    tensors = [Tensor("c", [], "i1"), Tensor("x", [1]), Tensor("y", [1])]
    blocks = [Block("last", tensors, [Operator("abs", ["x"], ["y"])], ["c", "x"], ["y"])]
    for name, inner in itertools.pairwise(names):
        graphs = {"then_graph": inner, "else_graph": inner if doubling else "last"}
        branch = Operator("cond_if", ["c", "c", "x"], ["y"], graphs)
        blocks.append(Block(name, tensors, [branch], ["c", "x"], ["y"]))
    return write(blocks)


@pytest.mark.parametrize("parts", [1, 2])
def test_too_many_operators_in_a_flatbuffer(parts, nothing_is_read):
    blocks = [absolutes(f"part{i}", MAX_OPERATORS // parts + 1) for i in range(parts)]
    with pytest.raises(ranvier.LimitError, match="200,000 operators"):
        ranvier.load(write(blocks))


def test_subgraphs_are_counted_once_for_each_use(nothing_is_read):
    with pytest.raises(ranvier.LimitError, match="200,000 operators"):
        ranvier.load(branches(20, doubling=True))


def test_subgraphs_nest_too_deep(nothing_is_read):
    with pytest.raises(ranvier.LimitError, match="32 deep"):
        ranvier.load(branches(MAX_NESTING + 1, doubling=False))


def test_the_deepest_subgraphs_run():
    compiled = ranvier.load(branches(MAX_NESTING, doubling=False)).compile(["reference"])
    assert compiled.run(np.array(True), np.float32([-2]))[0].tolist() == [2]


def test_a_subgraph_cannot_name_itself(nothing_is_read):
    block = absolutes("main", 0)
    block.operators = [Operator("while_loop", ["x"], ["y"], {"body_graph": "main"})]
    with pytest.raises(ranvier.LimitError, match="no recursion"):
        ranvier.load(write([block]))


@pytest.mark.parametrize("opening", ["module {", "[", "{b = ", "tensor<", "(", "array<i64: "])
def test_text_nests_too_deep(opening):
    start = "" if opening == "module {" else "#a = "
    with pytest.raises(ranvier.LimitError):
        load("// tosa.\n" + start + opening * 5000)


def test_aliases_cannot_double_an_attribute_again_and_again():
    aliases = "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(2000))
    with pytest.raises(ranvier.ModelError, match="axis must be a 32-bit integer"):
        load(f"""#a0 = [1] {aliases} func.func @main(%x: {T}) {{
          %y = tosa.reverse %x {{axis = #a2000}} : ({T}) -> {T} return
        }}""")


def test_constants_that_name_one_blob_share_it():
    uses = (f"%{i} = tosa.const values(dense_resource<a> : {T}) : () -> {T}" for i in range(2))
    blob = '{-# dialect_resources: { builtin: { a: "0x040000000000803F" } } #-}'
    first, second = parser.Parser(" ".join([*uses, blob]), "sample").file()
    assert first.attributes["values"] is second.attributes["values"]

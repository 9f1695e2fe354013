"""The 1.1 draft: Arm's generator makes the cases, and we must infer their result types back."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import ranvier
from ranvier.formats.tosa import emit_file, schema
from ranvier.formats.tosa.operators import RULES
from tests.support import tosa_oracle
from tests.support.tosa_text import Function, array, load, run, tensor

BLOCKS = "!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f4E2M1FN>"
# The generator takes minutes to list the draft's convolutions, so those are written out below.
WITH_DRAFT_TYPES = [
    "cast", "concat", "dim", "identity", "matmul_t", "reshape", "resize", "reverse", "row_gather",
    "slice", "tile", "transpose", "cast_from_block_scaled", "cast_to_block_scaled",
    "reshape_block_scaled", "row_gather_block_scaled",
]  # fmt: skip
SIZE = "#tosa.block_size<BLOCK_SIZE_32>"


def test_every_operator_of_the_schema_has_a_rule():
    others = {"unknown", "custom", "cond_if", "while_loop"}
    assert {k for k in schema.OPERATORS if k not in RULES and "variable" not in k} == others


def erased(text):
    """Without the shapes of what the function returns."""
    types = re.search(r"\n\s*(?:func\.)?return .*? : (.*?)(?: loc\(.*)?\n", text)[1]
    vague = re.sub(r"(?<=tensor<)(?:\d+x)*", "*x", types)
    ending = re.compile(rf"(-> \(?|return .* : ){re.escape(types)}")
    bare = re.sub(r" \{tosa\.tensor_name = [^}]*\}", "", text)
    return bare, ending.sub(lambda found: found[1] + vague, bare)


@pytest.mark.parametrize("operator", WITH_DRAFT_TYPES)
def test_types_that_cannot_run_have_shapes(operator, tmp_path):
    cases = list(tosa_oracle.cases(tmp_path, operator, each=1, most=2, draft_types=True))
    assert cases
    for case in cases:
        path = case / json.loads((case / "desc.json").read_text())["tosa_file"]
        model = ranvier.load(path)
        with pytest.raises(ranvier.UnsupportedError, match=r"cannot run: .*(f[468]E|mxint8)"):
            model.compile(["reference"])
        text, vague = erased(tosa_oracle.call("tosa-translate", "--deserialize", path).decode())
        assert "*x" in vague or operator == "dim"
        assert emit_file(vague.encode(), case.name) == text
        assert [port.shape for port in load(vague).outputs] == [p.shape for p in model.outputs]


def pair(f, name, *shape):
    scales = (*shape[:-1], shape[-1] // 32)
    return f.input(name, shape, "f6E2M3FN"), f.input(f"{name}_scales", scales, "f8E8M0FNU")


def convolved(kind, weights, **moves):
    def make(f):
        x, zero = f.input("x", (1, *[5] * (len(weights) - 2), 64), BLOCKS), f.constant([0.0])
        operands = x, f.input("w", weights, "bf16"), f.ones(1), zero, f.constant([0.0], "bf16")
        return f.add(kind, *operands, acc_type="f32", **moves)

    return make


PRODUCTS = {
    (2, 3, 7): lambda f: f.add(
        "matmul_t_block_scaled", *pair(f, "a", 2, 3, 64), *pair(f, "b", 1, 7, 64), block_size=SIZE
    ),
    (1, 3, 3, 7): lambda f: f.add(
        "conv2d_block_scaled", *pair(f, "x", 1, 5, 5, 64), *pair(f, "w", 7, 3, 2, 64), f.ones(7),
        f.shape(1, 1, 0, 0), f.shape(2, 1), f.shape(1, 2), block_size=SIZE,
    ),
    (1, 2, 4, 7): convolved(
        "conv2d", (7, 3, 2, 64), pad=array(0, 0, 0, 0), stride=array(2, 1), dilation=array(1, 1)
    ),
    (1, 5, 3, 4, 7): convolved(
        "conv3d", (7, 1, 3, 2, 64), pad=array(*[0] * 6), stride=array(1, 1, 1),
        dilation=array(1, 1, 1),
    ),
    (1, 11, 6, 7): convolved(
        "transpose_conv2d", (7, 3, 2, 64), out_pad=array(0, 0, 0, 0), stride=array(2, 1)
    ),
}  # fmt: skip


@pytest.mark.parametrize("shape", PRODUCTS)
def test_products_of_blocks(shape):
    f = Function()
    text = f.returning(PRODUCTS[shape](f))
    assert load(text).outputs[0].shape == shape
    tosa_oracle.call("tosa-opt", input=emit_file(text.encode(), "model").encode())


@pytest.mark.parametrize(
    "values",
    [
        f"dense<tensor<1x32x{BLOCKS[:-1]}, {{0.5}}>> : 1.5 : f4E2M1FN>",
        f"dense_resource<weights> : tensor<1x32x{BLOCKS[:-1]}, {{0.5}}>>",
    ],
)
def test_a_block_scaled_constant_has_a_shape(values):
    f = Function()
    text = f.returning(f.add("cast", f.add("const", values=values, type=tensor(None, BLOCKS))))
    assert load(text).outputs[0].shape == (1, 32)


def test_scales_give_the_extents_of_their_values():
    f = Function()
    parts = f.input("x", None, "f4E2M1FN"), f.input("scales", (None, 2), "f8E8M0FNU")
    whole = f.add(
        "compose_block_scaled", *parts, block_shape="BLOCK_SHAPE_32", type=tensor(None, BLOCKS)
    )
    model = load(f.returning(f.add("cast", whole)))
    assert model.inputs[0].dtype == ml_dtypes.float4_e2m1fn
    assert model.outputs[0].shape[1] == 64


def test_block_scaled_values_come_in_whole_blocks():
    f = Function()
    with pytest.raises(ranvier.ShapeError, match="whole blocks of 32"):
        load(f.returning(f.add("cast", f.input("x", (2, 48)), type=tensor(None, BLOCKS))))


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_product_of_two_kinds_of_float8(device):
    f, kinds = Function(), ("f8E4M3FN", "f8E5M2")
    operands = f.input("a", (1, 1, 2), kinds[0]), f.input("b", (1, 2, 1), kinds[1])
    zeros = (f.constant([0.0], kind) for kind in kinds)
    text = f.returning(f.add("matmul", *operands, *zeros, type=tensor(None, "f16")))
    a = np.array([[[1.125, 448]]], ml_dtypes.float8_e4m3fn)
    b = np.array([[[1024], [0.25]]], ml_dtypes.float8_e5m2)
    assert run(text, a, b, device=device)[0].tolist() == [[[1264]]]

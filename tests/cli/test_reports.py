"""inspect, explain, bench, profile, compare, devices and cache."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from ranvier.devices import reference
from ranvier.native.host import host_targets
from ranvier.native.processor import processor_for
from tests.support import needs
from tests.support.commands import (
    DIGITS,
    SEVEN,
    failure,
    given,
    onnx_model,
    ranvier,
    report,
    tflite,
)

WEIGHTS = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32)
DIGITS_MACS = [12 * 12 * 16 * 36, 5 * 5 * 32 * 256, 64 * 800, 640, 0, 0]

TOSA_TEXT = """
func.func @main(%x: tensor<*xf32>) -> tensor<*xf32> {
  %0 = tosa.abs %x : (tensor<*xf32>) -> tensor<*xf32>
  %1 = tosa.reduce_sum %0 {axis = 1 : i32} : (tensor<*xf32>) -> tensor<*xf32>
  return %1 : tensor<*xf32>
}
"""


def network(path="net.onnx", gain=2.0):
    nodes = [
        ("Conv", ["x", "w"], "c"),
        ("Relu", ["c"], "r"),
        ("Add", ["r", "c"], "s"),
        ("Mul", ["s", "gain"], "y"),
    ]
    constants = {"w": WEIGHTS, "gain": np.array(gain, np.float32)}
    return onnx_model(path, nodes, {"x": [1, 3, 8, 8]}, {"y": [1, 4, 6, 6]}, constants)


def traced(phase):
    events = json.loads(Path("trace.json").read_text("utf-8"))["traceEvents"]
    return [event for event in events if event["ph"] == phase]


@pytest.fixture(params=["tflite", "onnx", "mlir"])
def any_format(request):
    """The arguments that name a model, and its number of operators."""
    if request.param == "mlir":
        Path("m.mlir").write_text(TOSA_TEXT)
        return ["m.mlir", "--shape", "2,5"], 2
    return ([DIGITS], 6) if request.param == "tflite" else ([network()], 4)


def test_inspect_lists_operators_shapes_and_work():
    found = report("inspect", DIGITS)
    operators = found["operators"]
    assert [o["name"] for o in operators] == ["CONV_2D"] * 4 + ["RESHAPE", "SOFTMAX"]
    assert [o["multiply_accumulates"] for o in operators] == DIGITS_MACS
    assert [o["after"] for o in operators] == [[], [0], [1], [2], [3], [4]]
    assert operators[0]["outputs"][0]["shape"] == [1, 12, 12, 16]
    assert found["multiply_accumulates"] == sum(DIGITS_MACS)
    assert "int8[1, 5, 5, 32]" in ranvier("inspect", DIGITS).stdout


def test_inspect_counts_the_work_that_the_manifest_does():
    manifest = json.loads(needs.shared("models", "tflite", "manifest.json").read_text())
    macs = {model["file"]: model["macs"] for model in manifest["models"]}
    for path in map(tflite, ("mobilenet_v1_025_128_f32", "mediapipe_face_detection_f16")):
        assert report("inspect", path)["multiply_accumulates"] == macs[path.name]
    # This one loops 29 times.
    found = report("inspect", tflite("precise_gru_while_f32"), "--shape", "1,29,13")
    assert found["multiply_accumulates"] == macs["precise_gru_while_f32.tflite"]


def test_inspect_counts_through_branches_loops_and_calls():
    onnx = needs.module("onnx", "onnx")
    steps = " ".join(f"b{n} = Tanh(a{n}) a{n + 1} = Add(a{n}, b{n})" for n in range(600))
    loop = """<body = body (int64 i, bool c, float[2,2] v) => (bool d, float[2,2] w) {
        d = Identity(c) w = MatMul(v, v) }>"""
    text = f"""
        <ir_version: 8, opset_import: ["": 17, "own": 1]>
        main (float[2,2] x, bool flag, int64 count) => (float[2,2] y) <int64 five = {{5}}> {{
            a = If(flag) <
                then_branch = once () => (float[2,2] p) {{ p = MatMul(x, x) }},
                else_branch = twice () => (float[2,2] r) {{ q = MatMul(x, x) r = MatMul(q, x) }}>
            b = Loop(five, "", a) {loop}
            c = Loop(count, "", b) {loop}
            y = own.deep(c)
        }}
        <domain: "own", opset_import: ["": 17]>
        deep (x) => (y) {{ a0 = MatMul(x, x) {steps} y = Neg(a600) }}
    """
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    found = report("inspect", "m.onnx")
    assert [o["multiply_accumulates"] for o in found["operators"]] == [2 * 8, 5 * 8, 8, 8]
    assert [o["after"] for o in found["operators"]] == [[], [0], [1], [2]]
    assert found["multiply_accumulates"] == 9 * 8


def test_inspect_gives_a_batch_to_a_model_exported_without_one():
    operators = report("inspect", DIGITS, "--shape", "picture=3,28,28,1")["operators"]
    assert [o["multiply_accumulates"] for o in operators] == [3 * n for n in DIGITS_MACS]
    assert (operators[0]["inputs"], operators[5]["outputs"][0]["shape"]) == ([0], [3, 10])


def test_inspect_gives_expressions_in_the_files_layout_and_the_conditions():
    found = report("inspect", network(), "--shape", "x=batch,3,height,8")
    assert found["operators"][0]["outputs"][0]["shape"] == ["batch", 4, "height - 2", 6]
    assert [o["after"] for o in found["operators"]] == [[], [0], [0, 1], [2]]
    assert [(c["condition"], c["operator"]) for c in found["conditions"]] == [
        ("height >= 3", "0 Conv")
    ]
    conditions = report("inspect", DIGITS, "--shape", "1,height,28,1")["conditions"]
    assert conditions[0]["condition"] == "height >= 28"


def test_inspect_explains_a_shape_that_cannot_work():
    assert "operator 4 (RESHAPE" in failure("inspect", DIGITS, "--shape", "1,20,28,1")
    assert "'picture'" in failure("inspect", DIGITS, "--shape", "image=1,28,28,1")


def test_inspect_shows_what_it_can_of_a_model_with_an_unknown_operator():
    model = onnx_model(
        "m.onnx", [("Det", ["x"], "d"), ("Odd", ["d"], "y")], {"x": [2, 2]}, {"y": []}
    )
    result = ranvier("inspect", model, status=1)
    assert "Odd" in result.stderr
    assert "1 Det, 1 Odd" in result.stdout


def test_inspect_refines_unranked_tosa():
    Path("m.mlir").write_text(TOSA_TEXT)
    assert "--shape" in ranvier("inspect", "m.mlir").stdout
    assert report("inspect", "m.mlir", "--shape", "n,5")["outputs"][0]["shape"] == ["n", 1]
    emitted = ranvier("inspect", "m.mlir", "--shape", "2x5", "--emit", "mlir").stdout
    assert "tensor<2x1xf32>" in emitted
    assert "TOSA" in failure("inspect", DIGITS, "--emit", "mlir")


def test_inspect_infers_what_it_can_while_a_rank_is_unknown():
    Path("m.mlir").write_text("""
        func.func @main(%x: tensor<?x5xf32>, %other: tensor<*xf32>)
            -> (tensor<*xf32>, tensor<*xf32>) {
          %0 = tosa.reduce_sum %x {axis = 1 : i32} : (tensor<?x5xf32>) -> tensor<*xf32>
          %1 = tosa.abs %other : (tensor<*xf32>) -> tensor<*xf32>
          return %0, %1 : tensor<*xf32>, tensor<*xf32>
        }
    """)
    found = report("inspect", "m.mlir", "--shape", "0=n,5")
    assert [output["shape"] for output in found["outputs"]] == [["n", 1], None]
    assert [o["outputs"][0]["shape"] for o in found["operators"]] == [["n", 1], None]


def test_explain_on_every_format(any_format):
    model, count = any_format
    found = report("explain", *model, "--verbose", "--html", "page.html")
    assert [(s["device"], s["operators"]) for s in found["steps"]] == [("cpu", list(range(count)))]
    assert found["steps"][0]["listing"]


def test_explain_gives_refusals_and_the_bytes_that_cross(picky):
    arguments = "explain", network(), "--device", picky
    found = report(*arguments)
    assert (found["steps"][0]["bytes_in"], found["steps"][-1]["bytes_out"]) == (4 * 192, 4 * 144)
    refusal = {
        "device": picky,
        "needs": "<b>no sums</b>",
        "found": "a sum",
        "remedy": "subtract instead",
    }
    assert [o["refusals"] for o in found["operators"]] == [[], [], [refusal], []]
    shown = ranvier(*arguments).stdout
    assert "picky refused Add: 2" in shown
    assert "remedy: subtract instead" in shown
    assert "subtract instead" in failure(*arguments, "--no-fallback")


def test_profile_on_every_format(any_format):
    model, count = any_format
    found = report("profile", *model, "--seconds", 0, "--trace", "trace.json")
    assert {p for row in found["rows"] for p in row["positions"]} <= set(range(count))
    assert sum(row["share"] for row in found["rows"]) == pytest.approx(1)
    assert min(found["roofline"].values()) > 0
    events = traced("X")
    assert [event["name"] for event in events] == [row["title"] for row in found["rows"]]
    for first, second in itertools.pairwise(events):
        assert first["ts"] + first["dur"] == pytest.approx(second["ts"])


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_profile_counts_the_work_of_one_run(device):
    arguments = "profile", DIGITS, "--seconds", 0.05, "--device", device, "--threads", 1
    found = report(*arguments)
    assert sum(row["multiply_accumulates"] for row in found["rows"]) == sum(DIGITS_MACS)
    row = max(found["rows"], key=lambda row: row["multiply_accumulates"])
    assert row["floor_seconds"] >= row["multiply_accumulates"] / found["roofline"]["int8_macs"]
    assert "1 CONV_2D" in ranvier(*arguments).stdout


def test_profile_runs_until_a_coarse_clock_has_ticked(monkeypatch):
    def samples(workspace):
        return [s._replace(cost=s.executions // 5 * 1e-7) for s in counted(workspace)]

    counted = reference._Workspace.samples
    monkeypatch.setattr(reference._Workspace, "samples", samples)
    found = report("profile", DIGITS, "--device", "reference", "--seconds", 0)
    assert sum(row["share"] for row in found["rows"]) == pytest.approx(1)


def test_what_an_emulated_device_counts_is_not_shown_as_time(monkeypatch):
    def samples(workspace):
        return [s._replace(cost=1000.0 * s.executions, unit="packets") for s in counted(workspace)]

    counted = reference._Workspace.samples
    monkeypatch.setattr(reference._Workspace, "samples", samples)
    options = "--device", "reference", "--seconds", 0, "--trace", "trace.json"
    shown = ranvier("profile", network(), *options).stdout
    assert "under emulation" in shown
    assert "k packets" in shown
    assert traced("M")[0]["args"]["name"].startswith("Not time: packets")
    for first, second in itertools.pairwise(traced("X")):
        assert second["ts"] - first["ts"] == first["args"]["cost"] / 1000 > 0


def test_a_trace_has_names_as_perfetto_reads_them():
    ranvier("profile", network("modèle.onnx"), "--seconds", 0, "--trace", "trace.json")
    assert '"modèle.onnx"' in Path("trace.json").read_text("utf-8")


def test_random_inputs_that_are_too_small_point_to_the_option():
    shapes = {"x": [1, 3, "h", "w"]}, {"y": [None] * 4}
    model = onnx_model("m.onnx", [("Conv", ["x", "k"], "y")], *shapes, {"k": WEIGHTS})
    assert "--shape" in failure("compare", model, "--device", "reference")


def test_bench_times_the_peers_that_can_run_the_model():
    found = report("bench", DIGITS, "--against", "litert,onnxruntime,openvino", "--seconds", 0)
    if "not installed" in str(found["left_out"]):
        needs.missing(f"needs the peers: {found['left_out']}")
    assert [runtime["name"] for runtime in found["runtimes"]] == ["ranvier", "litert", "openvino"]
    assert list(found["left_out"]) == ["onnxruntime"]
    ours, litert, _ = found["runtimes"]
    assert litert["ratio"] == litert["seconds"]["median"] / ours["seconds"]["median"]
    # Only the cold start loads LLVM.
    assert found["cold"]["peak_resident_bytes"] > found["warm"]["peak_resident_bytes"]


def test_bench_leaves_out_a_peer_that_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    shown = ranvier("bench", network(), "--against", "onnxruntime", "--seconds", 0).stdout
    assert "Left out onnxruntime: onnxruntime is not installed" in shown
    assert "no peer 'tvm'" in failure("bench", DIGITS, "--against", "tvm")


def test_compare_devices_on_every_format(any_format):
    model, count = any_format
    found = report("compare", *model)
    assert (found["agree"], found["first_divergence"]) == (True, None)
    assert [row["position"] for row in found["layers"]] == list(range(count))


def test_a_graph_that_depends_on_an_inputs_values():
    model = onnx_model(
        "m.onnx",
        [("ReduceSum", ["x", "axes"], "y")],
        {"x": [2, 3], "axes": [1]},
        {"y": [None, None]},
        dtype=np.int64,
    )
    np.savez("x.npz", x=np.arange(6).reshape(2, 3), axes=[1])
    assert report("compare", model, "x.npz")["agree"]
    assert report("explain", model, "x.npz", "--html", "page.html")["steps"]
    assert report("profile", model, "x.npz", "--seconds", 0, "--html", "page.html")["rows"]


def test_compare_with_peers_layer_by_layer():
    needs.module("ai_edge_litert", "ai-edge-litert")
    found = report("compare", DIGITS, SEVEN, "--against", "litert-reference")
    assert [row["difference"]["unequal"] for row in found["layers"]] == [0] * 6
    assert len(report("compare", network(), "--against", "onnxruntime")["layers"]) == 4


def test_a_peer_runs_a_signature():
    needs.module("ai_edge_litert", "ai-edge-litert")
    model = tflite("toy_transformer_kv_f32"), "--signature", "signature_2"
    found = report("compare", *model, "--device", "reference", "--against", "litert")
    assert (found["agree"], len(found["layers"]), len(found["outputs"])) == (True, 97, 3)


def test_compare_names_the_first_tensor_that_diverges():
    arguments = "compare", network(), "--against", network("louder.onnx", gain=2.5)
    first = report(*arguments, status=1)["first_divergence"]
    assert (first["position"], first["operator"], first["tensor"]) == (3, "Mul", "y")
    assert first["difference"]["relative"] == pytest.approx(0.2)
    assert "'y', from operator 3 (Mul)" in ranvier(*arguments, status=1).stdout
    assert report(*arguments, "--tolerance", 0.21)["agree"]


def test_compare_shows_what_fast_precision_costs():
    weights = np.random.default_rng(1).normal(size=(256, 128)).astype(np.float32)
    nodes, ports = [("MatMul", ["x", "w"], "y")], ({"x": [16, 256]}, {"y": [16, 128]})
    path = onnx_model("wide.onnx", nodes, *ports, {"w": weights})
    found = report("compare", path, "--precision", "fast", "--against", "cpu")
    error = found["outputs"][0]["difference"]["relative"]
    assert found["agree"]
    assert 1e-5 < error < 1e-3 if processor_for(host_targets()[0]).favours_halves else error == 0


def test_compare_a_float_model_with_its_quantized_twin():
    models = tflite("mlperf_resnet8_f32"), "--against", tflite("mlperf_resnet8_int8")
    found = report("compare", *models, given("cat_300.png"))
    assert len(found["layers"]) == 16
    assert 0 < found["outputs"][0]["difference"]["largest"] < 0.02


def test_compare_across_formats():
    tosa = needs.shared("models", "tosa", "mlperf_vww_int8.tosa")
    options = "--against", tosa, "--device", "reference"
    assert len(report("compare", tosa.with_suffix(".mlir"), *options)["layers"]) == 90
    # The TOSA network has no scales, and ends before the softmax.
    model = tflite("mlperf_vww_int8"), given("astronaut_300.png")
    (features,) = report("compare", *model, *options, status=1)["layers"]
    assert (features["operator"], features["difference"]["unequal"]) == ("RESHAPE", 0)


def test_compare_pairs_inputs_and_outputs_that_a_converter_reordered():
    nodes = [("Sub", ["a", "b"], "d"), ("Add", ["a", "b"], "s")]
    onnx_model("first.onnx", nodes, {"a": [3], "b": [3]}, {"d": [3], "s": [3]})
    onnx_model("second.onnx", nodes, {"b": [3], "a": [3]}, {"s": [3], "d": [3]})
    assert report("compare", "first.onnx", "--against", "second.onnx", "--tolerance", 0)["agree"]


def test_compare_explains_what_cannot_be_compared():
    assert "not a device, a peer or a file" in failure("compare", DIGITS, "--against", "nothing")
    assert "one model takes [1, 3, 8, 8]" in failure("compare", DIGITS, "--against", network())


def test_devices():
    found = {device["name"]: device for device in report("devices")}
    assert found["cpu"]["unavailable"] is None
    assert found["cpu"]["version"] in ranvier("devices").stdout


def test_cache_shows_and_clears(monkeypatch, tmp_path):
    monkeypatch.setenv("RANVIER_CACHE", str(tmp_path / "cache"))
    assert report("cache")["entries"] == []
    assert not report("explain", DIGITS)["cached"]
    assert report("explain", DIGITS)["cached"]
    assert "digits.tflite" in ranvier("cache").stdout
    size = report("cache")["nbytes"]
    cleared = report("cache", "clear")
    assert (cleared["freed_bytes"], cleared["entries"]) == (size, [])

"""`compare` blames what matters, and `profile` leaves nothing out."""

import numpy as np
import pytest

from ranvier.devices import reference
from tests.support import needs
from tests.support.commands import SEVEN, onnx_model, ranvier, report


def case(name):
    return needs.shared("cases", "commands", name)


def normalization(path, **errors):
    """Keras's, with a mean of centred values. `errors` are added to the tensors that they name."""
    nodes = [
        ("ReduceMean", ["x"], "mean"),
        ("Sub", ["x", "mean"], "centred"),
        ("ReduceMean", ["centred"], "zero"),
        ("Mul", ["zero", "zero"], "square"),
        ("Mul", ["centred", "centred"], "squares"),
        ("ReduceMean", ["squares"], "moment"),
        ("Sub", ["moment", "square"], "variance"),
        ("Div", ["centred", "variance"], "scaled"),
        ("Sign", ["scaled"], "y"),
    ]
    spoilt, constants = [], {}
    for kind, operands, name in nodes:
        spoilt += [(kind, operands, f"{name}'"), ("Add", [f"{name}'", f"{name}+"], name)]
        constants[f"{name}+"] = np.float32(errors.get(name, 0))[...]
    return onnx_model(path, spoilt, {"x": [64]}, {"y": [64]}, constants)


def test_rounding_noise_round_zero_is_no_divergence():
    needs.module("ai_edge_litert", "ai-edge-litert")
    found = report("compare", case("keras3_layernorm.tflite"), "--against", "litert-reference")
    assert (found["agree"], found["first_divergence"]) == (True, None)


@pytest.mark.parametrize("faulty", [None, "zero", "square", "moment", "variance", "scaled"])
def test_a_fault_is_blamed_though_noise_comes_first_and_the_output_hides_it(faulty):
    other = normalization("b.onnx", **{"zero": 1e-7} | ({faulty: 0.02} if faulty else {}))
    options = "--against", other, "--tolerance", 1e-4, "--device", "reference"
    np.save("x.npy", np.tile(np.float32([1, 2, 3, 4]), 16))
    found = report("compare", normalization("a.onnx"), "x.npy", *options)
    assert (found["first_divergence"] or {}).get("tensor") == faulty
    if faulty != "zero":
        assert next(row for row in found["layers"] if row["noise"])["tensor"] == "zero"


def test_a_small_error_that_grows_is_blamed_where_it_began():
    def model(path, error):
        nodes = [("Sub", ["x", "near"], "small"), ("Mul", ["small", "gain"], "y")]
        constants = {"near": np.float32([1 - error]), "gain": np.float32([1000])}
        return onnx_model(path, nodes, {"x": [1]}, {"y": [1]}, constants)

    np.save("x.npy", np.float32([1]))
    models = model("a.onnx", 1e-5), "x.npy", "--against", model("b.onnx", 2e-5)
    assert report("compare", *models, status=1)["first_divergence"]["tensor"] == "small"


@pytest.mark.parametrize("order", [1, -1])
def test_float_against_quantized_takes_real_inputs(order):
    first, second = [case("conv1d_f32.tflite"), case("conv1d_int8.tflite")][::order]
    assert report("compare", first, case("win.npy"), "--against", second)["agree"]


def test_profile_times_a_device_that_has_no_samples(picky, monkeypatch):
    monkeypatch.setattr(reference._Workspace, "samples", lambda self: [])
    nodes = [("Sin", ["x"], "a"), ("Add", ["a", "x"], "b"), ("Cos", ["b"], "y")]
    model = onnx_model("m.onnx", nodes, {"x": [4096]}, {"y": [4096]})
    arguments = "profile", model, "--device", f"{picky},cpu", "--seconds", 0.01
    rows = report(*arguments)["rows"]
    assert [(r["device"], r["positions"]) for r in rows] == [
        (picky, [0]),
        ("cpu", [1]),
        (picky, [2]),
    ]
    assert all(row["cost"] > 0 for row in rows)
    assert sum(row["share"] for row in rows) == pytest.approx(1)
    assert picky in ranvier(*arguments).stdout


@pytest.mark.parametrize("command", [("compare",), ("profile", "--seconds", 0)])
def test_a_report_may_assume_and_says_so(command):
    model = onnx_model("m.onnx", [("Sin", ["x"], "y")], {"x": [1, 8, 8, 3]}, {"y": [1, 8, 8, 3]})
    assert "assumed" in ranvier(*command, model, SEVEN).stderr
    assert "127.5" in report(*command, model, SEVEN)["assumptions"][0]
    assert report(*command, model, SEVEN, "--std", 255)["assumptions"] == []

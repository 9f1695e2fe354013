"""Weights are held once, and a model never gets any but its own."""

import gc
import os
import pickle
import resource
import shutil
import threading

import numpy as np
import pytest

import ranvier
from ranvier.model import files, internals
from ranvier.native import cache, versions, weights
from tests.support import needs
from tests.support.tflite_models import Model, Spec

onnx = needs.module("onnx", "onnx")
WIDTH = 256
X = np.ones((1, WIDTH), np.float32)
LAYOUTS = ["inside", "constant node", "external", "tflite"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RANVIER_CACHE", str(tmp_path / "cache"))
    # Every model here is then a large one.
    monkeypatch.setattr(files, "MOST_IN_MEMORY", 1 << 16)
    return tmp_path / "cache"


def save(folder, layout, weight, layers=1):
    """A model that multiplies by the weight. Gives its path, and that of its weights."""
    folder.mkdir(exist_ok=True)
    matrices = [np.eye(WIDTH, dtype=np.float32) * (1 if n else weight) for n in range(layers)]
    path = folder / "model"
    if layout == "tflite":
        model = Model()
        operands = [model.input(Spec(X.shape)), model.constant(matrices[0])]
        path.write_bytes(
            model.outputs(model.op("FULLY_CONNECTED", operands, Spec(X.shape))).to_bytes()
        )
        return path, path
    products = " ".join(f"y{n + 1} = MatMul(y{n}, w{n})" for n in range(layers))
    ports = f"(float[1,{WIDTH}] y0) => (float[1,{WIDTH}] y{layers})"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g {ports} {{{products}}}'
    )
    for n, matrix in enumerate(matrices):
        tensor = onnx.numpy_helper.from_array(matrix, f"w{n}")
        if layout == "constant node":
            model.graph.node.insert(
                0, onnx.helper.make_node("Constant", [], [f"w{n}"], value=tensor)
            )
        else:
            model.graph.initializer.append(tensor)
    (folder / "weights").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=layout == "external", location="weights")
    for file in folder.iterdir():
        os.utime(file, (1, 1))
    return path, folder / "weights" if layout == "external" else path


def answer(compiled, batch=1):
    return compiled.run(X.repeat(batch, 0))[0][-1, -1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_weights_of_the_same_size_and_time_are_noticed(tmp_path, layout):
    for weight in (2, 3, 2):
        path, _ = save(tmp_path / "m", layout, weight)
        for _ in range(2):
            compiled = ranvier.load(path).compile()
            assert answer(compiled) == weight
        assert internals.plan(compiled).cached


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("fate", ["touched", "deleted", "replaced", "overwritten", "truncated"])
def test_a_later_plan_has_the_models_own_weights_or_is_refused(tmp_path, layout, warm, fate):
    path, weights = save(tmp_path / "m", layout, 2)
    _, others = save(tmp_path / "other", layout, 3)
    if warm:
        ranvier.load(path).compile()
    model = ranvier.load(path)
    compiled, pickled = model.compile(), pickle.dumps(model)
    assert internals.plan(compiled).cached == warm
    {
        "touched": weights.touch,
        "deleted": lambda: shutil.rmtree(path.parent),
        "replaced": lambda: others.replace(weights),
        "overwritten": lambda: weights.write_bytes(others.read_bytes()),
        "truncated": lambda: (weights.write_bytes(b"short"), weights.unlink()),
    }[fate]()
    cache.clear()
    assert answer(compiled) == answer(pickle.loads(pickled).compile(["reference"], 7)) == 2
    if fate in ("overwritten", "truncated"):
        with pytest.raises(ranvier.ModelError, match="has changed"):
            model.compile(["reference"])
    else:
        assert answer(compiled, 3) == answer(model.compile(["reference"])) == 2


@pytest.mark.parametrize("as_bytes", [False, True])
def test_plans_share_one_copy_of_the_weights(tmp_path, as_bytes):
    path, _ = save(tmp_path / "m", "inside", 2, layers=3)
    model = ranvier.load(path.read_bytes() if as_bytes else path)
    compiled = [
        model.compile(threads=n, shapes={0: (rows, WIDTH)}) for n in (1, 2) for rows in ("n", "m")
    ]
    assert len({id(w.array) for each in compiled for w in internals.plan(each).weights}) == 3
    stored = sum(
        entry.nbytes for entry in cache.entries() if entry.kind not in ("kernel", "digest")
    )
    assert stored == 0 if as_bytes else stored < 1.2 * path.stat().st_size


@pytest.mark.parametrize("damage", ["a bit", "the end", "all"])
def test_damaged_weights_are_packed_again(tmp_path, damage):
    path, _ = save(tmp_path / "m", "inside", 2)
    ranvier.load(path).compile()
    gc.collect()
    (stored,) = (entry.path for entry in cache.entries() if entry.kind == "weights")
    data = stored.read_bytes()
    if damage == "all":
        stored.unlink()
    else:
        stored.write_bytes(data[:-999] if damage == "the end" else data[:999] + b"@" + data[1000:])
    for cached in (False, True):
        compiled = ranvier.load(path).compile()
        assert (compiled.run(X)[0].tolist(), internals.plan(compiled).cached) == (
            (2 * X).tolist(),
            cached,
        )


def test_a_model_that_does_not_fit_evicts_nothing_and_says_so_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RANVIER_CACHE_MB", "1")
    small, large = (save(tmp_path / str(n), "inside", n, layers=n)[0] for n in (2, 9))
    ranvier.load(small).compile()
    gc.collect()
    assert [answer(ranvier.load(large).compile()) for _ in range(2)] == [9, 9]
    assert caplog.text.count("RANVIER_CACHE_MB") == 1
    assert internals.plan(ranvier.load(small).compile()).cached


def test_loaded_models_hold_no_descriptors(tmp_path):
    path, _ = save(tmp_path / "m", "external", 2)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    ranvier.load(path).compile()
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 20, limits[1])
    )
    try:
        alive = [ranvier.load(path).compile() for _ in range(60)]
        assert {answer(compiled) for compiled in alive} == {2}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("package", ["onnx", "llvmlite"])
def test_another_version_of_a_package_compiles_again(tmp_path, monkeypatch, package):
    path, _ = save(tmp_path / "m", "inside", 2)
    ranvier.load(path).compile()
    assert internals.plan(ranvier.load(path).compile()).cached
    (tmp_path / "site" / f"{package}-99.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(versions, "_installed", versions._installed.__wrapped__)
    assert not internals.plan(ranvier.load(path).compile()).cached


@pytest.mark.parametrize("on_disk", [True, False])
def test_threads_pack_each_weight_once_and_a_failure_reaches_the_caller(
    tmp_path, monkeypatch, on_disk
):
    monkeypatch.setattr(weights, "_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(weights.system, "processors", lambda: 2)
    packed, met, before = [], threading.Barrier(2), threading.active_count()

    def numbered(number):
        def compute():
            # These two come first, and only another thread can let either go on.
            if number in (38, 39):
                met.wait(60)
            packed.append(number)
            return np.full(256, number, np.uint8) if number >= 0 else 1 / 0

        return weights.weight(f"{tmp_path} {number}", 256, compute)

    sound = [*map(numbered, range(40))]
    with cache.located(tmp_path / "chosen"):
        assert weights.settle(sound, "model", on_disk) == on_disk
        assert sorted(packed) == [*range(40)]
        assert [set(weight.array) for weight in sound] == [{n} for n in range(40)]
        assert sum(entry.kind == "weights" for entry in cache.entries()) == 40 * on_disk
        with pytest.raises(ZeroDivisionError):
            weights.settle([*map(numbered, range(40, 80)), numbered(-1)], "model", on_disk)
    assert threading.active_count() == before

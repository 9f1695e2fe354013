"""What must hold on every system. scripts/windows.sh also runs these under Wine."""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import ranvier
from ranvier import ops
from ranvier.devices.cpu import CpuDevice, check
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, f32
from ranvier.model import files, internals
from ranvier.native import cache
from ranvier.native.host import host_targets
from ranvier.native.systems import system
from ranvier.ops.tensor import Tensor
from tests.support import commands, needs
from tests.support.commands import DIGITS, SEVEN, onnx_model, tflite
from tests.support.native import Native

PACKAGE = Path(ranvier.__file__).parent
KEY = cache.digest(b"test")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, and a working folder whose name has a space and accents."""
    (place := tmp_path / "Zoë's 模型 files").mkdir()
    monkeypatch.chdir(place)
    monkeypatch.setenv("RANVIER_CACHE", str(place / "cache"))
    return place


def start(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def printed(process, status=0):
    output, errors = process.communicate(timeout=200)
    assert process.returncode == status, errors.decode(errors="replace")
    return output.decode("cp1252")


def test_nothing_else_asks_which_system_it_is_on():
    asks = re.compile(
        r"sys\.platform|os\.name\b|os\.uname|import (platform|resource|fcntl|msvcrt|winreg)\b"
        r"|register_at_fork|(has|get)attr\(os\b|sched_getaffinity|st_(ctime|uid)|geteuid|CDLL"
        r"|system\.name [!=i]|[\"']/(proc|sys)/"
    )
    found = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if path.parent != PACKAGE / "native" / "systems" and asks.search(path.read_text("utf-8"))
    }
    # They are how one program becomes another, the lowest layer's hooks, and a Linux program.
    assert found == {"native/processes.py", "graph/forks.py", "devices/hexagon/emulator.py"}


@pytest.mark.parametrize("name", ["mlperf_kws_int8", "mlperf_vww_int8"])
def test_quantized_models_give_the_bits_of_litert_on_several_threads(name):
    litert = needs.module("ai_edge_litert.interpreter", "ai-edge-litert")
    plain = litert.OpResolverType.BUILTIN_REF
    oracle = litert.Interpreter(str(tflite(name)), experimental_op_resolver_type=plain)
    oracle.allocate_tensors()
    (given,), (result,) = oracle.get_input_details(), oracle.get_output_details()
    compiled = ranvier.load(tflite(name)).compile(["cpu"], threads=3, fallback=False)
    for seed in range(5):
        x = np.random.default_rng(seed).integers(-128, 128, given["shape"], np.int8)
        oracle.set_tensor(given["index"], x)
        oracle.invoke()
        np.testing.assert_array_equal(compiled.run(x)[0], oracle.get_tensor(result["index"]))


@pytest.fixture(scope="module")
def counting():
    builder = Builder()
    x, inner = Tensor(builder, builder.input(TensorType(f32, (4096,)))), builder.child()
    body = inner.finish([(Tensor(inner, inner.input(x.type)) + 1).value])
    counted = x.apply(ops.Scan(body, dims.symbol("steps"), carried=1, sliced=0))
    native = Native(builder.finish([counted.value]))
    return native, lambda steps: native(np.zeros(4096, f32), sizes={"steps": steps})


def test_generated_code_reads_the_clock_that_python_does(counting):
    native, count = counting
    native.control.deadline_ns = deadline = time.perf_counter_ns() + 50_000_000
    with pytest.raises(ranvier.DeadlineError):
        count(1 << 30)
    assert time.perf_counter_ns() >= deadline


def test_ctrl_c_stops_generated_code(counting):
    native, count = counting
    native.control.deadline_ns = 0
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        count(1 << 30)
    assert (count(7)[0] == 7).all()


def test_the_first_use_check_is_remembered_only_if_it_passes(folder, monkeypatch):
    sound = check._compiled(host_targets()[0])
    with monkeypatch.context() as patch:
        patch.setattr(check, "_compiled", lambda target: sound)
        patch.setattr(check, "_FACTOR", 3)
        for _ in range(2):
            assert "wrong results" in CpuDevice().unavailable()
    assert CpuDevice().unavailable() is None
    monkeypatch.delattr(check, "_gives_known_bits")
    assert CpuDevice().unavailable() is None


def test_a_folder_that_was_compiled_ahead_is_checked_without_compiling(folder, monkeypatch):
    commands.ranvier("compile", DIGITS, "--output", folder / "cache", "--target", "portable")
    monkeypatch.setenv("RANVIER_COMPILE", "never")
    monkeypatch.delattr(check, "_compiled")
    assert CpuDevice().unavailable() is None
    monkeypatch.setattr(check, "_FACTOR", 3)
    assert "wrong results" in CpuDevice().unavailable()


def test_a_lower_target_is_chosen_and_shown(monkeypatch):
    listed = printed(start("-m", "ranvier", "devices", RANVIER_TARGET="portable"))
    assert re.search(r"cpu +ranvier +\w+ portable", listed)
    monkeypatch.setenv("RANVIER_TARGET", "portable")
    assert CpuDevice().runs == [f"{system.architecture} portable"]
    monkeypatch.setenv("RANVIER_TARGET", "avx9")
    assert "portable" in CpuDevice().unavailable()


def let_everyone_write(path):
    if sys.platform != "win32":
        return path.chmod(0o666)
    security, advapi = ctypes.c_void_p(), ctypes.windll.advapi32
    convert = advapi.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert convert("D:(A;;FA;;;WD)", 1, ctypes.byref(security), None)
    return advapi.SetFileSecurityW(str(path), 4, security)


def test_an_entry_is_trusted_until_another_user_could_write_it(folder):
    cache.store(KEY, "plan", "m", 1)
    path = folder / "cache" / f"{KEY}.plan"
    system.publish(path)
    assert cache.load(KEY, "plan") == 1
    let_everyone_write(path)
    assert cache.load(KEY, "plan") is None


def test_a_mapped_entry_survives_being_rewritten_and_cleared(folder, caplog):
    cache.store(KEY, "plan", "m", np.ones(1 << 20, np.uint8))
    mapped = cache.load(KEY, "plan")
    cache.store(KEY, "plan", "m", np.ones(1 << 20, np.uint8))
    assert cache.load(KEY, "plan").all()
    cache.clear()
    assert mapped.all() and not caplog.text
    assert not list(folder.glob("cache/*.partial"))


def product(path, weight):
    shapes = {"x": ["n", 256]}, {"y": ["n", 256]}
    weights = {"w": np.eye(256, dtype=np.float32) * weight}
    return onnx_model(path, [("MatMul", ["x", "w"], "y")], *shapes, weights)


def answer(compiled):
    return compiled.run(np.ones((1, 256), np.float32))[0][0, 0]


def test_processes_fill_one_cache_at_once(folder):
    program = """import sys, numpy as np, ranvier
print(ranvier.load(sys.argv[1]).compile().run(np.ones((1, 256), "f4"))[0][0, 0])"""
    path = product(folder / "m.onnx", 2)
    processes = [start("-c", program, path) for _ in range(3)]
    answers = [process.communicate(timeout=200) for process in processes]
    assert [(output.strip(), errors) for output, errors in answers] == [(b"2.0", b"")] * 3
    assert internals.plan(ranvier.load(path).compile()).cached


@pytest.mark.parametrize("is_large", [False, True])
def test_a_loaded_models_file_can_be_replaced_and_deleted(is_large, folder, monkeypatch):
    if is_large:
        monkeypatch.setattr(files, "MOST_IN_MEMORY", 0)
    model = ranvier.load(path := product(folder / "m.onnx", 2))
    compiled = model.compile()
    product(folder / "new.onnx", 3).replace(path)
    assert answer(ranvier.load(path).compile()) == 3
    path.unlink()
    assert answer(compiled) == 2
    if is_large and system.mappings_lock_files:
        with pytest.raises(ranvier.ModelError, match="has changed"):
            model.compile(["reference"])
    else:
        assert answer(model.compile(["reference"])) == 2


def test_a_write_that_keeps_the_size_and_the_date_changes_the_stamp(folder):
    (path := folder / "file").write_bytes(b"old")
    before = system.stamp(path)
    time.sleep(0.05)
    path.write_bytes(b"new")
    os.utime(path, ns=(before.modified, before.modified))
    assert system.stamp(path)[:4] == before[:4]
    assert system.stamp(path) != before


def test_commands_take_any_path_and_write_to_any_console(folder):
    model, picture = shutil.copy(DIGITS, "modèle 1.tflite"), shutil.copy(SEVEN, "七 é.png")
    Path("labels.txt").write_text("\n".join("零一二三四五六七八九"), "utf-8")

    def command(*arguments):
        return printed(start("-m", "ranvier", *arguments, PYTHONIOENCODING="cp1252"))

    assert "\\u4e03" in command("run", model, picture, "--labels", "labels.txt")
    assert "modèle 1" in command("profile", model, "--html", "é.html")
    assert json.dumps(model) in Path("é.html").read_text("utf-8")
    command("batch", model, picture, "--output", "résultats")
    resumed = json.loads(command("batch", model, picture, "--output", "résultats", "--json"))
    assert (resumed["resumed"], resumed["ran"]) == (1, 0)


def test_generate_writes_to_any_console(folder):
    decoders = needs.module("tests.support.decoders", "tokenizers")
    model = decoders.reciter(folder / "modèle", "Once é 天")
    text = printed(start("-m", "ranvier", "generate", model, "Once", PYTHONIOENCODING="cp1252"))
    assert " é \\u5929" in text


def test_exec_switches_a_program_and_passes_its_status_on(folder):
    program = """import sys, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(type(session).__module__, session.run(None, {"x": np.ones((1, 256), "f4")})[0][0, 0])
sys.exit(7)"""
    Path("my program.py").write_text(program)
    arguments = sys.executable, "my program.py", product(folder / "m.onnx", 2)
    module, value = printed(start("-m", "ranvier", "exec", *arguments), status=7).split()
    assert (module.partition(".")[0], value) == ("ranvier", "2.0")


def test_the_system_describes_the_machine():
    assert 1 <= system.processors() <= os.cpu_count()
    assert 1 << 24 < system.peak_resident_bytes() < 1 << 37

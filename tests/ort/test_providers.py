"""What a program may ask about providers, devices and memories, or set for them."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import ranvier.ort
from tests.support.onnx_text import assert_agree, floats, onnxruntime

CPU = "CPUExecutionProvider"
TEXT = """(float[n, 4] x, int64[1] k) => (float[n, 4] y, int64[1] z) {
    [first] y = Neg(x)  [second] z = Abs(k)
}"""
FEED = {"x": floats(2, 4), "k": np.array([-1])}
EXPECTED = [-FEED["x"], np.array([1])]


@pytest.fixture
def session(open_text):
    return open_text(TEXT)


def test_the_providers_that_exist_are_the_same():
    assert ranvier.ort.get_all_providers() == onnxruntime.get_all_providers()


def test_the_build_is_described(ort, capsys):
    assert ort.get_build_info().startswith("ORT Build Info: ")
    assert ort.get_version_string() == ort.__version__
    assert not ort.has_collective_ops()
    ort.print_debug_info()
    assert ort.__version__ in capsys.readouterr().out


def test_a_library_that_is_not_there_is_no_provider(ort, raises, tmp_path):
    with raises("Fail"):
        ort.register_execution_provider_library("absent", str(tmp_path / "absent.so"))
    with raises("Fail"):
        ort.unregister_execution_provider_library("absent")


def test_the_cpu_is_a_device(ort, session):
    (listed,) = (device for device in ort.get_ep_devices() if device.ep_name == CPU)
    for device in (listed, *session.get_input_epdevices()):
        assert (device.ep_name, device.ep_options) == (CPU, {})
        assert (device.device.type, device.device.device_id) == (ort.OrtHardwareDeviceType.CPU, 0)
        assert device.memory_info(ort.OrtDeviceMemoryType.DEFAULT) is None
    cpu = ort.OrtDevice.make("cpu", 0)
    assert {cpu.device_id(), cpu.device_type(), cpu.device_vendor_id(), cpu.device_mem_type()} == {
        0
    }


def test_inputs_and_outputs_are_in_the_hosts_memory(ort, session):
    infos = session.get_input_memory_infos() + session.get_output_memory_infos()
    assert len(infos) == 4
    for info in infos:
        assert info.allocator_type == ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
        assert (info.device_id, info.mem_type) == (0, ort.OrtMemType.DEFAULT)
        assert (info.device_vendor_id, info.device_mem_type) == (0, ort.OrtDeviceMemoryType.DEFAULT)


def test_a_session_allocates_on_the_host_alone(session, raises):
    value = session.create_ortvalue_from_shape_and_type([2, 3], np.int32, "cpu")
    assert (value.shape(), value.data_type()) == ([2, 3], "tensor(int32)")
    with raises(RuntimeError):
        session.create_ortvalue_from_shape_and_type([2, 3], np.int32, "cuda")


def test_an_arena_keeps_its_settings(ort, raises):
    listed, named = ort.OrtArenaCfg(8, 1, 2, 3), ort.OrtArenaCfg({"max_mem": 5})
    assert (listed.max_mem, listed.arena_extend_strategy) == (8, 1)
    assert (listed.initial_chunk_size_bytes, listed.max_dead_bytes_per_chunk) == (2, 3)
    assert (named.max_mem, named.arena_extend_strategy) == (5, -1)
    with raises(RuntimeError):
        ort.OrtArenaCfg({"absent": 5})


def cpu_devices(devices):
    return [device for device in devices if device.ep_name == CPU]


CHOICES = {
    "by name": lambda ort, options: options.add_provider(CPU, {}),
    "by device": lambda ort, options: options.add_provider_for_devices(
        cpu_devices(ort.get_ep_devices()), {}
    ),
    "by policy": lambda ort, options: options.set_provider_selection_policy(
        ort.OrtExecutionProviderDevicePolicy.PREFER_CPU
    ),
    "by delegate": lambda ort, options: options.set_provider_selection_policy_delegate(
        lambda devices, *details: cpu_devices(devices)
    ),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_options_may_choose_the_provider(ort, open_text, choice):
    options = ort.SessionOptions()
    assert not options.has_providers()
    CHOICES[choice](ort, options)
    assert options.has_providers()
    session = open_text(TEXT, options)
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    assert_agree(session.run(None, FEED), EXPECTED)


def test_a_bad_choice_of_provider_is_refused(ort, raises):
    options = ort.SessionOptions()
    with raises(RuntimeError):
        options.add_provider("Absent", {})
    with raises("InvalidArgument"):
        options.add_provider_for_devices([], {})
    with raises(TypeError):
        options.set_provider_selection_policy(1)
    assert not options.has_providers()


def test_each_operator_is_assigned_to_the_cpu(ort, open_text):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    subgraphs = open_text(TEXT, options).get_provider_graph_assignment_info()
    found = {(g.ep_name, n.name, n.domain, n.op_type) for g in subgraphs for n in g.get_nodes()}
    assert found == {(CPU, "first", "", "Neg"), (CPU, "second", "", "Abs")}


def test_what_other_providers_take_changes_nothing(ort, open_text, raises):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.set_ep_context_data_read_func(lambda *details: pytest.fail("it was called"), 100)
    session = open_text(TEXT, options)
    options.clear_ep_context_data_read_func()
    tuning = [{"ep": CPU, "results": {}, "validators": {}}]
    session.set_tuning_results(tuning)
    session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Default"})
    session.release_captured_graph(0)
    run_options.add_run_config_entry("gpu_graph_id", "-1")
    assert run_options.get_run_config_entry("gpu_graph_id") == "-1"
    with raises(RuntimeError):
        session.set_tuning_results(tuning, error_on_invalid=True)
    with raises(RuntimeError):
        session.set_ep_dynamic_options({})
    assert session.get_tuning_results() == []
    assert_agree(session.run(None, FEED, run_options), EXPECTED)


def test_fallback_is_turned_off_and_on(session):
    session.disable_fallback()
    assert not session._enable_fallback
    session.enable_fallback()
    assert session._enable_fallback


def test_loading_may_be_cancelled(ort, open_text, raises):
    options = ort.SessionOptions()
    options.set_load_cancellation_flag(True)
    with raises("ModelLoadCanceled"):
        open_text(TEXT, options)
    options.set_load_cancellation_flag(False)
    assert_agree(open_text(TEXT, options).run(None, FEED), EXPECTED)


def test_a_run_takes_and_gives_vectors_of_values(ort, session):
    feeds, fetches = (ort.capi._pybind_state.OrtValueVector() for _ in range(2))
    feeds.reserve(8)
    for array in FEED.values():
        feeds.push_back(ort.OrtValue.ortvalue_from_numpy(array)._get_c_value())
    feeds.shrink_to_fit()
    devices = [ort.OrtDevice.make("cpu", 0)._get_c_device()] * 2
    session.run_with_ortvaluevector(ort.RunOptions(), [*FEED], feeds, ["y", "z"], fetches, devices)
    assert_agree([value.numpy() for value in fetches], EXPECTED)


def test_a_binding_gives_a_vector_of_values(ort, session):
    binding = session.io_binding()
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    binding.bind_output("z")
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    values, from_dlpack = binding.get_outputs_as_ortvaluevector(), ort.OrtValue.from_dlpack
    assert [values.element_type_at(n) for n in range(len(values))] == [1, 7]
    assert_agree([from_dlpack(values.dlpack_at(n)).numpy() for n in range(2)], EXPECTED)
    assert_agree([from_dlpack(each).numpy() for each in values.to_dlpacks(None)], EXPECTED)
    assert_agree([each.numpy() for each in values.to_dlpacks(from_dlpack)], EXPECTED)


def test_tensors_are_copied_in_pairs(ort, raises):
    source, target = (ort.OrtValue.ortvalue_from_numpy(floats(3, seed=n)) for n in range(2))
    with raises(RuntimeError):
        ort.copy_tensors([source], [])
    # ONNX Runtime copies only where a provider's library has been registered.
    if ort is ranvier.ort:
        ort.copy_tensors([source], [target])
        assert_agree([target.numpy()], [source.numpy()])


class TorchNames:
    Tensor = device = dtype = type

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return f"torch.{name}"


def test_types_have_the_names_of_onnx_numpy_and_torch(ort, session, monkeypatch):
    # ONNX Runtime's helper imports PyTorch, of which it needs only the names of types.
    monkeypatch.setitem(sys.modules, "torch", TorchNames())
    path = Path(ort.__file__).parent / "transformers" / "io_binding_helper.py"
    helper = runpy.run_path(str(path))["TypeHelper"]
    assert helper.get_input_type(session, "k") == "tensor(int64)"
    assert helper.get_output_type(session, "y") == "tensor(float)"
    assert helper.get_io_onnx_type_map(session) == {"x": 1, "k": 7, "y": 1, "z": 7}
    assert helper.get_io_torch_type_map(session)["z"] == "torch.int64"
    for kind, code, numpy_name in [
        ("float", 1, "float32"),
        ("int32", 6, "int32"),
        ("bool", 9, "bool"),
    ]:
        assert helper.ort_type_to_onnx_type(f"tensor({kind})") == code
        assert np.dtype(helper.ort_type_to_numpy_type(f"tensor({kind})")) == numpy_name
        assert helper.ort_type_to_torch_type(f"tensor({kind})") == f"torch.{numpy_name}"
        assert np.dtype(helper.torch_type_to_numpy_type(f"torch.{numpy_name}")) == numpy_name
    assert helper.numpy_type_to_torch_type(np.float16) == "torch.float16"

"""Whatever is public stays supported, so a change here is a decision, never a side effect."""

import importlib
import inspect

import pytest

import ranvier
from ranvier import nnapi

MODULES = {
    "ranvier": """
        CompiledModel DataError DeadlineError DeviceError Error Execution InputError
        InternalError LanguageModel LimitError Model ModelError OutputSizeError ResultCode
        ShapeError StateError UnsupportedError install load
    """,
    "ranvier.litert": """
        CompiledModel CpuKernelMode CpuOptions Environment EnvironmentOptions GpuOptions
        HardwareAccelerator Interpreter OpResolverType Options SignatureRunner TensorBuffer
        load_delegate
    """,
    "ranvier.nnapi": "FuseCode ModelBuilder OperandType OperationType PaddingCode devices",
    "ranvier.testing": "check_device",
}
MEMBERS = {
    ranvier.LanguageModel: "chat complete tokens",
    ranvier.Model: "compile outputs",
    ranvier.CompiledModel: "allocate execution outputs placement run",
    ranvier.Execution: """
        burst cancel close compute fallbacks output output_shape reset_state set_input set_output
        share_state start state timing
    """,
    nnapi.ModelBuilder: """
        add_operand add_operation finish identify_inputs_and_outputs relax_float32_to_float16
        set_operand_channel_quantization set_operand_value set_operand_value_from_model
    """,
}


@pytest.mark.parametrize("name", MODULES)
def test_modules(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == MODULES[name].split()
    assert all(hasattr(module, member) for member in module.__all__)


@pytest.mark.parametrize("kind", MEMBERS)
def test_classes(kind):
    public = {name for name in dir(kind) if not name.startswith("_")}
    assert sorted(public) == MEMBERS[kind].split()


def test_parameters():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in found]

    assert parameters(ranvier.load) == ["model", "signature=None"]
    expected = ["self", "devices=None", "threads=None", "fallback=True", "shapes=None"]
    expected.append("precision=None")
    assert parameters(ranvier.Model.compile) == expected


def test_every_error_is_a_ranvier_error():
    errors = [getattr(ranvier, name) for name in ranvier.__all__ if name.endswith("Error")]
    assert all(issubclass(error, ranvier.Error) for error in errors)

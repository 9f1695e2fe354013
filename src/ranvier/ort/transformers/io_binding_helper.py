"""`TypeHelper`, which Hugging Face's Optimum imports."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

from ranvier.ort.elements import ELEMENTS, dtype_of
from ranvier.ort.errors import SessionValueError
from ranvier.ort.session import InferenceSession

__all__ = ["TypeHelper"]

_CODES = {f"tensor({name})": code for code, (name, _) in ELEMENTS.items() if name != "string"}


class TypeHelper:
    """Converts between names such as "tensor(float)" and the types of ONNX, NumPy and PyTorch."""

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in _CODES:
            raise SessionValueError(f"{ort_type} is not a numeric tensor")
        return _CODES[ort_type]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return dtype_of(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return getattr(import_module("torch"), np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return dtype_of(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, {x.name: x.type for x in ort_session.get_inputs()})

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, {x.name: x.type for x in ort_session.get_outputs()})

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {n: TypeHelper.ort_type_to_onnx_type(t) for n, t in _types(ort_session).items()}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {n: TypeHelper.ort_type_to_numpy_type(t) for n, t in _types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {n: TypeHelper.ort_type_to_torch_type(t) for n, t in _types(ort_session).items()}


def _types(session: InferenceSession) -> dict[str, str]:
    return {x.name: x.type for x in session.get_inputs() + session.get_outputs()}


def _type_of(name: str, types: dict[str, str]) -> str:
    if name not in types:
        raise SessionValueError(f"the model has no {name!r}", remedy=f"name one of {list(types)}")
    return types[name]

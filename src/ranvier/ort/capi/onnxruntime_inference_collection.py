"""The classes that ONNX Runtime writes in Python."""

from ranvier.ort.binding import IOBinding
from ranvier.ort.hardware import OrtDevice
from ranvier.ort.session import InferenceSession
from ranvier.ort.values import OrtValue, copy_tensors

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session", "copy_tensors"]

Session = InferenceSession

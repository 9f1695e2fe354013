"""A session's model: its file, and whatever the options put in place of its weights."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from ranvier.graph.errors import ModelError
from ranvier.graph.files import File
from ranvier.graph.forks import unforked
from ranvier.graph.types import Array
from ranvier.model.files import read
from ranvier.model.summaries import FileSource
from ranvier.ort.elements import code_of
from ranvier.ort.errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile, recast
from ranvier.ort.options import SessionOptions
from ranvier.runtime.guard import guarded


def open_model(given: str | bytes, options: SessionOptions) -> FileSource:
    if given == b"":
        raise InvalidArgument("the model has no bytes", remedy="give the contents of its file")
    try:
        file, name = read(given)
        has_own_weights = options._initializers or options._external_initializers
        if has_own_weights:
            file = _with_initializers(file, name, options)
        file.neighbours |= {location: File(data) for location, data in options._files.items()}
        source = FileSource(file, name, None)
    except ModelError as error:
        is_missing = isinstance(given, str) and not os.path.exists(given)
        raise recast(error, NoSuchFile if is_missing else InvalidProtobuf) from error
    # Weights that came from memory must not reach the cache.
    source.is_on_disk &= not (has_own_weights or options._files)
    if "properties" not in source.summary.metadata:
        cause, remedy = "this is not an ONNX model", "open it with ranvier.load"
        raise InvalidProtobuf(cause, where=name, remedy=remedy)
    return source


def save_copy(given: str | bytes, source: FileSource, path: str) -> None:
    """Stands in for the optimized model, which programs go on to load."""
    try:
        if not any(other.path for other in source.file.neighbours.values()):
            Path(path).write_bytes(given if isinstance(given, bytes) else Path(given).read_bytes())
            return
        with unforked:
            import onnx

        whole, data = onnx.load(os.fsdecode(given)), Path(f"{path}.data")
        data.unlink(missing_ok=True)
        onnx.save(whole, path, "protobuf", save_as_external_data=True, location=data.name)
    except OSError as error:
        raise Fail(f"the model cannot be saved: {error.strerror}", where=path) from error


def _with_initializers(file: File, name: str, options: SessionOptions) -> File:
    """The model, with each given tensor as an external data file that is in memory."""
    with unforked:
        import onnx
        from google.protobuf.message import DecodeError

    try:
        model = onnx.ModelProto.FromString(bytes(file.read(0, file.size)))
    except DecodeError:
        raise ModelError("the file does not parse as ONNX", where=name) from None
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for label in options._external_initializers:
        if label not in tensors or tensors[label].data_location != onnx.TensorProto.EXTERNAL:
            raise Fail(f"the model has no external initializer {label!r}", where=name)
    given = options._external_initializers | options._initializers
    neighbours = {}
    with guarded(name):
        for label in given.keys() & tensors.keys():
            location = f"the initializer {label}"
            _point_at(tensors[label], given[label], location, name)
            neighbours[location] = File(np.frombuffer(given[label].tobytes() or b"\0", np.uint8))
        edited = File(model.SerializeToString(), file.path)
    edited.neighbours = dict(sorted(neighbours.items()))
    return edited


def _point_at(tensor: Any, array: Array, location: str, model: str) -> None:
    name, code = tensor.name, tensor.data_type
    if code_of(array.dtype) != code:
        raise Fail(f"the initializer {name!r} is of another type than {array.dtype}", where=model)
    tensor.Clear()
    tensor.name, tensor.data_type, tensor.data_location = name, code, tensor.EXTERNAL
    tensor.dims.extend(array.shape)
    tensor.external_data.add(key="location", value=location)

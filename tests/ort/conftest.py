"""A test that takes `ort` runs on `onnxruntime` and on `ranvier.ort`."""

from contextlib import contextmanager

import pytest

import ranvier.ort
from tests.support.onnx_text import onnxruntime, parse


@pytest.fixture(params=[onnxruntime, ranvier.ort], ids=["onnxruntime", "ranvier"])
def ort(request):
    return request.param


@pytest.fixture
def raises(ort):
    """Takes a built-in exception, or the name of one of the runtime's."""

    @contextmanager
    def expect(kind):
        if isinstance(kind, str):
            kind = getattr(ort.capi.onnxruntime_pybind11_state, kind)
        with pytest.raises(kind) as caught:
            yield
        assert isinstance(caught.value, ranvier.Error) == (ort is ranvier.ort)

    return expect


@pytest.fixture
def open_text(ort):
    def open_session(text, options=None, **constants):
        return ort.InferenceSession(parse(text, **constants).SerializeToString(), options)

    return open_session

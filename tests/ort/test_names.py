"""Each of ONNX Runtime's public names is mirrored, or the manual says that it is not."""

import pkgutil
import re
from enum import Enum
from types import ModuleType

import pytest

import ranvier.ort
import ranvier.ort.transformers
from ranvier.switch.finder import VERSIONS
from tests.support.commands import ROOT
from tests.support.onnx_text import onnxruntime

ABSENT = (ROOT / "docs" / "ort.md").read_text("utf-8").partition("## Not there")[2]
LISTED = set(re.findall(r"`([\w.]+)`", ABSENT)) - {"transformers"}


def public(thing):
    names = {name for name in dir(thing) if not name.startswith("_")}
    return names | set(getattr(thing, "__dataclass_fields__", ()))


def names_of_the_original():
    values = {name: getattr(onnxruntime, name) for name in public(onnxruntime)}
    imported = {
        name
        for name, value in values.items()
        if isinstance(value, ModuleType) and not value.__name__.startswith("onnxruntime")
    }
    packages = {each.name for each in pkgutil.iter_modules(onnxruntime.__path__)}
    return values.keys() - imported | packages


def classes():
    for name in ranvier.ort.__all__:
        if isinstance(ours := getattr(ranvier.ort, name), type):
            yield name, getattr(onnxruntime, name), ours


def test_every_name_is_mirrored_or_listed():
    missing = names_of_the_original() - public(ranvier.ort)
    for name, theirs, ours in classes():
        if not hasattr(theirs, "__members__"):
            missing |= {f"{name}.{member}" for member in public(theirs) - public(ours)}
    assert missing == LISTED


def test_nothing_is_public_that_the_original_lacks():
    assert set(ranvier.ort.__all__) <= names_of_the_original()


@pytest.mark.parametrize("name", [name for name, _, ours in classes() if issubclass(ours, Enum)])
def test_enumerations_have_the_same_members(name):
    theirs, ours = (getattr(each, name).__members__ for each in (onnxruntime, ranvier.ort))
    assert {key: int(value) for key, value in theirs.items()} == ours


def test_every_exception_is_there_and_is_a_ranvier_error():
    for name, kind in vars(onnxruntime.capi.onnxruntime_pybind11_state).items():
        if isinstance(kind, type) and issubclass(kind, Exception):
            assert issubclass(getattr(ranvier.ort.capi._pybind_state, name), ranvier.Error)


def test_options_start_alike():
    for kind in ("SessionOptions", "RunOptions"):
        theirs, ours = (getattr(each, kind)() for each in (onnxruntime, ranvier.ort))
        for name in public(theirs):
            if not callable(value := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(value, "value", value), name


def test_a_switched_program_is_told_the_same_version():
    assert VERSIONS["onnxruntime"] == ranvier.ort.__version__

"""The functions that Python calls, as built-in functions whose `self` is an array of words.

Round a small model, the same work in Python would take longer than the step. They read objects by
the layouts that every compiled extension relies on.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.family import Family
from ranvier.graph.types import i32
from ranvier.native.builtin import Api, BuiltinOffsets, TakerWord
from ranvier.native.frame import ARRAY_DATA_OFFSET, MOST_KEPT_BYTES, Slot

# Words from the end of an object's header: those of an array, and of a list.
_TYPE = -1
_DATA, _RANK, _EXTENTS, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)
_LENGTH, _ITEMS = range(2)
_CONTIGUOUS, _WRITABLE = 0x1, 0x400


@dataclass(frozen=True)
class RunStep(Family):
    """`launch()` runs the step on the arrays that its list has now, without the GIL."""

    def emit(self, body: Body) -> None:
        k = body.k
        frame = _own_words(k)
        api = _Api((frame + Slot.PYTHON).load_pointer(k.word))
        arrays = _fields((frame + Slot.ARRAYS).load())
        with k.loop(0, k.symbol((arrays + _LENGTH).load())) as position:
            array = ((arrays + _ITEMS).load_pointer(k.word) + position).load()
            address = frame + Slot.FIRST_TENSOR + position
            address.store(0)
            with k.when(array.compare("!=", api[Api.NONE])):
                address.store((_fields(array) + _DATA).load())
        thread = api.call(Api.RELEASE_GIL)
        status = k.call(k.pointer((frame + Slot.STEP).load()), frame)
        api.call(Api.TAKE_GIL, thread)
        k.leave(api.call(Api.NEW_INTEGER, status))


@dataclass(frozen=True)
class Take(Family):
    """`take()` gives a growing buffer's contents as a new array."""

    def emit(self, body: Body) -> None:
        k = body.k
        words = _own_words(k)
        api = _Api((words + TakerWord.API).load_pointer(k.word))
        row = (words + TakerWord.ROW).load_pointer(k.word)
        address, capacity = row.load(), (row + 1).load()
        with k.when(address.compare("==", 0) | (capacity > MOST_KEPT_BYTES)):
            k.leave(api.call(Api.CALL, (words + TakerWord.OTHERWISE).load()))
        form = _Form(
            (words + TakerWord.DTYPE).load(),
            (words + TakerWord.RANK).load(),
            (words + TakerWord.EXTENTS).load_pointer(k.word),
        )
        _leave_with_copy(api, form, address, form.nbytes(api))


@dataclass(frozen=True)
class CopyOf(Family):
    """`copying.of(array)`."""

    def emit(self, body: Body) -> None:
        k = body.k
        api, array = _Api(_own_words(k)), _argument(k, 0)
        form = _Form.of(array)
        nbytes = form.nbytes(api)
        # NumPy copies the others, and lets go of the GIL meanwhile.
        with k.when(~_has_flags(array, _CONTIGUOUS) | (nbytes > MOST_KEPT_BYTES)):
            k.leave(api.call(Api.CALL_WITH, api[Api.NDARRAY_COPY], array))
        _leave_with_copy(api, form, (_fields(array) + _DATA).load(), nbytes)


@dataclass(frozen=True)
class CopyInto(Family):
    """`copying.into(target, value)`."""

    def emit(self, body: Body) -> None:
        k = body.k
        api, target, value = _Api(_own_words(k)), _argument(k, 0), _argument(k, 1)

        def decline_if_unequal(a: Vec, b: Vec) -> None:
            with k.when(a.compare("!=", b)):
                k.leave(api.call(Api.NEW_INTEGER, 0))

        decline_if_unequal((_fields(value) + _TYPE).load(), api[Api.NDARRAY])
        wanted, given = _Form.of(target), _Form.of(value)
        decline_if_unequal(given.dtype, wanted.dtype)
        decline_if_unequal(given.rank, wanted.rank)
        with k.loop(0, k.symbol(wanted.rank)) as axis:
            decline_if_unequal((given.extents + axis).load(), (wanted.extents + axis).load())
        nbytes = wanted.nbytes(api)
        are_dense = _has_flags(target, _CONTIGUOUS | _WRITABLE) & _has_flags(value, _CONTIGUOUS)
        with k.when(are_dense & (nbytes <= MOST_KEPT_BYTES)):
            places = ((_fields(array) + _DATA).load() for array in (target, value))
            api.call(Api.MOVE_BYTES, *places, nbytes)
            k.leave(api.call(Api.NEW_INTEGER, 1))
        with k.when(api.call(Api.SET_ITEM, target, api[Api.ELLIPSIS], value).cast(i32) < 0):
            k.leave(0)
        k.leave(api.call(Api.NEW_INTEGER, 1))


RUN_STEP, TAKE, COPY_OF, COPY_INTO = RunStep(), Take(), CopyOf(), CopyInto()


def offsets_in(linked: Mapping[str, int]) -> BuiltinOffsets:
    return BuiltinOffsets(
        launch=linked[RUN_STEP.name],
        copy_into=linked[COPY_INTO.name],
        copy_of=linked[COPY_OF.name],
        take=linked.get(TAKE.name),
    )


class _Api:
    def __init__(self, words: Ptr) -> None:
        self.k, self._words = words.k, words

    def __getitem__(self, word: int) -> Vec:
        return (self._words + word).load()

    def call(self, function: int, *arguments: Vec | Ptr | int) -> Vec:
        return self.k.call(self.k.pointer(self[function]), *arguments)


class _Form(NamedTuple):
    """An array's type and shape."""

    dtype: Vec
    rank: Vec
    extents: Ptr

    @classmethod
    def of(cls, array: Vec) -> _Form:
        fields, word = _fields(array), array.k.word
        rank = (fields + _RANK).of(i32).load().cast(word)
        return cls((fields + _DTYPE).load(), rank, (fields + _EXTENTS).load_pointer(word))

    def nbytes(self, api: _Api) -> Vec:
        k = api.k
        itemsize = k.pointer(self.dtype + api[Api.ITEMSIZE_OFFSET]).of(i32).load()
        product = k.variable(itemsize.cast(k.word))
        with k.loop(0, k.symbol(self.rank)) as axis:
            product.value = product.value * (self.extents + axis).load()
        return product.value


def _leave_with_copy(api: _Api, form: _Form, address: Vec, nbytes: Vec) -> None:
    k = api.k
    # The new array takes this reference.
    api.call(Api.NEW_REFERENCE, form.dtype)
    strides = data = flags = parent = 0
    array = api.call(Api.NEW_ARRAY, api[Api.NDARRAY], *form, strides, data, flags, parent)
    # A null result raises the error that NumPy has set.
    with k.when(array.compare("!=", 0)):
        api.call(Api.MOVE_BYTES, (_fields(array) + _DATA).load(), address, nbytes)
    k.leave(array)


def _fields(thing: Vec) -> Ptr:
    """The words after an object's header."""
    return (thing.k.pointer(thing) + ARRAY_DATA_OFFSET).of(thing.k.word)


def _own_words(k: Kernel) -> Ptr:
    return (_fields(k.words.as_word()) + _DATA).load_pointer(k.word)


def _argument(k: Kernel, position: int) -> Vec:
    return (k.pointer(k.integers[0]).of(k.word) + position).load()


def _has_flags(array: Vec, flags: int) -> Vec:
    return ((_fields(array) + _FLAGS).of(i32).load() & flags).compare("==", flags)

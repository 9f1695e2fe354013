"""Changes to a TOSA flatbuffer that keep it whole, and often valid, so that they get past the
reader to the shape rules and the compiler. Each takes the file's blocks and changes them in place.
"""

import math

import numpy as np

from ranvier.formats.tosa import elements, schema
from ranvier.formats.tosa.operators import RULES
from tests.support import tosa_flatbuffer
from tests.tflite.fuzzing import AWKWARD

_EXTENTS = (1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 65, 257)
_SMALL_NUMBERS = (0, 0, 1, 1, 2, 2, 3, 4, 5, 7, -1)
_ELEMENTS = (
    "i1",
    "i4",
    "i8",
    "i16",
    "i32",
    "i48",
    "i64",
    "f16",
    "bf16",
    "f32",
    "f8E4M3FN",
    "f8E5M2",
)
_MOST_ELEMENTS = 1 << 16
_CONSTANTS = ("const", "const_shape")
_APPENDED = ("cast", "cast", "concat", "reverse", "transpose", "reduce_max", "add", "bitwise_xor")


def edited(data, rng):
    blocks = tosa_flatbuffer.read(data)
    for edit in rng.choices(list(_EDITS), weights=list(_EDITS.values()), k=rng.randint(1, 3)):
        edit(blocks, rng)
    if rng.random() < 0.8:
        _forget_result_shapes(blocks)
    return tosa_flatbuffer.write(blocks)


def _change_extent(blocks, rng):
    """One extent changes in every tensor at once, or becomes unknown in all but the constants."""
    tensors = [x for x in _tensors(blocks) if x.shape and x.element != "shape"]
    # Zero points and their like must keep their one element.
    tensors = [x for x in tensors if x.shape != [1]]
    old = rng.choice([n for x in tensors for n in x.shape] or [0])
    new = rng.choice([*_EXTENTS, 0, -1, -1, -1])
    for x in tensors:
        shape = [new if n == old else n for n in x.shape]
        if (new > 0 or not x.data) and abs(math.prod(shape)) <= _MOST_ELEMENTS:
            x.shape = shape
            _refill(x, rng)


def _change_element(blocks, rng):
    """One element type changes in every tensor at once."""
    old, new = rng.choice(_tensors(blocks)).element, rng.choice(_ELEMENTS)
    for x in _tensors(blocks):
        if x.element == old != "shape":
            x.element = new
            _refill(x, rng)


def _change_attribute(blocks, rng):
    places = [(op.attributes, name) for op in _operators(blocks) for name in op.attributes]
    if not places:
        return
    attributes, name = rng.choice(places)
    value = attributes[name]
    if name == "perms":
        rng.shuffle(value)
    elif name in schema.LISTS and value:
        value[rng.randrange(len(value))] = _number(rng)
    elif name in schema.ENUMERATIONS:
        attributes[name] = rng.randrange(len(schema.ENUMERATIONS[name]))
    elif name.endswith("_graph"):
        attributes[name] = rng.choice(blocks).name
    elif name.endswith("_val"):
        attributes[name] = rng.randbytes(8)
    else:
        attributes[name] = not value if name in schema.FLAGS else _number(rng)


def _change_constant(blocks, rng):
    """One number in a shape, a zero point, a shift or a weight."""
    if constants := [x for x in _tensors(blocks) if x.data]:
        x = rng.choice(constants)
        width = elements.bytes_of(x.element)
        start = rng.randrange(max(len(x.data) // width, 1)) * width
        number = (_number(rng) % 256**width).to_bytes(width, "little")
        x.data = x.data[:start] + number + x.data[start + width :]


def _change_operator(blocks, rng):
    """To another that takes the same operands."""
    if known := [op for op in _operators(blocks) if op.kind in RULES]:
        op = rng.choice(known)
        operands = RULES[op.kind].traits.operands
        kinds = [k for k in schema.OPERATORS if k in RULES and RULES[k].traits.operands == operands]
        op.kind = rng.choice(kinds)
        op.attributes.setdefault("axis", 0)


def _append_operator(blocks, rng):
    """One more on the first output, which the compiler must then fuse with what is there."""
    main = blocks[0]
    for x in [x for x in main.tensors if x.name in main.outputs[:1] and x.element != "shape"]:
        kind, rank = rng.choice(_APPENDED), len(x.shape or ())
        name = f"{x.name}'"
        element = rng.choice(_ELEMENTS) if kind == "cast" else x.element
        attributes = {"axis": rng.randrange(rank or 1), "perms": rng.sample(range(rank), rank)}
        inputs = [x.name] * (2 if kind == "concat" else len(RULES[kind].traits.operands))
        main.tensors.append(tosa_flatbuffer.Tensor(name, None, element))
        main.operators.append(tosa_flatbuffer.Operator(kind, inputs, [name], attributes))
        main.outputs[0] = name


def _free_constant(blocks, rng):
    """A constant becomes an input, so that nothing can be checked or folded beforehand."""
    main = blocks[0]
    if constants := [op for op in main.operators if op.kind in _CONSTANTS]:
        op = rng.choice(constants)
        main.operators.remove(op)
        main.inputs += op.outputs


def _forget_result_shapes(blocks):
    """Without declared shapes to contradict, a changed size gets as far as the compiler."""
    for block in blocks:
        made = {name for op in block.operators for name in op.outputs}
        for x in block.tensors:
            if x.name in made and not x.data and x.variable is None and x.element != "shape":
                x.shape = None


def _refill(x, rng):
    """Give a constant the bytes that its type now needs. One number alone stays zero."""
    if x.data:
        count = math.prod(x.shape)
        values = np.random.default_rng(rng.getrandbits(32)).integers(0, min(count, 8), count)
        x.data = elements.pack(values.astype(elements.dtype_of(x.element)), x.element)


def _number(rng):
    return rng.choice(_SMALL_NUMBERS if rng.random() < 0.8 else AWKWARD)


def _tensors(blocks):
    return [x for block in blocks for x in block.tensors]


def _operators(blocks):
    return [op for block in blocks for op in block.operators if op.kind not in _CONSTANTS]


# How often each is chosen.
_EDITS = {
    _change_extent: 6,
    _change_attribute: 3,
    _change_constant: 3,
    _append_operator: 3,
    _change_operator: 2,
    _change_element: 1,
    _free_constant: 1,
}

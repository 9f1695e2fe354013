"""Damaged ONNX files, made from the `onnx` package's node tests."""

import math
from collections import defaultdict
from functools import cache

import numpy as np

from ranvier.formats.onnx.document import OLDEST_OPSET
from ranvier.formats.onnx.translate import supported_operators
from tests.support import onnx_nodes
from tests.support.onnx_text import onnx, onnxruntime

_INTEGERS = (0, 0, 1, 1, 2, 2, 3, 4, 7, -1, -1, -2, -5, 65, 1000, 1 << 20, 2**31 - 1, -(2**63))
_REALS = (0.0, 1.0, -1.0, 0.3, 2.5, 1e-30, 1e6, 3e38, math.inf, math.nan)
_EXTENTS = (0, 1, 1, 2, 3, 5, 17, "n", "n", "m", None)
_DTYPES = {
    "float": np.float32, "int64": np.int64, "uint8": np.uint8, "int8": np.int8, "int32": np.int32,
    "bool": np.bool_,
}  # fmt: skip
_LARGEST_SEED = 8192


def mutant(rng):
    """A node test with up to three faults. Some are still valid, but unlike any node test."""
    if rng.random() < 0.3:
        return invented(rng).SerializeToString()
    model = _seed(rng)
    if rng.random() < 0.1:
        data = bytearray(model.SerializeToString())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 7, 127, 255, rng.randrange(256)])
        return bytes(data)
    changes = {
        _change_attribute: 5, _borrow_attribute: 4, _change_constant: 4, _change_extents: 5,
        _change_rank: 2, _change_types: 3, _change_wiring: 3, _change_operator: 1, _change_opset: 1,
    }  # fmt: skip
    for change in rng.choices(list(changes), list(changes.values()), k=rng.choice([1, 1, 2, 3])):
        change(model, rng)
    return model.SerializeToString()


def invented(rng):
    """One operator with any of its inputs and attributes, which seldom fit each other.

    This also reaches ONNX Runtime's own operators, which have no node tests.
    """
    schema = rng.choice(_schemas())
    node = onnx.helper.make_node(schema.name, [], [], domain=schema.domain)
    graph = onnx.helper.make_graph([], "g", [], [])
    rank, bound = rng.randrange(5), {}
    count = rng.randint(schema.min_input, min(schema.max_input, len(schema.inputs) + 2))
    for position in range(count):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        dtypes = [dtype for name, dtype in _DTYPES.items() if f"tensor({name})" in formal.types]
        dtype = bound.setdefault(formal.typeStr, rng.choice(dtypes[:2] or [np.float32]))
        shape = rng.choices([0, 1, 2, 2, 2, 2, 2, 4], k=rng.choice([rank, rank, 0, 1, 1, 2, 3]))
        tensor = onnx.numpy_helper.from_array(
            np.full(shape, rng.choice([0, 1, 1, 2, -1])).astype(dtype), f"x{position}"
        )
        node.input.append(
            "" if position >= schema.min_input and rng.random() < 0.3 else tensor.name
        )
        if rng.random() < 0.5:
            graph.initializer.append(tensor)
        else:
            shape = [rng.choice([extent] * 5 + ["n"]) for extent in shape]
            graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, shape)
            )
    for name, attribute in sorted(schema.attributes.items()):
        whole, length = rng.choice([0, 1, 1, 2, 2, 4, -1]), rng.choice([1, 2, 2, 3, 4])
        values = {
            "INT": whole,
            "FLOAT": whole / 2,
            "INTS": [whole] * length,
            "FLOATS": [0.5] * length,
        }
        if attribute.type.name in values and (attribute.required or rng.random() < 0.3):
            node.attribute.append(onnx.helper.make_attribute(name, values[attribute.type.name]))
    node.output.extend(f"y{i}" for i in range(rng.randint(1, len(schema.outputs))))
    graph.node.append(node)
    graph.output.add(name="y0")
    versions = {"": 21, "com.microsoft": 1} | {schema.domain: schema.since_version}
    opsets = [onnx.helper.make_opsetid(*entry) for entry in versions.items()]
    return onnx.helper.make_model(graph, opset_imports=opsets)


@cache
def _schemas():
    supported = set(supported_operators())
    every = onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    found = [s for s in every if f"{s.domain}.{s.name}".lstrip(".") in supported]
    found = [s for s in found if s.domain or s.since_version >= OLDEST_OPSET]
    return sorted(found, key=lambda s: (s.domain, s.name, s.since_version))


@cache
def seeds():
    """Models with their inputs, by operator. Those with subgraphs count as operators too."""
    found = defaultdict(list)
    for name, case in onnx_nodes.cases().items():
        if "expanded" in name:
            continue
        model = onnx_nodes.model_of(case)
        if onnx_nodes.is_numeric(model):
            inputs, _ = onnx_nodes.data_sets(case)[0]
            if sum(array.size for array in inputs) <= _LARGEST_SEED:
                found[model.graph.node[-1].op_type].append((model, inputs))
    return found


def _seed(rng):
    """Inputs often become constants, so that their values reach the lowering."""
    original, inputs = rng.choice(rng.choice(list(seeds().values())))
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for position, array in reversed(list(enumerate(inputs))):
        if rng.random() < (0.75 if position and array.size <= 8 else 0.15):
            name = model.graph.input.pop(position).name
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def _nodes(graph):
    inner = (_nodes(a.g) for node in graph.node for a in node.attribute if a.HasField("g"))
    return [*graph.node, *(node for nodes in inner for node in nodes)]


def _resize_list(items, rng, *spares):
    """Drop, repeat or swap an item of a repeated field."""
    changed = list(items)
    place = rng.randrange(len(changed) or 1)
    match rng.randrange(4):
        case 0:
            del changed[place : place + 1]
        case 1:
            changed.append(rng.choice([*changed, *spares]))
        case 2:
            changed[place : place + 1] = [rng.choice([*changed, *spares])]
        case 3:
            rng.shuffle(changed)
    items[:] = changed


def _change_attribute(model, rng):
    node = rng.choice(_nodes(model.graph))
    if not node.attribute:
        return _change_extents(model, rng)
    attribute, chance = rng.choice(node.attribute), rng.random()
    if chance < 0.1:
        node.attribute.remove(attribute)
    elif chance < 0.15:
        attribute.type = rng.choice(onnx.AttributeProto.AttributeType.values())
    elif attribute.ints and chance < 0.8:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(_INTEGERS)
    elif attribute.ints:
        _resize_list(attribute.ints, rng, 1)
    elif attribute.type == attribute.INT:
        attribute.i = rng.choice(_INTEGERS)
    elif attribute.type == attribute.FLOAT:
        attribute.f = rng.choice(_REALS)
    elif attribute.type == attribute.STRING:
        letters = list(attribute.s)
        _resize_list(letters, rng, ord("."))
        attribute.s = bytes(letters)
    elif attribute.HasField("t"):
        _change_tensor(attribute.t, rng)
    elif attribute.type == attribute.GRAPH:
        values = rng.choice([attribute.g.input, attribute.g.output])
        del values[rng.randrange(len(values) or 1) :]
    return None


def _borrow_attribute(model, rng):
    """From another test of the same operator, which makes combinations that no test has."""
    node = model.graph.node[-1]
    other, _ = rng.choice(seeds().get(node.op_type) or [(model, ())])
    for borrowed in list(other.graph.node[-1].attribute):
        if all(attribute.name != borrowed.name for attribute in node.attribute):
            node.attribute.append(borrowed)


def _change_constant(model, rng):
    if model.graph.initializer:
        _change_tensor(rng.choice(model.graph.initializer), rng)
    else:
        _change_extents(model, rng)


def _change_tensor(tensor, rng):
    array = onnx.numpy_helper.to_array(tensor).copy()
    if array.size and rng.random() < 0.8:
        number = rng.choice(_INTEGERS if array.dtype.kind in "biu" else _REALS)
        with np.errstate(all="ignore"):
            array.flat[rng.randrange(array.size)] = np.array(number).astype(array.dtype)
    else:
        array = np.resize(array, rng.choice([(), (0,), (1,), (array.size + 1,), (1, *array.shape)]))
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _shapes(model):
    return [value.type.tensor_type.shape.dim for value in model.graph.input]


def _change_extents(model, rng):
    """Mostly in every input at once, so that they still agree."""
    extents = [extent for shape in _shapes(model) for extent in shape]
    if not extents:
        return
    chosen, new = rng.choice(extents), rng.choice(_EXTENTS)
    for extent in [e for e in extents if e == chosen] if rng.random() < 0.7 else [chosen]:
        extent.Clear()
        if new is not None:
            setattr(extent, "dim_param" if isinstance(new, str) else "dim_value", new)


def _change_rank(model, rng):
    shapes, grows = _shapes(model), rng.random() < 0.5
    for shape in rng.sample(shapes, rng.choice([len(shapes), min(len(shapes), 1)])):
        if grows:
            shape.add(dim_value=rng.choice([1, 2]))
        else:
            del shape[rng.choice([0, 1, -1, -1]) :]


def _change_types(model, rng):
    """Mostly in every input and output at once."""
    types = [value.type.tensor_type for value in (*model.graph.input, *model.graph.output)]
    chosen, new = rng.choice(types), rng.choice([1, 2, 3, 6, 7, 9, 10, 11, rng.randrange(28)])
    alike = [type for type in types if type.elem_type == chosen.elem_type]
    for type in alike if rng.random() < 0.8 else [chosen]:
        type.elem_type = new


def _change_wiring(model, rng):
    node = rng.choice(_nodes(model.graph))
    _resize_list(node.input if rng.random() < 0.8 else node.output, rng, "")


def _change_operator(model, rng):
    rng.choice(_nodes(model.graph)).op_type = rng.choice(_operators())


@cache
def _operators():
    return sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def _change_opset(model, rng):
    rng.choice(model.opset_import).version = rng.randrange(5, 27)

"""Models of one `ai.onnx.ml` operator, seeded ensembles, and comparison with ONNX Runtime."""

import numpy as np

import ranvier.ort
from tests.support.onnx_text import assert_agree, compiled_on, onnx, oracle

helper = onnx.helper
MODES = "LEQ", "LT", "GTE", "GT", "EQ", "NEQ"


def value_info(name, x):
    """With an open number of rows."""
    dtype = np.dtype(object) if x.dtype.kind in "US" else x.dtype
    shape = ["rows", *x.shape[1:]] if x.ndim > 1 else x.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def node(type, inputs, outputs, **attributes):
    """Arrays become lists, unless the attribute is one that takes a tensor."""
    domain = "" if onnx.defs.has(type) else "ai.onnx.ml"
    tensors = {"nodes_splits", "leaf_weights", "membership_values"}
    tensors |= {"nodes_modes"} if type == "TreeEnsemble" else set()
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            is_tensor = name in tensors or name.endswith("tensor")
            attributes[name] = onnx.numpy_helper.from_array(value) if is_tensor else value.tolist()
    given = {name: value for name, value in attributes.items() if value != []}
    return helper.make_node(type, inputs.split(), outputs.split(), domain=domain, **given)


def model_of(nodes, inputs, outputs, version=3, **constants):
    graph = helper.make_graph(
        nodes,
        "main",
        inputs,
        [onnx.ValueInfoProto(name=name) for name in outputs.split()],
        [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def single(type, x, version=3, **attributes):
    outputs = "label scores" if type.endswith("Classifier") else "y"
    nodes = [node(type, "x", outputs, **attributes)]
    return model_of(nodes, [value_info("x", x)], outputs, version)


def agree(model, *arrays, devices=("cpu", "reference"), tolerance=1e-5):
    session = oracle(model)
    for device in devices:
        compiled = compiled_on(model, device)
        for x in arrays:
            assert_agree(compiled.run(x), session.run(None, {"x": x}), tolerance)


def sessions_agree(model, *feeds, tolerance=1e-5):
    theirs, ours = oracle(model), ranvier.ort.InferenceSession(model.SerializeToString())
    for feed in feeds:
        for have, want in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert type(have) is type(want)
            if isinstance(want, list):
                assert [list(row) for row in have] == [list(row) for row in want]
                have, want = (np.array([[*row.values()] for row in x]) for x in (have, want))
            assert_agree([have], [want], tolerance)
    return ours, theirs


def coarse(random, *shape):
    """Few distinct values, so that features often equal thresholds."""
    return (random.integers(-4, 5, shape) / 2).astype(np.float32)


def awkward_rows(random, rows, features):
    x = coarse(random, rows, features)
    odd = np.array([np.nan, np.nan, np.inf, -np.inf, -0.0, 1e-42, -1e-42], np.float32)
    return np.where(random.random(x.shape) < 0.2, random.choice(odd, x.shape), x)


def random_trees(random, trees, features, depth, modes=("LEQ",), growth=0.8, draw=coarse):
    """The `nodes_` attributes, and each leaf's tree and node. A branch splits with `growth`."""
    rows = []
    for tree in range(trees):
        levels = [0]
        for number, level in enumerate(levels):
            splits = level < depth and (number == 0 or random.random() < growth)
            rows.append((tree, number, *((len(levels), len(levels) + 1) if splits else (0, 0))))
            levels += [level + 1] * (2 * splits)
    owners, numbers, passed, failed = np.array(rows).T
    is_leaf, tests = passed == 0, random.choice([f"BRANCH_{mode}" for mode in modes], len(rows))
    nodes = {
        "nodes_treeids": owners,
        "nodes_nodeids": numbers,
        "nodes_truenodeids": passed,
        "nodes_falsenodeids": failed,
        "nodes_featureids": random.integers(0, features, len(rows)),
        "nodes_values": draw(random, len(rows)),
        "nodes_modes": np.where(is_leaf, "LEAF", tests),
        "nodes_missing_value_tracks_true": random.integers(0, 2, len(rows)),
    }
    return nodes, (owners[is_leaf], numbers[is_leaf])


def random_votes(random, prefix, leaves, targets, style):
    """Each leaf votes for `all` targets, for one by its `tree`, or for `any` one."""
    trees, nodes = leaves
    if style == "all":
        chosen = np.tile(np.arange(targets), len(trees))
        trees, nodes = np.repeat(trees, targets), np.repeat(nodes, targets)
    else:
        chosen = trees % targets if style == "tree" else random.integers(0, targets, len(trees))
    weights = random.normal(size=len(trees)).astype(np.float32)
    names = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights"))
    return dict(zip(names, (trees, nodes, chosen, weights), strict=True))

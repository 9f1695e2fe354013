"""Seeded random ensembles, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import ranvier
from tests.support.classical import (
    MODES,
    agree,
    awkward_rows,
    coarse,
    random_trees,
    random_votes,
    single,
)
from tests.support.onnx_text import compiled_on, load

TRANSFORMS = "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"
STYLES = "all", "tree", "any"


def regressor(random, x, trees=9, targets=1, style="all", depth=4, modes=MODES, **changes):
    nodes, leaves = random_trees(random, trees, x.shape[-1], depth, modes)
    attributes = nodes | random_votes(random, "target", leaves, targets, style) | changes
    return single("TreeEnsembleRegressor", x, n_targets=targets, **attributes)


@pytest.mark.parametrize("seed", range(12))
def test_regressors(seed):
    random = np.random.default_rng(seed)
    trees, targets = (1, 3, 8, 21)[seed % 4], (1, 3, 19)[seed % 3]
    # ONNX Runtime drops the base value of a target that no leaf votes for.
    style = random.choice(STYLES[1:]) if seed % 2 == 0 else "all"
    x = awkward_rows(random, 70, int(random.choice([1, 5, 300])))
    model = regressor(
        random,
        x,
        trees,
        targets,
        style,
        depth=int(random.choice([1, 4, 9])),
        aggregate_function=random.choice(["SUM", "AVERAGE", "MIN", "MAX"]),
        post_transform=random.choice(TRANSFORMS[:3]),
        base_values=coarse(random, targets * (seed % 2)),
    )
    agree(model, x, x[:1], x[:0])


@pytest.mark.parametrize("mode", MODES)
def test_sums_have_the_bits_of_onnx_runtime(mode):
    random = np.random.default_rng(MODES.index(mode))
    x = awkward_rows(random, 200, 4)
    nodes, leaves = random_trees(random, 16, 4, 3, [mode], draw=lambda r, n: awkward_rows(r, n, 1))
    nodes["nodes_values"] = nodes["nodes_values"].ravel()
    votes = random_votes(random, "target", leaves, 1, "all")
    agree(single("TreeEnsembleRegressor", x, n_targets=1, **nodes, **votes), x, tolerance=0)


@pytest.mark.parametrize("style", STYLES)
def test_any_thread_count_gives_the_same_bits(style):
    random = np.random.default_rng(0)
    x = awkward_rows(random, 5003, 40)
    model = load(regressor(random, x, 19, 3, style))
    one, three = (model.compile(["cpu"], threads, fallback=False) for threads in (1, 3))
    np.testing.assert_array_equal(one.run(x), three.run(x))
    np.testing.assert_array_equal(one.run(x[-1:])[0], three.run(x)[0][-1:])


def test_thresholds_in_double():
    random = np.random.default_rng(0)
    x = coarse(random, 99, 3) + random.integers(-1, 2, (99, 3)) * 1e-12
    nodes, leaves = random_trees(random, 9, 3, 4, MODES)
    votes = random_votes(random, "target", leaves, 1, "all")
    exact = nodes.pop("nodes_values") + random.integers(-1, 2, len(nodes["nodes_modes"])) * 1e-12
    attributes = {"n_targets": 1, "nodes_values_as_tensor": exact, **nodes, **votes}
    doubles = single("TreeEnsembleRegressor", x, **attributes)
    agree(doubles, x)
    # A float32 is compared with the threshold itself, and not with the nearest float32.
    rounded = x.astype(np.float32)
    found = compiled_on(single("TreeEnsembleRegressor", rounded, **attributes)).run(rounded)
    np.testing.assert_allclose(found, compiled_on(doubles).run(rounded.astype(float)), atol=1e-5)


def test_integers_and_lone_leaves():
    random = np.random.default_rng(0)
    x, (nodes, leaves) = random.integers(-2, 3, (9, 4)), random_trees(random, 3, 4, 3)
    votes = random_votes(random, "class", leaves, 3, "all")
    agree(single("TreeEnsembleClassifier", x, classlabels_int64s=[0, 1, 2], **nodes, **votes), x)
    x = x.astype(np.float32)
    agree(regressor(random, x, depth=0), x)


@pytest.mark.parametrize("seed", range(8))
def test_classifiers(seed):
    random = np.random.default_rng(seed)
    x, classes = awkward_rows(random, 50, 6), (3, 17)[seed % 2]
    nodes, leaves = random_trees(random, (2, 17)[seed // 4], 6, 4, MODES)
    model = single(
        "TreeEnsembleClassifier",
        x,
        **nodes,
        **random_votes(random, "class", leaves, classes, STYLES[seed % 3]),
        classlabels_int64s=random.permutation(classes) * 3,
        post_transform=TRANSFORMS[seed % 4],
        base_values=coarse(random, classes * (seed in (0, 4, 5))),
    )
    agree(model, x)


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
@pytest.mark.parametrize("voted", ["first", "second", "all", "any"])
def test_conventions_for_two_classes(voted, transform):
    random = np.random.default_rng(0)
    x, (nodes, leaves) = coarse(random, 50, 6), random_trees(random, 2, 6, 3)
    votes = random_votes(random, "class", leaves, 2, "all" if voted == "all" else "any")
    if voted in ("first", "second"):
        votes["class_ids"][:] = voted == "second"
    for is_positive, bases in itertools.product([False, True], range(3)):
        if (voted, bases) == ("any", 1):
            continue  # ONNX Runtime leaves one of the scores unwritten.
        weights = abs(votes["class_weights"]) / 2 if is_positive else votes["class_weights"]
        model = single(
            "TreeEnsembleClassifier",
            x,
            **nodes | votes | {"class_weights": weights},
            classlabels_int64s=[0, 1],
            post_transform=transform,
            base_values=[0.125, -0.25][:bases],
        )
        agree(model, x, devices=["cpu" if is_positive and not bases else "reference"])


@pytest.mark.parametrize("seed", range(4))
def test_the_newer_spelling_with_sets(seed):
    random = np.random.default_rng(seed)
    dtype, count, trees = (np.float32, np.float64)[seed % 2], 15, 3
    x = awkward_rows(random, 80, 3).astype(dtype)
    # ONNX Runtime takes only sets of whole numbers.
    x = np.where(np.isinf(x), 0, np.round(2 * x) + 4)
    children = np.arange(1, 2 * count + 1).reshape(count, 2)
    is_leaf = np.tile(children >= count, (trees, 1))
    firsts = np.repeat(np.arange(trees), count)[:, None]
    children = np.tile(children, (trees, 1)) + np.where(is_leaf, firsts - count, 0) + firsts * count
    modes = random.choice([0, 1, 2, 3, 6, 6], trees * count).astype(np.uint8)
    sets = [[*np.unique(random.integers(0, 9, 5)), np.nan] for _ in range((modes == 6).sum())]
    model = single(
        "TreeEnsemble",
        x,
        version=5,
        n_targets=2,
        aggregate_function=seed,
        post_transform=seed // 3 * 3,
        tree_roots=np.arange(trees) * count,
        nodes_modes=modes,
        nodes_featureids=random.integers(0, 3, len(modes)),
        nodes_splits=random.integers(0, 9, len(modes)).astype(dtype),
        nodes_truenodeids=children[:, 0],
        nodes_falsenodeids=children[:, 1],
        nodes_trueleafs=is_leaf[:, 0].astype(int),
        nodes_falseleafs=is_leaf[:, 1].astype(int),
        nodes_missing_value_tracks_true=random.integers(0, 2, len(modes)),
        membership_values=np.concatenate(sets).astype(dtype),
        leaf_targetids=random.integers(0, 2, is_leaf.sum()),
        leaf_weights=random.normal(size=is_leaf.sum()).astype(dtype),
    )
    agree(model, x)
    if seed == 0:
        # ONNX Runtime has these two the other way round from the standard.
        powers = np.exp(compiled_on(model).run(x)[0])
        (transform,) = (a for a in model.graph.node[0].attribute if a.name == "post_transform")
        for number, total in ((1, powers.sum(1, keepdims=True)), (2, 1 + powers)):
            transform.i = number
            np.testing.assert_allclose(compiled_on(model).run(x)[0], powers / total, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "circle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "tree 0 has no node 7"),
        ({"nodes_nodeids": [0, 1, 1]}, "same number"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature -1"),
        ({"nodes_featureids": [2, 0, 0]}, "reads feature 2"),
        ({"nodes_featureids": [0]}, "must be 3 nodes_featureids"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "unknown mode"),
        ({"target_ids": [0, 1]}, "not one of the 1"),
    ],
)
def test_damaged_trees_are_refused(changes, message):
    x = np.zeros((1, 2), np.float32)
    with pytest.raises((ranvier.ModelError, ranvier.ShapeError), match=message):
        compiled_on(regressor(np.random.default_rng(0), x, 1, depth=1, **changes)).run(x)

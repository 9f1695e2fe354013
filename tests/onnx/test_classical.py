"""The `ai.onnx.ml` operators other than trees, and strings, against ONNX Runtime."""

import pickle

import numpy as np
import pytest

import ranvier
from tests.support import commands
from tests.support.classical import (
    agree,
    helper,
    model_of,
    node,
    sessions_agree,
    single,
    value_info,
)
from tests.support.onnx_text import compiled_on, floats, load, onnx

X = floats(37, 5)
TRANSFORMS = "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"
KERNELS = "LINEAR", "POLY", "RBF", "SIGMOID"
WORDS = np.array([["b", "é"], ["unheard of", "a"], ["", "a"]], object)
TYPES = onnx.TensorProto


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rows", [1, 3])
def test_linear_models(rows, transform):
    weights = {"coefficients": floats(rows * 5), "intercepts": floats(rows)}
    weights["post_transform"] = transform
    agree(single("LinearRegressor", X, targets=rows, **weights), X)
    labels = [7, 3, 5][: max(rows, 2)]
    agree(single("LinearClassifier", X, classlabels_ints=labels, **weights), X, X[:1])


def test_probit():
    x = np.array([[0.001], [0.2], [0.5], [0.7], [0.99]], np.float32)
    agree(single("LinearRegressor", x, coefficients=[1.0], post_transform="PROBIT"), x)


@pytest.mark.parametrize("kernel", KERNELS)
def test_support_vector_regressors(kernel):
    model = single(
        "SVMRegressor",
        X,
        kernel_type=kernel,
        kernel_params=[0.25, 0.5, 2.0],
        n_supports=7,
        support_vectors=floats(35),
        coefficients=floats(7),
        rho=[0.25],
        one_class=int(kernel == "SIGMOID"),
    )
    agree(model, X)


@pytest.mark.parametrize(
    ("classes", "kernel", "transform", "has_probabilities"),
    [
        (2, "RBF", "NONE", False),
        (2, "LINEAR", "LOGISTIC", False),
        (2, "LINEAR", "SOFTMAX", False),
        (2, "RBF", "NONE", True),
        (4, "POLY", "NONE", False),
        (4, "RBF", "NONE", True),
    ],
)
def test_support_vector_classifiers(classes, kernel, transform, has_probabilities):
    counts, pairs = [3, 1, 4, 2][:classes], classes * (classes - 1) // 2
    model = single(
        "SVMClassifier",
        X,
        kernel_type=kernel,
        kernel_params=[0.125, 0.5, 3.0],
        vectors_per_class=counts,
        support_vectors=floats(sum(counts) * 5),
        coefficients=floats(sum(counts) * (classes - 1)),
        rho=floats(pairs) / 4,
        classlabels_ints=[9, 2, 4, 3][:classes],
        post_transform=transform,
        prob_a=floats(pairs * has_probabilities, seed=1) * 3,
        prob_b=floats(pairs * has_probabilities, seed=2),
    )
    agree(model, X, X[:1], X[:0])


@pytest.mark.parametrize("classes", [2, 3])
def test_support_vector_classifiers_without_vectors(classes):
    attributes = {"coefficients": floats(classes * 5), "rho": [0.25], "kernel_params": [0.0] * 3}
    agree(single("SVMClassifier", X, classlabels_ints=[9, 2, 4][:classes], **attributes), X)


GAPS = np.array([[np.nan, 2, -0.0], [0, 0, 0], [-1, -2, -4], [3, np.nan, 1e9]], np.float32)
WHOLE = np.array([[0, 2, -1], [7, 2**40, 3]])
FEATURES = [
    ("Scaler", X, {"offset": floats(5), "scale": floats(5, seed=1)}),
    ("Scaler", WHOLE, {"offset": [0.5], "scale": [3.0]}),
    *(("Normalizer", GAPS, {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Imputer", GAPS, {"imputed_value_floats": floats(3), "replaced_value_float": np.nan}),
    ("Imputer", WHOLE, {"imputed_value_int64s": [5], "replaced_value_int64": 2}),
    ("Binarizer", X, {"threshold": 0.25}),
    ("OneHotEncoder", WHOLE, {"cats_int64s": [3, 0, 2, 3]}),
    ("OneHotEncoder", X, {"cats_int64s": [1, 0, -(2**50)]}),
    ("FeatureVectorizer", X, {"inputdimensions": [3]}),
    ("FeatureVectorizer", WHOLE, {"inputdimensions": [4]}),
    ("LabelEncoder", WHOLE, {"keys_int64s": [2**40, -1, 7], "values_floats": [1.0, 2.0, 3.0]}),
    ("LabelEncoder", GAPS, {"keys_floats": [np.nan, 0.0, 2.0, 2.0], "values_int64s": [4, 5, 6, 7]}),
    ("LabelEncoder", GAPS, {"keys_floats": [np.nan, -4.0], "values_int64s": [4, 5], "version": 4}),
    ("LabelEncoder", WHOLE, {"keys_int64s": [0, 2], "values_strings": ["a", "b"]}),
    ("LabelEncoder", WHOLE, {"classes_strings": ["a", "b", "c"], "version": 1}),
    ("LabelEncoder", WORDS, {"classes_strings": ["a", "b"], "default_int64": 9, "version": 1}),
    ("LabelEncoder", WORDS, {"keys_strings": ["é", ""], "values_strings": ["b", "c"]}),
    (
        "LabelEncoder",
        WORDS,
        {
            "keys_tensor": WORDS[0],
            "values_tensor": np.array([1, 2], np.int16),
            "default_tensor": np.array([-7], np.int16),
            "version": 4,
        },
    ),
    ("OneHotEncoder", WORDS, {"cats_strings": ["é", "a", "b"]}),
    ("CategoryMapper", WORDS, {"cats_strings": ["a", "b", "a"], "cats_int64s": [4, 5, 6]}),
    ("CategoryMapper", WHOLE, {"cats_strings": ["a"], "cats_int64s": [2], "default_string": "?"}),
]


@pytest.mark.parametrize(("type", "x", "attributes"), FEATURES, ids=[case[0] for case in FEATURES])
def test_features(type, x, attributes):
    agree(single(type, x, **attributes), x, tolerance=1e-6)


def test_data_that_an_operator_refuses():
    with pytest.raises(ranvier.DataError, match="category"):
        compiled_on(single("OneHotEncoder", WORDS, cats_strings=["a"], zeros=0)).run(WORDS)
    with pytest.raises(ranvier.DataError, match="NaN"):
        compiled_on(single("Binarizer", GAPS)).run(GAPS)


def moving_strings():
    nodes = [
        node("ArrayFeatureExtractor", "x first", "left"),
        node("Gather", "x second", "right", axis=1),
        node("Constant", "", "a", value_string="a"),
        node("Equal", "right a", "is_a"),
        node("Where", "is_a left other", "chosen"),
        node("Concat", "chosen right", "joined", axis=1),
        node("Cast", "joined", "cast", to=TYPES.STRING),
        node("Reshape", "cast flat", "y"),
        node("Equal", "left right", "same"),
    ]
    constants = {"first": [0], "second": [1], "flat": [-1], "other": np.array(["z"], object)}
    return model_of(nodes, [value_info("x", WORDS)], "y same", **constants)


def test_strings_that_the_model_has_never_seen_are_moved_and_compared():
    strangers = np.array([["p", "p"], ["p", "q"], [None, np.nan], ["x\0", "a"]], object)
    feeds = WORDS, strangers, WORDS.astype(str), WORDS[:0]
    agree(moving_strings(), *feeds)
    sessions_agree(moving_strings(), *({"x": x} for x in (*feeds, WORDS.tolist())))


def test_strings_through_executions_and_pickles():
    compiled = pickle.loads(pickle.dumps(compiled_on(moving_strings())))
    expected = ["z", "é", "unheard of", "a", "", "a"]
    assert compiled.run({"x": WORDS.tolist()})[0].tolist() == expected
    with compiled.execution() as execution:
        execution.set_input("x", WORDS)
        execution.compute()
        assert execution.output("y").tolist() == expected
        found = [y.tolist() for y, _ in execution.burst([WORDS[:1], {"x": WORDS[1:2]}])]
        assert found == [expected[:2], expected[2:4]]
    with pytest.raises(ranvier.InputError, match="give strings"):
        compiled.run(X[:, :2])


@pytest.mark.parametrize("labels", [["no", "yes"], ["c", "a", "b"], [5, 1, 3]])
def test_zip_map(labels):
    count, is_text = len(labels), isinstance(labels[0], str)
    weights = {"coefficients": floats(count * 5), "intercepts": floats(count)}
    weights["classlabels_strings" if is_text else "classlabels_ints"] = labels
    keys = {"classlabels_strings" if is_text else "classlabels_int64s": labels}
    nodes = [
        node("LinearClassifier", "x", "label scores", **weights),
        node("ZipMap", "scores", "zipped", **keys),
        node("Identity", "zipped", "maps"),
    ]
    model = model_of(nodes[:2], [value_info("x", X)], "label zipped")
    ours, theirs = sessions_agree(model, {"x": X}, {"x": X[:1]}, {"x": X[:1]}, {"x": X[:0]})
    assert [y.type for y in ours.get_outputs()] == [y.type for y in theirs.get_outputs()]
    values = ours.run_with_ort_values(None, {"x": ranvier.ort.OrtValue.ortvalue_from_numpy(X)})
    assert [y.data_type() for y in values] == [y.type for y in theirs.get_outputs()]
    # Outside a session, the scores stay a matrix in the order of the model's labels.
    label, scores = compiled_on(model_of(nodes, [value_info("x", X)], "label maps")).run(X)
    assert label.tolist() == [labels[i] for i in scores.argmax(1)]


@pytest.mark.parametrize(
    ("type", "attributes", "entries"),
    [
        ("DictVectorizer", {"string_vocabulary": ["b", "a", "c"]}, {"a": 1.5, "q": 2.0, "c": 3.0}),
        ("DictVectorizer", {"int64_vocabulary": [4, 9, 4]}, {4: 1.5, 5: 2.0}),
        ("CastMap", {"cast_to": "TO_INT64"}, {9: 1.5, 2: -2.5, 5: 7.0}),
        ("CastMap", {"map_form": "SPARSE", "max_map": 6}, {9: 1.5, 2: -2.5, 5: 7.0}),
    ],
)
def test_maps_as_inputs(type, attributes, entries):
    codes = {str: TYPES.STRING, int: TYPES.INT64, float: TYPES.FLOAT}
    first = next(iter(entries.items()))
    key, value = (codes[item.__class__] for item in first)
    declared = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
    nodes = [node(type, "x", "y", **attributes)]
    model = model_of(nodes, [helper.make_value_info("x", declared)], "y")
    ours, theirs = sessions_agree(model, {"x": entries}, {"x": dict([first])})
    assert ours.get_inputs()[0].type == theirs.get_inputs()[0].type
    (found,) = compiled_on(model).run(list(entries), list(entries.values()))
    np.testing.assert_array_equal(found, theirs.run(None, {"x": entries})[0])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Cast", "x", "y", to=TYPES.FLOAT)], "between strings and numbers"),
        ([node("Add", "x x", "y")], r"\(Add\): it is not supported on strings"),
        ([node("OneHotEncoder", "x", "y", cats_int64s=[1])], "takes numbers"),
    ],
)
def test_codes_are_never_taken_for_numbers(nodes, message):
    with pytest.raises(ranvier.Error, match=message):
        load(model_of(nodes, [value_info("x", WORDS)], "y"))


def test_the_commands_give_strings(tmp_path):
    labels = {"classlabels_strings": ["a", "longer", "the longest"]}
    weights = {"coefficients": floats(15), "intercepts": floats(3)}
    nodes = [
        node("LinearClassifier", "x", "label scores", **weights, **labels),
        node("ZipMap", "scores", "maps", **labels),
    ]
    model = model_of(nodes, [value_info("x", X)], "label maps")
    onnx.save(model, path := tmp_path / "model.onnx")
    np.save(rows := tmp_path / "rows.npy", X)
    expected = compiled_on(model).run(X)[0].tolist()
    assert commands.report("run", path, rows)["outputs"][0]["strings"] == expected
    commands.ranvier("run", path, rows, "-o", tmp_path / "y.npz")
    assert np.load(tmp_path / "y.npz")["label"].tolist() == expected
    commands.ranvier("batch", path, rows, "-o", tmp_path / "out")
    stored = map(np.load, (tmp_path / "out").rglob("*.npy"))
    assert [y.ravel().tolist() for y in stored if y.dtype.kind == "U"] == [expected]
    for against in ("reference", "onnxruntime"):
        commands.ranvier("compare", path, rows, "--against", against)

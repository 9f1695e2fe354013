"""Real exports of classical models, against ONNX Runtime."""

import numpy as np
import pytest

from tests.support.classical import sessions_agree
from tests.support.exports import classes_of, export, lightgbm, skl2onnx, sklearn, table, xgboost
from tests.support.onnx_text import compiled_on

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X, Y = table(300, 6)
NEW = table(200, 6, seed=1)[0]
TARGETS = {
    "number": Y,
    "two": classes_of(Y, 2),
    "three": classes_of(Y, 3) * 2 + 1,
    "yes or no": np.array(["yes", "no"])[classes_of(Y, 2)],
    "words": np.array(["low", "middling", "high"])[classes_of(Y, 3)],
}
BOOSTING = {"n_estimators": 10, "n_jobs": 1, "verbosity": 0}
LIGHT = BOOSTING | {"verbosity": -1}
ESTIMATORS = [
    (sklearn.linear_model.LinearRegression(), "number"),
    (sklearn.linear_model.LogisticRegression(), "yes or no"),
    (sklearn.linear_model.LogisticRegression(), "three"),
    (sklearn.svm.LinearSVC(), "three"),
    (sklearn.svm.SVR(), "number"),
    (sklearn.svm.SVC(), "words"),
    (sklearn.svm.SVC(probability=True, random_state=0), "three"),
    (sklearn.svm.OneClassSVM(), "two"),
    (sklearn.naive_bayes.GaussianNB(), "words"),
    (sklearn.tree.DecisionTreeClassifier(random_state=0), "words"),
    (sklearn.ensemble.RandomForestClassifier(10, random_state=0), "yes or no"),
    (sklearn.ensemble.RandomForestRegressor(10, random_state=0), "number"),
    (sklearn.ensemble.GradientBoostingClassifier(n_estimators=10, random_state=0), "two"),
    (sklearn.ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0), "three"),
    (sklearn.ensemble.IsolationForest(n_estimators=2, random_state=0), "two"),
    (lightgbm.LGBMRegressor(**LIGHT), "number"),
    (lightgbm.LGBMClassifier(**LIGHT), "two"),
    (lightgbm.LGBMClassifier(**LIGHT), "words"),
    (xgboost.XGBRegressor(**BOOSTING), "number"),
    (xgboost.XGBClassifier(**BOOSTING), "two"),
]


def with_gaps(x):
    return np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.float32("nan"), x)


def check(model, *feeds):
    compiled_on(model)
    sessions_agree(model, *feeds)


@pytest.mark.parametrize(
    ("estimator", "target"), ESTIMATORS, ids=[f"{type(e).__name__}-{t}" for e, t in ESTIMATORS]
)
def test_estimators(estimator, target):
    takes_gaps = not type(estimator).__module__.startswith("sklearn")
    x, new = (with_gaps(X), with_gaps(NEW)) if takes_gaps else (X, NEW)
    check(export(estimator.fit(x, TARGETS[target]), x), {"X": new}, {"X": new[:1]})


def test_categories_in_lightgbm():
    x, new = (np.column_stack([np.floor(abs(each[:, 0]) * 6), each[:, 1:]]) for each in (X, NEW))
    estimator = lightgbm.LGBMRegressor(**LIGHT, min_data_per_group=1, cat_smooth=1)
    model = export(estimator.fit(x, np.sin(x[:, 0] * 5) + Y, categorical_feature=[0]), x)
    assert b"BRANCH_EQ" in model.SerializeToString()
    check(model, {"X": with_gaps(new)})


def test_a_pipeline_of_numbers_and_strings():
    types = skl2onnx.common.data_types

    def columns(x, towns):
        town, size = (np.array(towns, object)[classes_of(x[:, i], len(towns))] for i in (2, 3))
        return {"age": with_gaps(x[:, 0]), "pay": x[:, 1], "town": town, "size": size}

    numbers = sklearn.pipeline.make_pipeline(
        sklearn.impute.SimpleImputer(), sklearn.preprocessing.StandardScaler()
    )
    ordinal = sklearn.preprocessing.OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=-1
    )
    steps = sklearn.compose.make_column_transformer(
        (numbers, [0, 1]),
        (sklearn.preprocessing.OneHotEncoder(handle_unknown="ignore"), [2, 3]),
        (ordinal, [3]),
    )
    whole = sklearn.pipeline.make_pipeline(
        steps, sklearn.ensemble.RandomForestClassifier(10, random_state=0)
    )
    whole.fit(np.column_stack([*columns(X, ["Oslo", "Łódź", "Cork"]).values()]), TARGETS["words"])
    feed = {n: x[:, None] for n, x in columns(NEW, ["Cork", "Lima", "Łódź", "Oslo"]).items()}
    kinds = {"f": types.FloatTensorType, "O": types.StringTensorType}
    declared = [(name, kinds[x.dtype.kind]([None, 1])) for name, x in feed.items()]
    model = skl2onnx.convert_sklearn(whole, initial_types=declared)
    check(model, feed)
    expected = whole.predict(np.hstack([*feed.values()]))
    assert compiled_on(model).run(feed)[0].tolist() == expected.tolist()


def test_a_pipeline_that_takes_a_dictionary():
    types = skl2onnx.common.data_types
    rows = [dict(zip("abcdef", row, strict=True)) for row in X.tolist()]
    whole = sklearn.pipeline.make_pipeline(
        sklearn.feature_extraction.DictVectorizer(sparse=False), sklearn.linear_model.Ridge()
    )
    declared = types.DictionaryType(types.StringTensorType([1]), types.FloatTensorType([]))
    model = skl2onnx.convert_sklearn(whole.fit(rows, Y), initial_types=[("X", declared)])
    check(model, {"X": rows[0]}, {"X": {"c": 2.0, "z": 1.0}})

"""Tree ensembles from their own libraries' exporters, through `InferenceSession.run`.

Each call gets rows that the last ones did not, as in a service. With one row given again and again,
the processor would learn every branch that ONNX Runtime takes.
"""

import itertools
import re
import time

import numpy as np

import ranvier.ort
from benchmarks.tables import CHECK, Table, duration, ratio, text
from ranvier.tools.measuring.startup import empty_cache
from ranvier.tools.measuring.timing import interleave

FEATURES, FITTED_ROWS, ROWS = 30, 4000, (1, 10_000)
TABLE = Table(
    "Tree ensembles",
    [
        text("Model", 44, "model"),
        text("Rows", 6, "rows"),
        text("Threads", 7, "threads"),
        duration("Ranvier", "ranvier"),
        duration("ONNX Runtime", "onnxruntime"),
        ratio("Ratio", "ratio"),
        duration("Compile", "compile"),
        CHECK,
    ],
)


def estimators():
    """Each with its number of classes, if it has any, and whether it ends in `ZipMap`."""
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
    from xgboost import XGBClassifier, XGBRegressor

    light, forest = {"verbosity": -1, "n_jobs": 1}, RandomForestClassifier(random_state=0)
    boosted = GradientBoostingRegressor(max_features=3, random_state=0)
    return {
        "XGBoost, 500 trees of depth 6": (XGBRegressor(n_estimators=500, n_jobs=1), 0, False),
        "XGBoost, 100 trees, 2 classes": (XGBClassifier(n_jobs=1), 2, False),
        "LightGBM, 500 trees of 31 leaves": (LGBMRegressor(n_estimators=500, **light), 0, False),
        "LightGBM, 500 trees, 5 classes": (LGBMClassifier(**light), 5, False),
        "Gradient boosting, 100 trees of depth 3": (boosted, 0, False),
        "Random forest, 100 full trees, 3 classes": (forest, 3, False),
        "Random forest, the same with ZipMap": (forest, 3, True),
    }


def measure(settings):
    from tests.support.exports import classes_of, export, table

    x, y = table(FITTED_ROWS, FEATURES)
    for name, (estimator, classes, zipmap) in estimators().items():
        if re.search(settings.filter, name):
            estimator.fit(x, classes_of(y, classes) if classes else y)
            model = export(estimator, x, zipmap).SerializeToString()
            yield from compare(name, model, table(max(ROWS), FEATURES, seed=1)[0], settings)


def compare(name, model, x, settings):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    for threads in settings.threads:
        theirs = _session(onnxruntime, model, threads)
        with empty_cache():
            started = time.perf_counter()
            ours = _session(ranvier.ort, model, threads)
            ours.run(None, {"X": x[:1]})
            compile_seconds = time.perf_counter() - started
        for rows in ROWS:
            feeds = [{"X": part} for part in np.split(x, len(x) // rows)]
            calls = {"ranvier": _cycling(ours, feeds), "onnxruntime": _cycling(theirs, feeds)}
            times = {key: t.median for key, t in interleave(calls, settings.seconds).items()}
            pairs = zip(ours.run(None, feeds[0]), theirs.run(None, feeds[0]), strict=True)
            yield {
                "model": name,
                "rows": rows,
                "threads": threads,
                **times,
                "ratio": times["onnxruntime"] / times["ranvier"],
                "compile": compile_seconds,
                "correct": all(np.allclose(*map(_matrix, pair), atol=1e-5) for pair in pairs),
            }


def _session(runtime, model, threads):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return runtime.InferenceSession(model, options)


def _cycling(session, feeds):
    endless = itertools.cycle(feeds)
    return lambda: session.run(None, next(endless))


def _matrix(output):
    return [list(row.values()) for row in output] if isinstance(output, list) else output

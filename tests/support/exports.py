"""Small models that scikit-learn, LightGBM and XGBoost fit, as their own exporters write them."""

import numpy as np

from tests.support import needs

# Its modules load when they are first named.
sklearn = needs.module("sklearn", "scikit-learn")
skl2onnx = needs.module("skl2onnx", "skl2onnx")
onnxmltools = needs.module("onnxmltools", "onnxmltools")
lightgbm = needs.module("lightgbm", "lightgbm")
xgboost = needs.module("xgboost", "xgboost-cpu")


def table(rows, features, seed=0):
    """Features, and a target that depends on all of them."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, features)).astype(np.float32)
    weights = np.random.default_rng(features).normal(size=features) / np.sqrt(features)
    return x, np.sin(2 * x) @ weights + x[:, 0] * x[:, 1] / 2 + random.normal(size=rows) / 8


def classes_of(y, count):
    return np.searchsorted(np.quantile(y, np.arange(1, count) / count), y)


def export(fitted, x, zipmap=True):
    library = type(fitted).__module__.partition(".")[0]
    if library == "sklearn":
        options = {"zipmap": False} if not zipmap and hasattr(fitted, "classes_") else None
        return skl2onnx.to_onnx(
            fitted, x[:1], options=options, target_opset={"": 21, "ai.onnx.ml": 3}
        )
    from onnxmltools.convert.common.data_types import FloatTensorType

    types = [("X", FloatTensorType([None, x.shape[1]]))]
    if library == "xgboost":
        return onnxmltools.convert_xgboost(fitted, initial_types=types)
    return onnxmltools.convert_lightgbm(fitted, initial_types=types, zipmap=zipmap)

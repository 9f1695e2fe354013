from tests.tflite.fuzzing import damaged_models, exercise


def test_damaged_models_raise_only_our_errors():
    outcomes = [exercise(data) for data in damaged_models(seed=0, count=800)]
    assert any(outcomes)
    assert not all(outcomes)

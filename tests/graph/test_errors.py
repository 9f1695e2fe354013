import pickle

from ranvier.graph.errors import ResultCode, ShapeError


def test_an_error_gives_place_cause_and_remedy():
    error = ShapeError("too short", where="model, operator 1", remedy="pad it")
    assert str(error) == "model, operator 1\n  cause:  too short\n  remedy: pad it"


def test_a_name_cannot_steer_a_terminal():
    assert "\x1b" not in str(ShapeError("no tensor '\x1b[2J'"))


def test_an_error_survives_another_process():
    error = ShapeError("too short", where="here", code=ResultCode.OP_FAILED)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.code) == (ShapeError, str(error), ResultCode.OP_FAILED)

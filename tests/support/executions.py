"""Executions that are ready to run."""

from tests.support.sketches import floats, looper

X = floats(1, 2, 3, 4)


def bound(compiled, x=X, **options):
    execution = compiled.execution(**options)
    execution.set_input(0, x)
    return execution


def endless(device="cpu"):
    return bound(looper().compile([device]), 1, loop_timeout=None)

"""How much room a model's constants take once it is compiled."""

from ranvier.model import internals


def stored_bytes(model):
    (step,) = internals.plan(model.compile(["cpu"], threads=1, fallback=False)).steps
    image = step.executable.image
    return image.constants.nbytes + sum(weight.nbytes for weight in image.weights)

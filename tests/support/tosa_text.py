"""Writes small TOSA modules as MLIR text, without the chore of repeating types."""

import numpy as np

import ranvier


def tensor(shape, element="f32"):
    extents = ["*"] if shape is None else ["?" if n is None else n for n in shape]
    return f"tensor<{''.join(f'{n}x' for n in extents)}{element}>"


def array(*values):
    return f"array<i64: {', '.join(map(str, values))}>"


def load(text, **options):
    return ranvier.load(text.encode(), **options)


def compiled_on(model, device, **options):
    """With no other device to fall back on, a result proves that this one ran."""
    return model.compile([device], fallback=False, **options)


def run(text, *inputs, device="reference"):
    return compiled_on(load(text), device).run(*inputs)


class Function:
    """Results are unranked unless a type is given."""

    def __init__(self):
        self.types, self.parameters, self.lines = {}, [], []

    def input(self, name, shape, element="f32"):
        self.types[f"%{name}"] = tensor(shape, element)
        self.parameters.append(f"%{name}: {tensor(shape, element)}")
        return f"%{name}"

    def add(self, kind, *operands, type="tensor<*xf32>", results=1, **attributes):
        names = [f"%{len(self.types) + i}" for i in range(results)]
        self.types.update(dict.fromkeys(names, type))
        listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
        self.lines.append(
            f'{", ".join(names)} = "tosa.{kind}"({", ".join(operands)}) {{{listed}}} '
            f": ({self._types(operands)}) -> ({self._types(names)})"
        )
        return names[0] if results == 1 else names

    def constant(self, values, element="f32"):
        type = tensor(np.shape(values), element)
        return self.add("const", type=type, values=f"dense<{np.asarray(values).tolist()}> : {type}")

    def ones(self, *shape):
        return self.add("const", type=tensor(shape), values=f"dense<1.0> : {tensor(shape)}")

    def shape(self, *sizes):
        values = f"dense<{list(sizes)}> : tensor<{len(sizes)}xindex>"
        return self.add("const_shape", type=f"!tosa.shape<{len(sizes)}>", values=values)

    def convolve(self, kind, x, weights, **attributes):
        zero = self.constant([0.0])
        operands = x, self.ones(*weights), self.ones(1), zero, zero
        return self.add(kind, *operands, acc_type="f32", **attributes)

    def conv2d(self, x, size=3, stride=1, channels=3):
        window = {"pad": array(0, 0, 0, 0), "stride": array(stride, 1), "dilation": array(1, 1)}
        return self.convolve("conv2d", x, (channels, size, 1, channels), **window)

    def returning(self, *results):
        return "\n".join(
            [
                f"func.func @main({', '.join(self.parameters)}) -> ({self._types(results)}) {{",
                *self.lines,
                f"return {', '.join(results)} : {self._types(results)}",
                "}",
            ]
        )

    def _types(self, names):
        return ", ".join(self.types[name] for name in names)

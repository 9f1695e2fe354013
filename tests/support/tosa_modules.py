"""Seeded random MLIR modules with much of each type left out, and `mlir-opt` to judge them."""

import math
import random
import re
import subprocess
from typing import NamedTuple

from tests.support import needs
from tests.support.tosa_text import array, tensor

GENERIC = "--mlir-print-op-generic"
SHAPE = re.compile(r"(?<=tensor<)(?:[\d?*]+x)*")
_SEPARATOR = "// -----\n"


def mlir_opt(texts, *options):
    """Each module as Debian's `mlir-opt` prints it. One process takes them all."""
    command = [needs.program("mlir-opt-22", "mlir-22-tools"), "--allow-unregistered-dialect"]
    done = subprocess.run(
        [*command, "--split-input-file", "--mlir-disable-threading", *options],
        input=f"\n{_SEPARATOR}".join(texts),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[:3000]
    printed = done.stdout.split(_SEPARATOR)
    assert len(printed) == len(texts)
    return printed


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str


class RandomModule:
    """Each operator has a `test.id`. `shared` has those of the operators whose results go to a
    foreign operator, which keeps its declared types, or to a function."""

    def __init__(self, seed, *, foreign):
        self.rng, self.has_foreign = random.Random(seed), foreign
        self.lines, self.functions, self.parameters = [], [], []
        self.count, self.shared = 0, set()
        values = [self.input([self.rng.randint(1, 6) for _ in range(4)])]
        for _ in range(self.rng.randint(3, 9)):
            values.append(self.step(self.rng.choice(values[-2:]), depth=0))
        results = [values[-1], self.rng.choice(values)]
        names, types = ", ".join(x.name for x in results), ", ".join(x.type for x in results)
        self.text = "\n".join(
            [
                f"func.func @main({', '.join(self.parameters)}) -> ({types}) {{",
                *self.lines,
                f"return {names} : {types}",
                "}",
                *self.functions,
            ]
        )

    def vague(self, shape, element="f32"):
        if self.rng.random() < 0.5:
            return tensor(None, element)
        return tensor([n if self.rng.random() < 0.2 else None for n in shape], element)

    def new(self, shape, type):
        self.count += 1
        return Value(f"%v{self.count}", tuple(shape), type)

    def input(self, shape, element="f32"):
        write = self.vague if shape and self.rng.random() < 0.5 else tensor
        x = self.new(shape, write(shape, element))
        self.parameters.append(f"{x.name}: {x.type}")
        return x

    def add(self, name, operands, shape, type=None, regions="", **attributes):
        y = self.new(shape, type or self.vague(shape))
        listed = "".join(f"{key} = {value}, " for key, value in attributes.items())
        self.lines.append(
            f'{y.name} = "{name}"({", ".join(x.name for x in operands)}) {regions} '
            f"{{{listed}test.id = {self.count}}} : ({', '.join(x.type for x in operands)}) "
            f'-> {y.type} loc("layer{self.count}")'
        )
        return y

    def constant(self, shape, element="f32", value="0.0"):
        type = tensor(shape, element)
        return self.add("tosa.const", [], shape, type, values=f"dense<{value}> : {type}")

    def sizes(self, *sizes):
        values = f"dense<{list(sizes)}> : tensor<{len(sizes)}xindex>"
        return self.add("tosa.const_shape", [], (), f"!tosa.shape<{len(sizes)}>", values=values)

    def region(self, parameter, make, terminator="tosa.yield"):
        outer, self.lines = self.lines, []
        inner = [self.new(parameter.shape, parameter.type)] if parameter else []
        y = make(*inner)
        body, self.lines = "\n".join(self.lines), outer
        label = "".join(f"^bb0({x.name}: {x.type}):" for x in inner)
        return f'{{ {label}\n{body}\n"{terminator}"({y.name}) : ({y.type}) -> ()\n}}'

    def share(self, x):
        self.shared.add(int(x.name[2:]))
        return x

    def step(self, x, depth):
        steps = [self.same, self.reduce, self.concat, self.move, self.window, self.product]
        steps += [self.branch, self.loop] * (depth < 2)
        steps += [self.foreign, self.foreign, self.call] * self.has_foreign
        step = self.reduce if math.prod(x.shape) > 10**5 else self.rng.choice(steps)
        return step(x, depth) if step in (self.branch, self.loop) else step(x)

    def same(self, x, type=None):
        other = self.input([self.rng.choice([1, n]) for n in x.shape])
        type = type or self.vague(x.shape)
        # MLIR's verifier broadcasts the ranked operands alone, and holds the result to that.
        is_refused = ("*" in x.type) != ("*" in other.type) and "*" not in type
        if is_refused or self.rng.random() < 0.2:
            return self.add(self.rng.choice(["tosa.exp", "tosa.identity"]), [x], x.shape, type)
        return self.add("tosa.maximum", self.rng.sample([x, other], 2), x.shape, type)

    def reduce(self, x):
        axis = self.rng.randrange(4)
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return self.add("tosa.reduce_sum", [x], shape, axis=f"{axis} : i32")

    def concat(self, x):
        axis, more = self.rng.randrange(4), self.rng.randint(1, 3)
        other, shape = list(x.shape), list(x.shape)
        other[axis], shape[axis] = more, shape[axis] + more
        return self.add("tosa.concat", [x, self.input(other)], shape, axis=f"{axis} : i32")

    def move(self, x):
        rng, (n, h, w, c) = self.rng, x.shape
        match rng.randrange(6):
            case 0:
                order = rng.sample(range(4), 4)
                perms = f"array<i32: {str(order)[1:-1]}>"
                return self.add("tosa.transpose", [x], [x.shape[i] for i in order], perms=perms)
            case 1:
                sizes = self.sizes(n, rng.choice([-1, h * w]), 1, c)
                return self.add("tosa.reshape", [x, sizes], (n, h * w, 1, c))
            case 2:
                widths = self.sizes(0, 0, 1, 2, 0, 1, 0, 0)
                return self.add("tosa.pad", [x, widths, self.constant([1])], (n, h + 3, w + 1, c))
            case 3:
                return self.add("tosa.tile", [x, self.sizes(1, 2, 1, 3)], (n, 2 * h, w, 3 * c))
            case 4:
                bounds = self.sizes(0, h // 2, 0, 0), self.sizes(n, rng.choice([-1, 1]), 1, -1)
                rows = h - h // 2 if "-1, 1, -1" in self.lines[-1] else 1
                return self.add("tosa.slice", [x, *bounds], (n, rows, 1, c))
        grid = self.sizes(4, 2, 1, 1), self.sizes(-1, 0), self.sizes(1, 0)
        mode = "#tosa.resize_mode<BILINEAR>"
        return self.add("tosa.resize", [x, *grid], (n, 2 * h, w, c), mode=mode)

    def window(self, x):
        n, h, w, c = x.shape
        stride = self.rng.choice([s for s in (1, 2, 3) if (h - 1) % s == 0])
        moves, rows = {"pad": array(1, 0, 0, 0), "stride": array(stride, 1)}, (h - 1) // stride + 1
        kind = self.rng.choice(["max_pool2d", "conv2d", "depthwise_conv2d", "transpose_conv2d"])
        if kind == "max_pool2d":
            x = self.add("tosa.abs", [x], x.shape, tensor((None,) * 4))  # Unranked, MLIR crashes.
            return self.add(f"tosa.{kind}", [x], (n, rows, w, c), kernel=array(2, 1), **moves)
        weights, shape = (3, 2, 1, c), (n, rows, w, 3)
        if kind == "transpose_conv2d":
            shape = (n, (h - 1) * stride + 3, w, 3)
            moves["out_pad"] = moves.pop("pad")
        else:
            moves["dilation"] = array(1, 1)
        if kind == "depthwise_conv2d":
            weights, shape = (2, 1, c, 2), (n, rows, w, 2 * c)
        zero = self.constant([1])
        # MLIR 22 miscounts both the window and the channels of unknown transposed filters.
        filters = self.constant(weights) if "out_pad" in moves else self.input(weights)
        operands = x, filters, self.input([shape[3]]), zero, zero
        return self.add(f"tosa.{kind}", operands, shape, acc_type="f32", **moves)

    def product(self, x):
        (n, h, w, c), zero = x.shape, self.constant([1])
        rows = self.add("tosa.reshape", [x, self.sizes(n, -1, c)], (n, h * w, c))
        y = self.add("tosa.matmul", [rows, self.input((n, c, 2)), zero, zero], (n, h * w, 2))
        return self.add("tosa.reshape", [y, self.sizes(n, h, -1, 2)], (n, h, w, 2))

    def branch(self, x, depth):
        """The other arm may give another shape, so the result's type states none."""
        shapes = []

        def arm(inner):
            shapes.append((y := self.step(inner, depth + 1)).shape)
            return self.add("tosa.abs", [y], y.shape, tensor(None))

        regions = f"({self.region(x, arm)}, {self.region(x, arm)})"
        flag = self.input((), "i1")
        y = self.add("tosa.cond_if", [flag, x], shapes[0], tensor(None), regions)
        return y if shapes[0] == shapes[1] else x

    def loop(self, x, depth):
        is_growing, flag = self.rng.random() < 0.3, self.input((), "i1")
        x = self.add("tosa.abs", [x], x.shape, tensor(None))

        def body(inner):
            if is_growing:
                return self.add("tosa.concat", [inner, x], x.shape, x.type, axis="0 : i32")
            return self.same(inner, x.type)

        regions = f"({self.region(x, lambda _: flag)}, {self.region(x, body)})"
        y = self.add("tosa.while_loop", [x], x.shape, x.type, regions)
        return x if is_growing else y

    def foreign(self, x):
        x = self.add("tosa.abs", [x], x.shape)  # On a region's own parameter, MLIR crashes.
        match self.rng.randrange(4):
            case 0:
                return self.add("tensor.cast", [x], x.shape)
            case 1:
                x = self.share(self.add("tosa.abs", [x], x.shape, tensor(x.shape)))
                return self.add("math.sqrt", [x], x.shape, x.type)
            case 2:
                type = self.vague(x.shape)
                inside = self.region(None, lambda: self.share(self.same(x, type)), "scf.yield")
                return self.add("scf.execute_region", [], x.shape, type, f"({inside})")
        return self.add("my.operator", [self.share(x)], x.shape, map="affine_map<(i) -> (i)>")

    def call(self, x):
        x = self.add("tosa.abs", [x], x.shape)
        name, type = f"@f{self.count}", self.vague(x.shape)
        self.functions.append(
            f"func.func private {name}(%a: {x.type}) -> {type} {{\n"
            f"%b = tosa.tanh %a : ({x.type}) -> {type}\nreturn %b : {type}\n}}"
        )
        return self.add("func.call", [self.share(x)], x.shape, type, callee=name)

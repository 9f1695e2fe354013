"""Models of any chosen size in each of the ways that a limit bounds, in every format."""

import flatbuffers

from ranvier import nnapi
from tests.support import onnx_text
from tests.support.tflite_models import Model, Spec

VECTOR = Spec((4,))
MLIR_VECTOR = "tensor<4xf32>"


def sharing(model):
    """The file, in which a table that is listed many times is stored once."""
    builder, offsets = flatbuffers.Builder(), {}

    def once(table):
        pack = table.Pack
        table.Pack = lambda _: (
            offsets.get(id(table)) or offsets.setdefault(id(table), pack(builder))
        )

    for graph in model.root.subgraphs:
        for operator in {id(operator): operator for operator in graph.operators}.values():
            once(operator)
    builder.Finish(model.root.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def tflite_unary(shape, count=1):
    model = Model()
    model.outputs(model.op("ABS", [model.input(Spec(shape))], Spec(shape)))
    model.table.operators *= count
    return sharing(model)


def tflite_calls(depth, width):
    """Each subgraph calls the next `width` times."""
    model = Model()
    for graph in [model, *(model.subgraph() for _ in range(depth))]:
        x = graph.input(VECTOR)
        for _ in range(width if graph.index < depth else 0):
            x = graph.op(
                "STABLEHLO_COMPOSITE", [x], VECTOR, decompositionSubgraphIndex=graph.index + 1
            )
        graph.outputs(graph.op("TANH", [x], VECTOR))
    return model.to_bytes()


def mlir_unary(shape, count=1):
    type = f"tensor<{''.join(f'{n}x' for n in shape)}f32>"
    lines = "".join(f"%{i + 1} = tosa.abs %{i} : ({type}) -> {type}\n" for i in range(count))
    return f"func.func @main(%0: {type}) -> {type} {{\n{lines}return %{count} : {type}\n}}".encode()


def mlir_calls(depth, width):
    def function(level):
        steps = [f"func.call @f{level + 1}(%{i})" for i in range(width if level < depth else 0)]
        steps.append(f"tosa.tanh %{len(steps)}")
        lines = (
            f"%{i + 1} = {step} : ({MLIR_VECTOR}) -> {MLIR_VECTOR}\n"
            for i, step in enumerate(steps)
        )
        return (
            f"func.func @{f'f{level}' if level else 'main'}(%0: {MLIR_VECTOR}) -> {MLIR_VECTOR} "
            f"{{\n{''.join(lines)}return %{len(steps)} : {MLIR_VECTOR}\n}}\n"
        )

    return "".join(map(function, range(depth + 1))).encode()


def onnx_unary(shape, count=1):
    lines = "".join(f"x{i + 1} = Abs(x{i}) " for i in range(count))
    text = f"(float{list(shape)} x0) => (float[] x{count}) {{ {lines} }}"
    return onnx_text.parse(text).SerializeToString()


def onnx_calls(depth, width):
    def body(level):
        count = width if level < depth else 0
        calls = "".join(f"x{i + 1} = local.f{level + 1}(x{i}) " for i in range(count))
        return f"{{ {calls} y = Tanh(x{count}) }}"

    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    functions = (f"{header} f{level} (x0) => (y) {body(level)}" for level in range(1, depth + 1))
    text = f"(float[4] x0) => (float[4] y) {body(0)} {' '.join(functions)}"
    return onnx_text.parse(text).SerializeToString()


def nnapi_unary(shape, count=1):
    builder = nnapi.ModelBuilder()
    first = last = builder.add_operand(nnapi.OperandType.TENSOR_FLOAT32, shape)
    for _ in range(count):
        x, last = last, builder.add_operand(nnapi.OperandType.TENSOR_FLOAT32, shape)
        builder.add_operation(nnapi.OperationType.ABS, [x], [last])
    builder.identify_inputs_and_outputs([first], [last])
    return builder.finish()

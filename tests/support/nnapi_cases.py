"""NNAPI's conformance cases, run through the public API by the rules of their README."""

import copy
import gzip
import json
import math
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

import ranvier
from ranvier import nnapi
from ranvier.formats.nnapi import ON_REFERENCE

DTYPES = {
    "FLOAT32": np.float32,
    "FLOAT16": np.float16,
    "INT32": np.int32,
    "UINT32": np.uint32,
    "BOOL": np.bool_,
    "BOOL8": np.bool_,
    "QUANT8_ASYMM": np.uint8,
    "QUANT8_ASYMM_SIGNED": np.int8,
    "QUANT8_SYMM": np.int8,
    "QUANT8_SYMM_PER_CHANNEL": np.int8,
    "QUANT16_ASYMM": np.uint16,
    "QUANT16_SYMM": np.int16,
}
NO_SIGNED_FORM = {"HASHTABLE_LOOKUP", "LSH_PROJECTION", "PAD_V2", "CAST", "QUANTIZED_16BIT_LSTM"}
DEADLINES = (
    ranvier.ResultCode.MISSED_DEADLINE_TRANSIENT,
    ranvier.ResultCode.MISSED_DEADLINE_PERSISTENT,
)


def load_cases(folder):
    cases = []
    for path in sorted(folder.glob("*/*.jsonl.gz")):
        with gzip.open(path, "rt") as lines:
            cases += map(json.loads, lines)
    return cases


def operations_of(case):
    return {operation["type"] for graph in case["subgraphs"] for operation in graph["operations"]}


def main_operation(case):
    """The one under test. Others surround it, to steer or feed it or to copy tensors."""
    main = [operation["type"] for operation in case["subgraphs"][0]["operations"]]
    steering = [name for name in main if name in ("IF", "WHILE")]
    return (steering or [name for name in main if name != "ADD"] or main)[-1]


def ports(case, role):
    main = case["subgraphs"][0]
    return [main["operands"][index] for index in main[role]]


def dtype_of(operand):
    return np.dtype(DTYPES[operand["type"].removeprefix("TENSOR_")])


def contents(operand, key="data"):
    return np.array(operand[key]).astype(dtype_of(operand)).reshape(operand["dims"])


def inputs_of(case):
    return [contents(operand) if operand["data"] else None for operand in ports(case, "inputs")]


def size_of(operand):
    return math.prod(operand["dims"]) * dtype_of(operand).itemsize


def build(case, index=0, unknown_outputs=False):
    graph, builder = case["subgraphs"][index], nnapi.ModelBuilder()
    for operand in graph["operands"]:
        lifetime, dims = operand["lifetime"], operand["dims"]
        if unknown_outputs and lifetime == "output":
            dims = [0] * len(dims)
        type = nnapi.OperandType["MODEL" if lifetime == "subgraph" else operand["type"]]
        i = builder.add_operand(type, dims, operand["scale"], operand["zero_point"])
        if "channel_scales" in operand:
            scales = operand["channel_scales"]
            builder.set_operand_channel_quantization(i, operand["channel_dim"], scales)
        if lifetime in ("constant", "constant_reference"):
            builder.set_operand_value(i, contents(operand))
        elif lifetime == "no_value":
            builder.set_operand_value(i, None)
        elif lifetime == "subgraph":
            builder.set_operand_value_from_model(i, build(case, operand["subgraph"]))
    for operation in graph["operations"]:
        type = nnapi.OperationType[operation["type"]]
        builder.add_operation(type, operation["inputs"], operation["outputs"])
    builder.identify_inputs_and_outputs(graph["inputs"], graph["outputs"])
    builder.relax_float32_to_float16(case["relaxed"])
    return builder.finish()


def expect(holds, message):
    if not holds:
        raise AssertionError(message)


def tolerances(case, dtype):
    operands = (operand for graph in case["subgraphs"] for operand in graph["operands"])
    if dtype.kind != "f":
        return (0 if dtype.kind == "b" else 1), 0
    has_float16 = any(operand["type"] == "TENSOR_FLOAT16" for operand in operands)
    if dtype == np.float16 or case["relaxed"] or has_float16:
        return 5 * 2**-10, 5 * 2**-10
    return 1e-5, 5 * 2**-23


def check_outputs(case, outputs):
    if case["multinomial_tolerance"]:
        return check_samples(case, outputs[0])
    for i, (operand, actual) in enumerate(zip(ports(case, "outputs"), outputs, strict=True)):
        if operand.get("ignored"):
            continue
        expected = contents(operand, "expected") if size_of(operand) else np.empty(operand["dims"])
        expect(actual.shape == expected.shape, f"output {i} has the shape {actual.shape}")
        expect(actual.dtype == dtype_of(operand), f"output {i} is {actual.dtype}")
        atol, rtol = tolerances(case, actual.dtype)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        wrong = ~np.isclose(actual, expected, rtol, atol)
        expect(not wrong.any(), f"output {i} has {actual[wrong][:4]} for {expected[wrong][:4]}")
    return None


def check_samples(case, samples):
    logits = inputs_of(case)[0].astype(np.float64)
    expect(list(samples.shape) == ports(case, "outputs")[0]["dims"], f"it gave {samples.shape}")
    for row, drawn in zip(logits, samples, strict=True):
        powers = np.exp(row - row.max())
        shares = np.bincount(drawn, minlength=len(row)) / len(drawn)
        error = np.abs(shares - powers / powers.sum()).max()
        expect(error <= case["multinomial_tolerance"], f"a class's share is off by {error:g}")


def bound(case, compiled, shortfall=0, **options):
    """An execution with a buffer of the true size for each output, or one byte if that is 0."""
    execution = compiled.execution(**options)
    for i, array in enumerate(inputs_of(case)):
        execution.set_input(i, array)
    buffers = [bytearray(max(size_of(operand), 1)) for operand in ports(case, "outputs")]
    del buffers[0][:shortfall]
    for i, buffer in enumerate(buffers):
        execution.set_output(i, buffer)
    return execution, buffers


def check_buffers(case, execution, buffers):
    outputs = []
    for i, (operand, buffer) in enumerate(zip(ports(case, "outputs"), buffers, strict=True)):
        shape = execution.output_shape(i)
        outputs.append(np.frombuffer(buffer, dtype_of(operand), math.prod(shape)).reshape(shape))
    check_outputs(case, outputs)
    # The next run must write them all again.
    for buffer in buffers:
        buffer[:] = b"\xa5" * len(buffer)


def has_empty_output(case):
    return not all(map(size_of, ports(case, "outputs")))


def run_once(case, compiled):
    check_outputs(case, compiled.run(*inputs_of(case)))


def run_reused(case, compiled):
    execution, buffers = bound(case, compiled)
    for _ in range(2):
        execution.compute()
        check_buffers(case, execution, buffers)
    timing = execution.timing
    # A GPU's clock is read only in a profile.
    if timing.hardware is not None or all(place.device != "gpu" for place in compiled.placement):
        expect(timing.hardware <= timing.driver, f"the hardware outlasted the driver: {timing}")
    expect(not execution.fallbacks, f"a device failed: {execution.fallbacks}")


def run_asynchronously(case, compiled):
    execution, buffers = bound(case, compiled)
    execution.start().result()
    check_buffers(case, execution, buffers)


def run_fenced(case, compiled):
    if has_empty_output(case):
        return
    (execution, buffers), fence = bound(case, compiled), Future()
    event = execution.start(after=[fence])
    expect(not event.done(), "it did not wait for its dependency")
    fence.set_result(None)
    event.result()
    check_buffers(case, execution, buffers)


def run_from_memory(case, compiled):
    execution, buffers = bound(case, compiled)
    for i, array in enumerate(inputs_of(case)):
        if array is not None:
            execution.set_input(i, bytearray(array.tobytes()), shape=array.shape)
    execution.compute()
    check_buffers(case, execution, buffers)


def run_as_burst(case, compiled):
    (outputs,) = compiled.execution().burst([tuple(inputs_of(case))])
    check_outputs(case, outputs)


def run_in_threads(case, compiled):
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(run_once, [case] * 10, [compiled] * 10))


def run_with_short_buffer(case, compiled):
    if size_of(ports(case, "outputs")[0]) <= 1:
        return
    execution, buffers = bound(case, compiled, shortfall=1)
    try:
        execution.compute()
    except ranvier.OutputSizeError as error:
        expect(len(error.outputs) == len(buffers), "there must be one shape for each output")
        expect(not error.outputs[0].sufficient, "output 0 is not marked as too small")
    else:
        raise AssertionError("a short buffer was accepted")


def signed_twin(case):
    """The case with int8 for uint8, or None if it has no such form."""
    graph, *others = case["subgraphs"]
    is_unsigned = any(operand["type"] == "TENSOR_QUANT8_ASYMM" for operand in graph["operands"])
    if others or len(graph["operations"]) > 1 or operations_of(case) & NO_SIGNED_FORM:
        return None
    if not is_unsigned:
        return None
    twin = copy.deepcopy(case)
    for operand in twin["subgraphs"][0]["operands"]:
        if operand["type"] == "TENSOR_QUANT8_ASYMM":
            operand["type"] += "_SIGNED"
            operand["zero_point"] -= 128
            for key in operand.keys() & {"data", "expected"}:
                operand[key] = [number - 128 for number in operand[key]]
    return twin


def compile_on(model, device, case, **options):
    """With no fallback, so that whatever runs, runs there, unless some step has no kernel."""
    has_reference_step = not ON_REFERENCE.isdisjoint(operations_of(case))
    return model.compile([device], fallback=has_reference_step, **options)


def check_placement(compiled, device):
    moved = {place.name for place in compiled.placement if place.device not in (device, None)}
    expect(moved <= ON_REFERENCE, f"{device} did not take {sorted(moved - ON_REFERENCE)}")


def expect_failure(case, device):
    is_endless = case["subgraphs"][0]["operations"][0]["type"] == "WHILE"
    try:
        execution, _ = bound(case, compile_on(build(case), device, case), loop_timeout=1e-3)
        execution.compute()
    except ranvier.Error as error:
        expect(not is_endless or error.code in DEADLINES, f"the loop ended with {error.code!r}")
    else:
        raise AssertionError("it must fail, but ran")


def check_case(case, device, thorough=False):
    """Run one case in every mode. The two that only repeat work are left to a thorough run."""
    if case["expect_failure"]:
        return expect_failure(case, device)

    def run(case, modes, **options):
        compiled = compile_on(build(case, **options), device, case, threads=1)
        for mode in modes:
            try:
                mode(case, compiled)
            except Exception as error:
                error.add_note(f"in {case['name']}: {mode.__name__} {options or ''}")
                raise
        check_placement(compiled, device)

    run(case, [run_once, run_reused, run_asynchronously, run_fenced, run_from_memory, run_as_burst])
    if thorough:
        # A second compilation comes from the cache.
        run(case, [run_once, run_in_threads])
    if not operations_of(case) & {"RANK", "IF", "WHILE"}:
        run(case, [run_reused, run_with_short_buffer], unknown_outputs=True)
    if twin := signed_twin(case):
        run(twin, [run_once])
    return None

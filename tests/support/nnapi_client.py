"""A client of libneuralnetworks.so, from NNAPI's own signatures, that runs conformance cases."""

import ctypes
import math
import mmap
import os
import select
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ctypes import POINTER, byref, c_float, c_int32, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np

from ranvier import ResultCode
from ranvier.formats.nnapi import ON_REFERENCE
from ranvier.nnapi import OperandType, OperationType
from tests.support.nnapi_cases import (
    DEADLINES,
    check_outputs,
    contents,
    dtype_of,
    expect,
    has_empty_output,
    inputs_of,
    operations_of,
    ports,
    signed_twin,
    size_of,
)

REFERENCE = "nnapi-reference"
NOTHING = c_size_t(0)


class Type(ctypes.Structure):
    _fields_ = (
        ("type", c_int32),
        ("dimensionCount", c_uint32),
        ("dimensions", POINTER(c_uint32)),
        ("scale", c_float),
        ("zeroPoint", c_int32),
    )


class Channels(ctypes.Structure):
    _fields_ = (("channelDim", c_uint32), ("scaleCount", c_uint32), ("scales", POINTER(c_float)))


class Refused(Exception):
    def __init__(self, function, code):
        self.code = ResultCode(code)
        super().__init__(f"{function} gave {self.code.name}")


def counted(items, kind=c_uint32):
    return len(items), (kind * len(items))(*items)


def type_of(operand, dims=None):
    code = OperandType["MODEL" if operand["lifetime"] == "subgraph" else operand["type"]]
    dims = counted(operand["dims"] if dims is None else dims)
    return byref(Type(code, *dims, operand["scale"], operand["zero_point"]))


def pointed(array):
    """A buffer and its length, where None is omitted."""
    return (None, NOTHING) if array is None else (array.ctypes, c_size_t(array.nbytes))


class Client(ExitStack):
    """Frees what it has made when its block ends."""

    def __init__(self, library):
        super().__init__()
        self.library = library

    def __call__(self, function, *arguments):
        if code := self.code(function, *arguments):
            raise Refused(function, code)

    def code(self, function, *arguments):
        return getattr(self.library, f"ANeuralNetworks{function}")(*arguments)

    def get(self, kind, function, *arguments):
        self(function, *arguments, byref(result := kind()))
        return result

    def make(self, function, *arguments):
        handle = self.get(c_void_p, function, *arguments)
        group = "Event" if "start" in function else function.split("_")[0]
        self.callback(self.code, f"{group}_free", handle)
        return handle

    def keep(self, array):
        self.callback(id, array)
        return array

    def devices(self):
        count = self.get(c_uint32, "_getDeviceCount").value
        found = [self.get(c_void_p, "_getDevice", i) for i in range(count)]
        return {self.get(ctypes.c_char_p, "Device_getName", d).value.decode(): d for d in found}

    def pool(self, data):
        """A memory that starts with these bytes, and a view of it."""
        descriptor = os.memfd_create("pool")
        os.write(descriptor, data)
        both, size = mmap.PROT_READ | mmap.PROT_WRITE, c_size_t(len(data))
        memory = self.make("Memory_createFromFd", size, both, descriptor, NOTHING)
        view = np.frombuffer(mmap.mmap(descriptor, len(data)), np.uint8)
        os.close(descriptor)
        return memory, view

    def role_memory(self, compilation, role, index, dims):
        desc = self.make("MemoryDesc_create")
        self(f"MemoryDesc_add{role}Role", desc, compilation, index, c_float(1))
        self("MemoryDesc_setDimensions", desc, *counted(dims))
        self("MemoryDesc_finish", desc)
        return self.make("Memory_createFromDesc", desc)

    def model(self, case, index=0, unknown_outputs=False):
        graph, model = case["subgraphs"][index], self.make("Model_create")
        for i, operand in enumerate(graph["operands"]):
            lifetime = operand["lifetime"]
            is_unknown = unknown_outputs and lifetime == "output"
            dims = [0] * len(operand["dims"]) if is_unknown else None
            self("Model_addOperand", model, type_of(operand, dims))
            if "channel_scales" in operand:
                channels = Channels(
                    operand["channel_dim"], *counted(operand["channel_scales"], c_float)
                )
                self("Model_setOperandSymmPerChannelQuantParams", model, i, byref(channels))
            if lifetime == "constant":
                self("Model_setOperandValue", model, i, *pointed(self.keep(contents(operand))))
            elif lifetime == "constant_reference":
                memory, _ = self.pool(bytes(8) + contents(operand).tobytes())
                region = c_size_t(8), c_size_t(size_of(operand))
                self("Model_setOperandValueFromMemory", model, i, memory, *region)
            elif lifetime == "no_value":
                self("Model_setOperandValue", model, i, *pointed(None))
            elif lifetime == "subgraph":
                self(
                    "Model_setOperandValueFromModel",
                    model,
                    i,
                    self.model(case, operand["subgraph"]),
                )
        for each in graph["operations"]:
            edges = *counted(each["inputs"]), *counted(each["outputs"])
            self("Model_addOperation", model, OperationType[each["type"]], *edges)
        edges = *counted(graph["inputs"]), *counted(graph["outputs"])
        self("Model_identifyInputsAndOutputs", model, *edges)
        self("Model_relaxComputationFloat32toFloat16", model, case["relaxed"])
        self("Model_finish", model)
        return model

    def compilation(self, model, names=None, cache=None):
        if names is None:
            compilation = self.make("Compilation_create", model)
        else:
            known = self.devices()
            count, devices = counted([known[name] for name in names], c_void_p)
            compilation = self.make("Compilation_createForDevices", model, devices, count)
        if cache:
            self("Compilation_setCaching", compilation, os.fsencode(cache), bytes(32))
        self("Compilation_finish", compilation)
        return compilation

    def bound(self, case, compilation, shortfall=0):
        """An execution, and buffers of the outputs' true sizes, or of one byte if that is 0."""
        execution = self.make("Execution_create", compilation)
        for i, array in enumerate(self.keep(inputs_of(case))):
            self("Execution_setInput", execution, i, None, *pointed(array))
        sizes = [max(size_of(operand), 1) for operand in ports(case, "outputs")]
        sizes[0] -= shortfall
        buffers = self.keep([np.full(size, 0xA5, np.uint8) for size in sizes])
        for i, buffer in enumerate(buffers):
            self("Execution_setOutput", execution, i, None, *pointed(buffer))
        return execution, buffers

    def check(self, case, execution, buffers):
        outputs = []
        for i, (operand, buffer) in enumerate(zip(ports(case, "outputs"), buffers, strict=True)):
            shape = (
                c_uint32 * self.get(c_uint32, "Execution_getOutputOperandRank", execution, i).value
            )()
            if len(shape):
                self("Execution_getOutputOperandDimensions", execution, i, shape)
            outputs.append(
                np.frombuffer(buffer, dtype_of(operand), math.prod(shape)).reshape([*shape])
            )
        check_outputs(case, outputs)
        for buffer in buffers:
            buffer[...] = 0xA5


def run_once(nn, case, compilation):
    execution, buffers = nn.bound(case, compilation)
    nn("Execution_compute", execution)
    nn.check(case, execution, buffers)


def run_asynchronously(nn, case, compilation):
    execution, buffers = nn.bound(case, compilation)
    nn("Event_wait", nn.make("Execution_startCompute", execution))
    nn.check(case, execution, buffers)


def run_reused_in_a_burst(nn, case, compilation):
    """With timing, where that is allowed."""
    (execution, buffers), burst = nn.bound(case, compilation), nn.make("Burst_create", compilation)
    nn("Execution_setReusable", execution, True)
    is_measured = not nn.code("Execution_setMeasureTiming", execution, True)
    for _ in range(2):
        nn("Execution_burstCompute", execution, burst)
        nn.check(case, execution, buffers)
    if is_measured:
        hardware, driver = (nn.get(c_uint64, "Execution_getDuration", execution, n) for n in (0, 1))
        expect(hardware.value <= driver.value, "the hardware took longer than the driver")


def run_fenced(nn, case, compilation):
    if has_empty_output(case) or not has_known_outputs(case):
        return run_fenced_and_be_refused(nn, case, compilation)
    (execution, buffers), signal = nn.bound(case, compilation), os.eventfd(0)
    nn.callback(os.close, signal)
    fence = nn.make("Event_createFromSyncFenceFd", signal)
    try:
        arguments = execution, byref(fence), 1, c_uint64(0)
        event = nn.make("Execution_startComputeWithDependencies", *arguments)
        nn.callback(os.close, done := nn.get(c_int32, "Event_getSyncFenceFd", event).value)
        expect(not select.select([done], [], [], 0)[0], "it did not wait for its dependency")
    finally:
        os.eventfd_write(signal, 1)
    expect(select.select([done], [], [], 120)[0], "its descriptor did not signal")
    nn("Event_wait", event)
    return nn.check(case, execution, buffers)


def run_fenced_and_be_refused(nn, case, compilation):
    arguments = nn.bound(case, compilation)[0], None, 0, c_uint64(0), byref(c_void_p())
    if any(o["type"].startswith("TENSOR") for o in ports(case, "outputs")):
        code = nn.code("Execution_startComputeWithDependencies", *arguments)
        expect(code == ResultCode.BAD_DATA, f"unknown shapes behind a fence gave {code}")


def run_from_memories(nn, case, compilation):
    if has_empty_output(case) or not has_known_outputs(case):
        return
    execution, whole = nn.make("Execution_create", compilation), (NOTHING, NOTHING)
    for i, array in enumerate(inputs_of(case)):
        if array is None:
            nn("Execution_setInput", execution, i, None, *pointed(None))
            continue
        memory = nn.role_memory(compilation, "Input", i, array.shape)
        nn("Memory_copy", nn.pool(array.tobytes())[0], memory)
        nn("Execution_setInputFromMemory", execution, i, None, memory, *whole)
    outputs = ports(case, "outputs")
    memories = [nn.role_memory(compilation, "Output", i, o["dims"]) for i, o in enumerate(outputs)]
    for i, memory in enumerate(memories):
        nn("Execution_setOutputFromMemory", execution, i, None, memory, *whole)
    nn("Execution_compute", execution)
    pools = [nn.pool(bytes(size_of(operand))) for operand in outputs]
    for memory, (pool, _) in zip(memories, pools, strict=True):
        nn("Memory_copy", memory, pool)
    nn.check(case, execution, [view for _, view in pools])


def run_with_short_buffer(nn, case, compilation):
    if size_of(ports(case, "outputs")[0]) > 1:
        execution, _ = nn.bound(case, compilation, shortfall=1)
        codes = [nn.code("Execution_compute", execution)]
        codes.append(nn.code("Execution_getOutputOperandRank", execution, 0, byref(c_uint32())))
        expect(codes == [ResultCode.OUTPUT_INSUFFICIENT_SIZE] * 2, f"a short buffer gave {codes}")


def run_in_threads(nn, case, compilation):
    def run(_):
        with Client(nn.library) as own:
            run_once(own, case, compilation)

    with ThreadPoolExecutor(10) as threads:
        list(threads.map(run, range(10)))


def ask_for_alignments(nn, case, compilation):
    for role in ("Input", "Output"):
        for i in range(len(ports(case, f"{role.lower()}s"))):
            for what in ("Alignment", "Padding"):
                function = f"Compilation_getPreferredMemory{what}For{role}"
                size = nn.get(c_uint32, function, compilation, i).value
                expect(size.bit_count() == 1, f"{function} gave {size}")


def has_known_outputs(case):
    return all(o["dims"] or not o["type"].startswith("TENSOR") for o in ports(case, "outputs"))


def expect_failure(nn, case, names):
    is_endless = case["subgraphs"][0]["operations"][0]["type"] == "WHILE"
    try:
        execution, _ = nn.bound(case, nn.compilation(nn.model(case), names))
        nn("Execution_setLoopTimeout", execution, c_uint64(1_000_000))
        nn("Execution_compute", execution)
    except Refused as error:
        expect(not is_endless or error.code in DEADLINES, f"the loop ended with {error.code!r}")
    else:
        raise AssertionError("it must fail, but ran")


def check_case(library, case, device, thorough=False):
    """Run one case in every mode, on the device alone unless some step has no kernel there."""
    names = [REFERENCE if device == "reference" else device]
    if names != [REFERENCE] and operations_of(case) & ON_REFERENCE:
        names.append(REFERENCE)

    def run(case, modes, cache=None, **options):
        with Client(library) as nn:
            compilation = nn.compilation(nn.model(case, **options), names, cache)
            for mode in modes:
                try:
                    mode(nn, case, compilation)
                except Exception as error:
                    error.add_note(f"in {case['name']}: {mode.__name__} {options or ''}")
                    raise

    if case["expect_failure"]:
        with Client(library) as nn:
            return expect_failure(nn, case, names)
    modes = run_once, run_asynchronously, run_reused_in_a_burst, run_fenced, run_from_memories
    run(case, [*modes, ask_for_alignments])
    if thorough:
        with tempfile.TemporaryDirectory() as cache:
            run(case, [run_once], cache)
            run(case, [run_in_threads], cache)
    if not operations_of(case) & {"RANK", "IF", "WHILE"}:
        modes = run_once, run_with_short_buffer, run_fenced_and_be_refused
        run(case, modes, unknown_outputs=True)
    if twin := signed_twin(case):
        run(twin, [run_once])
    return None

"""Every function of the library, once: its name, its parameters, and what carries it out.

The header, the C glue and the checks on arguments all come from here. Parameters are written as
in C, without NNAPI's prefix, and with these additions:

    T &x        receives what the Python function returns
    T x[n]      is `n` elements; Python gets them as a list in place of both, unless T is void
    x?          may be null, though only if it has no elements

A handle arrives in Python as its object, a string as bytes, and any other pointer as an address.
"""

from __future__ import annotations

from ranvier.nnapi.library import devices, events, executions, memories
from ranvier.nnapi.library.compilations import Burst, Compilation
from ranvier.nnapi.library.declarations import Function
from ranvier.nnapi.library.descriptors import MemoryDesc
from ranvier.nnapi.library.devices import Device
from ranvier.nnapi.library.events import Event
from ranvier.nnapi.library.executions import Execution
from ranvier.nnapi.library.memories import Memory
from ranvier.nnapi.library.models import Model

HANDLES = {
    kind.__name__: kind
    for kind in (Burst, Compilation, Device, Event, Execution, Memory, MemoryDesc, Model)
}

_DEVICE, _MODEL = "const Device *device", "Model *model"
_COMPILATION, _EXECUTION, _DESC = (
    "Compilation *compilation",
    "Execution *execution",
    "MemoryDesc *desc",
)
_DEVICES = "const Device *const devices[numDevices], uint32_t numDevices"
_EDGES = (
    "uint32_t inputCount, const uint32_t inputs[inputCount],"
    " uint32_t outputCount, const uint32_t outputs[outputCount]"
)
_REGION = "const Memory *memory, size_t offset, size_t length"
_BINDING = f"{_EXECUTION}, int32_t index, const OperandType *type?"
_ROLE = f"{_DESC}, const {_COMPILATION}, uint32_t index, float frequency"
_EXTENSION = f"{_MODEL}, const char *extensionName, uint16_t code, int32_t &type"
_PREFERRED = f"const {_COMPILATION}, uint32_t index, uint32_t &bytes"

_TABLE = {
    "_getDeviceCount(uint32_t &numDevices)": devices.count,
    "_getDevice(uint32_t devIndex, Device *&device)": devices.at,
    "uint64_t _getDefaultLoopTimeout()": executions.default_loop_timeout,
    "uint64_t _getMaximumLoopTimeout()": executions.longest_loop_timeout,
    "int64_t _getRuntimeFeatureLevel()": devices.feature_level,

    f"Device_getName({_DEVICE}, const char *&name)": Device.name,
    f"Device_getVersion({_DEVICE}, const char *&version)": Device.version,
    f"Device_getType({_DEVICE}, int32_t &type)": Device.type,
    f"Device_getFeatureLevel({_DEVICE}, int64_t &featureLevel)": Device.feature_level,
    f"Device_getExtensionSupport({_DEVICE}, const char *extensionName, bool &isSupported)":
        Device.supports_extension,
    f"Device_wait({_DEVICE})": Device.wait,

    "Memory_createFromFd(size_t size, int protect, int fd, size_t offset, Memory *&memory)":
        memories.from_descriptor,
    "Memory_createFromAHardwareBuffer(const AHardwareBuffer *buffer, Memory *&memory)":
        memories.from_hardware_buffer,
    f"Memory_createFromDesc(const {_DESC}, Memory *&memory)": MemoryDesc.allocate,
    "Memory_copy(const Memory *src, const Memory *dst)": Memory.copy_to,
    "void Memory_free(Memory *memory)": Memory.free,

    "MemoryDesc_create(MemoryDesc *&desc)": MemoryDesc,
    f"MemoryDesc_addInputRole({_ROLE})": MemoryDesc.add_input_role,
    f"MemoryDesc_addOutputRole({_ROLE})": MemoryDesc.add_output_role,
    f"MemoryDesc_setDimensions({_DESC}, uint32_t rank, const uint32_t dimensions[rank]?)":
        MemoryDesc.set_dimensions,
    f"MemoryDesc_finish({_DESC})": MemoryDesc.finish,
    f"void MemoryDesc_free({_DESC})": MemoryDesc.free,

    "Model_create(Model *&model)": Model,
    f"Model_addOperand({_MODEL}, const OperandType *type)": Model.add_operand,
    f"Model_setOperandValue({_MODEL}, int32_t index, const void buffer[length]?, size_t length)":
        Model.set_value,
    f"Model_setOperandValueFromMemory({_MODEL}, int32_t index, {_REGION})":
        Model.set_value_from_memory,
    f"Model_setOperandValueFromModel({_MODEL}, int32_t index, const Model *value)":
        Model.set_value_from_model,
    f"Model_setOperandSymmPerChannelQuantParams({_MODEL}, int32_t index,"
    " const SymmPerChannelQuantParams *channelQuant)": Model.set_channel_quantization,
    f"Model_addOperation({_MODEL}, int32_t type, {_EDGES})": Model.add_operation,
    f"Model_identifyInputsAndOutputs({_MODEL}, {_EDGES})": Model.identify,
    f"Model_relaxComputationFloat32toFloat16({_MODEL}, bool allow)": Model.relax,
    f"Model_finish({_MODEL})": Model.finish,
    f"Model_getSupportedOperationsForDevices(const {_MODEL}, {_DEVICES}, bool *supportedOps)":
        Model.supported_operations,
    f"Model_getExtensionOperandType({_EXTENSION})": Model.extension_code,
    f"Model_getExtensionOperationType({_EXTENSION})": Model.extension_code,
    f"Model_setOperandExtensionData({_MODEL}, int32_t index, const void data[length]?,"
    " size_t length)": Model.set_extension_data,
    f"void Model_free({_MODEL})": Model.free,

    f"Compilation_create({_MODEL}, Compilation *&compilation)": Compilation,
    f"Compilation_createForDevices({_MODEL}, {_DEVICES}, Compilation *&compilation)": Compilation,
    f"Compilation_setPreference({_COMPILATION}, int32_t preference)": Compilation.set_preference,
    f"Compilation_setPriority({_COMPILATION}, int priority)": Compilation.set_priority,
    f"Compilation_setCaching({_COMPILATION}, const char *cacheDir, const uint8_t *token)":
        Compilation.set_caching,
    f"Compilation_setTimeout({_COMPILATION}, uint64_t duration)": Compilation.set_timeout,
    f"Compilation_finish({_COMPILATION})": Compilation.finish,
    f"Compilation_getPreferredMemoryAlignmentForInput({_PREFERRED})": Compilation.input_alignment,
    f"Compilation_getPreferredMemoryPaddingForInput({_PREFERRED})": Compilation.input_alignment,
    f"Compilation_getPreferredMemoryAlignmentForOutput({_PREFERRED})": Compilation.output_alignment,
    f"Compilation_getPreferredMemoryPaddingForOutput({_PREFERRED})": Compilation.output_alignment,
    f"void Compilation_free({_COMPILATION})": Compilation.free,

    f"Execution_create({_COMPILATION}, Execution *&execution)": Execution,
    f"Execution_setInput({_BINDING}, const void buffer[length]?, size_t length)":
        Execution.set_input,
    f"Execution_setOutput({_BINDING}, void buffer[length]?, size_t length)": Execution.set_output,
    f"Execution_setInputFromMemory({_BINDING}, {_REGION})": Execution.set_input_from_memory,
    f"Execution_setOutputFromMemory({_BINDING}, {_REGION})": Execution.set_output_from_memory,
    f"Execution_enableInputAndOutputPadding({_EXECUTION}, bool enable)": Execution.enable_padding,
    f"Execution_setReusable({_EXECUTION}, bool reusable)": Execution.set_reusable,
    f"Execution_setMeasureTiming({_EXECUTION}, bool measure)": Execution.set_measure_timing,
    f"Execution_setTimeout({_EXECUTION}, uint64_t duration)": Execution.set_timeout,
    f"Execution_setLoopTimeout({_EXECUTION}, uint64_t duration)": Execution.set_loop_timeout,
    f"Execution_compute({_EXECUTION})": Execution.compute,
    f"Execution_burstCompute({_EXECUTION}, Burst *burst)": Execution.burst_compute,
    f"Execution_startCompute({_EXECUTION}, Event *&event)": Execution.start,
    f"Execution_startComputeWithDependencies({_EXECUTION}, const Event *const dependencies[count]?,"
    " uint32_t count, uint64_t duration, Event *&event)": Execution.start_after,
    f"Execution_getOutputOperandRank({_EXECUTION}, int32_t index, uint32_t *rank)":
        Execution.output_rank,
    f"Execution_getOutputOperandDimensions({_EXECUTION}, int32_t index, uint32_t *dimensions)":
        Execution.output_dimensions,
    f"Execution_getDuration(const {_EXECUTION}, int32_t durationCode, uint64_t *duration)":
        Execution.duration,
    f"void Execution_free({_EXECUTION})": Execution.free,

    f"Burst_create({_COMPILATION}, Burst *&burst)": Burst,
    "void Burst_free(Burst *burst)": Burst.free,

    "Event_createFromSyncFenceFd(int fd, Event *&event)": events.from_descriptor,
    "Event_getSyncFenceFd(const Event *event, int *fd)": Event.duplicate_descriptor,
    "Event_wait(Event *event)": Event.wait,
    "void Event_free(Event *event)": Event.free,
}  # fmt: skip

FUNCTIONS = {
    function.name: function
    for function in (Function.parse(text, action) for text, action in _TABLE.items())
}

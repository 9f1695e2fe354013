"""Compiles a graph of known shapes into an image for the DSP."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.backends.llvm.codegen.hexagon import Hvx
from ranvier.backends.llvm.emit import emit_image
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.backends.llvm.launches import Launch
from ranvier.devices.hexagon.image import Image
from ranvier.devices.hexagon.nodes import DspNode, Source, four_dimensional
from ranvier.graph.dims import typical
from ranvier.graph.errors import DeviceError, ResultCode
from ranvier.graph.ir import Graph
from ranvier.graph.types import TensorType, u8
from ranvier.native.linker import LinkError
from ranvier.schedule.statements import Buffer, Storage

_TARGET = Hvx()
# Half of what a 32-bit processor can address, so that no offset overflows.
_MOST_BYTES = 1 << 30


def compile_image(graph: Graph) -> Image:
    # Counting packets costs a few dozen a node, and is also how the host sees progress.
    options = EntryOptions(profile=True, hosted=False)
    try:
        image, listing = emit_image(_TARGET, graph, options, pipelines=False)
    except LinkError as error:
        raise DeviceError(str(error), remedy="report this, and use the cpu device") from None
    assert not image.growing_buffers and not image.symbols
    tensors = [value.type for value in graph.inputs + graph.outputs]
    needed = image.arena_bytes + image.constants.nbytes + sum(typical(t.nbytes) for t in tensors)
    if needed > _MOST_BYTES:
        cause = f"the step needs {needed:,} bytes, and the DSP has {_MOST_BYTES:,}"
        raise DeviceError(cause, remedy="use a smaller input", code=ResultCode.OUT_OF_MEMORY)
    return Image(
        code=image.code,
        entry_offset=image.entry_offset,
        constants=image.constants,
        arena_bytes=image.arena_bytes,
        nodes=_nodes(listing.entry.launches, tensors, len(graph.inputs)),
        failures=image.failures,
    )


def _nodes(
    launches: Sequence[Launch], tensors: Sequence[TensorType], inputs: int
) -> tuple[DspNode, ...]:
    nodes: list[DspNode] = []
    # The node that last wrote each buffer. A caller's is known by its number.
    writers: dict[Buffer | int, Source] = {}

    def key(buffer: Buffer) -> Buffer | int:
        return buffer.place if buffer.storage is Storage.CALLER else buffer

    def type_of(buffer: Buffer) -> TensorType:
        if buffer.data is not None:
            return TensorType(buffer.data.dtype, buffer.data.shape)
        if buffer.storage is Storage.CALLER:
            return tensors[buffer.place]
        return buffer.type or TensorType(u8, (buffer.nbytes,))

    def append(node: DspNode, written: Buffer | int) -> None:
        outputs = tuple(type.with_shape(*four_dimensional(type.shape)) for type in node.outputs)
        nodes.append(node._replace(outputs=outputs))
        writers[written] = Source(len(nodes))

    for number in range(inputs):
        append(DspNode("input", (), (tensors[number],)), number)
    for launch in launches:
        # The result comes last. If it is also listed as an input, this node adds a part to it.
        buffers = [address.buffer for address in launch.addresses if address.buffer]
        for buffer in buffers:
            if buffer.storage is Storage.CONSTANT and buffer not in writers:
                append(DspNode("constant", (), (type_of(buffer),)), buffer)
        sources = dict.fromkeys(writers[key(b)] for b in buffers if key(b) in writers)
        node = DspNode(
            kind=launch.kernel.name.partition("_")[0].removesuffix("kernel"),
            inputs=tuple(sources),
            outputs=(type_of(buffers[-1]),),
            origins=launch.origins,
            multiply_accumulates=typical(launch.multiply_accumulates),
            bytes_moved=typical(launch.bytes_moved),
        )
        append(node, key(buffers[-1]))
    written = (writers.get(number) for number in range(inputs, len(tensors)))
    return (*nodes, *(DspNode("output", (source,) if source else (), ()) for source in written))

"""Turns a schedule's groups, copies, lone nodes and pipelines into launches of kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.block_ops import BlockGemm
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.families import rows
from ranvier.backends.llvm.families.attention.kernel import AttentionKernel
from ranvier.backends.llvm.families.blocks import BlockProduct
from ranvier.backends.llvm.families.byte_stencil import stencil_family
from ranvier.backends.llvm.families.gemm import GemmKernel
from ranvier.backends.llvm.families.loop import COUNT, PITCH, RUN, Loop, Runs
from ranvier.backends.llvm.families.normed import NormedKernel
from ranvier.backends.llvm.families.pipeline import (
    FIRST_STAGE,
    ROWS,
    Header,
    Pipeline,
    Stage,
    Window,
)
from ranvier.backends.llvm.families.pools import SeparablePool, TwoPassPool
from ranvier.backends.llvm.families.reduce import Reduction
from ranvier.backends.llvm.families.turn import Turn
from ranvier.backends.llvm.families.weave import Weave
from ranvier.backends.llvm.families.winograd import WinogradKernel
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.lone import lone_kernel
from ranvier.backends.llvm.machine_ops import Gemm, NormedGemm, Stencil, Winograd
from ranvier.backends.llvm.sloped import with_slopes
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import DataError
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.origin import Origin
from ranvier.graph.types import DType, TensorType, is_float, u8
from ranvier.ops.indexing import INDEX_OUT_OF_RANGE
from ranvier.schedule import statements
from ranvier.schedule.arena import ALIGNMENT
from ranvier.schedule.backend import Operands
from ranvier.schedule.bands import image_band, stack_band
from ranvier.schedule.expression import (
    Access,
    AnchorResult,
    Apply,
    Expression,
    Immediate,
    Load,
    Step,
)
from ranvier.schedule.fusion import Group
from ranvier.schedule.statements import Address, Move, Task, Work, temporary
from ranvier.schedule.views import View

# Rough picoseconds, which decide only how work is shared between threads and cut into bands.
_PER_PRODUCT = 25
_PER_BLOCK_PRODUCT = 6
_PER_STEP = 83
_PER_BYTE = 42
_NORMALIZE_STEPS = 8
_LONE_STEPS = 12
_FEW_CHANNELS = 8
_LONGEST_LINE = 2048
_USUAL_PIPELINE_SLOTS = 256

Generalise = Callable[[Family], tuple[Family, dict[str, Dim]]]


@dataclass(eq=False, kw_only=True)
class Launch(Task):
    """The addresses are the kernel's slots from 1 on."""

    kernel: Family
    # What each of the kernel's symbols stands for.
    sizes: dict[str, Dim] = field(default_factory=dict)
    # Other kernels, by the slots that hold their addresses.
    functions: dict[int, Family] = field(default_factory=dict)


def launch_of(work: Work) -> Launch:
    if isinstance(work, statements.Pipeline):
        return _pipeline(work)
    if isinstance(work, Move):
        size = work.runs * work.run
        return Launch(
            kernel=Runs(work.dtype, work.fills),
            sizes={str(COUNT): work.runs, str(RUN): work.run, str(PITCH): work.pitch},
            addresses=[work.source, work.destination],
            origins=(work.origin,),
            size=size,
            bytes_moved=2 * size * work.dtype.itemsize,
        )
    assert isinstance(work, Launch)
    return work


def _pipeline(pipeline: statements.Pipeline) -> Launch:
    """The slots describe the stages and the windows, and go on with the operands of those."""
    chain, inner, count = pipeline.chain, pipeline.chain.inner, len(pipeline.chain.links)
    first = FIRST_STAGE + (count + 1) * len(Stage._fields) + count * len(Window._fields)
    operands: list[Address] = []
    functions: dict[int, Family] = {}

    def slot_for(operand: Address | Family) -> int:
        if isinstance(operand, Family):
            functions[first + len(operands)] = operand
        operands.append(operand if isinstance(operand, Address) else Address(None))
        return first + len(operands) - 1

    launches, described = [launch_of(task) for task, _ in chain.layers], list[Dim]()
    for launch, (_, band) in zip(launches, chain.layers, strict=True):
        # Where the plain layers remain as an alternative, they share this kernel.
        if isinstance(launch.kernel, GemmKernel) and not band.stacked:
            launch.kernel = replace(launch.kernel, split="rows", ragged=band.work % band.tile != 0)
        operands += (Address(None, launch.sizes[name]) for name in reversed(launch.kernel.symbols))
        # The place of the fault flag, which no stage raises.
        words = slot_for(Address(None))
        slots = {a: slot_for(Address(None) if a.buffer in inner else a) for a in launch.addresses}
        ends = slots[band.source] if band.source else 0, slots[band.result]
        described += Stage(band.work, slot_for(launch.kernel), words, *ends)
    capacities = statements.capacities(chain.links, pipeline.rows)
    for i, link in enumerate(chain.links):
        border = None if link.border is None else Runs(link.border, fills=True)
        pitch = dims.maximum(link.pitch, 1)
        described += Window(
            start=pipeline.starts[i],
            capacity=capacities[i],
            pitch=link.pitch,
            written=link.written,
            first_written=link.written // pitch,
            rows=chain.layers[i].band.rows,
            length=link.length,
            read=link.read,
            first_read=link.read // pitch,
            stride=link.stride,
            reach=link.reach,
            filler=slot_for(border) if border else 0,
            fill=slot_for(chain.fills[i]),
            fill_shift=border.dtype.itemsize.bit_length() - 1 if border else 0,
        )
    last = first + len(operands) - 1
    numbers = *Header(count, pipeline.rows, pipeline.starts[-1], last), *described
    spared = sum(band.rows * band.length for _, band in chain.layers[:-1])
    return Launch(
        kernel=Pipeline(room=max(1 << last.bit_length(), _USUAL_PIPELINE_SLOTS)),
        sizes={str(ROWS): chain.layers[-1].band.rows},
        functions=functions,
        addresses=[pipeline.windows, *(Address(None, number) for number in numbers), *operands],
        origins=tuple(dict.fromkeys(origin for launch in launches for origin in launch.origins)),
        size=launches[-1].size,
        picoseconds=sum(launch.picoseconds for launch in launches),
        multiply_accumulates=sum(launch.multiply_accumulates for launch in launches),
        bytes_moved=sum(launch.bytes_moved for launch in launches) - 2 * spared,
    )


class Launcher:
    """Collects the arguments of one launch."""

    def __init__(
        self, target: Target, threads: int, generalise: Generalise, operands: Operands
    ) -> None:
        self._target, self._threads, self._generalise = target, threads, generalise
        self._operands, self._fusion = operands, operands.fusion
        self._addresses: list[Address] = []
        self._origins: dict[Origin, None] = {}
        self._fault: DataError | None = None
        self._bytes: Dim = 0

    def group(self, group: Group, destination: View) -> Launch:
        anchor, shape, target = group.anchor, group.result.shape, self._target
        if anchor is None:
            expression = self._expression(group, (1, *shape), destination)
            return self._launch(self._loop((1, *shape), expression), shape, expression.effort)
        self._origins[anchor.origin] = None
        op, x = anchor.op, anchor.inputs[0]
        if isinstance(op, Gemm | Stencil):
            return self._layer(anchor, group, destination)
        if isinstance(op, Winograd):
            return self._winograd(anchor, op, group, destination)
        if attention := anchor.output.produced_by(ops.Attention):
            return self._attention(attention, group, destination)
        if isinstance(op, BlockGemm):
            return self._block_product(anchor, op, group, destination)
        if isinstance(op, TwoPassPool):
            return self._pool(op.pool, x, group, destination)
        if isinstance(op, ops.Normalize):
            slot = self._access(self._fusion.view(x), x.dtype).slot
            epilogue = self._expression(group, shape, destination)
            normalize = rows.Normalize.over(shape, x.dtype, op, slot, epilogue)
            return self._launch(normalize, shape, _NORMALIZE_STEPS)
        assert isinstance(op, ops.Reduce | ops.ArgReduce)
        prologue = self._expression(self._fusion.prologues[anchor], (1, *x.shape))
        epilogue = self._expression(group, (1, *shape), destination)
        reduction = Reduction.over(target, op, (1, *x.shape), prologue, epilogue)
        launch = self._launch(reduction, x.shape, prologue.effort)
        launch.size = group.result.type.size
        return launch

    def copy(self, source: View, destination: View, origin: Origin) -> Launch:
        assert destination.base is not None
        self._origins[origin] = None
        shape, dtype = (1, *destination.shape), destination.base.dtype
        load = self._access(source.broadcast_to(shape), dtype)
        store = self._access(destination.broadcast_to(shape), dtype)
        return self._launch(self._loop(shape, Expression((Load(load),), store)), shape, 2)

    def lone(self, node: Node[Op]) -> Launch:
        self._origins[node.origin] = None
        x, (kernel, shape, fault) = node.inputs[0], lone_kernel(node)
        self._fault = DataError(fault, where=node.origin) if fault else None
        # A scatter's result starts as a copy of its first operand.
        for value in (*node.inputs[isinstance(node.op, ops.Scatter) :], *node.outputs):
            self._access(self._fusion.view(value), value.dtype)
        self._add_scratch(kernel)
        launch = self._launch(kernel, shape, _LONE_STEPS)
        launch.size = node.outputs[0].type.size
        if isinstance(node.op, ops.Softmax) and len(x.shape) > 2:
            source, result = self._fusion.view(x), View.whole(node.output)
            launch.band = stack_band(self._operands, source, result, work=x.shape[-2])
        return launch

    def _loop(self, shape: Shape, expression: Expression) -> Family:
        if not self._target.multiplies_high:
            expression = with_slopes(expression)
        operands = self._target, shape, expression
        return Turn.over(*operands) or Weave.over(*operands) or Loop.over(*operands)

    def _pool(self, op: ops.Pool2d, x: Value, group: Group, destination: View) -> Launch:
        self._access(self._fusion.view(x), x.dtype)
        shape, epilogue = (
            group.result.shape,
            self._expression(group, group.result.shape, destination),
        )
        kernel = SeparablePool(op, x.dtype, x.shape, shape, epilogue, len(self._addresses) + 1)
        self._add_scratch(kernel)
        return self._launch(kernel, shape, epilogue.effort + sum(op.size))

    def _add_scratch(self, kernel: Family) -> None:
        if kernel.scratch != 0:
            memory = TensorType(u8, (self._threads, kernel.scratch))
            self._addresses.append(self._operands.reserve(memory))

    def _layer(self, anchor: Node[Op], group: Group, destination: View) -> Launch:
        op, shape = anchor.op, group.result.shape
        assert isinstance(op, Gemm | Stencil)
        operands = [self._fusion.view(value) for value in anchor.inputs]
        depth, cost = operands[0].shape[3:5], 2 * _PER_PRODUCT
        if isinstance(op, Gemm):
            depth, cost = operands[0].shape[-op.depth_axes :], _PER_PRODUCT // op.dot.group
            operands[0] = operands[0].broadcast_to((*shape[:-1], *depth))
            operands[1] = operands[1].broadcast_to((*shape[:-1], *operands[1].shape[-4:]))
        accesses = [*map(self._access, operands, (value.dtype for value in anchor.inputs))]
        epilogue = self._expression(group, shape, destination)
        kernel: Family
        if isinstance(op, NormedGemm):
            normed = NormedKernel.over(self._target, op, operands[0].shape, accesses, epilogue)
            assert isinstance(normed, NormedKernel)
            kernel, cost = replace(normed, scratch_slot=self._scratch(normed.scratch)), cost // 2
        elif isinstance(op, Gemm):
            kernel = GemmKernel.over(self._target, op, operands[0].shape, accesses, epilogue)
        else:
            kernel = stencil_family(op).over(
                self._target, op, operands[0].shape, accesses, epilogue
            )
        launch = self._launch(kernel, shape, epilogue.effort)
        products = dims.product(shape) * dims.product(depth)
        launch.multiply_accumulates = products if len(operands) > 1 else 0
        launch.picoseconds += products * cost
        if self._fault or not epilogue.destination:
            return launch
        if not isinstance(kernel, GemmKernel) or not kernel.batches:
            # A product's units of work are pixels, and a stencil's are rows.
            work, tile = (dims.product(shape[2:3]), op.rows) if isinstance(op, Gemm) else (1, 1)
            launch.band = image_band(self._operands, anchor.inputs[0], destination, work, tile)
        elif len(depth) == 1 and dims.product(kernel.batches) == dims.product(shape[:-2]):
            launch.band = stack_band(self._operands, operands[0], destination, work=1)
        return launch

    def _winograd(self, anchor: Node[Op], op: Winograd, group: Group, destination: View) -> Launch:
        shape, channels = group.result.shape, dims.typical(anchor.inputs[0].shape[3])
        x, weights, parameters, *taps = (
            self._access(self._fusion.view(v), v.dtype) for v in anchor.inputs
        )
        epilogue, slot = self._expression(group, shape, destination), len(self._addresses) + 1
        lanes = self._target.lanes(op.product.dot.sums)
        kernel = WinogradKernel(
            op, lanes, shape, channels, x, weights, parameters, epilogue, slot, *taps
        )
        self._scratch(kernel.scratch)
        launch = self._launch(kernel, shape, epilogue.effort)
        launch.multiply_accumulates = dims.product(shape) * 9 * channels
        launch.picoseconds += launch.multiply_accumulates * (_PER_PRODUCT // 2)
        return launch

    def _attention(self, anchor: Node[ops.Attention], group: Group, destination: View) -> Launch:
        shape, views = group.result.shape, [self._fusion.view(value) for value in anchor.inputs]
        scores = *views[0].shape[:3], views[1].shape[2]
        views[3:] = (extra.broadcast_to(scores) for extra in views[3:])
        accesses = [*map(self._access, views, (value.dtype for value in anchor.inputs))]
        epilogue = self._expression(group, shape, destination)
        kernel = AttentionKernel.over(self._target, anchor, accesses, epilogue)
        launch = self._launch(kernel, shape, epilogue.effort)
        launch.multiply_accumulates = anchor.multiply_accumulates
        launch.picoseconds += anchor.multiply_accumulates * _PER_PRODUCT
        return launch

    def _block_product(
        self, anchor: Node[Op], op: BlockGemm, group: Group, destination: View
    ) -> Launch:
        for value in anchor.inputs:
            self._access(self._fusion.view(value), u8)
        epilogue, blocks = self._expression(group, op.shape, destination), anchor.inputs[1].shape[1]
        launch = self._launch(BlockProduct.over(op, blocks, epilogue), op.shape, epilogue.effort)
        launch.multiply_accumulates = dims.product(op.shape) * blocks * op.rows.block
        launch.picoseconds += launch.multiply_accumulates * _PER_BLOCK_PRODUCT
        return launch

    def _scratch(self, nbytes: int) -> int:
        """The slot of memory in which each thread has this many bytes."""
        self._addresses.append(temporary(TensorType(u8, (self._threads, nbytes))))
        return len(self._addresses)

    def _expression(
        self, group: Group, shape: Shape, destination: View | None = None
    ) -> Expression:
        steps: list[Step] = []
        numbers: dict[Value, int] = {}

        def number(value: Value) -> int:
            if value not in numbers:
                steps.append(self._leaf(value, group, shape))
                numbers[value] = len(steps) - 1
            return numbers[value]

        for node in reversed(group.nodes):
            self._origins[node.origin] = None
            table = None
            if isinstance(node.op, ops.Table):
                self._addresses.append(self._operands.start(self._fusion.view(node.inputs[1])))
                table = len(self._addresses)
            operands = tuple(map(number, node.inputs if table is None else node.inputs[:1]))
            numbers[node.output] = len(steps)
            steps.append(Apply(node.op, operands, node.output.dtype, table))
        number(group.result)
        written = destination and self._access(destination.broadcast_to(shape), group.result.dtype)
        return Expression(tuple(steps), written)

    def _leaf(self, value: Value, group: Group, shape: Shape) -> Step:
        if group.anchor is not None and value is group.anchor.output:
            return AnchorResult(value.dtype)
        # A float array of one element may be a learned weight, and kernels are kept on disk.
        may_be_learned = value.shape != () and is_float(value.dtype)
        if value.type.size == 1 and not may_be_learned and value.constant is not None:
            return Immediate(value.constant.tobytes(), value.dtype)
        if group.anchor is None and (line := _along_line(value, shape)):
            value = line
        return Load(self._access(self._fusion.view(value).broadcast_to(shape), value.dtype))

    def _access(self, view: View, dtype: DType) -> Access:
        if view.base is None:
            self._addresses.append(Address(None, view.offset))
        else:
            self._addresses.append(self._operands.start(view))
            elements = dims.minimum(view.base.type.size, dims.product(view.shape))
            self._bytes += elements * dtype.itemsize
        slot, lookups = len(self._addresses), []
        for lookup in view.lookups:
            index = self._access(lookup.indices, lookup.dtype)
            lookups.append((index, lookup.stride, lookup.extent))
            if lookup.extent is not None:
                self._fault = self._fault or DataError(INDEX_OUT_OF_RANGE, where=lookup.origin)
        access = Access(slot, dtype, view.strides, tuple(lookups), counts=view.base is None)
        if self._target.unaligned_scalars:
            return access
        offset = self._addresses[slot - 1].offset
        return access._replace(alignment=math.gcd(ALIGNMENT, dims.divisor(offset)))

    def _launch(self, kernel: Family, shape: Shape, steps: int) -> Launch:
        size = dims.product(shape)
        kernel, sizes = self._generalise(kernel)
        return Launch(
            kernel=kernel,
            sizes=sizes,
            addresses=self._addresses,
            origins=tuple(self._origins),
            size=size,
            picoseconds=size * steps * _PER_STEP + self._bytes * _PER_BYTE,
            bytes_moved=self._bytes,
            fault=self._fault,
        )


def _along_line(value: Value, shape: Shape) -> Value | None:
    """A constant for a few channels, repeated along a line of pixels so that vectors span them."""
    line = dims.static_shape(shape[-2:])
    if line is None or value.shape[-1:] != (value.type.size,) or value.constant is None:
        return None
    if (
        line[-1] != value.constant.size
        or not 1 < line[-1] < _FEW_CHANNELS <= line[0] <= _LONGEST_LINE
    ):
        return None
    repeated = np.broadcast_to(value.constant.ravel(), line)
    return Value(value.type.with_shape(*line), data=repeated)

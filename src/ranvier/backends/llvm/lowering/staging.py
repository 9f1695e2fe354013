"""Stores each layer's input as the layer wants it: in the type that it multiplies, with a border.

With the border in place no kernel has an edge case, and with the zero point gone none subtracts
it. Whatever produces the input writes that form directly, and its other readers convert back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ranvier import ops
from ranvier.backends.llvm.lowering.arithmetics import Form
from ranvier.backends.llvm.lowering.layers import Layer
from ranvier.backends.llvm.machine_ops import Gemm, Rebias, Stencil
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.ir import Graph, Value
from ranvier.graph.types import DType
from ranvier.ops.linear import NO_PADDING, Padding
from ranvier.ops.tensor import Tensor


class Stager:
    """`values` maps the old graph's values to the new one's, and is updated in place."""

    def __init__(
        self, builder: Builder, graph: Graph, layers: Sequence[Layer], values: dict[Value, Value]
    ) -> None:
        self._builder, self._graph, self._values = builder, graph, values
        # For each value, the widest border that any layer wants in each form.
        self._wanted: dict[Value, dict[Form, Padding]] = {}
        self._staged: dict[tuple[Value, Form], Tensor] = {}
        self._converted_already: dict[tuple[Value, Form], Tensor] = {}
        self._overread: set[Value] = set()
        for layer in layers:
            value = layer.nodes[0].inputs[0]
            forms = self._wanted.setdefault(value, {})
            forms[layer.form] = _widest(forms.get(layer.form, NO_PADDING), layer.padding)
            if layer.reads_past_rows:
                self._overread.add(value)

    def produced(self, value: Value) -> None:
        """Stage a new result at once, and let every reader use the staged copy."""
        if value not in self._wanted or value in self._graph.outputs or not _is_computed(value):
            return
        form, ((top, _), (left, _)) = next(iter(self._wanted[value].items()))
        assert value.producer is not None
        with self._builder.at(value.producer.origin):
            self._requantize_into(value, form)
            inside = self._stage(value, form)
            if inside.shape != value.shape:
                inside = inside.slice(1, top, value.shape[1]).slice(2, left, value.shape[2])
            self._values[value] = _rebiased(inside, value.dtype, -form.offset).value

    def input_of(self, layer: Layer) -> Tensor:
        """The layer's input in its form, with exactly its padding."""
        value, form = layer.nodes[0].inputs[0], layer.form
        x = self._stage(value, form)
        staged = self._wanted[value][form]
        for axis, have, want in zip((1, 2), staged, layer.padding, strict=True):
            if have != want:
                x = x.slice(axis, have[0] - want[0], want[0] + value.shape[axis] + want[1])
        return x

    def _requantize_into(self, value: Value, form: Form) -> None:
        """A layer that requantizes can add the form's offset along with its own zero point."""
        node = self._builder.nodes[-1]
        if node is not self._values[value].producer or not isinstance(node.op, Gemm | Stencil):
            return
        if (plan := node.op.rescale) and form.storage.itemsize <= 2:
            plan = plan._replace(dtype=form.storage, zero_point=plan.zero_point + form.offset)
            self._builder.nodes.pop()
            with self._builder.at(node.origin):
                stored = self._builder.add(replace(node.op, rescale=plan), *node.inputs)
            self._converted_already[value, form] = Tensor(self._builder, stored)

    def _stage(self, value: Value, form: Form) -> Tensor:
        if (value, form) not in self._staged:
            x = self._converted_already.get((value, form)) or self._converted(value, form)
            padding = self._wanted[value][form]
            if padding != NO_PADDING:
                x = x.pad([(0, 0), *padding, (0, 0)], form.fill)
            self._staged[value, form] = x
        return self._staged[value, form]

    def _converted(self, value: Value, form: Form) -> Tensor:
        source, users = value, self._graph.users
        # Converting before a reshape lets the conversion fuse into whatever comes before it.
        while (reshape := source.produced_by(ops.Reshape)) and len(users.get(source, ())) == 1:
            if reshape.inputs[0] not in users:
                break
            source = reshape.inputs[0]
        x = Tensor(self._builder, self._values.get(source, source))
        # A group may reach past the last element, so the input must not be a caller's own array.
        if value in self._overread:
            return x.apply(Rebias(form.storage, form.offset)).reshape(*value.shape)
        return _rebiased(x, form.storage, form.offset).reshape(*value.shape)


def _rebiased(x: Tensor, dtype: DType, offset: int) -> Tensor:
    return x if (dtype, offset) == (x.dtype, 0) else x.apply(Rebias(dtype, offset))


def _is_computed(value: Value) -> bool:
    kinds = ops.Elementwise, ops.Product, ops.Pool2d, ops.Reduce
    return value.producer is not None and isinstance(value.producer.op, kinds)


def _widest(a: Padding, b: Padding) -> Padding:
    rows, columns = (
        (dims.maximum(p[0], q[0]), dims.maximum(p[1], q[1])) for p, q in zip(a, b, strict=True)
    )
    return rows, columns

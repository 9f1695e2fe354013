"""The classes and functions of `ai_edge_litert.interpreter`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from ranvier.devices import registry
from ranvier.graph.errors import Error
from ranvier.graph.types import Array
from ranvier.litert.details import Details, operator_details
from ranvier.litert.errors import (
    DelegateError,
    InterpreterRuntimeError,
    InterpreterValueError,
    raising,
    recast,
)
from ranvier.litert.loans import Loan
from ranvier.litert.session import open_file
from ranvier.litert.subgraph import Shared, Subgraph, checked_index
from ranvier.native.builtin import copying
from ranvier.runtime.state import State
from ranvier.runtime.threads import default_threads


class OpResolverType(Enum):
    """All four give the results of LiteRT's reference kernels, at full speed."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class GpuDelegate:
    """Asks an interpreter for the device `gpu`."""

    @staticmethod
    def stands_for(library: str) -> bool:
        return "gpu" in os.path.basename(library).lower() and registry.has_real_gpu()


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> GpuDelegate:
    """Any but a GPU's fails, as LiteRT does on a machine without it. No library is opened."""
    if GpuDelegate.stands_for(library):
        return GpuDelegate()
    raise DelegateError(
        f"Failed to load delegate from {library}: a delegate works only inside LiteRT",
        remedy="go on without it",
    )


class Interpreter:
    """Runs a TFLite model. The arguments that tune LiteRT's delegates have no effect."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        # Going by the name also admits LiteRT's own enumeration.
        if getattr(experimental_op_resolver_type, "name", None) not in OpResolverType.__members__:
            raise InterpreterValueError(f"{experimental_op_resolver_type!r} is no OpResolverType")
        if num_threads is not None and (not isinstance(num_threads, int) or num_threads < 1):
            raise InterpreterValueError(
                f"num_threads is {num_threads!r}", remedy="give an int of at least 1, or None"
            )
        if bool(model_path) == bool(model_content):
            raise InterpreterValueError("give one of `model_path` and `model_content`")
        is_ours = [isinstance(each, GpuDelegate) for each in experimental_delegates or ()]
        if not all(is_ours):
            warnings.warn("Ranvier runs the model without the given delegates", stacklevel=2)
        with raising(InterpreterValueError):
            self._file = open_file(model_path or model_content)
        self._latest: dict[int, Callable[[], object] | None] = {}
        self._shared = Shared(
            self._file,
            State(),
            self._latest,
            threads=min(num_threads or 1, default_threads()),
            devices=("gpu",) if any(is_ours) else None,
            preserve_all_tensors=experimental_preserve_all_tensors,
            compress_zero_points=experimental_compress_quantization_zero_points,
        )
        self._subgraphs = [Subgraph(self._shared, i) for i in range(len(self._file.subgraphs))]
        self._main, self._arrays = self._subgraphs[0], self._subgraphs[0].arrays
        self._inputs, self._overwritten = self._main.allocated_inputs, self._main.overwritten
        self._loans: dict[int, Loan] = {}
        # The loans that have given a view since they were last checked.
        self._lent: set[Loan] = set()

    @property
    def experimental_compress_quantization_zero_points(self) -> bool:
        return self._shared.compress_zero_points

    def allocate_tensors(self) -> None:
        """Compile the model, unless the code for an earlier shape serves this one."""
        if self._lent:
            self._expect_no_views()
        self._main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        """With `strict`, only the extents that are -1 in the shape signature may change."""
        if self._lent:
            self._expect_no_views()
        self._main.resize(input_index, tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy in a value of exactly the tensor's type and shape."""
        # On a small model, the calls here and in the next two methods are most of a run's time.
        try:
            target, is_kept = self._inputs[tensor_index]
        except (KeyError, TypeError):
            self._main.assign(tensor_index, value)
            return
        if is_kept and tensor_index not in self._overwritten:
            self._overwritten[tensor_index] = target.tobytes()
        if not copying.into(target, value):
            self._main.assign(tensor_index, value)

    def invoke(self) -> None:
        if self._lent:
            self._expect_no_views()
        compute = self._latest.get(0)
        if compute is None:
            self._main.invoke()
            return
        self._overwritten.clear()
        try:
            compute()
        except Error as error:
            raise recast(error, InterpreterRuntimeError) from error

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A copy of any tensor. The first reading of an intermediate one compiles again."""
        try:
            array = None if subgraph_index else self._arrays[tensor_index]
        except (KeyError, TypeError):
            array = None
        if array is None:
            array = self._subgraph(subgraph_index).array(tensor_index)
        return copying.of(array) if array.ndim else array[()]

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives a view of the tensor. Keep the function, but not the view."""
        return partial(self._view, tensor_index)

    def reset_all_variables(self) -> None:
        """Put the variable tensors, such as a recurrent cell's, back to zero."""
        self._main.reset_variables()

    def get_input_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.graph.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.graph.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        return self._subgraph(subgraph_index).all_details()

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for key, signature in sorted(self._file.signatures.items())
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """The key may be left out if the model has just one signature."""
        if signature_key is None and len(self._file.signatures) == 1:
            (signature_key,) = self._file.signatures
        return SignatureRunner(self, signature_key)

    def _get_ops_details(self) -> list[Details]:
        """Private in LiteRT too, but it is how programs find a layer's tensor."""
        graph = self._main.graph
        return [operator_details(graph, index) for index in range(len(graph.operators))]

    def _subgraph(self, index: int) -> Subgraph:
        count = len(self._subgraphs)
        return self._subgraphs[checked_index(index, count, "subgraph", self._file.name)]

    def _view(self, index: int) -> Array:
        try:
            array = self._arrays[index]
        except (KeyError, TypeError):
            array = self._main.array(index)
        self._main.before_writing(index)
        loan = self._loans.get(index)
        if loan is None or loan.array is not array:
            loan = self._loans[index] = Loan(array)
        self._lent.add(loan)
        return loan.view()

    def _expect_no_views(self) -> None:
        for loan in self._lent:
            if loan.is_out():
                raise InterpreterRuntimeError(
                    "there is at least 1 reference to internal data, in an array from tensor()",
                    where=self._file.name,
                    remedy="keep tensor()'s function and not its result, or use get_tensor()",
                )
        self._lent.clear()


class SignatureRunner:
    """Calls one signature by name. It shares tensors and variables with its interpreter."""

    def __init__(self, interpreter: Interpreter, signature_key: str | None) -> None:
        file = interpreter._file
        if signature_key not in file.signatures:
            raise InterpreterValueError(
                f"the model has no signature {signature_key!r}",
                where=file.name,
                remedy=f"name one of {sorted(file.signatures)}",
            )
        signature = file.signatures[signature_key]
        self._where = f"{file.name}, signature {signature_key!r}"
        self._subgraph = interpreter._subgraph(signature.subgraph)
        self._inputs = dict(sorted(signature.inputs.items()))
        self._outputs = dict(sorted(signature.outputs.items()))

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        """The outputs by name. The inputs' shapes may change from call to call."""
        if inputs.keys() != self._inputs.keys():
            raise InterpreterValueError(
                f"the inputs are {list(self._inputs)}, not {sorted(inputs)}", where=self._where
            )
        subgraph = self._subgraph
        for name, value in inputs.items():
            array, shape = subgraph.arrays.get(self._inputs[name]), np.shape(value)
            if array is None or array.shape != shape:
                subgraph.resize(self._inputs[name], shape, strict=False)
        subgraph.allocate()
        for name, value in inputs.items():
            subgraph.assign(self._inputs[name], value)
        subgraph.invoke()
        return {name: subgraph.array(index).copy()[()] for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._outputs.items()}

"""Turns modules into object code. This is the only place that calls LLVM.

A target machine keeps state while it compiles, so one thread at a time does, and no fork cuts in.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from llvmlite import binding

from ranvier.backends.llvm.codegen.machine import Machine
from ranvier.graph.forks import after_fork, unforked

if TYPE_CHECKING:
    from ranvier.backends.llvm.codegen.target import Target


def _free_llvmlite() -> None:
    """Collecting one of llvmlite's objects takes its lock too, in whichever thread that happens."""
    binding.ffi.lib._lock._lock = threading.RLock()


after_fork(_free_llvmlite)


def compile_object(target: Target, modules: Sequence[str], *, quick: bool = False) -> bytes:
    return compile_for(Machine.of(target, quick=quick), modules)


def compile_for(described: Machine, modules: Sequence[str]) -> bytes:
    """One relocatable ELF object."""
    with unforked:
        machine = _machine(described)
        return bytes(machine.emit_object(_tidied(machine, modules)))


def assembly(target: Target, modules: Sequence[str]) -> str:
    with unforked:
        machine = _machine(Machine.of(target))
        return str(machine.emit_assembly(_tidied(machine, modules)))


def compile_library(target: Target, modules: Sequence[str], public: str) -> bytes:
    """An object that shows a linker only one name, so that a program can hold several."""
    with unforked:
        machine = _machine(Machine.of(target))
        module = _tidied(machine, modules)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != public:
                value.linkage = "internal"
        return bytes(machine.emit_object(module))


@cache
def _machine(described: Machine) -> Any:
    triple, processor, features, options, is_quick = described
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    _set_options(options)
    return binding.Target.from_triple(triple).create_target_machine(
        processor, features, opt=0 if is_quick else 2, reloc="pic", codemodel="small"
    )


@cache
def _set_options(options: tuple[str, ...]) -> None:
    for option in options:
        binding.set_option("ranvier", option)


@cache
def _tidier(machine: Any) -> Any:
    return binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(1))


def _tidied(machine: Any, modules: Sequence[str]) -> Any:
    """Kernels are written as they should run, so the costly IR optimiser has nothing to add."""
    context = binding.create_context()
    module, *others = (binding.parse_assembly(text, context) for text in modules)
    for other in others:
        module.link_in(other)
    module.data_layout = str(machine.target_data)
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, _tidier(machine))
    return module

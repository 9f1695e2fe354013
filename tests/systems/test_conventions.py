"""What Wine forgives and what only a Mac would notice, read from the assembly."""

import ctypes
import re
from types import SimpleNamespace

import pytest

import ranvier
from ranvier.backends.llvm import heap
from ranvier.backends.llvm.codegen.compiler import assembly
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.emit import emit_listing
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.graph.types import u8
from ranvier.native.systems.conventions import LINUX, MACOS, WINDOWS
from ranvier.native.systems.macos import MacOS
from ranvier.tools.export import fixed_graph
from tests.support.commands import tflite

PAGE = 4096


def functions(target, model="mlperf_kws_int8"):
    """The assembly of each function of a threaded step, and of the heap."""
    listing = emit_listing(target, fixed_graph(ranvier.load(tflite(model))), EntryOptions(2))
    kernels = {kernel.name: kernel for kernel in (*listing.kernels, heap.RUN, *heap.RUN.callees)}
    modules = [listing.entry.module, *(kernel.generate(target) for kernel in kernels.values())]
    text = assembly(target, modules)
    found = dict(re.findall(r"^(\w+):.*?\n(.*?)^\.Lfunc_end", text, re.M | re.S))
    assert found.keys() > kernels.keys()
    return found


@pytest.mark.parametrize("name", ["portable", "avx2", "avx512-vnni"])
def test_windows_code_keeps_the_callers_registers_and_stays_above_the_stack_pointer(name):
    for function, text in functions(target_named(name, "x86_64", WINDOWS)).items():
        assert not re.search(r"-\d+\(%rsp", text), function
        for register in set(re.findall(r"%[re]?(si|di)l?\b", text)):
            assert f"pushq\t%r{register}" in text and f"popq\t%r{register}" in text, function
        for number in set(re.findall(r"%[xyz]mm([6-9]|1[0-5])\b", text)):
            saved, *_ = re.findall(rf"^.*%[xyz]mm{number}\b.*$", text, re.M)
            place = re.search(rf"mov\w+\t%xmm{number}, (\S+)", saved)[1]
            assert f"{place}, %xmm{number}" in text, function
        frame = sum(map(int, re.findall(r"subq\t\$(\d+), %rsp", text)))
        assert "callq" not in text or frame >= 32, function


def test_windows_code_passes_a_fifth_argument_above_the_shadow_space():
    k = Kernel(target_named("avx2", "x86_64", WINDOWS), "caller")
    k.call(k.words, 11, 12, 13, 14, 15)
    text = assembly(k.target, [str(k.finish())])
    places = [re.search(rf"\${value}, (\S+)", text)[1] for value in range(11, 16)]
    assert places == ["%ecx", "%edx", "%r8d", "%r9d", "32(%rsp)"]


@pytest.mark.parametrize("pages", [3, 100])
def test_windows_code_touches_each_page_of_a_large_frame_in_turn(pages):
    k = Kernel(target_named("avx2", "x86_64", WINDOWS), "large")
    k.call(k.words, k.stack(u8, pages * PAGE))
    text = assembly(k.target, [str(k.finish())])
    steps = re.findall(r"subq\t\$(\d+), %rsp.*\n(.*)", text)
    assert "chkstk" not in text and max(int(size) for size, _ in steps) <= PAGE
    assert steps[:-1] and all("$0, (%rsp)" in following for _, following in steps[:-1])


def test_apple_code_leaves_x18_alone_and_keeps_a_frame_record():
    on_linux, on_a_mac = (functions(target_named("neon-dot", "aarch64", c)) for c in (LINUX, MACOS))
    assert re.search(r"\b[xw]18\b", "".join(on_linux.values()))
    for function, text in on_a_mac.items():
        assert not re.search(r"\b[xw]18\b", text), function
        uses = re.findall(r"\t(\w+)\t[xw]29, (\w+)", text)
        assert all(use in ("stp", "ldp") or source == "sp" for use, source in uses), function
        assert not re.search(r"\tblr?\t", text) or re.search(r"x29, sp", text), function


def test_a_mac_is_asked_in_the_order_that_apple_describes():
    """With stand-ins for its library, this shows only that the Python is sound."""
    settings = {
        b"hw.optional.arm.FEAT_DotProd": ctypes.c_int32(1),
        b"hw.perflevel0.logicalcpu": ctypes.c_int32(4),
        b"hw.perflevel0.cpusperl2": ctypes.c_int32(4),
        b"hw.perflevel0.l2cachesize": ctypes.c_int64(12 << 20),
    }

    def sysctlbyname(name, value, size, new, new_size):
        if name not in settings:
            return -1
        value.raw, size._obj.value = bytes(settings[name]), ctypes.sizeof(settings[name])
        return 0

    mac, memory, events = MacOS(), ctypes.create_string_buffer(4), []
    mac._mmap = lambda *arguments: events.append(arguments[2:4]) or ctypes.addressof(memory)
    mac.libc = SimpleNamespace(
        sysctlbyname=sysctlbyname,
        pthread_jit_write_protect_np=lambda protects: events.append((protects, memory.value)),
        sys_icache_invalidate=lambda address, size: events.append(size.value),
    )
    assert mac.map_code(b"ret") == ctypes.addressof(memory)
    assert events[1:] == [(0, b""), (1, b"ret"), 3]
    assert events[0][0] == 7 and events[0][1] & 0x800
    assert mac.arm_features() == {"asimd", "asimddp"}
    assert (mac.processors(), mac.second_level_cache_bytes()) == (4, 3 << 20)

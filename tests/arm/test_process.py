"""The thread pool and the heap on Arm, built for Linux and for Apple's convention."""

import pickle

import numpy as np
import pytest

from ranvier import ops
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.emit import emit_image
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.devices.cpu.executable import CpuExecutable
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, i32
from ranvier.native.systems.conventions import LINUX, MACOS
from ranvier.ops.tensor import Tensor
from ranvier.testing.graphs import assert_same, run
from ranvier.testing.layers import CASES
from tests.support.arm import arm_python, run_on

APPLE_PAGE_BYTES = 16384


class AppleOnLinux(type(MACOS)):
    """QEMU has only Linux's services to offer."""

    calls = LINUX.calls


def compiled(convention, graph, threads):
    target = target_named("neon-dot", "aarch64", convention)
    return CpuExecutable(emit_image(target, graph, EntryOptions(threads, has_store=True))[0])


APPLE = AppleOnLinux()
WORK = """
import pickle, sys, time
from ranvier.native import pool
from ranvier.native.frame import MAILBOX_WORDS, HeapWord, Mail, MailboxWord
from tests.support.arm_jobs import outputs_of

executable, x, expected = pickle.load(sys.stdin.buffer)
mailbox = MAILBOX_WORDS
# The worker starts, takes a share and falls asleep. Then it is woken to do so again.
for _ in range(2):
    while True:
        assert (outputs_of(executable, [x], {"rows": 512})[0] == expected).all()
        if pool._POOL[mailbox + MailboxWord.NANOSECONDS]:
            break
    while pool._POOL[mailbox] != Mail.ASLEEP:
        time.sleep(0.01)
print(pool._HEAP[HeapWord.COUNT] > 0)
del executable
print(pool._HEAP[HeapWord.COUNT])
"""


@pytest.mark.parametrize("convention", [LINUX, APPLE], ids=["Linux", "Apple"])
def test_a_worker_takes_shares_and_borrowed_memory_goes_back(convention):
    builder, x = Builder(), np.arange(1024, dtype=np.int32)
    given = Tensor(builder, builder.input(TensorType(i32, x.shape)))
    sums = given.broadcast_to(dims.symbol("rows"), len(x)).apply(ops.Accumulate("add", 0))
    graph = builder.finish([sums.reduce("max", [0]).value])
    job = pickle.dumps((compiled(convention, graph, threads=2), x, 512 * x))
    printed = arm_python("cortex-a76", "-c", WORK, given=job, page_bytes=APPLE_PAGE_BYTES)
    assert printed.split() == [b"True", b"0"]


def test_kernels_built_for_apple_equal_the_reference():
    cases = [make(70) for make in CASES.values()]
    jobs = [(compiled(APPLE, graph, threads=2), x, sizes) for graph, sizes, x in cases]
    results = run_on("cortex-a76", jobs, APPLE_PAGE_BYTES)
    for (graph, sizes, inputs), found in zip(cases, results, strict=True):
        assert_same(found, run(graph, inputs, sizes))


COPIES = """
import pickle, sys, numpy as np
from ranvier.native.builtin import copy_if_alike, copying
from tests.support.arm_jobs import outputs_of

executable, x = pickle.load(sys.stdin.buffer), np.array([0, 5, 0, 7], np.int32)
target = np.zeros_like(x)
print(outputs_of(executable, [x], {})[0].ravel().tolist(), copying.into is not copy_if_alike)
print(copying.into(target, x[1:]), copying.into(target, x), copying.of(target).tolist())
"""


@pytest.mark.parametrize("convention", [LINUX, APPLE], ids=["Linux", "Apple"])
def test_generated_code_makes_and_copies_arrays(convention):
    builder = Builder()
    x = Tensor(builder, builder.input(TensorType(i32, (4,))))
    graph = builder.finish([x.compare(">", 0).apply(ops.NonZero(builder.fresh())).value])
    given = pickle.dumps(compiled(convention, graph, 1))
    printed = arm_python("cortex-a76", "-c", COPIES, given=given)
    assert printed.decode().splitlines() == ["[1, 3] True", "0 1 [0, 5, 0, 7]"]

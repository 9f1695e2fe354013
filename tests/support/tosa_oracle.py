"""Cases from Arm's TOSA test generator, judged by Arm's reference model and verifier."""

import copy
import json
import random
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

import ranvier
from ranvier.formats import tosa
from tests.support import needs
from tests.support.tosa_text import compiled_on


def tool(name):
    return needs.module(f"tosa_tools.{name}", "tosa-tools")


# Narrow ranges keep the generator from listing thousands of variants of one convolution.
_OPTIONS = [
    "--max-conv-padding", "1", "--max-conv-dilation", "2", "--max-conv-stride", "2",
    "--max-pooling-padding", "1", "--max-pooling-stride", "2", "--max-pooling-kernel", "3",
    "--max-resize-output-dim", "64", "--num-rand-permutations", "2",
]  # fmt: skip
_TRAITS = ("out_type", "output_dtype", "acc_type", "td_type", "nan_mode", "rounding_mode")
# The generator makes cases of the 1.1 draft's element types whatever version it is asked for.
_DRAFT_TYPES = re.compile(r"bs32|mxint8|f4e2m1|f6e\dm\d|f8ue8m0")
_DRAFT_OPERATORS = re.compile(
    r"dim|(?!const).*_shape|.*_adaptive|.*_block_scaled|row_gather|matmul_t|argmin"
)
# The accuracy of a sum is tested only where there are a thousand of them.
_EXTENTS = {
    **dict.fromkeys(["conv2d", "depthwise_conv2d", "transpose_conv2d", "avg_pool2d"], "10,15"),
    "avg_pool2d_adaptive": "10,15",
    **dict.fromkeys(["fft2d", "rfft2d"], "32,100"),
    **dict.fromkeys(["matmul", "matmul_t", "reduce_sum"], "32,40"),
    "conv3d": "5,8",
}
# Big enough to hold every value of a 16-bit type.
_EVERY_VALUE = "41,44"
_NOT_GENERATED = ("FULLY_CONNECTED", "VARIABLE", "VARIABLE_READ", "VARIABLE_WRITE")
OPERATORS = sorted(name.lower() for name in tosa.OPERATORS if name not in _NOT_GENERATED)


def cases(
    folder, operator, each, *, most=None, seed=1, negative=False, large=False, draft_types=False
):
    """The folders of up to `each` cases for every combination of types, or for every mistake.

    `most` limits the number of combinations. `draft_types` asks for those that cannot run.
    """
    # 1.0's invalid matrix products crash the generator.
    is_draft = _DRAFT_OPERATORS.fullmatch(operator) or (negative and operator == "matmul")
    version = "1.1.0-draft" if is_draft or draft_types else "1.0"
    extents = "1,8" if negative else _EXTENTS.get(operator, _EVERY_VALUE if large else "1,10")
    build = tool("generator.tosa_verif_build_tests")
    options = ["-o", folder, "--tosa-version", version, "--seed", seed, *_OPTIONS]
    settings = build.parseArgs([*map(str, options), "--tensor-dim-range", extents])
    settings.generate_lib_path = library("GENERATE_LIBRARY")
    # A generator fits its class's tables to its version, and uses up the special cases in them.
    tables = {k: v for k, v in vars(build.TosaTestGen).items() if isinstance(v, dict | list)}
    kind_of_generator = type("Generator", (build.TosaTestGen,), copy.deepcopy(tables))
    generator = kind_of_generator(settings, build._get_tosa_version(version))

    groups = defaultdict(list)
    kind = "negative" if negative else "positive"
    for variant, op in generator.TOSA_OP_LIST.items():
        if op["op"].name.lower() == operator:
            for case in generator.genOpTestList(variant, None, testType=kind):
                traits = [case.dtypeList[:2], *map(case.argsDict.get, _TRAITS)]
                if bool(_DRAFT_TYPES.search(case.name())) == draft_types:
                    groups[case.errorName or str(traits)].append(case)
    chooser = random.Random(f"{seed} {operator}")
    chosen = list(groups.values())
    for group in chooser.sample(chosen, min(most or len(chosen), len(chosen))):
        for case in chooser.sample(group, min(each, len(group))):
            try:
                assert generator.serializeTest(case)
            except needs.module("jsonschema", "tosa-tools").ValidationError:
                # It sometimes splits a small tensor into parts of which one is empty.
                print(f"the generator could not write {case.name()}", file=sys.stderr)
                continue
            yield Path(folder, generator.testPath)


def library(kind):
    files = tool("conformance.model_files")
    return files.find_tosa_file(files.TosaFileType[kind], None, False)


@cache
def verifier():
    return tool("checker.verifier").VerifierLibrary(library("VERIFY_LIBRARY"))


def program(name):
    """The program itself: the command of that name starts Python first."""
    return str(Path(tool("tosa_reference_model").__file__).parents[1] / "bin" / name)


def call(name, *arguments, **options):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, **options).stdout


def as_type(array, dtype):
    """Small floats are saved as their bytes."""
    return array.astype(dtype) if dtype.kind in "biu" else array.view(dtype)


def check(folder, devices):
    """For each device, None if it passes the case, and otherwise what is wrong."""
    description = json.loads((folder / "desc.json").read_text())
    try:
        model = ranvier.load(folder / description["tosa_file"])
    except ranvier.Error as error:
        return [None if description["expected_failure"] else str(error)] * len(devices)
    if description["expected_failure"]:
        return ["an invalid model was accepted"] * len(devices)
    files = dict(zip(description["ifm_name"], description["ifm_file"], strict=True))
    inputs = [as_type(np.load(folder / files[port.name]), port.dtype) for port in model.inputs]
    is_exact = all(_is_exact(description, port.name, port.dtype) for port in model.outputs)
    precise = [] if is_exact else ["--precise_mode", 1]
    call("tosa_reference_model", "--test_desc", folder / "desc.json", *precise)

    def problem(device):
        try:
            results = compiled_on(model, device).run(*inputs)
        except ranvier.Error as error:
            return str(error)
        for port, result in zip(model.outputs, results, strict=True):
            if not agrees(folder, description, port.name, result):
                return f"{port.name} is wrong"
        return None

    return list(map(problem, devices))


def _is_exact(description, name, dtype):
    """Integers must match to the bit, except where the rounding is INEXACT_ROUND."""
    rules = description["meta"].get("compliance", {}).get("tensors", {}).get(name, {})
    return dtype.kind in "biu" and rules.get("mode") != "RESCALE_INEXACT"


def agrees(folder, description, name, result):
    file = description["ofm_file"][description["ofm_name"].index(name)]
    expected = np.load(folder / file)
    if _is_exact(description, name, result.dtype):
        return np.array_equal(result, expected.astype(result.dtype).reshape(result.shape))
    bounds = folder / f"bounds_{file}"
    if result.dtype.kind not in "iu" and result.dtype.name not in ("float16", "float32"):
        result = result.view(f"V{result.itemsize}")
    rules = description["meta"]["compliance"]
    arrays = (expected, np.load(bounds)) if bounds.exists() else (expected,)
    return verifier().verify_data(name, rules, result, *(a.reshape(result.shape) for a in arrays))


def serialized(text):
    return call("tosa-translate", "--serialize", input=text.encode())


def run_text(text, *inputs):
    """The bytes of each output, by Arm's reference model."""
    model = tool("tosa_reference_model")
    outputs, status = model.run(serialized(text), list(inputs))
    assert status == model.GraphStatus.TOSA_VALID
    return outputs

"""Compile variants for GPUs that are not there, and print what came out as JSON.

`python -m tests.kernels.gpu.compiling [--all]` needs a process of its own, outside the interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from minimoment.core.dtypes import ITEM_BYTES, WEIGHT_DTYPES
from minimoment.kernels.codecs.base import MOMENTS
from minimoment.kernels.codecs.remainder import REMAINDERS
from minimoment.kernels.formats import Format
from minimoment.kernels.formula import Formula
from minimoment.kernels.gpu import compiler
from minimoment.kernels.gpu.compiler import ADVANCE_V, COLLECT, PREPARE, Variant
from minimoment.kernels.gpu.records import LANES, PLAIN, STRIDED, VECTORS, WIDE
from minimoment.kernels.rules.adam import adam
from tests.kernels.gpu.running import covering

TARGETS = {
    "sm_70": GPUTarget("cuda", 70, 32),
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
RULES, ACCESSES = ("element", "rows", "columns", "factored"), (WIDE, PLAIN, STRIDED)
FORMATS = [
    Format(weight, moments, bits, momentum).for_shape((2, 2))
    for weight, moments, bits, momentum in product(
        WEIGHT_DTYPES, MOMENTS, REMAINDERS, (True, False)
    )
    if (weight != "float32" or bits == 32) and (momentum or moments == "bf16")
]
EVERY = [Variant("reduce", *each) for each in product(RULES, ACCESSES, WEIGHT_DTYPES)] + [
    Variant(kernel, rule, access, form.weight, Formula(form, rule, adam))
    for kernel, rule in [("fuse", "rows"), *product(["apply"], RULES)]
    for access, form in product(ACCESSES, FORMATS)
]
#: On sm_90, the first spills without a limit on its registers, and the others need nearly all 255.
CROWDED = [
    Variant("fuse", "rows", access, form.weight, Formula(form.for_shape((2, 2)), "rows", adam))
    for access, form in (
        (WIDE, Format("float16", "fp32", 32)),
        (PLAIN, Format("bfloat16", "fp32", 20)),
        (STRIDED, Format("bfloat16", "bf16", 20)),
    )
]


#: Cards without bf16, and what they run to fine-tune a large model.
OLD_TARGETS = ("sm_70", "sm_75")
ONE_CARD = [
    Variant(kernel, sharing, WIDE, "float16", Formula(form.for_shape((2, 2)), sharing, adam))
    for kernel, sharing, form in (
        ("apply", "factored", Format("float16", "bf16", 20, has_momentum=False)),
        ("fuse", "rows", Format("float16", "fp8", 16)),
    )
]


def variants(target, everything):
    """Each kernel with each access. On sm_90 also each rule and format with wide accesses."""
    if everything and target == "sm_90":
        return [PREPARE, COLLECT, ADVANCE_V, *EVERY]
    if target in OLD_TARGETS:
        return [
            PREPARE,
            COLLECT,
            ADVANCE_V,
            Variant("reduce", "factored", WIDE, "float16"),
            *ONE_CARD,
        ]
    values = {}
    for each in EVERY:
        values[each] = {
            (each.kernel, each.access == WIDE),
            each.access,
            each.sharing,
            each.gradient,
        }
        if each.formula and each.access == WIDE:
            values[each].add(each.formula.format.moments)
            if target == "sm_90":
                values[each] |= {
                    (each.kernel, each.sharing),
                    (each.gradient, each.formula.format.remainder),
                }
    return [PREPARE, COLLECT, ADVANCE_V, *covering(values, target), *CROWDED * (target == "sm_90")]


def accesses(compiled):
    """How many loads and stores of global memory there are, by their width in bytes."""
    found = Counter()
    if "ptx" in compiled.asm:
        pattern = r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s"
        for kind, lanes, bits in re.findall(pattern, compiled.asm["ptx"]):
            found[f"{kind} {int(lanes or 1) * int(bits) // 8}"] += 1
    else:
        pattern = r"\b(?:global|buffer)_(load|store)_[su]?(byte|short|dword)(?:x(\d))?"
        for kind, unit, lanes in re.findall(pattern, compiled.asm["amdgcn"]):
            width = {"byte": 1, "short": 2, "dword": 4}[unit] * int(lanes or 1)
            found[f"{'ld' if kind == 'load' else 'st'} {width}"] += 1
    return found


def resources(compiled):
    """The registers, and the bytes of stack and local memory, which is where they would spill."""
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    sizes = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {"registers": sizes["REG"], "spilled": sizes["STACK"] + sizes["LOCAL"]}


def describe(variant, target):
    compiled = compiler.compile_for(
        variant, TARGETS[target], lambda each: target == "sm_90" and resources(each)["spilled"]
    )
    form, buffers = (
        (variant.formula.format, variant.formula.dtypes) if variant.formula else (None, [])
    )
    threads = compiled.metadata.num_warps * TARGETS[target].warp_size
    return {
        "name": f"{compiled.name} {variant.gradient} {form}",
        "wide": bool(variant.sharing) and variant.access == WIDE,
        "threads": threads,
        "elements": VECTORS * LANES // threads,
        "gradient": ITEM_BYTES.get(variant.gradient),
        "buffers": [ITEM_BYTES.get(dtype, 0.5) for dtype in buffers if dtype],
        "accesses": accesses(compiled),
        "narrow_moments": bool(form) and form.moments != "fp32",
        "inexact": re.findall(
            r"\b\w+\S*\.(?:approx|full|ftz)\S*\.f32|\b(?:atom|red)\.\S+",
            compiled.asm.get("ptx", ""),
        ),
        **(resources(compiled) if target == "sm_90" else {}),
    }


def launch_on_a_mock_driver():
    """What Triton's own runtime hands to the driver, for launches on two devices.

    The first code that is loaded on device 0 spills.
    """
    state = SimpleNamespace(device=None, loaded=[], launches=[])

    def load_binary(name, code, shared, device):
        state.loaded.append(device)
        spills = state.loaded == [1, 0]
        return (1, len(state.loaded), 0, spills, 1024)[: 4 if triton.__version__ < "3.4" else 5]

    def launch(x, y, z, stream, function, metadata, about, enter, leave, *arguments):
        state.launches.append([[x, y, z], stream, function, arguments])

    utilities = SimpleNamespace(
        load_binary=load_binary,
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
    )
    driver = SimpleNamespace(
        utils=utilities,
        launcher_cls=lambda source, metadata: launch,
        get_current_target=lambda: TARGETS["sm_90"],
        get_current_device=lambda: state.device,
    )
    triton.runtime.driver.set_active(driver)
    for device, stream, arguments in (
        (1, 77, (2**40, 16, 1)),
        (1, 0, (3, 0, 5)),
        (0, 9, (1, 1, 1)),
    ):

        def current(device=device):
            state.device = device
            return nullcontext()

        arrays = SimpleNamespace(device_index=device, current=current)
        compiler.launcher(ADVANCE_V, arrays)(5, stream, *arguments)
    return {"loaded": state.loaded, "launches": state.launches}


if __name__ == "__main__":
    chosen = [name for name in TARGETS if name in sys.argv] or TARGETS
    report = {
        name: [describe(each, name) for each in variants(name, "--all" in sys.argv)]
        for name in chosen
    }
    print(json.dumps({**report, **launch_on_a_mock_driver(), "torch": "torch" in sys.modules}))

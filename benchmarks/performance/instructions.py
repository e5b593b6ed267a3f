"""The instructions that a GPU issues for each element, counted in the kernels' code for an H100.

An element passes through each innermost loop of its kernels once. A branch that only a subnormal
or an infinity takes is left out.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.markdown import table
from minimoment.kernels.formats import Format
from minimoment.kernels.formula import Formula
from minimoment.kernels.rules.adam import adam

#: By format and optimizer.
Counts = dict[str, dict[str, float]]

#: `Format`'s arguments after bf16 weights.
FORMATS: dict[str, tuple[Any, ...]] = {
    "`bf16`, 32 (default)": ("bf16", 32),
    "`fp8`, 24": ("fp8", 24),
    "`fp8`, 16": ("fp8", 16),
    "no momentum, 20": ("bf16", 20, False, True),
}
#: Each optimizer's sharing for a matrix, and the kernels that pass over it.
KERNELS: dict[str, Any] = {
    "AdamMini": ("rows", ["fuse"]),
    "AdamFactored": ("factored", ["reduce", "apply"]),
    "AdamW": ("element", ["apply"]),
}

_LINE = re.compile(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+([^;]+);", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*(\.L\w+)")


def innermost_loops(listing: str) -> Iterator[list[str]]:
    """Yield each innermost loop of nvdisasm's listing, without the code of a skipped call."""
    labels: dict[str, int] = {}
    code: list[str] = []
    for label, instruction in _LINE.findall(listing):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)
    jumps = {at: labels[to[1]] for at, each in enumerate(code) if (to := _BRANCH.search(each))}
    back = {at: to for at, to in jumps.items() if to < at}
    calls = [at for at, each in enumerate(code) if each.startswith("CALL")]
    slow = set()
    for call in calls:
        around = [(at + 1, to) for at, to in jumps.items() if at < call < to]
        slow.update(range(*max(around, default=(0, 0))))
    for end, start in back.items():
        if not any(start <= other < end for other in back):
            yield [code[at] for at in range(start, end + 1) if at not in slow]


def count(compiled: Any) -> float:
    """The instructions for each element of a compiled kernel."""
    import triton

    from minimoment.kernels.gpu.records import LANES, VECTORS

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
        listing = subprocess.check_output([tool, "-c", file.name], text=True)
    elements = VECTORS * LANES // (32 * compiled.metadata.num_warps)
    return sum(map(len, innermost_loops(listing))) / elements


def _count_optimizer(name: str, options: tuple[Any, ...]) -> float:
    from triton.backends.compiler import GPUTarget

    from minimoment.kernels.gpu import compiler
    from minimoment.kernels.gpu.records import WIDE

    sharing, kernels = KERNELS[name]
    formula, total = Formula(Format("bfloat16", *options), sharing, adam), 0.0
    for kernel in kernels:
        variant = compiler.Variant(
            kernel, sharing, WIDE, "bfloat16", None if kernel == "reduce" else formula
        )
        total += count(compiler.compile_for(variant, GPUTarget("cuda", 90, 32), lambda _: 0))
    return total


def measure() -> Counts:
    return {
        label: {name: _count_optimizer(name, options) for name in KERNELS}
        for label, options in FORMATS.items()
    }


def as_table(counts: Counts) -> str:
    rows = ([label, *(f"{each:.0f}" for each in row.values())] for label, row in counts.items())
    return table(["`moments`, `master_bits`", *(f"`{name}`" for name in KERNELS)], rows)

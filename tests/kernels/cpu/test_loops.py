"""The inner loops: their bits on long rows, and their machine code for other processors."""

import re
from functools import cache, partial

import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.kernels.cpu import compiler, kernel, loops
from minimoment.kernels.formats import Format
from minimoment.kernels.formula import Formula
from minimoment.kernels.rules.adam import adam
from tests.zoo import snapshot, train, weights

#: Rows that end within the pipeline's filling, with each kind of tail, and narrow ones.
SHAPES = [(5, 32), (300, 64), (4, 110), (3, 333), (259, 8)]


def trained(cls, options, backend="numba"):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(n, rows, bias=False) for rows, n in SHAPES)).bfloat16()
    optimizer = cls(model, backend=backend, **options)
    train(model, optimizer, 3)
    return model, optimizer


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (mm.AdamW, {"moments": "fp8", "master_bits": 24}),
        (mm.AdamMini, {"moments": "fp8", "master_bits": 16}),
        (mm.AdamFactored, {"momentum": False, "master_bits": 20}),
        (mm.AdamFactored, {"moments": "fp8", "master_bits": 16}),
    ],
)
def test_long_rows_get_the_portable_bits_at_either_vector_width(cls, options, monkeypatch):
    ours, portable = trained(cls, options), trained(cls, options, "portable")
    for found, expected in zip(ours[0], portable[0], strict=True):
        assert (weights(found) != weights(expected)).double().mean() < 0.01
    here = compiler.processor(compiler.host())
    other = here._replace(width=48 - here.width, stages=1)
    monkeypatch.setattr(compiler, "processor", lambda target: other)
    monkeypatch.setattr(compiler, "_file_name", partial(_renamed, compiler._file_name))
    monkeypatch.setattr(kernel, "update_loop", cache(loops.update_loop.__wrapped__))
    assert snapshot(*trained(cls, options)) == snapshot(*ours)


def _renamed(file_name, name):
    return f"other_width_{file_name(name)}"


#: For each processor, an instruction on a vector of floats, and one on a single lane or a call.
PROCESSORS = {
    "neon": (
        compiler.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        r"f\w+\s+v\d+\.4s",
        r"f(?:add|mul|div|sqrt|madd|cvt)\s+[hs]\d|[su]mov\s|\bbl\s",
    ),
    "avx2": (
        compiler.Target("x86_64-unknown-linux-gnu", "znver3", "+avx2,+f16c,+fma"),
        r"v\w+ps\s.*%ymm",
        r"v(?:add|mul|div|sqrt|fmadd\d+)ss\s|vp(?:extr|insr)|\bcall",
    ),
}


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize(
    ("sharing", "form"),
    [
        ("element", Format("bfloat16", "fp8", 24)),
        ("factored", Format("float16", "bf16", 20, has_momentum=False, packed=True)),
    ],
)
def test_the_main_loop_is_vector_code(name, sharing, form):
    target, vector, scalar = PROCESSORS[name]
    trace = loops.update_trace(Formula(form, sharing, adam), form.weight)
    try:
        code = compiler.assembly(trace, target)
    except RuntimeError as error:
        pytest.skip(f"This llvmlite does not compile for {name}: {error}")
    innermost = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t\S+\t(?:.*, )?\1\n", code, re.MULTILINE)
    main = max((body for _, body in innermost), key=len)
    assert len(re.findall(vector, main)) >= 12
    assert re.findall(scalar, main) == []

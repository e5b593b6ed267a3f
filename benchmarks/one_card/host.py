"""The host time that stepping in the backward pass adds, with Triton's launches stubbed out.

The model has the 291 tensors of Llama-3-8B, at 1/64 of each side. Its buckets are the real one's,
and the host's work does not depend on the sizes.
"""

import json
import os
import time
from statistics import median

os.environ["TRITON_INTERPRET"] = "1"  # lets the Triton back end take CPU tensors

import torch

import minimoment as mm
from minimoment.kernels.gpu import compiler

HIDDEN, KEYS, INNER, TOKENS = 64, 16, 224, 2004
LAYER = [(HIDDEN, HIDDEN), *[(KEYS, HIDDEN)] * 2, (HIDDEN, HIDDEN), *[(INNER, HIDDEN)] * 2]
LAYER += [(HIDDEN, INNER), (HIDDEN,), (HIDDEN,)]
SHAPES = [(TOKENS, HIDDEN), *LAYER * 32, (HIDDEN,), (TOKENS, HIDDEN)]


def pass_seconds(parameters: list[torch.nn.Parameter]) -> float:
    outputs = [parameter.clone() for parameter in parameters]
    gradients = [torch.ones_like(parameter) for parameter in parameters]
    began = time.process_time()
    torch.autograd.backward(outputs, gradients)
    return time.process_time() - began


def measure(rounds: int = 40) -> dict[str, float]:
    """Medians of interleaved passes with and without the mode."""
    launches = []
    compiler.launcher = lambda variant, arrays: lambda *_: launches.append(variant)
    plain, stepped = (
        [torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)) for shape in SHAPES]
        for _ in range(2)
    )
    options = {"momentum": False, "master_bits": 20, "max_grad_ratio": 2, "backend": "triton"}
    optimizer = mm.AdamFactored(stepped, **options)
    optimizer.step_in_backward(accumulate=8)
    added = []
    for _ in range(rounds):
        launches.clear()
        added.append(pass_seconds(stepped) - pass_seconds(plain))
        optimizer.step()
        for parameter in plain:
            parameter.grad = None
    milliseconds = round(1000 * median(added[2:]), 1)
    return {"tensors": len(SHAPES), "launches": len(launches), "milliseconds": milliseconds}


if __name__ == "__main__":
    print(json.dumps(measure()))

"""Our Muon's step against `torch.optim.Muon` and fused AdamW, on one Llama layer.

One layer stands for all, since a whole model of these widths takes minutes a step on a CPU.
"""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.markdown import table

_WIDTHS, _ROUNDS, _FLOOR = (512, 1024, 2048), 3, 1.5


def _seconds(width: int) -> list[float]:
    """The time of torch's step and of ours, as medians of interleaved rounds."""
    import torch
    import transformers

    from minimoment.tools.bench.optimizer_choice import choose_optimizers

    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": width}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=8, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    (_, *choices), _ = choose_optimizers(["muon", "muon_factored"])
    steps = [each.build(model, weight_decay=0.01, max_grad_norm=None)[1] for each in choices]
    samples = [[] for _ in steps]
    for _ in range(_ROUNDS + 1):
        for step, taken in zip(steps, samples, strict=True):
            began = time.perf_counter()
            step()
            taken.append(time.perf_counter() - began)
    return [median(taken[1:]) for taken in samples]


def measure() -> dict[str, list[float]]:
    """For each width, torch's seconds and ours."""
    import torch

    from minimoment.torch.muon.newton_schulz import working_dtype

    dtype = str(working_dtype(torch.device("cpu"))).removeprefix("torch.")
    return {f"{width:,}, in {dtype}": _seconds(width) for width in _WIDTHS}


def as_table(figures: dict[str, list[float]]) -> str:
    rows = (
        [name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x"]
        for name, (theirs, ours) in figures.items()
    )
    return table(["A layer's width", "torch's Muon, s", "`Muon`, s", "Speed"], rows)


def below_floor(figures: dict[str, list[float]]) -> Iterator[str]:
    for name, (theirs, ours) in figures.items():
        if theirs / ours < _FLOOR:
            yield f"Muon at a width of {name}: {theirs / ours:.2f} times torch's, not {_FLOOR}"

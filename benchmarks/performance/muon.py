"""Our Muon's step against `torch.optim.Muon` and fused AdamW, on one Llama layer: docs/muon.md.

One layer stands for all, since a whole model of these widths takes minutes a step on a CPU.
"""

import argparse
import time
from statistics import median

import torch
import transformers

from benchmarks.markdown import table
from minimoment.tools.bench.optimizer_choice import choose_optimizers
from minimoment.torch.muon.newton_schulz import working_dtype


def seconds(width: int, rounds: int) -> list[float]:
    """The CPU time of torch's step and of ours, as medians of interleaved rounds."""
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": width}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=8, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    (_, *choices), _ = choose_optimizers(["muon", "muon_factored"])
    steps = [each.build(model, weight_decay=0.01, max_grad_norm=None)[1] for each in choices]
    samples = [[] for _ in steps]
    for _ in range(rounds + 1):
        for step, taken in zip(steps, samples, strict=True):
            began = time.process_time()
            step()
            taken.append(time.process_time() - began)
    return [median(taken[1:]) for taken in samples]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.performance.muon", description=__doc__)
    parser.add_argument("widths", type=int, nargs="*", default=[512, 1024])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for width in args.widths:
        theirs, ours = seconds(width, args.rounds)
        rows.append([f"{width:,}", f"{theirs:.2f} s", f"{ours:.2f} s", f"{theirs / ours:.2f}x"])
    print(f"Newton-Schulz in {working_dtype(torch.device('cpu'))}\n")
    print(table(["Width", "torch's", "ours", "speed"], rows))


if __name__ == "__main__":
    main()

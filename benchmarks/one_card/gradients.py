"""Compare the gradients under offload with those of the ordinary step, and print JSON.

A buffer that is reused too early gives wrong gradients under a right loss, and often only from the
second step. So this compares every gradient of several steps, with and without blocks that stay.
"""

import argparse
import copy
from typing import Any

import torch
import transformers

import minimoment as mm
from minimoment.cli._output import print_json, stdout_to_stderr

STEPS, MICRO_BATCHES = 4, 3
#: The bound on a gradient's relative error. The weights are fp32, and drift apart by rounding.
TOLERANCE = 1e-3
#: The options of `layerwise`. By default, blocks stay on the GPU from the third step.
MODES = {"no block stays": {"gpu_memory": 0}, "blocks stay": {}}


def gradients_of(
    model: Any, batches: torch.Tensor, **options: Any
) -> list[dict[str, torch.Tensor]]:
    """Each step's gradients, by name, as the optimizer gets them."""
    model, steps = copy.deepcopy(model), []
    optimizer = mm.AdamFactored(model, 1e-4, eps=1e-3, moments="fp32")
    if options:
        mm.layerwise(model, optimizer, **options)
    else:
        model.to(batches.device)

    def keep(inputs: Any, norms: Any) -> None:
        steps[-1] |= {each.layout.name: each.gradient.to("cpu", copy=True) for each in inputs}

    optimizer.register_update_hook(keep)
    for window in batches:
        steps.append({})
        for tokens in window:
            model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return steps


def compare(device: str, width: int, tokens: int) -> dict[str, list[float]]:
    """For each mode and step, the largest error of any gradient."""
    config = transformers.LlamaConfig(
        vocab_size=width,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=6,
        num_attention_heads=8,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    batches = torch.randint(width, (STEPS, MICRO_BATCHES, 1, tokens)).to(device)
    expected, errors = gradients_of(model, batches), {}
    for name, options in MODES.items():
        found = gradients_of(model, batches, offload=True, device=device, **options)
        errors[name] = [
            float(torch.stack([(ours[k] - g).norm() / g.norm() for k, g in theirs.items()]).max())
            for ours, theirs in zip(found, expected, strict=True)
        ]
    return errors


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.one_card.gradients", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=2048, help="in a micro-batch")
    parser.add_argument("--tiny", action="store_true", help="try the script on a tiny model")
    options = parser.parse_args()
    with stdout_to_stderr():
        errors = compare(options.device, 64 if options.tiny else 1024, options.tokens)
    if not all(error <= TOLERANCE for each in errors.values() for error in each):
        raise ArithmeticError(f"The gradients differ from the ordinary step's, by {errors}.")
    print_json({"errors": errors})


if __name__ == "__main__":
    main()

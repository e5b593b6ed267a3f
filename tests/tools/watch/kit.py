"""A tiny language model's training, and its watch's report."""

import contextlib
import json

import torch
from typer.testing import CliRunner

import minimoment as mm
from minimoment.cli import app
from minimoment.tools.watch.reader import read_runs
from tests.models import tiny_causal_lm

SIZES = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 61}
DOWN = "model.layers.1.mlp.down_proj.weight"
UP = "model.layers.0.mlp.up_proj.weight"
OPTIMIZERS = {
    "torch": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    "ours": lambda model: mm.AdamFactored(model, lr=1e-3),
    "muon": lambda model: mm.Muon(model, lr=1e-3),
}


def build(kind="llama"):
    if kind == "moe":
        return tiny_causal_lm("mixtral", **SIZES, num_local_experts=8, num_experts_per_tok=1)
    if kind == "lora":
        import peft

        config = peft.LoraConfig(r=4, target_modules="all-linear")
        torch.manual_seed(0)
        return peft.get_peft_model(build(), config)
    return tiny_causal_lm(kind, **SIZES, tie_word_embeddings=kind == "qwen2")


def watched(folder, optimizer="torch", kind="llama", dtype=torch.float32, every=4):
    model = build(kind).to(dtype)
    optimizer = OPTIMIZERS.get(optimizer, optimizer)(model)
    mm.watch(model, optimizer, folder, every=every)
    return model, optimizer


def scaler(scale=2.0**10):
    return torch.amp.GradScaler("cpu", init_scale=scale)


def batch(*seed):
    """Sequences that count upwards, so that there is something to learn."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    starts = torch.randint(61, (2, 1), generator=generator)
    return (starts + torch.arange(8) * torch.randint(1, 3, (2, 1), generator=generator)) % 61


def loss_of(model, *seed):
    tokens = batch(*seed)
    return model(input_ids=tokens, labels=tokens.clone(), use_cache=False).loss


def train(model, optimizer, steps, *, passes=1, clip=None, scaler=None, rank=0, **others):
    """`steps` is a count or a range. `before(step)` and `after(step)` surround the passes."""
    for step in range(1, steps + 1) if isinstance(steps, int) else steps:
        others.get("before", int)(step)
        for part in range(passes):
            quiet = others.get("no_sync") if part < passes - 1 else None
            with (quiet or contextlib.nullcontext)():
                with torch.autocast("cpu", others.get("cast"), enabled=bool(others.get("cast"))):
                    loss = loss_of(model, step, part, rank) / passes
                (scaler.scale(loss) if scaler else loss).backward()
        others.get("after", int)(step)
        if clip and scaler:
            scaler.unscale_(optimizer)
        if callable(clip):
            clip()
        elif clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()


class Saboteur:
    """Multiplies a parameter's gradient, or a layer's incoming one, at some steps."""

    def __init__(self, target, factor, steps):
        self.step = 0

        def hook(gradient):
            return gradient * factor if self.step in steps else None

        if isinstance(target, torch.Tensor):
            target.register_hook(hook)
        else:
            target.register_forward_hook(lambda _, __, output: output.register_hook(hook) and None)

    def __call__(self, step):
        self.step = step


def report(*words):
    return CliRunner().invoke(app, ["report", *map(str, words)], catch_exceptions=False)


def said(*words):
    """The report for people, as one line."""
    return " ".join(report(*words).stdout.split())


def findings(*folders, notes=False):
    """Without those that follow from another."""
    found = json.loads(report(*folders, "--json").stdout)["findings"]
    found = [each for each in found if "caused_by" not in each]
    return [each for each in found if notes or each["severity"] != "note"]


def brief(*folders, notes=False):
    return [(f["rule"], f["step"], f["parameter"]) for f in findings(*folders, notes=notes)]


def effects(folder):
    found = json.loads(report(folder, "--json").stdout)["findings"]
    return [(f["rule"], f["step"], f["parameter"]) for f in found if "caused_by" in f]


def read_run(folder):
    (run,) = read_runs(str(folder))
    return run


def recorded(folder, figure):
    """A figure by step, where it is recorded."""
    steps = read_run(folder).timeline().items()
    return {step: each.metrics[figure] for step, (_, each) in steps if figure in each.metrics}


def norms(folder, step):
    start, record = read_run(folder).timeline()[step]
    return dict(zip(start.parameters, start.grad_norms(record), strict=True))

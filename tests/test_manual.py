"""The manual's Python examples run, each page's in order, on a tiny model.

Those that need ranks, a trainer or Paddle have their counterparts in examples/ and in other tests.
"""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import minimoment as mm
from tests.models import tiny_causal_lm

ROOT = Path(__file__).parents[1]
PAGES = ["checkpoints", "layerwise", "muon", "optimizers", "watching"]
BATCH = dict.fromkeys(("input_ids", "labels"), torch.arange(8)[None])


def train(model, *optimizers):
    model(**BATCH).loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def what_a_reader_has(page):
    model = tiny_causal_lm("mixtral" if page == "muon" else "llama", num_hidden_layers=1)
    train(model, optimizer := mm.AdamFactored(model))
    names = {"torch": torch, "mm": mm, "model": model, "optimizer": optimizer, "train": train}
    names |= {"batches": [[BATCH] * 8], "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
    if page == "muon":
        hidden = [(n, p) for n, p in model.named_parameters() if "attn" in n]
        rest = [(n, p) for n, p in model.named_parameters() if "attn" not in n]
        names |= {"muon": torch.optim.Muon(hidden), "adamw": torch.optim.AdamW(rest)}
        train(model, names["muon"], names["adamw"])
    return names


@pytest.mark.parametrize("page", ["../README", *PAGES])
def test_the_examples_leave_an_optimizer_that_trains(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / "docs" / f"{page}.md").read_text("utf-8"), what_a_reader_has(page)
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        exec(block, names)
    model, before = names["model"], names["model"](**BATCH).loss.item()
    train(model, names["optimizer"])
    assert model(**BATCH).loss.item() < before
    if "handle" in names:
        names["handle"].remove()


@pytest.mark.parametrize("module", ["torch.optimizers", "tools.plan.live", "compat"])
def test_the_docstrings_examples(module):
    failed, tried = doctest.testmod(import_module(f"minimoment.{module}"))
    assert failed == 0 < tried

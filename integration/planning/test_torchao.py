"""The planned state of torchao's optimizers, against what they allocate."""

import pytest
import torch
import transformers
from torchao.optim import AdamWFp8

from tests.tools.plan.cases import plan_of, write_model
from tests.tools.plan.measure import build_model
from tests.tools.plan.test_planner import stepped


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("optim", ["adamw_torch_4bit", "adamw_torch_8bit", "adamw_torchao_fp8"])
def test_the_state_is_what_is_allocated(tmp_path, optim, dtype):
    path = write_model(tmp_path, "qwen2", num_hidden_layers=1, vocab_size=301)
    plan = plan_of(f"--model {path} --dtype {dtype} --optim {optim} --seq_len 8")
    model, build, options = build_model(plan.job), AdamWFp8, {}
    if optim != "adamw_torchao_fp8":
        arguments = transformers.TrainingArguments(tmp_path, optim=optim, use_cpu=True)
        build, options = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)
    with torch.compiler.set_stance("force_eager"):
        optimizer = build(model.parameters(), **options)
        allocated = stepped(model, optimizer)
    counters = 4 * len(optimizer.state)  # They lie on the host.
    assert plan.largest["optimizer_state"] == allocated - counters

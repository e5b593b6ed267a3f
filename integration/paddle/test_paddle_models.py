"""Roles and refusals with the real classes, which are imported before `register()` is called."""

from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import paddle
import pytest

import minimoment
import minimoment.paddle as mp
from integration.paddle.train import PACKAGE, SIZES, Counting, build, models, trainers
from minimoment.core.errors import InputError

IS_NLP = PACKAGE == "paddlenlp"
#: A family, and whether its queries, keys and values come from one layer.
FAMILIES = [("Llama", False)]
if IS_NLP:  # The Qwen models of paddleformers need paddlefleet, which is for GPUs.
    FAMILIES += [("Llama", True), ("Qwen2", False), ("Qwen2", True), ("QWen", True)]


@dataclass
class ScriptArguments(trainers.TrainingArguments):
    extra: int = 0


minimoment.register()


@pytest.mark.parametrize(("family", "fused"), FAMILIES)
def test_a_block_is_what_one_head_depends_on(family, fused, monkeypatch):
    """Catch q, k and v on their way into attention, and differentiate one head of each."""
    sizes = {**SIZES, "head_dim": 8, "kv_channels": 8, "seq_length": 8}
    sizes["tie_word_embeddings"] = False
    config = getattr(models, f"{family}Config")(**sizes)
    config.fuse_attention_qkv, config.fuse_rms_norm = fused, False
    model, caught = getattr(models, f"{family}ForCausalLM")(config), []
    home = import_module(type(model).__module__)

    def catch(*args, **kwargs):
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, paddle.Tensor)]
        caught[:] = tensors[:3]
        raise StopIteration

    if not IS_NLP:
        monkeypatch.setattr(home, "ALL_ATTENTION_FUNCTIONS", defaultdict(lambda: catch))
    for layer in model.sublayers():
        if type(layer).__name__.endswith("Attention"):
            layer.attn_func = layer._attn = catch
    for part, blocks in enumerate([1, 1, 8]):
        optimizer = mp.AdamMini(0.0, parameters=model, moments="fp32")
        with pytest.raises(StopIteration):
            model(paddle.arange(7).reshape([1, 7]))
        heads = 1 if caught[part].shape[2] == 7 else 2
        caught[part].index_select(paddle.to_tensor([1]), heads).sin().sum().backward()
        optimizer.step()
        optimizer.clear_grad(False)
        state, touched = optimizer.state_dict(), []
        for name, parameter in model.named_parameters():
            v = state.get(f"{parameter.name}_moment2_0")
            if "attn" in name and parameter.ndim == 2 and v is not None and v.numpy().any():
                columns = np.abs(state[f"{parameter.name}_moment1_0"].numpy()).sum(0)
                touched.append((np.count_nonzero(v.numpy()), np.count_nonzero(columns)))
        assert touched == [(blocks, 8)]
    rows = {row.name: (row.role, row.blocks) for row in optimizer.describe()}
    assert any(role == "fused QKV" for role, _ in rows.values()) == fused
    assert rows["lm_head.weight"] == ("output head", SIZES["vocab_size"])


def create_optimizer(folder, changes=(), **options):
    """`changes` are settings that the arguments would undo or reject on one CPU."""
    defaults = {"optim": "adamw_mini", "device": "cpu", "amp_master_grad": False}
    arguments = ScriptArguments(str(folder), report_to="none", **{**defaults, **options})
    trainer = trainers.Trainer(model=build(False, None), args=arguments, train_dataset=Counting())
    vars(arguments).update(changes)
    return trainer.create_optimizer(0.01)


def test_a_subclass_from_before_register_takes_optim_args(tmp_path):
    optimizer = create_optimizer(tmp_path, optim="adamw_factored", optim_args="moments=fp8")
    assert type(optimizer) is mp.AdamFactored
    assert optimizer.describe()[0].state_bytes == 50 * 32 + 4 * (50 + 32) + 20


STAGE = import_module(f"{PACKAGE}.trainer.trainer_utils").ShardingOption
SPLIT = {"sharding": [STAGE("stage1")], "sharding_parallel_config": "split_param"}
REFUSED = [
    ({"optim_args": "moment=fp8"}, {}, "Did you mean moments"),
    ({"optim_args": "max_grad_norm=1"}, {}, "the Trainer's own"),
    ({"optim": "muon_factored"}, {}, "for PyTorch alone"),
    ({"optim": "adamw", "optim_args": "moments=fp8"}, {}, "optim is adamw"),
    ({"ckpt_quant_stage": "O1"}, {}, "ckpt_quant_stage"),
    ({}, {"sharding": [STAGE("stage3")]}, "sharding stage3"),
    ({"unified_checkpoint": True}, SPLIT, "split_param"),
    ({}, {"offload_optim": True}, "offload_optim"),
]
FORMATS = dict.fromkeys(("save_checkpoint_format", "load_checkpoint_format"), "unified_checkpoint")
REFUSED += [] if IS_NLP else [({}, SPLIT, "flex_checkpoint"), (FORMATS, SPLIT, "merges")]


@pytest.mark.parametrize(("options", "changes", "message"), REFUSED)
def test_refusals(options, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        create_optimizer(tmp_path, changes, **options)

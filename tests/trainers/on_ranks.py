"""Run the Trainer's cases on each of two ranks: `on_ranks.py FOLDER [CASE...]`.

Rank 0 saves what it saw to FOLDER/results.pt, for tests/trainers/test_ranks.py to judge.
"""

import gc
import logging.handlers
import os
import sys
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType
from accelerate.state import AcceleratorState, GradientState, PartialState
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
)
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import minimoment as mm
from minimoment.compat import Adam_mini
from minimoment.core.errors import InputError
from minimoment.tools.convert.folder import convert_checkpoint
from minimoment.tools.profiling.memory import PeakMeter, tensor_bytes
from minimoment.torch.layerwise import lazy_tensor, loss
from minimoment.torch.roles import clean_name
from minimoment.trainers import use_optimizer
from tests.models import seeded, tiny_qwen2
from tests.trainers import common
from tests.trainers.common import zero

# Compiling this takes minutes, and gloo does the same work.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

FOLDER = Path(sys.argv[1])
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
FP32 = {"optim_args": "moments=fp32"}
ENVIRONMENT = dict(os.environ)


def forget():
    """Accelerate and transformers expect one set-up in a process, and keep it in globals."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    os.environ.clear()
    os.environ.update(ENVIRONMENT)
    gc.collect()


def build(name, cls=Trainer, adapt=lambda model: model, **settings):
    """A Trainer whose model is loaded after its arguments, so that ZeRO-3 loads it in shards."""
    forget()
    args = common.arguments(FOLDER / name, world=2, **settings)
    if "fsdp" in settings:
        # Accelerate turns FSDP on only for ranks with GPUs, but it then runs on any device.
        as_on_gpus = {"distributed_type": DistributedType.MULTI_GPU, "device": torch.device("cpu")}
        PartialState._shared_state.update(as_on_gpus)
    model = adapt(AutoModelForCausalLM.from_pretrained(FOLDER / "model"))
    trainer = common.trainer_for(args, model, cls)
    assert trainer.is_deepspeed_enabled == ("deepspeed" in settings)
    assert trainer.is_fsdp_enabled == ("fsdp" in settings or "offload" in (args.optim_args or ""))
    return trainer


def whole_weights(model):
    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(model):
            return {clean_name(name): w for name, w in common.weights(model).items()}
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        found = common.weights(model)
    return {name: w.full_tensor() if hasattr(w, "full_tensor") else w for name, w in found.items()}


def finish(trainer, resume=None):
    optimizer = common.train(trainer, resume)
    return {
        "stepped": f"{type(optimizer).__module__}.{type(optimizer).__name__}",
        "backends": optimizer.backends,
        "state_bytes": tensor_bytes(optimizer),
        "weights": whole_weights(trainer.model),
        "grad_norms": common.grad_norms(trainer),
    }


def straight(name, **settings):
    return finish(build(name, **settings))


def resumed(name, **settings):
    """An unbroken run, and the same from its checkpoint halfway."""
    whole = straight(name, save_strategy="steps", **settings)
    again = finish(build(f"{name}-again", **settings), FOLDER / name / "checkpoint-2")
    return {**whole, "resumed": again["weights"]}


@mock.patch.object(loss, "CHUNK_TOKENS", 8)
def layerwise(name, mode="layerwise", **settings):
    """No gradient may pass through whole logits."""
    with mock.patch.object(lazy_tensor._LazyLinear, "backward", side_effect=AssertionError):
        return resumed(name, optim_args=f"moments=fp32,{mode}=true", **settings)


def offloaded(name):
    """With no engine in the script: LoRA, and then bf16 weights that are tied, under `--bf16`."""

    def lora(model):
        return seeded(get_peft_model, model, LoraConfig(target_modules=["q_proj"]))

    def tied(_):
        return tiny_qwen2(tie_word_embeddings=True).bfloat16()

    class ChooseBest(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            args.load_best_model_at_end = True
            state.best_model_checkpoint = str(FOLDER / name / "checkpoint-4")
            trainer.evaluate(common.dataset(size=2))  # It leaves the head's weights whole.

    found = {"lora": resumed(f"{name}-lora", adapt=lora, optim_args="offload=true")}
    settings = {"adapt": tied, "bf16": True, "optim_args": "offload=true,master_bits=20"}
    found["bf16"] = resumed(name, **settings)

    logging.getLogger("minimoment").addHandler(log := logging.handlers.BufferingHandler(100))
    trainer = build(name, max_steps=1, **settings)
    unsharded, alive = [weakref.ref(p) for p in trainer.model.model.layers[0].parameters()], []

    def shard(module, original=torch.distributed.fsdp.fully_shard, **options):
        alive.append(any(each() is not None for each in unsharded))
        assert options["offload_policy"] == CPUOffloadPolicy(pin_memory=False)
        return original(module, **options)

    with mock.patch.object(torch.distributed.fsdp, "fully_shard", shard):
        trainer.train()
    logging.getLogger("minimoment").removeHandler(log)
    trainer.add_callback(ChooseBest)
    trainer.train()
    trainer.save_model(FOLDER / name / "final")
    torch.distributed.barrier()
    found["best"] = common.weights(AutoModelForCausalLM.from_pretrained(FOLDER / name / "final"))
    return {**found, "first_block_alive": alive, "log": [x.getMessage() for x in log.buffer]}


def converted(name, **settings):
    """The same, and then with torch's AdamW from the converted checkpoint."""
    found, output = resumed(name, **settings), FOLDER / name / "converted"
    if torch.distributed.get_rank() == 0:
        convert_checkpoint(FOLDER / name / "checkpoint-2", output)
    torch.distributed.barrier()
    stock = build(f"{name}-stock", **{**settings, "optim": "adamw_torch", "optim_args": None})
    assert type(common.train(stock, output)) is torch.optim.AdamW
    return {**found, "converted": whole_weights(stock.model)}


def unregistered(name):
    assert not hasattr(Trainer.get_optimizer_cls_and_kwargs, "__wrapped__")
    trainer = build(name, optim="adamw_torch", deepspeed=zero(2, **OFFLOAD))
    use_optimizer(trainer, "adamw_mini", "moments=fp32")
    return finish(trainer)


def compat(name, **settings):
    class WithCompat(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = common.compat_optimizer(Adam_mini, self.model)
            return self.optimizer

    return finish(build(name, WithCompat, optim="adamw_torch", **settings))


def accelerate_offload(name):
    """What stepped, or what the user was told."""
    forget()
    plugin = DeepSpeedPlugin(zero_stage=2, offload_optimizer_device="cpu")
    plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
    plugin.deepspeed_config["zero_optimization"]["reduce_bucket_size"] = 20_000
    PartialState(cpu=True)
    model, accelerator = tiny_qwen2(), Accelerator(deepspeed_plugin=plugin)
    try:
        model, _ = accelerator.prepare(model, mm.AdamMini(model))
    except InputError as error:
        return {"refusal": str(error)}
    tokens = common.dataset()[0]["input_ids"][None]
    with common.stepping() as seen:
        accelerator.backward(model(tokens, labels=tokens).loss)
    return {"stepped": [type(optimizer).__name__ for optimizer in seen]}


def peaks(name):
    """Qwen in bf16 under ZeRO-2, with checkpointed activations and eight accumulated batches."""
    found = {}
    for optim in ("adamw_torch_fused", "adamw_mini"):
        forget()
        buckets = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
        args = common.arguments(
            FOLDER / name,
            optim=optim,
            bf16=True,
            max_steps=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=8,
            gradient_checkpointing=True,
            deepspeed=zero(2, overlap_comm=True, contiguous_gradients=True, **buckets),
        )
        with PeakMeter() as meter:
            model = tiny_qwen2(hidden_size=128, vocab_size=4096, num_hidden_layers=1).bfloat16()
            size = model.num_parameters()
            trainer = common.trainer_for(args, model)
            stepped = type(common.train(trainer)).__name__
        found[stepped] = meter.peak_bytes / size
        del model, trainer
    return found


def exported(name):
    """FSDP2's DTensors exported in place, against a full FSDP1 state that is converted."""
    found = {}
    for version in (1, 2):
        settings = {**fsdp(version), "optim": "adamw_factored", "optim_args": "moments=fp8"}
        trainer = build(name, max_steps=1, **settings)
        optimizer = common.train(trainer)
        if version == 2:
            stock = torch.optim.AdamW([{"params": g["params"]} for g in optimizer.param_groups])
            stock.load_state_dict(optimizer.export_state_dict())
            for key, parameter in trainer.model.named_parameters():
                state = stock.state[parameter]
                found[key] = {m: state[m].full_tensor() for m in ("exp_avg", "exp_avg_sq")}
            continue
        model, wrapper = trainer.model, FullyShardedDataParallel
        configs = FullStateDictConfig(), FullOptimStateDictConfig(offload_to_cpu=False)
        with wrapper.state_dict_type(model, StateDictType.FULL_STATE_DICT, *configs):
            full = wrapper.optim_state_dict(model, optimizer)
            own = FOLDER / f"{name}-{torch.distributed.get_rank()}"
            own.mkdir()
            torch.save(full, own / "optimizer.bin")
            convert_checkpoint(own, own.with_suffix(".adamw"))
            full = torch.load(own.with_suffix(".adamw") / "optimizer.bin")
            stock = torch.optim.AdamW([{"params": g["params"]} for g in optimizer.param_groups])
            stock.load_state_dict(wrapper.optim_state_dict_to_load(model, stock, full))
    return {"exported": found, "converted": full["state"]}


def refused(name):
    """What the engines that reduce later are told, and whether a Trainer was built by then."""
    found = {}
    for engine, settings in {
        "DDP": {},
        "FSDP1": fsdp(1),
        "DeepSpeed": {"deepspeed": zero(2)},
    }.items():
        trainer = None
        try:
            trainer = build(name, **settings, **common.IN_BACKWARD)
            trainer.train()
        except InputError as error:
            found[engine] = str(error), trainer is not None
    return found


def upcast(name):
    """The dtype that bf16 weights train in under FSDP2, and what is logged, by `--bf16`."""
    found = {}
    for bf16 in (False, True):
        trainer = build(name, max_steps=1, bf16=bf16, **fsdp(2), **common.IN_BACKWARD)
        trainer.model.bfloat16()
        logging.getLogger("minimoment").addHandler(log := logging.handlers.BufferingHandler(100))
        trainer.train()
        logging.getLogger("minimoment").removeHandler(log)
        found[bf16] = trainer.model.lm_head.weight.dtype, [x.getMessage() for x in log.buffer]
    return found


def fsdp(version):
    wrap = {"transformer_layer_cls_to_wrap": ["Qwen2DecoderLayer"]}
    plain = {"version": version, "sync_module_states": False, "cpu_ram_efficient_loading": False}
    # Accelerate has FSDP1 copy a full state dict "to the CPU", which crashes when it is there.
    plain["state_dict_type"] = "SHARDED_STATE_DICT" if version == 1 else "FULL_STATE_DICT"
    return {"fsdp": True, "fsdp_config": {**wrap, **plain}, "save_steps": 1}


CASES = {
    "unregistered": unregistered,
    "unregistered-accelerate": accelerate_offload,
    "zero0": partial(straight, deepspeed=zero(0), **FP32),
    "zero1": partial(straight, deepspeed=zero(1), **FP32),
    "zero2": partial(resumed, deepspeed=zero(2), **FP32),
    "zero3": partial(converted, deepspeed=zero(3), **FP32),
    "zero3-offload": partial(straight, deepspeed=zero(3, **OFFLOAD), **FP32),
    "zero2-fp8": partial(
        converted, deepspeed=zero(2), bf16=True, optim="adamw_factored", optim_args="moments=fp8"
    ),
    "compat-zero2": partial(compat, deepspeed=zero(2)),
    "compat-zero3": partial(compat, deepspeed=zero(3)),
    "accelerate-offload": accelerate_offload,
    "peaks": peaks,
    "fsdp1": partial(resumed, **fsdp(1), **FP32),
    "fsdp2": partial(converted, **fsdp(2), **FP32),
    "muon-zero2": partial(resumed, deepspeed=zero(2), **common.MUON),
    "muon-zero3": partial(resumed, deepspeed=zero(3), **common.MUON),
    "muon-fsdp2": partial(resumed, **fsdp(2), **common.MUON),
    "exported": exported,
    "fsdp2-in-backward": partial(resumed, **fsdp(2), **common.IN_BACKWARD),
    "ddp-layerwise": layerwise,
    "fsdp2-layerwise": partial(layerwise, **fsdp(2)),
    "offload": partial(layerwise, mode="offload"),
    "fsdp2-offload": partial(layerwise, mode="offload", **fsdp(2)),
    "offloaded": offloaded,
    "refused-in-backward": refused,
    "upcast": upcast,
}

if __name__ == "__main__":
    results = {}
    for case in sys.argv[2:] or CASES:
        if not case.startswith("unregistered"):
            mm.register()
        print(f"case {case}", flush=True)
        results[case] = CASES[case](case)
    if torch.distributed.get_rank() == 0:
        torch.save(results, FOLDER / "results.pt")
    torch.distributed.barrier()

"""Watched runs on real ranks: `python -m tests.tools.watch.on_ranks FOLDER RUN...`.

A run is named by its engine and then by what differs from the defaults, as in "zero2,bf16,lora,
accumulate,clip". Its records go to the folder of that name, where the tests judge them.
"""

import datetime
import functools
import gc
import itertools
import math
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import parallel

import minimoment as mm
from minimoment.tools.watch.measuring import meter, ranks
from minimoment.torch.engines.dtensor import local
from tests.ranks import launch
from tests.tools.watch import kit
from tests.tools.watch.kit import DOWN, UP
from tests.torch.engines import zero_cases

STEPS, EVERY = 8, 4
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def run_all(folder, names, world=2, **options):
    """Returns what rank 0 has printed."""
    return launch(world, "-m", __name__, folder, *names, **options)


def assert_sound(run):
    assert kit.brief(run) == []
    assert list(kit.recorded(run, "loss")) == [*range(1, STEPS + 1)]
    assert all(3 < loss < 4.3 for loss in kit.recorded(run, "loss").values())
    assert not any("weights_changed" in x.flags for x in kit.read_run(run).records().values())
    errors = kit.recorded(run, "worst_gradient_error")
    assert list(errors) == [4, 8]
    assert max(errors.values()) < (0.02 if "16" in run.name else 1e-4)


def assert_sizes_of_one_process(folder, name, world=2):
    """For a plain run in fp32."""
    model, passes = kit.build(), passes_of(name)
    for rank in range(1 if name.startswith("tp") else world):
        for part in range(passes):
            kit.loss_of(model, 1, part, rank).div(passes).backward()
    for key, norm in kit.norms(folder / name, 1).items():
        expected = model.get_parameter(key).grad.norm().item() / (rank + 1)
        assert math.isclose(norm, expected, rel_tol=1e-4), key


def passes_of(words):
    return 4 if "accumulate" in words else 1


def dtype_of(words):
    return next((DTYPES[word] for word in words if word in DTYPES), None)


def optimizer_for(model, words):
    if "ours" in words or "muon" in words:
        return (mm.Muon if "muon" in words else mm.AdamFactored)(model, lr=1e-3)
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": trained[::2]}, {"params": trained[1::2], "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=1e-3, foreach=False)


def under_deepspeed(model, words, watch, before):
    stage, others = int(words[0][4]), {}
    if "fp16" in words:
        others["fp16"] = {"enabled": True, "initial_scale_power": 10}
        zero_cases.deepspeed().get_accelerator().is_fp16_supported = lambda: True
    others |= zero_cases.BF16 if "bf16" in words else {}
    others |= zero_cases.FP32_SUMS if "fp32sums" in words else {}
    zero = {"offload_optimizer": zero_cases.CPU} if "offload" in words else {}
    config = zero_cases.config(stage, zero, **others, gradient_accumulation_steps=passes_of(words))
    config["gradient_clipping"] = 0.1 * ("clip" in words)
    optimizer = optimizer_for(model, words)
    if "own" in words:
        optimizer, config["optimizer"] = None, {"type": "AdamW", "params": {"lr": 1e-3}}
    if "early" in words:
        watch(model, optimizer)
    engine = zero_cases.start(model, optimizer, config, model_parameters=model.parameters())
    if "early" not in words:
        watch(engine, engine.optimizer)
    if "overwrite" in words:
        overwrite_a_bucket(engine, before)
    for step in range(1, STEPS + 1):
        before(step)
        for part in range(passes_of(words)):
            engine.backward(kit.loss_of(engine, step, part, dist.get_rank()))
            engine.step()
    return [getattr(p, "ds_tensor", p) for p in model.parameters()]


def overwrite_a_bucket(engine, clock):
    """As a race does: while ZeRO-2 reduces it at step 4, rank 1's bucket is written again."""
    average, weight = engine.optimizer.average_tensor, engine.module.get_parameter(UP)

    def racing(bucket, *args, **kwargs):
        if (clock.step, dist.get_rank()) == (4, 1) and weight.grad is not None:
            assert weight.grad.untyped_storage().data_ptr() == bucket.untyped_storage().data_ptr()
            weight.grad.normal_(std=0.01)
        return average(bucket, *args, **kwargs)

    engine.optimizer.average_tensor = racing


def wrap(model, words):
    engine, dtype = words[0], dtype_of(words)
    layers = [module for module in model.modules() if "DecoderLayer" in type(module).__name__]
    if engine == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    if engine == "fsdp1":
        return fsdp.FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(layers[0])}),
            use_orig_params="flat" not in words,
            mixed_precision=fsdp.MixedPrecision(dtype, dtype),
            sharding_strategy=fsdp.ShardingStrategy[
                "NO_SHARD" if "whole" in words else "FULL_SHARD"
            ],
        )
    shape = (2, dist.get_world_size() // 2) if engine == "hsdp" else (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
    if engine == "tp":
        plan = {"up_proj": parallel.ColwiseParallel(), "gate_proj": parallel.ColwiseParallel()}
        plan["down_proj"] = parallel.RowwiseParallel()
        for layer in layers:
            parallel.parallelize_module(layer.mlp, mesh, plan)
        return model
    for module in (*layers, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype))
    return model


def under_torch(model, words, watch, before):
    wrapped, rank = wrap(model, words), dist.get_rank()
    optimizer, options = optimizer_for(wrapped, words), {}
    if "fp16" in words:
        cls = ShardedGradScaler if words[0] == "fsdp1" else torch.amp.GradScaler
        options["scaler"] = cls("cpu", init_scale=2.0**10)
    if words[0] == "ddp":
        options["cast"] = dtype_of(words)
        options["no_sync"] = wrapped.no_sync
    if "clip" in words:
        own = getattr(wrapped, "clip_grad_norm_", None)
        options["clip"] = functools.partial(own, 0.1) if own else 0.1
    if "backward" in words:
        optimizer.step_in_backward(accumulate=passes_of(words))

    def after(step):
        if "overwrite" in words and (step, rank) == (4, 1):
            local(model.get_parameter(UP).grad).normal_(std=0.01)
        if "drift" in words and (step, rank) == (6, 1):
            local(model.get_parameter(UP).data)[0, 0] += 1e-6

    watch(wrapped, optimizer)
    options |= {"passes": passes_of(words), "rank": 0 if words[0] == "tp" else rank}
    kit.train(wrapped, optimizer, STEPS, before=before, after=after, **options)
    return list(wrapped.parameters())


def train(words, watch):
    """Returns this rank's weights."""
    model = kit.build(next((word for word in words if word in ("lora", "moe", "qwen2")), "llama"))
    if "spare" in words:
        model.spare = torch.nn.Linear(4, 4, bias=False)
    factor = math.nan if "nan" in words else 1000
    before = kit.Saboteur(torch.zeros(1, requires_grad=True), 1, [])  # only a clock
    if {"nan", "spike"} & set(words) and dist.get_rank() == 1:
        before = kit.Saboteur(model.get_submodule(DOWN.removesuffix(".weight")), factor, [7])
    if "poison" in words and dist.get_rank() == 1:
        calls = itertools.count(1)

        def mask_labels(_, args, kwargs):
            if next(calls) == 6 * passes_of(words) + 3:
                kwargs["labels"].fill_(-100)

        model.register_forward_pre_hook(mask_labels, with_kwargs=True)
    gc.freeze()  # DeepSpeed collects at every start, which is slow over all loaded modules
    under = under_deepspeed if words[0].startswith("zero") else under_torch
    return [local(weight).detach() for weight in under(model, words, watch, before)]


def run(folder, name):
    words, rank = name.split(","), dist.get_rank()

    def watch(model, optimizer):
        if "alone" not in words or rank == 0:
            mm.watch(model, optimizer, folder / name, every=EVERY)

    finish = meter.Meter.finish

    def failing(self):
        if "failure" in words and (self.info.step, rank) == (2, 1):
            raise MemoryError("planted")
        finish(self)

    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(meter.Meter, "finish", failing),
        mock.patch.object(ranks, "AGREEMENT_TIMEOUT", datetime.timedelta(seconds=1)),
    ):
        warnings.simplefilter("always")
        weights = train(words, watch)
    said = [str(each.message) for each in caught if "minimoment.watch" in str(each.message)]
    assert len(said) == ("failure" in words or ("alone" in words and rank == 0)), (name, said)
    if "twice" in words:
        assert all(map(torch.equal, weights, train(words, lambda *_: None))), name


if __name__ == "__main__":
    if any(name.startswith("zero") for name in sys.argv[2:]):
        zero_cases.deepspeed()
    else:
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    for name in sys.argv[2:]:
        print("run", name, flush=True)
        run(Path(sys.argv[1]), name)

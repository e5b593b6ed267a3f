"""Train a case for real, and measure its tensors from before the model exists.

As a script, it runs on every rank: `measure.py OUTPUT.json [CASE_NUMBER...]`.
"""

import gc
import json
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.nn import functional

import minimoment as mm
from benchmarks.gpu_report.trainer import build_model
from minimoment.core.optimizers import NAMES
from minimoment.planner.live import memory_breakdown
from minimoment.planner.planner import make_plan
from minimoment.profiling.memory import PeakMeter
from minimoment.step.recipes import parse_recipe
from tests.planner.cases import RANKS, job_for
from tests.ranks import launch

STEPS = 2


def build_optimizer(job, model):
    """None for those that the Trainer builds itself."""
    if job.optim in NAMES:
        recipe = parse_recipe(job.optim, job.optim_args)
        return getattr(mm, recipe.class_name)(model, **recipe.arguments(job.max_grad_norm))
    if job.optim == "adam_mini_package":
        from adam_mini import Adam_mini

        config = model.config
        sizes = {"dim": config.hidden_size, "n_heads": config.num_attention_heads}
        return Adam_mini(model.named_parameters(), verbose=False, **sizes)
    return None


def tokens(job, count):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, 2000, (count, job.seq_len), generator=generator)


def build_trainer(job, folder, deepspeed=None, **extra):
    mm.register()
    by_hand = job.step_in_backward and "step_in_backward" not in job.optim_args
    own = by_hand or job.optim == "adam_mini_package"
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=job.batch_size,
        gradient_accumulation_steps=job.gradient_accumulation_steps,
        gradient_checkpointing=job.gradient_checkpointing,
        bf16=job.mixed_precision == "bfloat16",
        max_grad_norm=job.max_grad_norm,
        optim="sgd" if own else job.optim,
        optim_args=job.optim_args or None,
        deepspeed=deepspeed and str(deepspeed),
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    model = build_model(job)
    optimizer = build_optimizer(job, model) if own else None
    if by_hand:
        optimizer.step_in_backward()
    count = STEPS * job.batch_size * job.gradient_accumulation_steps * job.gpus
    data = [{"input_ids": row, "labels": row} for row in tokens(job, count)]
    return transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None), **extra
    )


def shard(job, model):
    """Wrap the model as Accelerate does on a GPU. On a CPU it would run DDP."""
    from torch.distributed import fsdp

    layers, dtype = model.model.layers, job.mixed_precision and getattr(torch, job.mixed_precision)
    if job.fsdp_version == 1:
        policy = fsdp.wrap.ModuleWrapPolicy([type(layers[0])])
        options = {"auto_wrap_policy": policy, "use_orig_params": True}
        return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
    mesh = dist.device_mesh.init_device_mesh("cpu", (job.gpus,))
    wrap = partial(fsdp.fully_shard, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype, dtype))
    embedding, tied = model.get_input_embeddings(), model.config.tie_word_embeddings
    for unit in [*layers] + [embedding] * (not tied):
        wrap(unit, reshard_after_forward=job.zero_stage == 3)
    wrap([model.model.norm, *[embedding] * tied, model.lm_head], reshard_after_forward=False)
    return wrap(model)


def train_sharded(job):
    model = build_model(job)
    if job.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = shard(job, model)
    optimizer = build_optimizer(job, model) or torch.optim.AdamW(model.parameters(), fused=True)
    batch, passes = tokens(job, job.batch_size), job.gradient_accumulation_steps
    if job.step_in_backward:
        optimizer.step_in_backward(accumulate=passes)
    for _ in range(STEPS):
        for index in range(passes):
            if passes > 1 and not job.step_in_backward:
                model.set_requires_gradient_sync(index == passes - 1)
            with torch.autocast("cpu") if job.mixed_precision else nullcontext():
                loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def forget_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    gc.collect()


def measure(case, ranks=1):
    """The plan's figures and the measured ones, on the fullest rank."""
    with tempfile.TemporaryDirectory() as folder:
        job, deepspeed = job_for(case, folder, ranks)
        plan = make_plan(job)
        # zero.Init replaces `linear` and never puts it back.
        with mock.patch.object(functional, "linear", functional.linear), PeakMeter() as meter:
            if job.engine == "fsdp":
                model, optimizer = train_sharded(job)
            else:
                trainer = build_trainer(job, folder, deepspeed)
                trainer.train()
                model, optimizer = trainer.model, trainer.optimizer
        forget_accelerate()
    measured = {**memory_breakdown(model, optimizer), "peak": meter.added_bytes}
    if ranks > 1:
        everyone = [None] * ranks
        dist.all_gather_object(everyone, measured)
        measured = {line: max(each[line] for each in everyone) for line in measured}
    # On a CPU, the host's memory is the device's.
    planned = {line: size + plan.host[line] for line, size in plan.lines.items()}
    planned["peak"] = plan.peak + plan.host_peak
    return {"case": str(case), "phase": plan.phase, "planned": planned, "measured": measured}


def measure_on_ranks(cases, ranks=2):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        launch(ranks, __file__, output, *map(RANKS.index, cases))
        return json.loads(output.read_text())


def make_gloo_let_go():
    """Have gloo drop a collective's tensors before the call returns.

    Its threads hold them a little longer, and how long depends on the scheduler. A single thread
    has dropped one task when it finishes the next, so each collective is followed by a tiny one.
    A barrier would not do: it keeps the tasks before it alive.
    """

    class OneThread(dist.ProcessGroupGloo):
        def __init__(self, store, rank, size, timeout):
            options = self._Options()
            options._devices = [self.create_device(hostname="127.0.0.1")]
            options._threads, options._timeout = 1, timeout
            super().__init__(store, rank, size, options)

    allreduce, token = dist.ProcessGroup.allreduce, torch.zeros(1)

    def followed(collective):
        def call(group, *args, **kwargs):
            work = collective(group, *args, **kwargs)
            allreduce(group, [token]).wait()
            return work

        return call

    dist.distributed_c10d.ProcessGroupGloo = OneThread
    for name in ("all_gather_single", "reduce_scatter_single", "allreduce", "broadcast", "reduce"):
        setattr(dist.ProcessGroup, name, followed(getattr(dist.ProcessGroup, name)))


def main(output, *numbers):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    make_gloo_let_go()
    dist.init_process_group("gloo")
    cases = [RANKS[int(number)] for number in numbers] or RANKS
    results = []
    for case in cases:
        results.append(measure(case, dist.get_world_size()))
        if dist.get_rank() == 0:
            Path(output).write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

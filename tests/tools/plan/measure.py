"""Train a case for real, and measure its tensors from before the model exists.

As a script, it runs on every rank: `measure.py OUTPUT.json CASE_NUMBER...`.
"""

import gc
import json
import os
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import transformers
from torch.distributed.tensor import DTensor
from torch.nn import functional

import minimoment as mm
from benchmarks.gpu_report.trainer import build_model
from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.step.recipes import parse_recipe
from minimoment.tools.plan.live import memory_breakdown
from minimoment.tools.plan.planner import make_plan
from minimoment.tools.plan.tracing.trace import trace_pass
from minimoment.tools.profiling.memory import PeakMeter
from minimoment.torch.layerwise import chunks, loss
from minimoment.torch.muon.newton_schulz import working_dtype
from tests.ranks import launch
from tests.tools.plan.cases import RANKS, job_for

STEPS = 2


def build_optimizer(job, model):
    """The job's optimizer, or None for one that the Trainer builds itself."""
    if job.optim in OPTIM_NAMES:
        recipe = parse_recipe(job.optim, job.optim_args)
        return getattr(mm, recipe.class_name)(model, **recipe.arguments(job.max_grad_norm))
    if job.optim == "adam_mini_package":
        from adam_mini import Adam_mini

        config = model.config
        sizes = {"dim": config.hidden_size, "n_heads": config.num_attention_heads}
        return Adam_mini(model.named_parameters(), verbose=False, **sizes)
    if job.optim == "muon":
        return MuonBesideAdamW(model)
    return None


class MuonBesideAdamW(torch.optim.AdamW):
    """torch's Muon takes only matrices, so a script steps a second optimizer for the rest."""

    def __init__(self, model):
        hidden = {p: None for p in model.model.layers.parameters() if p.dim() == 2}
        rest = [p for p in model.parameters() if p not in hidden]
        super().__init__([{"params": [p for p in rest if p.dim() == dim]} for dim in (2, 1)])
        self.muon = torch.optim.Muon(list(hidden))

    def step(self, closure=None):
        super().step()
        self.muon.step()
        self.state.update(self.muon.state)


def tokens(job, count):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, 2000, (count, job.seq_len), generator=generator)


def training_arguments(job, folder, deepspeed):
    return {
        "output_dir": folder,
        "use_cpu": True,
        "max_steps": STEPS,
        "per_device_train_batch_size": job.batch_size,
        "gradient_accumulation_steps": job.gradient_accumulation_steps,
        "gradient_checkpointing": job.gradient_checkpointing,
        "bf16": job.mixed_precision == "bfloat16",
        "max_grad_norm": job.max_grad_norm,
        "optim": job.optim,
        "optim_args": job.optim_args or None,
        "deepspeed": deepspeed and str(deepspeed),
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }


def build_trainer(job, folder, deepspeed=None, **extra):
    mm.register()
    by_hand = job.step_in_backward and "step_in_backward" not in job.optim_args
    own = by_hand or job.optim in ("adam_mini_package", "muon")
    options = training_arguments(job, folder, deepspeed) | ({"optim": "sgd"} if own else {})
    arguments = transformers.TrainingArguments(**options)
    model = build_model(job)
    optimizer = build_optimizer(job, model) if own else None
    if by_hand:
        optimizer.step_in_backward()
    count = STEPS * job.batch_size * job.gradient_accumulation_steps * job.gpus
    data = [{"input_ids": row, "labels": row} for row in tokens(job, count)]
    return transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None), **extra
    )


def load_split(job):
    """transformers splits a model as it loads it."""
    from transformers.distributed import DistributedConfig

    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.model,
        distributed_config=DistributedConfig(tp_size=job.tensor_parallel),
        use_cache=False,
    )
    for tensor in model.parameters():  # The meter does not see what is still mapped from the file.
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(tensor.detach().clone()))
    return model.train()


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
    """Train in a plain loop: Accelerate has neither FSDP nor tensor parallelism on a CPU."""
    model = load_split(job) if job.tensor_parallel > 1 else build_model(job)
    if job.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = shard(job, model) if job.engine == "fsdp" else model
    # A fused step takes no mixture of split and whole tensors.
    groups = [[p for p in model.parameters() if isinstance(p, DTensor) == s] for s in (True, False)]
    optimizer = build_optimizer(job, model) or torch.optim.AdamW(
        [{"params": group} for group in groups if group], fused=job.optim.endswith("fused")
    )
    batch, passes = tokens(job, job.batch_size), job.gradient_accumulation_steps
    if job.step_in_backward:
        optimizer.step_in_backward(accumulate=passes)
    if job.layerwise:
        optimizer.max_grad_norm = job.max_grad_norm or None
        mm.layerwise(model, optimizer, clip=job.clip)
    for _ in range(STEPS):
        for index in range(passes):
            if passes > 1 and job.engine == "fsdp" and not job.keeps_no_gradients:
                model.set_requires_gradient_sync(index == passes - 1)
            with torch.autocast("cpu") if job.mixed_precision else nullcontext():
                result = model(input_ids=batch, labels=batch).loss
            result.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def forget_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    gc.collect()


def train(job, folder, deepspeed):
    if job.engine == "fsdp" or job.tensor_parallel > 1:
        return train_sharded(job)
    trainer = build_trainer(job, folder, deepspeed)
    trainer.train()
    return trainer.model, trainer.optimizer


def no_emulated_bf16():
    """With AVX-512 but no bf16, oneDNN keeps an fp32 copy of each product. No plan counts it."""
    native = working_dtype(torch.device("cpu")) == torch.bfloat16
    return nullcontext() if native else torch.backends.mkldnn.flags(False, allow_tf32=None)


@contextmanager
def chunks_of(tokens):
    """Give `layerwise` smaller chunks, if any are named. The cache of traces does not know them."""
    if tokens is None:
        yield
        return
    trace_pass.cache_clear()
    with (
        mock.patch.object(loss, "CHUNK_TOKENS", tokens),
        mock.patch.object(chunks, "CHUNK_TOKENS", tokens),
    ):
        yield
    trace_pass.cache_clear()


def measure(case, ranks=1, train=train):
    """The plan's figures and the measured ones, on the fullest rank."""
    with tempfile.TemporaryDirectory() as folder, chunks_of(case.chunk):
        job, deepspeed = job_for(case, folder, ranks)
        plan = make_plan(job)
        if job.tensor_parallel > 1:
            safetensors.torch.save_model(build_model(job), f"{job.model}/model.safetensors")
        # zero.Init replaces `linear`, the Trainer sets variables, and neither is undone.
        linear = mock.patch.object(functional, "linear", functional.linear)
        with linear, mock.patch.dict(os.environ), no_emulated_bf16(), PeakMeter() as meter:
            model, optimizer = train(job, folder, deepspeed)
        forget_accelerate()
    measured = {**memory_breakdown(model, optimizer), "peak": meter.added_bytes}
    if ranks > 1:
        everyone = [None] * ranks
        dist.all_gather_object(everyone, measured)
        measured = {category: max(each[category] for each in everyone) for category in measured}
    return {"ranks": ranks, "phase": plan.peak_phase, "planned": on_cpu(plan), "measured": measured}


def on_cpu(plan):
    """The plan's figures with the host's added, since on a CPU both are the same memory."""
    planned = {category: size + plan.host[category] for category, size in plan.largest.items()}
    return {**planned, "peak": plan.peak + plan.host_peak}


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

    def functional_followed(collective):
        """DTensor's collectives reach gloo without the methods that `followed` wraps."""

        def call(*args, **kwargs):
            result = collective(*args, **kwargs)
            for group in dist.distributed_c10d._world.pg_map:
                allreduce(group, [token]).wait()
            return result

        return call

    dist.distributed_c10d.ProcessGroupGloo = OneThread
    for name in ("all_gather_single", "reduce_scatter_single", "all_reduce"):
        setattr(funcol, name, functional_followed(getattr(funcol, name)))
    for name in ("all_gather_single", "reduce_scatter_single", "allreduce", "broadcast", "reduce"):
        setattr(dist.ProcessGroup, name, followed(getattr(dist.ProcessGroup, name)))


def run_rank(output, cases, train=train):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    make_gloo_let_go()
    dist.init_process_group("gloo")
    results = []
    for case in cases:
        results.append(measure(case, dist.get_world_size(), train))
        if dist.get_rank() == 0:
            Path(output).write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], [RANKS[int(number)] for number in sys.argv[2:]])

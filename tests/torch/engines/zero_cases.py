"""DeepSpeed."""

import functools
from unittest import mock

import pytest
import torch
from packaging.version import Version
from torch import nn

import minimoment as mm
from minimoment.tools.profiling.memory import PeakMeter, tensor_bytes
from tests.models import tiny_llama
from tests.released import FOLDER, with_zero
from tests.torch.engines import harness
from tests.torch.engines.harness import case, needs, place, sparing
from tests.torch.engines.subjects import (
    OPTIONS,
    SIZES,
    assert_matches,
    llama,
    llama_loss,
    mixed_formats,
    named_weights,
    probe,
    probe_loss,
    train_alone,
)
from tests.zoo import CLASSES, raw

MINI, FACTORED = mm.AdamMini, mm.AdamFactored
BF16 = {"bf16": {"enabled": True}}
BF16_MASTER = {
    "bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
}
FP32_SUMS = {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}
CPU = {"device": "cpu", "pin_memory": False}


@functools.cache
def deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
    if Version(deepspeed.__version__) < Version("0.20.3"):
        from minimoment.tools.verify.engine import finish_gathers_in_order

        finish_gathers_in_order()
    deepspeed.init_distributed("gloo")
    return deepspeed


def config(stage, zero=None, **others):
    buckets = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
    if stage == 3:
        buckets |= {"sub_group_size": 3000, "stage3_param_persistence_threshold": 60}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, **buckets, **(zero or {})},
        **others,
    }


def start(model, optimizer, settings, **others):
    return deepspeed().initialize(model=model, optimizer=optimizer, config=settings, **others)[0]


def train(engine, loss, steps):
    parts = engine.gradient_accumulation_steps()
    for step in steps:
        for part in range(parts):
            engine.backward(loss(engine, step * parts + part, *place()))
            engine.step()
    return whole_weights(engine.module)


def whole_weights(model):
    with deepspeed().zero.GatheredParameters(list(model.parameters())):
        return named_weights(model)


def follow(build_model, build_optimizer, loss, settings, reference=None):
    """Three steps under DeepSpeed match one process."""
    alone = reference or build_model()
    before = named_weights(alone)
    extra = settings.get("gradient_accumulation_steps", 1), settings["gradient_clipping"]
    expected = train_alone(alone, build_optimizer(alone), loss, range(3), place()[1], *extra)
    model = build_model()
    optimizer = build_optimizer(model)
    engine = start(model, optimizer, settings)
    with sparing(optimizer, 3):
        found = train(engine, loss, range(3))
    assert_matches(found, expected, before, 1e-3 if reference is None else 5e-3)
    return optimizer


def exact(cls):
    return lambda model: cls(model, moments="fp32", **OPTIONS)


def mixed(cls, **options):
    return lambda model: cls(mixed_formats(model), model=model, **OPTIONS, **options)


REAL = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5}


@case(
    2, 3, 8,
    stage0=(MINI, config(0, **REAL)),
    stage1=(FACTORED, config(1, **REAL)),
    stage2=(MINI, config(2, **REAL)),
    stage3=(MINI, config(3, **REAL)),
    round_robin=(FACTORED, config(2, {"round_robin_gradients": True})),
    offload2=(MINI, config(2, {"offload_optimizer": CPU}, **REAL)),
    offload3=(FACTORED, config(3, {"offload_optimizer": CPU, "offload_param": CPU}, **REAL)),
)  # fmt: skip
def zero_trains_a_llama(cls, settings):
    follow(functools.partial(llama, tied=cls is FACTORED), exact(cls), llama_loss, settings)


@case(3, **{f"{c.__name__}-{s}": (c, s) for c in CLASSES for s in (2, 3)})
def zero_in_every_format(cls, stage):
    follow(probe, mixed(cls), probe_loss, config(stage))


@case(
    2,
    stage0=(MINI, config(0, gradient_accumulation_steps=2, **BF16)),
    stage1=(mm.AdamW, config(1, **BF16)),
    bf16_optimizer=(MINI, config(1, **FP32_SUMS)),
    stage2=(FACTORED, config(2, **BF16)),
    stage3=(MINI, config(3, **BF16)),
)
def zero_in_bf16(cls, settings):
    build = functools.partial(probe, torch.bfloat16)
    optimizer = follow(build, mixed(cls), probe_loss, settings, reference=build().float())
    assert all("remainder" not in state for state in optimizer.state.values())


@case(2, stage2=(2, 24), stage3=(3, 32))
def zero_with_a_bf16_master(stage, bits):
    needs("deepspeed", "0.20", "bf16 master weights")
    build = functools.partial(probe, torch.bfloat16)
    settings = config(stage, **BF16_MASTER)
    optimizer = follow(build, mixed(MINI, master_bits=bits), probe_loss, settings)
    for partition, state in optimizer.state.items():
        assert partition.element_size() + state["remainder"].element_size() == bits // 8


@case(3)
def zero_init_gives_the_same_blocks():
    with deepspeed().zero.Init(config_dict_or_path=config(3)):
        model = tiny_llama(**SIZES)
    assert model.lm_head.weight.shape == (0,)
    optimizer, alone, before = exact(MINI)(model), llama(), whole_weights(model)
    assert optimizer.describe() == exact(MINI)(alone).describe()
    alone.load_state_dict(before)
    expected = train_alone(alone, exact(MINI)(alone), llama_loss, range(3), 3)
    assert_matches(
        train(start(model, optimizer, config(3)), llama_loss, range(3)), expected, before
    )


@case(2, stage2=(2,), stage3=(3,))
def zero_with_lora(stage):
    import peft

    def build():
        torch.manual_seed(0)
        return peft.get_peft_model(llama(), peft.LoraConfig(r=3, target_modules="all-linear"))

    def build_optimizer(model):
        return FACTORED(model.parameters(), model=model, moments="fp32", **OPTIONS)

    follow(build, build_optimizer, llama_loss, config(stage))


@case(2)
def zero_with_unfactored_embeddings():
    follow(llama, lambda m: FACTORED(m, factor_embeddings=False, **OPTIONS), llama_loss, config(2))


@case(3, 8)
def zero_with_a_partition_of_padding():
    def build_optimizer(model):
        alone = model.model.layers[0].pair.bias
        rest = [p for p in model.parameters() if p is not alone]
        groups = [{"params": [alone]}, {"params": rest}]
        return MINI(groups, model=model, blocks={"*.v_proj.weight": "element"}, **OPTIONS)

    follow(probe, build_optimizer, probe_loss, config(2))


@case(2)
def zero_with_empty_frozen_and_unused_layers():
    needs("deepspeed", "0.20", "a parameter without elements")

    def build():
        model = llama()
        model.empty, model.unused = nn.Linear(8, 0), nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.unused.weight)
        model.model.embed_tokens.requires_grad_(False)
        return model

    follow(build, exact(MINI), llama_loss, config(2))


@case(2)
def zero_skips_a_step_that_overflows():
    needs("deepspeed", "0.17.1", "check_grad_overflow")
    alone, model = probe(torch.bfloat16).float(), probe(torch.bfloat16)
    before = named_weights(alone)
    expected = train_alone(alone, exact(MINI)(alone), probe_loss, [0, 2], 2)
    settings = config(2, bf16={"enabled": True, "check_grad_overflow": True})

    def loss(model, step, rank, world):
        return probe_loss(model, step, rank, world) * (float("inf") if step == rank == 1 else 1)

    found = train(start(model, exact(MINI)(model), settings), loss, range(3))
    assert_matches(found, expected, before, 5e-3)


@case(2, stage0=(0,), stage2=(2,))
def zero_refuses_max_grad_norm(stage):
    model = probe()
    engine = start(model, MINI(model, max_grad_norm=1.0), config(stage))
    with pytest.raises(ValueError, match=r"max_grad_norm .* DeepSpeed"):
        train(engine, probe_loss, [0])


@case(2)
def zero_refuses_nvme_and_megatron_shards():
    model = probe()
    optimizer = MINI(model)
    # Real NVMe offload needs a compiled operator, so only its mark is set.
    with (
        mock.patch.object(start(model, optimizer, config(3)).optimizer, "swap_optimizer", True),
        pytest.raises(ValueError, match="NVMe"),
    ):
        optimizer.describe()
    model = probe()
    model.lm_head.weight.tensor_model_parallel = True
    with pytest.raises(ValueError, match=r"lm_head\.weight is cut by Megatron"):
        train(start(model, MINI(model), config(1)), probe_loss, [0])


def fresh(cls, settings):
    if settings.get("bf16") == BF16_MASTER["bf16"]:
        needs("deepspeed", "0.20", "bf16 master weights")
    model = probe(torch.bfloat16 if "bf16" in settings else torch.float32)
    return start(model, mixed(cls, master_bits=24)(model), settings)


def own_state(engine):
    states = engine.basic_optimizer.state.items()
    return sorted((repr(raw(tensor)), repr(raw(dict(sorted(s.items()))))) for tensor, s in states)


@case(
    2,
    stage0=(MINI, config(0, **BF16)),
    bf16_optimizer=(mm.AdamW, config(1, **FP32_SUMS)),
    stage2=(MINI, config(2, **BF16_MASTER)),
    stage3=(FACTORED, config(3)),
)
def zero_resumes_bit_for_bit(cls, settings):
    folder = harness.folder / f"resume-{settings['zero_optimization']['stage']}"
    engine, resumed = fresh(cls, settings), fresh(cls, settings)
    train(engine, probe_loss, range(2))
    engine.save_checkpoint(folder)
    resumed.load_checkpoint(str(folder))
    found = [train(each, probe_loss, range(2, 4)) for each in (engine, resumed)]
    assert raw(found[0]) == raw(found[1])
    assert own_state(engine) == own_state(resumed)


@case(2, stage2=(2,), stage3=(3,))
def zero_resumes_what_a_release_saved(stage):
    needs("deepspeed", "0.20", "the layout of these files")
    folder = FOLDER / f"zero{stage}-0.1.0"
    for load in (
        lambda e: e.load_checkpoint(str(folder)),
        lambda e: mm.load_zero_checkpoint(e, folder),
    ):
        engine = with_zero.build(stage)
        load(engine)
        torch.testing.assert_close(with_zero.train(engine, [3]), torch.load(folder / "next.pt"))
    with pytest.raises(ValueError, match=r"flat buffers of ZeRO.*minimoment convert"):
        engine.basic_optimizer.export_state_dict()


@case(2)
def zero_keeps_a_users_state():
    engine = with_zero.build(2)
    optimizer = engine.basic_optimizer
    (partition,) = optimizer.param_groups[0]["params"]
    optimizer.state[partition]["seen"] = [1, "two"]
    with_zero.train(engine, [0])
    optimizer.param_groups[0]["moments"] = "bf16"
    with_zero.train(engine, [1])
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[partition]["seen"] == [1, "two"]


ROUND_ROBIN = config(2, {"round_robin_gradients": True}, **BF16)
RESHARDS = {"2-to-3": (ROUND_ROBIN, config(3, **BF16)), "3-to-1": (config(3), config(1))}


@case(2, **{name: (name,) for name in RESHARDS})
def zero_saves_for_more_ranks(name):
    engine = fresh(FACTORED, RESHARDS[name][0])
    train(engine, probe_loss, range(2))
    engine.save_checkpoint(harness.folder / name, client_state={"epoch": 7})
    assert (harness.folder / name / "global_step2").is_dir()


@case(3, **{name: (name,) for name in RESHARDS})
def zero_resumes_on_more_ranks(name):
    settings = RESHARDS[name][1]
    alone = probe(torch.bfloat16 if "bf16" in settings else torch.float32).float()
    optimizer = mixed(FACTORED)(alone)
    before = train_alone(alone, optimizer, probe_loss, range(2), 2)
    expected = train_alone(alone, optimizer, probe_loss, range(2, 4), 3)
    engine = fresh(FACTORED, settings)
    assert mm.load_zero_checkpoint(engine, harness.folder / name)["epoch"] == 7
    assert_matches(train(engine, probe_loss, range(2, 4)), expected, before, 5e-3)
    assert engine.global_steps == 4


@case(3, before=(2, False), after=(3, True))
def zero_takes_the_state_of_one_process(stage, after):
    alone, model = probe(), probe()
    reference, optimizer = mixed(MINI)(alone), mixed(MINI)(model)
    before = train_alone(alone, reference, probe_loss, range(2), 3)
    model.load_state_dict(before)
    if not after:
        optimizer.load_state_dict(reference.state_dict())
    engine = start(model, optimizer, config(stage))
    if after:
        optimizer.load_state_dict(reference.state_dict())
    expected = train_alone(alone, reference, probe_loss, range(2, 4), 3)
    assert_matches(train(engine, probe_loss, range(2, 4)), expected, before)
    assert all("records" in state for state in optimizer.state.values())


@case(2, stage2=(2,), stage3=(3,))
def zero_switches_from_torchs_adamw(stage):
    alone, theirs, ours = probe(), probe(), probe()
    optimizer = MINI(alone.parameters(), model=alone, moments="fp32", **OPTIONS)
    adamw = torch.optim.AdamW(alone.parameters(), **OPTIONS)
    before = train_alone(alone, adamw, probe_loss, range(2), 2)
    optimizer.load_state_dict(adamw.state_dict())
    expected = train_alone(alone, optimizer, probe_loss, range(2, 4), 2)
    engine = start(theirs, torch.optim.AdamW(theirs.parameters(), **OPTIONS), config(stage))
    train(engine, probe_loss, range(2))
    engine.save_checkpoint(harness.folder / f"adamw-{stage}")
    engine = start(ours, MINI(ours.parameters(), model=ours, moments="fp32"), config(stage))
    engine.load_checkpoint(str(harness.folder / f"adamw-{stage}"))
    assert_matches(train(engine, probe_loss, range(2, 4)), expected, before)


@case(2, stage2=(2,), stage3=(3,))
def zero_holds_its_share_and_peaks_below_fused_adamw(stage):
    share, peaks = 8 * 1024 * 1024 // 2, []
    zero = {"sub_group_size": 1e9, "reduce_bucket_size": 2e6, "allgather_bucket_size": 2e6}

    def step(engine):
        engine.backward(engine(torch.ones(1, 1024)).sum())
        engine.step()

    for build in (lambda m: torch.optim.AdamW(m.parameters(), fused=True), MINI):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(8)))
        optimizer = build(model)
        engine = start(model, optimizer, config(stage, zero))
        with PeakMeter("cpu") as meter:
            step(engine)
            step(engine)
        peaks.append(meter.added_bytes)
    meter = PeakMeter("cpu")
    optimizer.register_step_pre_hook(lambda *_: meter.__enter__() and None)
    optimizer.register_step_post_hook(lambda *_: meter.__exit__(None, None, None))
    step(engine)
    assert meter.added_bytes < 1 << 20
    assert tensor_bytes(optimizer) == 2 * share + 8 * (4 * 1024 + 20)
    # Both start from the same memory. Ours peaks in another phase, so not all 6 bytes are saved.
    assert peaks[0] - peaks[1] > 3 * share, [peak / share for peak in peaks]

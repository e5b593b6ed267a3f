"""Muon under every engine. The cases that go through `CLASSES` have it too."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard

import minimoment as mm
from minimoment.torch.muon import newton_schulz, schedule
from tests.models import tiny_causal_lm
from tests.torch.engines import harness, small_step_cases, torch_cases, zero_cases
from tests.torch.engines.harness import assert_same_on_all_ranks, case, each_matrix_once, place
from tests.torch.engines.subjects import (
    OPTIONS,
    assert_matches,
    llama,
    llama_loss,
    named_weights,
    probe,
    probe_loss,
    train_alone,
)
from tests.torch.engines.torch_cases import (
    both,
    checkpoint,
    ddp,
    each,
    follow,
    fresh,
    fsdp1,
    fsdp1_flat,
    fsdp1_hybrid,
    fsdp2,
    fsdp2_offload,
    hsdp,
    live_state,
    mesh,
    named,
    placed,
    restore,
    step_both,
    tensor_parallel,
    train,
)
from tests.torch.engines.zero_cases import CPU, REAL, config

EXACT = functools.partial(mm.Muon, moments="fp32", **OPTIONS)
#: So that a tiny model takes several rounds, as a large one does.
SMALL_BATCHES = mock.patch.object(schedule, "CPU_BATCH", 1)


def fsdp1_unsharded(model):
    return fsdp1(model, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD)


def muon_trains_a_llama(wrap):
    with SMALL_BATCHES:
        follow(wrap, llama, functools.partial(EXACT, max_grad_norm=0.5), llama_loss)


case(2, 3, 8, **each(ddp, fsdp2, fsdp1))(muon_trains_a_llama)
case(2, **each(tensor_parallel, fsdp2_offload, fsdp1_flat, fsdp1_unsharded))(muon_trains_a_llama)
case(4, 8, **each(hsdp, both, fsdp1_hybrid))(muon_trains_a_llama)


def muon_trains_under_zero(settings):
    with SMALL_BATCHES:
        zero_cases.follow(functools.partial(llama, tied=True), EXACT, llama_loss, settings)


case(2, 3, 8, **{f"stage{s}": (config(s, **REAL),) for s in (1, 2, 3)})(muon_trains_under_zero)
case(2, offload=(config(2, {"offload_optimizer": CPU}),))(muon_trains_under_zero)


def mixture():
    """Stacked experts, whose gate and up weights are fused."""
    sizes = {"hidden_size": 24, "intermediate_size": 12, "num_local_experts": 5, "vocab_size": 61}
    return tiny_causal_lm("mixtral", num_hidden_layers=1, num_experts_per_tok=5, **sizes)


@case(3, **each(fsdp2, fsdp1_flat), zero3=(None,))
def muon_takes_each_expert_alone(wrap):
    if wrap:
        follow(wrap, mixture, EXACT, llama_loss)
    else:
        zero_cases.follow(mixture, EXACT, llama_loss, config(3))


@case(2, 3, 8)
def muon_joins_columns_and_parts_from_any_ranks():
    """Tensor parallelism, with uneven and empty shards of a fused QKV and of a stack."""
    names = ["embed", "qkv", "experts", "rows", "copied"]
    shapes = [(7, 6), (18, 6), (3, 5, 34), (2, 11), (6, 5)]
    cuts = [Shard(1), Shard(0), Shard(2), Shard(0), Replicate()]
    pair = placed(shapes, mesh(place()[1]), [(cut,) for cut in cuts])
    before, optimizers = {n: p.detach().clone() for n, p in named(pair[0])}, []
    for parameters in pair:
        model = nn.Module()
        model.attention = nn.MultiheadAttention(6, 2, bias=False).requires_grad_(False)
        for name, parameter in zip(names, parameters, strict=True):
            setattr(
                *((model.attention, "in_proj_weight") if name == "qkv" else (model, name)),
                parameter,
            )
        optimizers.append(mm.Muon(model, moments="fp8", **OPTIONS))
    assert [row.matrices for row in optimizers[1].describe()] == [0, 3, 1, 1, 3]
    for step in range(2):
        step_both(optimizers[:1], *pair, step)
        with each_matrix_once(optimizers[1], 1):
            optimizers[1].step()
    found = {name: p.full_tensor() for name, p in named(pair[1])}
    assert_matches(found, dict(named(pair[0])), before)


@case(2, **each(ddp, fsdp2))
def muon_in_bf16_agrees_to_its_rounding(wrap):
    with mock.patch.object(newton_schulz, "working_dtype", return_value=torch.bfloat16):
        follow(wrap, probe, EXACT, probe_loss, 0.03)


@case(2)
def muon_works_in_fp32_unless_every_rank_is_fast_at_bf16():
    alone, model = probe(), fsdp2(probe())
    before = named_weights(alone)
    expected = train_alone(alone, EXACT(alone), probe_loss, range(2), 2)
    own = (torch.float32, torch.bfloat16)[place()[0]]
    with mock.patch.object(newton_schulz, "working_dtype", return_value=own):
        found = train(model, EXACT(model), probe_loss, range(2), place())
    assert_matches(found, expected, before)


@case(2, **each(ddp, fsdp2))
def muon_lets_one_rank_move_its_state(wrap):
    """That rank alone builds its kernels anew, which must take no collective."""
    alone, model = probe(), wrap(probe())
    before, optimizer = named_weights(alone), EXACT(model)
    expected = train_alone(alone, EXACT(alone), probe_loss, range(2), 2)
    train(model, optimizer, probe_loss, [0], place())
    for state in optimizer.state.values() if place()[0] else ():
        state["shared_sq"] = state["shared_sq"].clone()
    assert_matches(train(model, optimizer, probe_loss, [1], place()), expected, before)


@case(2)
def muon_shares_nothing_where_ranks_step_other_parameters():
    alone, model = probe(), ddp(probe())
    before = named_weights(alone)
    expected = train_alone(alone, EXACT(alone.parameters(), model=alone), probe_loss, range(2), 2)
    build = functools.partial(EXACT, model=model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), lambda groups, **_: build(groups))
    assert_matches(train(model, optimizer, probe_loss, range(2), place()), expected, before)


@case(2)
def muon_steps_in_the_backward_pass_under_fsdp2():
    alone, model = llama(), small_step_cases.in_units(llama())
    before, reference, optimizer = named_weights(alone), EXACT(alone), EXACT(model)
    with small_step_cases.as_one_process():
        reference.step_in_backward(accumulate=2)
        small_step_cases.windows(alone, reference, llama_loss, range(2), range(2))
    optimizer.step_in_backward(accumulate=2)
    with each_matrix_once(optimizer, 4):
        small_step_cases.windows(model, optimizer, llama_loss, range(2), [place()[0]])
    assert_matches(torch_cases.whole_weights(model), named_weights(alone), before)


@case(2)
def muon_refuses_to_follow_deepspeeds_own():
    model = probe()
    engine = zero_cases.start(model, EXACT(model), config(2))
    model.model.layers[0].mlp.up_proj.weight.use_muon = True
    with pytest.raises(ValueError, match="DeepSpeed's own Muon"):
        engine.basic_optimizer.describe()


case(2, muon=(fsdp2, mm.Muon, {}), muon_fsdp1=(fsdp1, mm.Muon, {"full_state_dict": True}))(
    torch_cases.resumes_bit_for_bit
)


@case(2)
def muon_saves_for_other_ranks():
    model, optimizer = fresh(fsdp2, mm.Muon)
    train(model, optimizer, llama_loss, range(2), place())
    dcp.save(checkpoint(model, optimizer), checkpoint_id=harness.folder / "muon-dcp")
    whole = checkpoint(model, optimizer, full_state_dict=True)
    if dist.get_rank() == 0:
        torch.save(whole["optimizer"], harness.folder / "muon.pt")
    engine = zero_cases.fresh(mm.Muon, config(2))
    assert_same_on_all_ranks(zero_cases.train(engine, probe_loss, range(2)))
    engine.save_checkpoint(harness.folder / "muon-zero")


@case(3)
def muon_resumes_on_other_ranks():
    model, optimizer = fresh(fsdp2, mm.Muon)
    dcp.load(saved := checkpoint(model, optimizer), checkpoint_id=harness.folder / "muon-dcp")
    restore(model, optimizer, saved)
    (_, alone), (_, again) = (fresh(lambda model: model, mm.Muon) for _ in range(2))
    alone.load_state_dict(torch.load(harness.folder / "muon.pt", weights_only=True))
    again.load_state_dict(checkpoint(model, optimizer, full_state_dict=True)["optimizer"])
    assert live_state(again) == live_state(alone)

    alone, engine = probe(), zero_cases.fresh(mm.Muon, config(3))
    optimizer = zero_cases.mixed(mm.Muon)(alone)
    before = train_alone(alone, optimizer, probe_loss, range(2), 2)
    expected = train_alone(alone, optimizer, probe_loss, range(2, 4), 3)
    mm.load_zero_checkpoint(engine, harness.folder / "muon-zero")
    assert_matches(zero_cases.train(engine, probe_loss, range(2, 4)), expected, before, 5e-3)

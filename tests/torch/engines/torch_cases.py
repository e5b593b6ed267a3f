"""DDP, FSDP1, FSDP2 and tensor parallelism."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel

import minimoment as mm
from minimoment.tools.profiling.memory import tensor_bytes
from tests.torch.engines import harness, old_torch
from tests.torch.engines.harness import (
    assert_same_on_all_ranks,
    case,
    needs,
    place,
    sparing,
)
from tests.torch.engines.subjects import (
    OPTIONS,
    assert_matches,
    llama,
    llama_loss,
    mixed_formats,
    named_weights,
    probe,
    probe_loss,
    train_alone,
)
from tests.zoo import CLASSES, raw, set_gradients

MINI, FACTORED = mm.AdamMini, mm.AdamFactored
FSDP1 = fsdp.FullyShardedDataParallel

if torch.__version__ < "2.7":
    old_torch.let_fsdp2_run_on_a_cpu()


@functools.cache
def mesh(*shape):
    names = ("outer", "inner")[-len(shape) :]
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp2(model, grid=None, **options):
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, mesh=grid or mesh(place()[1]), **options)
    return model


def hsdp(model):
    return fsdp2(model, mesh(2, place()[1] // 2))


def fsdp2_offload(model):
    return fsdp2(model, offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False))


def fsdp1(model, use_orig_params=True, **options):
    policy = fsdp.wrap.ModuleWrapPolicy({type(model.model.layers[0])})
    options |= {"auto_wrap_policy": policy, "device_id": torch.device("cpu")}
    return FSDP1(model, use_orig_params=use_orig_params, **options)


def fsdp1_flat(model):
    return fsdp1(model, use_orig_params=False)


def fsdp1_hybrid(model):
    strategy = fsdp.ShardingStrategy.HYBRID_SHARD
    return fsdp1(model, sharding_strategy=strategy, device_mesh=mesh(2, place()[1] // 2))


def tensor_parallel(model, grid=None):
    plan = {f"self_attn.{name}_proj": parallel.ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": parallel.ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallel.parallelize_module(layer, grid or mesh(2), plan)
    return model


def both(model):
    needs("torch", "2.7", "uneven shards under FSDP2 with tensor parallelism")
    grid = mesh(place()[1] // 2, 2)
    return fsdp2(tensor_parallel(model, grid["inner"]), grid["outer"])


def batches(wrap):
    """(this rank's batch, the number of batches). Tensor-parallel ranks share one."""
    rank, world = place()
    return (rank // 2, world // 2) if wrap in (tensor_parallel, both) else (rank, world)


def train(model, optimizer, loss, steps, batch):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step, *batch).backward()
        optimizer.step()
    optimizer.zero_grad()
    return whole_weights(model)


def whole_weights(model):
    if isinstance(model, FSDP1):
        with FSDP1.summon_full_params(model):
            return named_weights(model)
    named = getattr(model, "module", model).named_parameters()
    return {
        n: (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for n, p in named
    }


def follow(wrap, build_model, build_optimizer, loss, limit=1e-3):
    alone = build_model()
    before, reference = named_weights(alone), build_optimizer(alone)
    expected = train_alone(alone, reference, loss, range(3), batches(wrap)[1])
    model = wrap(build_model())
    optimizer = build_optimizer(model)
    with sparing(optimizer, 3):
        found = train(model, optimizer, loss, range(3), batches(wrap))
    assert_matches(found, expected, before, limit)
    assert_same_on_all_ranks(found)
    shared = [r.get("shared_sq") for s in optimizer.state.values() for r in s.get("records", [s])]
    assert_same_on_all_ranks(shared)
    if reference.grad_norm is not None:
        assert float(optimizer.grad_norm) == pytest.approx(float(reference.grad_norm), rel=1e-4)
    return optimizer, reference


def trains_a_llama(wrap):
    for cls, clip in ((MINI, None), (FACTORED, 0.5), (mm.AdamW, 0.5)):
        options = {**OPTIONS, "moments": "fp32", "max_grad_norm": clip}
        build = functools.partial(llama, tied=cls is FACTORED)
        optimizer, reference = follow(wrap, build, functools.partial(cls, **options), llama_loss)
        assert [row.blocks for row in optimizer.describe()] == [
            row.blocks for row in reference.describe()
        ]


def each(*wraps):
    return {wrap.__name__: (wrap,) for wrap in wraps}


case(2, 3, 8, **each(ddp, fsdp2, fsdp2_offload, fsdp1, fsdp1_flat))(trains_a_llama)
case(2, **each(tensor_parallel))(trains_a_llama)
case(4, 8, **each(hsdp, both, fsdp1_hybrid))(trains_a_llama)


@case(3, **each(ddp, fsdp2, fsdp1, fsdp1_flat))
def in_every_format(wrap):
    for cls in CLASSES:
        for moments in ("bf16", "fp8"):
            follow(wrap, probe, functools.partial(cls, moments=moments, **OPTIONS), probe_loss)


@case(2, **each(ddp, fsdp2, fsdp1))
def with_bf16_weights(wrap):
    build = functools.partial(MINI, master_bits=16, **OPTIONS)
    before = torch.get_rng_state()
    model = probe(torch.bfloat16)
    torch.set_rng_state(before)
    follow(wrap, lambda: copy.deepcopy(model), build, probe_loss, 5e-3)
    assert torch.equal(torch.get_rng_state(), before)


@case(2, **each(fsdp1, fsdp1_flat))
def fsdp1_finds_the_model_by_itself(wrap):
    def build(model):
        given = model if not isinstance(model, FSDP1) else None
        return MINI(model.parameters(), model=given, **OPTIONS)

    follow(wrap, probe, build, probe_loss)


def placed(shapes, grid, placements):
    """Whole parameters, and the same as DTensors."""
    generator = torch.Generator().manual_seed(0)
    whole = [nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]
    pairs = zip(whole, placements, strict=True)
    return whole, [nn.Parameter(distribute_tensor(p.detach().clone(), grid, at)) for p, at in pairs]


def step_both(optimizers, whole, parts, step):
    set_gradients(whole, step)
    for source, target in zip(whole, parts, strict=True):
        target.grad = distribute_tensor(source.grad, target.device_mesh, target.placements)
    for optimizer in optimizers:
        optimizer.step()


def named(parameters):
    return [(f"w{i}", parameter) for i, parameter in enumerate(parameters)]


@case(2, 3, 4, 8)
def any_placement_on_any_mesh():
    world = place()[1]
    shapes = [(17, 256), (6, 1024), (5, 7), (16, 3, 1, 4, 4), (16, 3, 1, 4, 4), (2, 9), (9,)]
    placements = [
        (Shard(0), Shard(1)),
        (Shard(1), Replicate()),
        (Shard(0), Shard(0)),
        (Replicate(), Shard(1)),
        (Shard(3), Shard(4)),
        (Replicate(), Replicate()),
        (Replicate(), Shard(0)),
    ]
    grids = [(world, 1), (1, world)] if world < 4 else [(2, world // 2)]
    for grid, cls in ((grid, cls) for grid in grids for cls in CLASSES):
        whole, parts = placed(shapes, mesh(*grid), placements)
        before = {name: p.detach().clone() for name, p in named(whole)}
        options = {**OPTIONS, "moments": "fp8", "max_grad_norm": 1.0 if cls is FACTORED else None}
        optimizers = [cls(named(each), **options) for each in (whole, parts)]
        for step in range(2):
            step_both(optimizers, whole, parts, step)
        found = {name: p.full_tensor() for name, p in named(parts)}
        assert_matches(found, dict(named(whole)), before, 5e-3)
        held = sum(p.to_local().numel() for p in parts) * (3 if cls is mm.AdamW else 1)
        shared = 0 if cls is mm.AdamW else 4 * sum(row.blocks for row in optimizers[0].describe())
        assert tensor_bytes(optimizers[1]) == held + shared + 20 * len(parts)


@case(2, 3)
def ranks_disagree_about_gradients():
    rank, world = place()
    whole, parts = placed([(6, 5)] * 3, mesh(world), [(Shard(0),)] * 3)
    before = {name: p.detach().clone() for name, p in named(whole)}
    optimizers = [FACTORED(named(each), **OPTIONS) for each in (whole, parts)]
    step_both(optimizers, whole, parts, 0)
    for source, target in zip(whole, parts, strict=True):
        source.grad[: 6 // world] = 0
        target.grad = target.grad if rank else None
    whole[2].grad = parts[2].grad = None
    for optimizer in optimizers:
        optimizer.step()
    assert_matches({n: p.full_tensor() for n, p in named(parts)}, dict(named(whole)), before)
    assert [int(optimizers[1].state[p]["step"]) for p in parts] == [2, 2, 1]


@case(2)
def a_partial_gradient_is_reduced_and_a_partial_parameter_refused():
    (whole,), (part,) = placed([(7,)], mesh(2), [(Replicate(),)])
    whole.grad = torch.arange(7.0) - 2.5
    part.grad = DTensor.from_local(whole.grad / 2 + 4 * place()[0] - 2, mesh(2), [Partial()])
    for parameter in (whole, part):
        MINI([parameter]).step()
    assert torch.equal(part.to_local(), whole)
    odd = nn.Parameter(DTensor.from_local(torch.ones(3), mesh(2), [Partial()]))
    with pytest.raises(ValueError, match="odd has the placement Partial"):
        MINI([("odd", odd)]).step()


@case(4)
def tensor_parallelism_inside_fsdp1_is_refused():
    model = fsdp1(tensor_parallel(llama(), mesh(2, 2)["inner"]), device_mesh=mesh(2, 2)["outer"])
    with pytest.raises(ValueError, match="Use fully_shard"):
        MINI(model)


@case(2, **each(fsdp1, fsdp1_flat))
def an_overflow_on_one_rank_is_skipped_by_all(wrap):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    model = wrap(llama())
    optimizer, scaler = mm.AdamFactored(model), ShardedGradScaler("cpu", init_scale=64.0)
    before = raw(list(model.parameters()))
    scaler.scale(llama_loss(model, 0, *place())).backward()
    if place()[0] == 0:
        next(p.grad for p in model.parameters() if p.grad is not None)[0] = float("inf")
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), raw(list(model.parameters()))) == (32, before)


@case(2)
def step_in_backward_is_refused():
    with pytest.raises(ValueError, match="reduce gradients later"):
        MINI(ddp(llama())).step_in_backward()


@case(2)
def accelerate_swaps_in_sharded_parameters():
    """It builds the optimizer first, and then puts FSDP2's parameters in the old ones' places."""
    alone, model = probe(), probe()
    before, optimizer = named_weights(alone), MINI(model, **OPTIONS)
    expected = train_alone(alone, MINI(alone, **OPTIONS), probe_loss, range(2), 2)
    optimizer.load_state_dict(optimizer.state_dict())
    old = weakref.ref(model.lm_head.weight)
    fsdp2(model)
    for group in optimizer.param_groups:
        group["params"][:] = map(model.get_parameter, group["param_names"])
    gc.collect()
    assert old() is None
    assert_matches(train(model, optimizer, probe_loss, range(2), place()), expected, before)


def checkpoint(model, optimizer, **options):
    pair = states.get_state_dict(model, optimizer, options=states.StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), pair, strict=True))


def restore(model, optimizer, saved, **options):
    chosen = states.StateDictOptions(**options)
    states.set_model_state_dict(model, saved["model"], options=chosen)
    states.set_optimizer_state_dict(model, optimizer, saved["optimizer"], options=chosen)


def fresh(wrap, cls, dtype=torch.bfloat16):
    model = wrap(llama().to(dtype))
    if wrap is fsdp1_flat:
        return model, cls(model, moments="fp8", master_bits=24, **OPTIONS)
    return model, cls(mixed_formats(model), model=model, **OPTIONS)


def live_state(optimizer, without=None):
    def plain(state):
        kept = ((k, v) for k, v in state.items() if k != without)
        return {k: v.to_local() if isinstance(v, DTensor) else v for k, v in kept}

    return raw([plain(optimizer.state[p]) for g in optimizer.param_groups for p in g["params"]])


@case(
    2,
    fsdp2=(fsdp2, FACTORED, {}),
    fsdp2_flattened=(fsdp2, mm.AdamW, {"flatten_optimizer_state_dict": True}),
    fsdp2_full=(fsdp2, MINI, {"full_state_dict": True}),
    fsdp2_from_rank_0=(fsdp2, MINI, {"full_state_dict": True, "cpu_offload": True}),
    tensor_parallel=(tensor_parallel, MINI, {}),
    fsdp1_sharded=(fsdp1, MINI, {}),
    fsdp1_flat_sharded=(fsdp1_flat, mm.AdamW, {}),
    fsdp1_full=(fsdp1, mm.AdamW, {"full_state_dict": True}),
    fsdp1_mini_full=(fsdp1, MINI, {"full_state_dict": True}),
    fsdp1_flat_full=(fsdp1_flat, FACTORED, {"full_state_dict": True}),
)
def resumes_bit_for_bit(wrap, cls, options):
    first, second = fresh(wrap, cls), fresh(wrap, cls)
    checkpoint(*first, **options)  # before any step: it must neither fail nor count as one
    train(*first, llama_loss, range(2), batches(wrap))
    saved = checkpoint(*first, **options)
    if options.get("full_state_dict"):
        file = io.BytesIO()
        torch.save(saved, file)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        options = {"full_state_dict": True, "broadcast_from_rank0": "cpu_offload" in options}
    else:
        folder = harness.folder / f"{wrap.__name__}-{cls.__name__}"
        dcp.save(saved, checkpoint_id=folder)
        saved = checkpoint(*second, **options)
        dcp.load(saved, checkpoint_id=folder)
    restore(*second, saved, **options)
    found = [train(*pair, llama_loss, range(2, 4), batches(wrap)) for pair in (first, second)]
    assert raw(found[0]) == raw(found[1])
    assert live_state(first[1]) == live_state(second[1])
    state = next(iter(second[1].state.values()))
    assert state.get("records", [state])[0]["step"] == 4


@case(2, **each(fsdp2, tensor_parallel, fsdp1))
def saves_for_other_ranks(wrap):
    model, optimizer = fresh(wrap, FACTORED)
    train(model, optimizer, llama_loss, range(2), batches(wrap))
    if wrap is not fsdp1:
        dcp.save(checkpoint(model, optimizer), checkpoint_id=harness.folder / wrap.__name__)
    whole = checkpoint(model, optimizer, full_state_dict=True)
    if dist.get_rank() == 0:
        torch.save(whole, harness.folder / f"{wrap.__name__}.pt")
    assert whole["optimizer"]["param_groups"][0]["minimoment_version"] in (1, 3)


def resumes_on_other_ranks(source, wrap):
    """The state is the same as that of one process which loads the gathered checkpoint."""
    whole = torch.load(harness.folder / f"{source}.pt", weights_only=True)
    _, alone = fresh(lambda model: model, FACTORED)
    alone.load_state_dict(whole["optimizer"])
    model, optimizer = fresh(wrap, FACTORED)
    if source == "fsdp1":
        restore(model, optimizer, whole, full_state_dict=True)
    else:
        saved = checkpoint(model, optimizer)
        dcp.load(saved, checkpoint_id=harness.folder / source)
        restore(model, optimizer, saved)
    _, again = fresh(lambda model: model, FACTORED)
    again.load_state_dict(checkpoint(model, optimizer, full_state_dict=True)["optimizer"])
    assert live_state(again) == live_state(alone)
    assert [int(state["step"]) for state in again.state.values()] == [2] * len(again.describe())


case(3, **{s: (s, w) for s, w in (("fsdp2", fsdp2), ("tensor_parallel", fsdp2), ("fsdp1", fsdp1))})(
    resumes_on_other_ranks
)
case(4, to_both=("fsdp2", both))(resumes_on_other_ranks)


@case(3, **each(fsdp2, fsdp1, fsdp1_flat))
def switches_from_torchs_adamw(wrap):
    alone, theirs, ours = probe(), wrap(probe()), wrap(probe())
    adamw = torch.optim.AdamW(alone.parameters(), **OPTIONS)
    before = train_alone(alone, adamw, probe_loss, range(2), 3)
    reference = MINI(alone.parameters(), model=alone, moments="fp32")
    reference.load_state_dict(adamw.state_dict())
    expected = train_alone(alone, reference, probe_loss, range(2, 4), 3)
    adamw = torch.optim.AdamW(theirs.parameters(), **OPTIONS)
    train(theirs, adamw, probe_loss, range(2), place())
    optimizer = MINI(ours.parameters(), model=ours, moments="fp32")
    saved, full = checkpoint(theirs, adamw, full_state_dict=True), {"full_state_dict": True}
    if wrap is fsdp2:  # torch's helper fails on keys that our groups do not have
        states.set_model_state_dict(ours, saved["model"], options=states.StateDictOptions(**full))
        optimizer.load_state_dict(saved["optimizer"])
    else:
        restore(ours, optimizer, saved, **full)
    assert_matches(train(ours, optimizer, probe_loss, range(2, 4), place()), expected, before)

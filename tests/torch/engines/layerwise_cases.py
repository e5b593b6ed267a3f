"""`layerwise` under DDP and FSDP2, against one process that takes every rank's micro-batches."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.torch.layerwise import chunks, lazy_tensor, loss
from minimoment.torch.layerwise.blocks import find_blocks
from tests.torch.engines.harness import assert_same_on_all_ranks, case, place
from tests.torch.layerwise import subjects

STEPS = 3


def micro_batches(name, step, rank):
    return list(subjects.window(name, 10 * step + rank))


@mock.patch.object(loss, "CHUNK_TOKENS", 16)
@mock.patch.object(chunks, "CHUNK_TOKENS", 20)
def train(model, optimizer, name, ranks, steps=range(STEPS), no_sync=None):
    norms = []
    for step in steps:
        for rank in ranks:
            torch.manual_seed(10 * step + rank)
            batches = micro_batches(name, step, rank)
            for batch in batches:
                with (
                    no_sync() if no_sync and batch is not batches[-1] else contextlib.nullcontext()
                ):
                    (model(**batch)["loss"] / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
        norms.append(float(optimizer.grad_norm))
    return norms


def whole(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def assert_as_alone(model, norms, name, clip=None, **options):
    alone = subjects.build(name)
    optimizer = subjects.optimizer_for(alone, **options)
    if clip == "predicted":
        mm.layerwise(alone, optimizer, clip=clip)
    assert norms == pytest.approx(train(alone, optimizer, name, range(place()[1])), rel=1e-4)
    torch.testing.assert_close(whole(model), whole(alone), rtol=0, atol=1e-5)


def sharded(name, mesh=None, outer=(), **options):
    model = subjects.build(name)
    mesh = mesh or init_device_mesh("cpu", (place()[1],))
    units = [[*map(model.get_submodule, names.split())] for names in outer]
    for module in (*find_blocks(model).values(), *units, model):
        fully_shard(module, mesh=mesh, **options)
    return model


@contextlib.contextmanager
def no_whole_logits(name):
    linear = lazy_tensor._LazyLinear
    with (
        mock.patch.object(linear, "forward", wraps=linear.forward) as forward,
        mock.patch.object(linear, "backward", side_effect=AssertionError("whole logits")),
    ):
        yield
    assert forward.called or name == "plain"


@contextlib.contextmanager
def counting(collective, larger_than=0):
    """The sizes of what this collective of `torch.distributed` is given."""
    if not hasattr(dist, collective):
        pytest.skip(f"this release of torch has no {collective}")
    sizes, original = [], getattr(dist, collective)

    def counted(*args, **kwargs):
        sizes.append(max(x.numel() for x in (*args, *kwargs.values()) if torch.is_tensor(x)))
        return original(*args, **kwargs)

    with mock.patch.object(dist, collective, counted):
        yield sizes
    sizes[:] = [size for size in sizes if size > larger_than]


@case(
    2,
    tied=("llama-tied", "exact", mm.AdamFactored),
    predicted=("mixtral-router-loss", "predicted", mm.AdamMini),
    dropped_layers=("whisper", "exact", mm.AdamW),
    muon=("plain", "exact", mm.Muon),
)
def layerwise_under_ddp(name, clip, cls):
    model = DistributedDataParallel(subjects.build(name), find_unused_parameters=name != "plain")
    optimizer = subjects.optimizer_for(model.module, cls)
    mm.layerwise(model, optimizer, clip=clip)
    no_sync = model.no_sync if clip == "exact" else None
    with no_whole_logits(name):
        norms = train(model, optimizer, name, [place()[0]], no_sync=no_sync)
    assert_same_on_all_ranks(torch.cat([p.detach().flatten() for p in model.parameters()]))
    assert_as_alone(model, norms, name, clip, cls=cls)


@case(2)
def ddp_reduces_each_block_once_and_gets_its_reducer_back():
    inner = subjects.build("plain")
    optimizer = subjects.optimizer_for(inner, max_grad_norm=1e9)
    handle = mm.layerwise(inner, optimizer, clip="predicted")
    model, ranks = DistributedDataParallel(inner), [place()[0]]
    norms = train(model, optimizer, "plain", ranks, [0])
    with counting("all_reduce", larger_than=100) as sizes:
        norms += train(model, optimizer, "plain", ranks, [1])
    assert len(sizes) == len([inner.embed, *inner.blocks, inner.head])
    assert sum(sizes) == sum(p.numel() + 1 for p in inner.parameters())
    with mock.patch.object(dist, "Reducer", side_effect=MemoryError), torch.no_grad():
        handle.remove()
        model(**micro_batches("plain", 0, 0)[0])
    norms += train(model, optimizer, "plain", ranks, [2])
    assert_as_alone(model, norms, "plain", max_grad_norm=1e9)


@case(
    2,
    tied=("llama-tied", "exact", mm.AdamFactored),
    head_apart=("llama", "exact", mm.AdamW, ("lm_head", "model.embed_tokens")),
    as_accelerate=("llama", "exact", mm.AdamW, ("model.embed_tokens", "model.norm lm_head")),
    router=("mixtral-router-loss", "predicted", mm.AdamMini),
    encoder=("bart", "exact", mm.AdamFactored),
    lora=("lora", "exact", mm.AdamFactored),
    muon=("plain", "exact", mm.Muon),
)
def layerwise_under_fsdp2(name, clip, cls, outer=()):
    model = sharded(name, outer=outer)
    optimizer = subjects.optimizer_for(model, cls)
    mm.layerwise(model, optimizer, clip=clip)
    with no_whole_logits(name):
        norms = train(model, optimizer, name, [place()[0]])
    assert_as_alone(model, norms, name, clip, cls=cls)


@case(
    2,
    tied=("llama-tied", "exact", mm.AdamFactored),
    router=("mixtral-router-loss", "predicted", mm.AdamMini),
    lora=("lora", "exact", mm.AdamW),
)
def offload_under_fsdp2(name, clip, cls):
    model = sharded(name, offload_policy=CPUOffloadPolicy(pin_memory=False))
    optimizer = subjects.optimizer_for(model, cls)
    with torch.no_grad():  # An evaluation leaves the root unsharded.
        model(**next(subjects.window(name, 0)))
    mm.layerwise(model, optimizer, clip=clip, offload=True)
    assert_as_alone(model, train(model, optimizer, name, [place()[0]]), name, clip, cls=cls)


@case(2)
def offload_refuses_ddp_and_shards_on_the_gpu():
    for model in (DistributedDataParallel(subjects.build("plain")), sharded("plain")):
        with pytest.raises(InputError, match="CPUOffloadPolicy"):
            mm.layerwise(model, mm.AdamW(model), offload=True)


@case(4)
def layerwise_under_hsdp():
    model = sharded("plain", init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))
    optimizer = subjects.optimizer_for(model)
    mm.layerwise(model, optimizer)
    assert_as_alone(model, train(model, optimizer, "plain", [place()[0]]), "plain")


@case(2)
def fsdp2_gathers_and_reduces_each_block_once_in_a_step():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    runs = []
    for is_on in (False, True):
        model = sharded("plain", mp_policy=policy)
        optimizer = subjects.optimizer_for(model, max_grad_norm=None)
        if is_on:
            mm.layerwise(model, optimizer)
        for index, batch in enumerate(micro_batches("plain", 0, place()[0])):
            model.set_requires_gradient_sync(index == 2)
            with counting("reduce_scatter_single") as early:
                model(**batch)["loss"].backward()
        with counting("reduce_scatter_single") as late, counting("all_gather_single") as gathers:
            optimizer.step()
        runs.append(whole(model))
    assert (len(early), len(late), len(gathers)) == (0, 4, 4)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@case(2)
def layerwise_refuses_fsdp1_and_late_sharding():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(
        subjects.build("plain"), device_id=torch.device("cpu"), use_orig_params=True
    )
    for given in (model, model.module):
        with pytest.raises(InputError, match="FSDP1"):
            mm.layerwise(given, mm.AdamW(model.parameters(), model=model))
    model = subjects.build("plain")
    mm.layerwise(model, optimizer := mm.AdamW(model))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(InputError, match="sharded after"):
        train(model, optimizer, "plain", [0])


@case(2)
def layerwise_refuses_deepspeed():
    from tests.torch.engines import zero_cases

    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": 2}
    model = subjects.build("plain")
    optimizer = mm.AdamW(model)
    engine = zero_cases.start(model, optimizer, config)
    for given in (engine, model):
        with pytest.raises(InputError, match="DeepSpeed"):
            mm.layerwise(given, optimizer)

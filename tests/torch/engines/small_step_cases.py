"""`step_in_backward()` under FSDP2; `momentum=False` and `master_bits=20` under every engine."""

import contextlib
import functools
import io
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.multiprocessing.reductions import StorageWeakRef

import minimoment as mm
from minimoment.tools.convert.folder import convert_checkpoint
from tests.torch.engines import harness, torch_cases, zero_cases
from tests.torch.engines.harness import assert_same_on_all_ranks, case, needs, place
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
    FACTORED,
    batches,
    checkpoint,
    each,
    follow,
    fsdp1,
    fsdp1_flat,
    fsdp2,
    live_state,
    mesh,
    restore,
    tensor_parallel,
    train,
    whole_weights,
)
from tests.torch.engines.zero_cases import BF16_MASTER, config
from tests.zoo import raw

BF16 = torch.bfloat16


def bare(model, cls=FACTORED, **options):
    return cls(model, **{"momentum": False, "master_bits": 20, **OPTIONS, **options})


def as_one_process():
    """A reference steps whole parameters, which is refused where there are other ranks."""
    return mock.patch("minimoment.torch.backward.dist", is_initialized=lambda: False)


def in_units(model, grid=None, **options):
    """Each layer's attention, the rest of each layer, and the root: five units."""
    for module in (*(m for x in model.model.layers for m in (x.self_attn, x)), model):
        fsdp.fully_shard(module, mesh=grid or mesh(place()[1]), **options)
    return model


def odd_llama(reentrant=None):
    """Tied, and with a frozen layer and one that has no gradient."""
    model = llama(tied=True)
    model.model.layers[1].unused = nn.Linear(3, 3, bias=False)
    nn.init.ones_(model.model.layers[1].unused.weight)
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def windows(model, optimizer, loss, steps, ranks, scaler=None):
    """Two passes for each step, over the batches of these ranks. Returns each pass's norm."""
    norms = []
    for step in steps:
        for part in (2 * step, 2 * step + 1):
            value = sum(loss(model, part, rank, place()[1]) for rank in ranks) / len(ranks)
            (scaler.scale(value) if scaler else value).backward()
            norms.append(optimizer.grad_norm and float(optimizer.grad_norm))
        with mock.patch.object(dist, "all_reduce", None) if norms[-1] else contextlib.nullcontext():
            scaler.step(optimizer) if scaler else optimizer.step()
        if scaler:
            scaler.update()
        optimizer.zero_grad()
    return norms


@contextlib.contextmanager
def watching(model):
    """For each of our collectives: its size, its stream, and the gradient buffers then alive."""
    seen, buffers, all_reduce = [], set(), dist.all_reduce

    def counted(tensor, group, **fsdps):
        if not fsdps:
            alive = sum(not buffer.expired() for buffer in buffers)
            seen.append((tensor.numel(), torch.cpu.current_stream(), alive))
        all_reduce(tensor, group=group, **fsdps)

    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.register_post_accumulate_grad_hook(
            lambda p: buffers.add(StorageWeakRef(p.grad._local_tensor.untyped_storage()))
        )
    with mock.patch.object(dist, "all_reduce", counted):
        yield seen


def small_steps_match_one_process(build, loss, options):
    rank, world = place()
    alone = build()
    alone.gradient_checkpointing_disable()  # it runs once for each rank, and so shares its weights
    before, reference = named_weights(alone), bare(alone)
    with as_one_process():
        reference.step_in_backward(accumulate=2)
        expected = windows(alone, reference, loss, range(2), range(world))
    model = in_units(build(), mesh(2, 2) if world == 4 else None, **options)
    optimizer = bare(model)
    with watching(model) as seen:
        optimizer.step_in_backward(accumulate=2)
        found = windows(model, optimizer, loss, range(2), [rank])
    assert found == pytest.approx(expected, rel=1e-4)
    assert_same_on_all_ranks(found)
    assert_matches(whole_weights(model), named_weights(alone), before, 5e-3)
    sizes, streams, alive = zip(*seen, strict=True)
    assert len(sizes) == 4 * 5
    assert sum(sizes) <= 4 * sum(2 + row.blocks for row in optimizer.describe())
    assert torch.cpu.current_stream() not in streams
    assert max(alive) <= 2  # gloo's thread may be late in letting go of the last


MIXED = {"mp_policy": fsdp.MixedPrecisionPolicy(BF16, torch.float32)}
OFFLOAD = {"offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False)}
case(2, 3, 4, llama=(odd_llama, llama_loss, {}))(small_steps_match_one_process)
case(
    2,
    checkpointed=(functools.partial(odd_llama, False), llama_loss, OFFLOAD),
    reentrant=(functools.partial(odd_llama, True), llama_loss, {}),
)(small_steps_match_one_process)
case(
    3,
    mixed=(probe, probe_loss, MIXED),
    bf16=(functools.partial(probe, BF16), probe_loss, {}),
)(small_steps_match_one_process)


@case(2)
def small_steps_of_two_roots():
    """FSDP reduces the first, whose input needs no gradient, in a callback that it queues late."""

    def loss(model, *_):
        return model[1](model[0](torch.ones(4, 4)).tanh()).square().sum()

    norms = []
    for sharded in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        for layer in model if sharded else ():
            fsdp.fully_shard(layer, mesh=mesh(2))
        optimizer = bare(model)
        with contextlib.nullcontext() if sharded else as_one_process():
            optimizer.step_in_backward(accumulate=2)
            norms.append(windows(model, optimizer, loss, range(2), [0]))
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)


@case(2)
def small_steps_agree_on_an_overflow_in_one_shard():
    def spoil(harms, weight):
        getattr(weight.grad, "_local_tensor", weight.grad)[0] += next(harms)

    found = []
    for ranks in (range(2), [place()[0]]):
        model = probe() if len(ranks) == 2 else in_units(probe())
        harms = iter([float("inf") if 0 in ranks else 0, 0, 0, 0])
        model.model.norm.weight.register_post_accumulate_grad_hook(functools.partial(spoil, harms))
        optimizer, scaler = bare(model), torch.amp.GradScaler("cpu", init_scale=64.0)
        with as_one_process() if len(ranks) == 2 else contextlib.nullcontext():
            optimizer.step_in_backward(accumulate=2, scaler=scaler)
            windows(model, optimizer, probe_loss, range(2), ranks, scaler)
        steps = [int(optimizer.state[p]["step"]) for p in model.parameters()]
        assert (scaler.get_scale(), sorted(steps)[:2]) == (32, [3, 4])
        found.append(whole_weights(model))
    assert_matches(*found, named_weights(probe()))


@case(2)
def small_steps_refuse_what_defeats_them():
    for method in ("gradient_sync", "all_reduce", "reshard"):
        name = "set_reshard_after_backward" if method == "reshard" else f"set_requires_{method}"
        model = in_units(probe())
        optimizer = bare(model)
        optimizer.step_in_backward(accumulate=2)
        getattr(model, name)(False)
        with pytest.raises(ValueError, match=rf"{name}\(False\)"):
            probe_loss(model, 0, *place()).backward()
        assert not optimizer.state
    model = in_units(probe())
    bare(model).step_in_backward().remove()
    model.set_requires_gradient_sync(False)
    probe_loss(model, 0, *place()).backward()
    for wrap in (fsdp1, fsdp1_flat, tensor_parallel):
        with pytest.raises(ValueError, match=r"shard the whole model with FSDP2"):
            bare(wrap(llama())).step_in_backward(accumulate=2)
    engine = zero_cases.start(model := probe(), bare(model), config(2))
    with pytest.raises(ValueError, match=r"DeepSpeed.*shard the whole model with FSDP2"):
        engine.basic_optimizer.step_in_backward(accumulate=2)


def move(first, second, label, partial=False, **options):
    """Save one (model, optimizer) and load another. Returns what was read."""
    saved = checkpoint(*first, **options)
    if options.get("full_state_dict"):
        torch.save(saved, file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    else:
        dcp.save(saved, checkpoint_id=harness.folder / label)
        saved = checkpoint(*second, **options)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=partial)
        dcp.load(saved, checkpoint_id=harness.folder / label, planner=planner)
    restore(*second, saved, **options)
    return saved


def start(wrap, passes=0, dtype=BF16, **options):
    model = wrap(llama().to(dtype))
    optimizer = bare(model, **options)
    if passes:
        optimizer.step_in_backward(accumulate=passes)
    return model, optimizer


def unwrapped(model):
    return model


def gathered(pair):
    """The state as one process has it after loading the whole."""
    _, alone = start(unwrapped, momentum=pair[1]._momentum)
    alone.load_state_dict(checkpoint(*pair, full_state_dict=True)["optimizer"])
    return alone


@case(2, sharded=({},), flattened=({"flatten_optimizer_state_dict": True},))
def small_steps_resume_bit_for_bit(options):
    if options:
        needs("torch", "2.10", "a flattened state dict without all the live keys")
    first, second, own = start(fsdp2, 2), start(fsdp2, 2), [place()[0]]
    windows(*first, llama_loss, [0], own)
    move(first, second, f"small-{len(options)}", **options)
    for pair in (first, second):
        windows(*pair, llama_loss, [1], own)
    assert raw(whole_weights(first[0])) == raw(whole_weights(second[0]))
    assert live_state(first[1]) == live_state(second[1])
    whole = checkpoint(*first, full_state_dict=True)
    if not options:
        dcp.save(checkpoint(*first), checkpoint_id=harness.folder / "small-steps")
        if own == [0]:
            torch.save(whole, harness.folder / "small-steps.pt")


@case(3)
def small_steps_reshard_and_move_between_the_modes():
    """Out of the mode on three ranks with a new momentum, and back, as one process does."""
    whole = torch.load(harness.folder / "small-steps.pt", weights_only=True)
    ordinary, again = start(fsdp2, momentum=True), start(fsdp2, 2)
    saved, planner = checkpoint(*ordinary), dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(saved, checkpoint_id=harness.folder / "small-steps", planner=planner)
    restore(*ordinary, saved)
    alone = start(unwrapped, momentum=True)
    alone[1].load_state_dict(whole["optimizer"])
    assert live_state(gathered(ordinary)) == live_state(alone[1])
    windows(*ordinary, llama_loss, [2], [place()[0]])
    move(ordinary, again, "back")
    windows(*again, llama_loss, [3], [place()[0]])
    for (_, optimizer), expected in ((ordinary, (3, 1, True)), (again, (8, 2, False))):
        states = optimizer.state.values()
        assert {(int(s["step"]), s.get("passes", 1), "exp_avg" in s) for s in states} == {expected}


def fsdp1_unsharded(model):
    return fsdp1(model, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD)


def no_momentum_matches_one_process(wrap):
    if wrap is tensor_parallel:
        follow(wrap, llama, bare, llama_loss)
    else:
        follow(wrap, functools.partial(probe, BF16), bare, probe_loss, 5e-3)


case(3, **each(torch_cases.ddp, fsdp2, fsdp1, fsdp1_flat))(no_momentum_matches_one_process)
case(2, **each(tensor_parallel))(no_momentum_matches_one_process)

FULL, NO_TENSOR = {"full_state_dict": True}, {"dtype": torch.float32}


@case(
    2,
    fsdp2_full=(fsdp2, {}, FULL),
    tensor_parallel=(tensor_parallel, {}, {}),
    tensor_parallel_full=(tensor_parallel, {}, FULL),
    fsdp1=(fsdp1, {}, {}),
    fsdp1_unsharded=(fsdp1_unsharded, {}, FULL),
    fsdp1_flat_full=(fsdp1_flat, {"cls": mm.AdamW}, FULL),
    fsdp1_no_tensor=(fsdp1, NO_TENSOR, {}),
    fsdp1_no_tensor_full=(fsdp1, NO_TENSOR, FULL),
    fsdp1_flat_no_tensor=(fsdp1_flat, NO_TENSOR, {}),
    fsdp1_flat_no_tensor_full=(fsdp1_flat, NO_TENSOR, FULL),
)
def no_momentum_resumes_bit_for_bit(wrap, given, options):
    first, second = start(wrap, **given), start(wrap, **given)
    train(*first, llama_loss, [0], batches(wrap))
    saved = move(first, second, f"bare-{wrap.__name__}-{len(given)}", **options)
    if options and place()[0] == 0:
        assert_converts(saved["optimizer"], start(unwrapped, **given)[1])
    found = [train(*pair, llama_loss, [1], batches(wrap)) for pair in (first, second)]
    assert raw(found[0]) == raw(found[1])
    assert live_state(first[1]) == live_state(second[1])


def assert_converts(saved, alone):
    """To what one process exports."""
    folder = harness.folder / "to-convert"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "in").mkdir(parents=True)
    torch.save(saved, folder / "in/optimizer.bin")
    convert_checkpoint(folder / "in", folder / "out")
    alone.load_state_dict(saved)
    names = [name for group in alone.param_groups for name in group["param_names"]]
    expected = {names[key]: state for key, state in alone.export_state_dict()["state"].items()}
    assert raw(torch.load(folder / "out/optimizer.bin")["state"]) == raw(expected)


@case(2)
def twenty_bits_reshard_from_rows_to_columns():
    """A shard of 19 columns would cut a pair, so that remainder has another shape."""

    def even(model):
        """After the wrapping, because torch 2.6's tensor parallelism unfreezes what it shards."""
        for layer in model.model.layers:
            layer.mlp.down_proj.requires_grad_(False)
        return model

    first = start(lambda model: even(fsdp2(model)))
    second = start(lambda model: even(tensor_parallel(model)))
    train(*first, llama_loss, [0], place())
    move(first, second, "rows")
    states = [checkpoint(*pair, **FULL)["optimizer"]["state"] for pair in (first, second)]
    assert raw(states[0]) == raw(states[1])
    first, second = start(fsdp2), start(tensor_parallel)
    with pytest.raises(dcp.CheckpointException, match=r"down_proj\.weight\.remainder"):
        move(first, second, "cut")


@case(2, **each(fsdp1, fsdp1_flat))
def fsdp1_drops_a_momentum_and_starts_one(wrap):
    first, second, third = (start(wrap, momentum=m, **NO_TENSOR) for m in (True, False, True))
    train(*first, llama_loss, [0], place())
    move(first, second, "dropped", partial=True)
    move(second, third, "started", **FULL)
    assert live_state(gathered(second)) == live_state(gathered(first), without="exp_avg")
    assert live_state(third[1], without="exp_avg") == live_state(first[1], without="exp_avg")
    assert not any(state["exp_avg"].any() for state in third[1].state.values())


ZERO = {
    "stage1": (config(1), {}),
    "stage2": (config(2, **BF16_MASTER), {}),
    "stage3": (config(3), {"cls": mm.AdamMini, "blocks": {"*.v_proj.weight": "element"}}),
}


def zero(label, settings=None, **options):
    settings = settings or ZERO[label][0]
    if "bf16" in settings:
        needs("deepspeed", "0.20", "bf16 master weights")
    model = probe(BF16 if "bf16" in settings else torch.float32)
    optimizer = bare(model, **ZERO[label][1], **options)
    return zero_cases.start(model, optimizer, settings)


def zero_reference(label):
    model = probe(BF16 if "bf16" in ZERO[label][0] else torch.float32)
    return model, bare(model, **ZERO[label][1])


@case(2, **{label: (label,) for label in ZERO})
def zero_without_momentum_matches_resumes_and_converts(label):
    engine, resumed, folder = zero(label), zero(label), harness.folder / f"bare-{label}"
    alone, reference = zero_reference(label)
    before, expected = named_weights(alone), train_alone(alone, reference, probe_loss, [0, 1], 2)
    assert_matches(zero_cases.train(engine, probe_loss, [0, 1]), expected, before, 5e-3)
    engine.save_checkpoint(folder)
    resumed.load_checkpoint(str(folder))
    found = [zero_cases.train(each, probe_loss, [2]) for each in (engine, resumed)]
    assert raw(found[0]) == raw(found[1])
    assert zero_cases.own_state(engine) == zero_cases.own_state(resumed)

    output = folder.with_name(f"converted-{label}")
    if place()[0] == 0:
        shutil.rmtree(output, ignore_errors=True)
        convert_checkpoint(folder, output)
    dist.barrier()
    model = zero_reference(label)[0]
    groups = [{"params": group["params"]} for group in bare(model).param_groups]
    stock = zero_cases.start(model, torch.optim.AdamW(groups), ZERO[label][0])
    stock.load_checkpoint(str(output))
    total = sum(s["exp_avg_sq"].float().sum() for s in stock.basic_optimizer.state.values())
    dist.all_reduce(total)
    exported = reference.export_state_dict()["state"].values()
    assert float(total) == pytest.approx(float(sum(s["exp_avg_sq"].sum() for s in exported)), 1e-2)


@case(3, stage1=("stage1", config(3), True), stage2=("stage2", None, False))
def zero_without_momentum_reshards(label, settings, momentum):
    alone, reference = zero_reference(label)
    before = train_alone(alone, reference, probe_loss, [0, 1], 2)
    optimizer = bare(alone, momentum=momentum)
    optimizer.load_state_dict(reference.state_dict())
    expected = train_alone(alone, optimizer, probe_loss, [2], 3)
    engine = zero(label, settings, momentum=momentum)
    mm.load_zero_checkpoint(engine, harness.folder / f"bare-{label}")
    assert_matches(zero_cases.train(engine, probe_loss, [2]), expected, before, 1e-2)

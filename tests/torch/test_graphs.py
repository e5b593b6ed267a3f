"""A step in a CUDA graph. Without a GPU, Triton's interpreter runs what a stand-in has recorded."""

import copy
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.optim import lr_scheduler
from torch.testing._internal.distributed.fake_pg import FakeStore

import minimoment as mm
from tests.torch.graphs import captured
from tests.zoo import raw, set_gradients, snapshot, train

# A refusal leaves a real graph with nothing in it.
pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")


def build(cls=mm.AdamW, **options):
    torch.manual_seed(0)
    model = nn.Linear(16, 8, bias=False).bfloat16()
    return model, cls(model, **{"backend": "triton", **options})


def refill(model, seed, scale=1.0):
    """New values in the gradients that a graph was captured with."""
    kept = model.weight.grad
    set_gradients(model.parameters(), seed, scale)
    model.weight.grad = kept.copy_(model.weight.grad)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (mm.AdamW, {"capturable": True}),
        (mm.AdamMini, {"master_bits": 16}),
        (mm.AdamFactored, {"moments": "fp8", "max_grad_norm": 1.0}),
    ],
)
def test_replays_are_ordinary_steps_bit_for_bit(cls, options, triton_device):
    """The rate follows its schedule, and the random bits the step count. One step overflows."""
    found = []
    for in_graph in (True, False):
        model, optimizer = build(cls, lr=torch.tensor(0.25), **options)
        schedule, step, norms = lr_scheduler.ExponentialLR(optimizer, 0.5), optimizer.step, []
        train(model, optimizer, 1)
        if in_graph:
            before = snapshot(model, optimizer)
            with captured(triton_device) as graph:
                optimizer.step()
            assert snapshot(model, optimizer) == before
            step = graph.replay
        for seed, scale in enumerate([1.0, torch.inf, 1.0][:: 1 if optimizer.max_grad_norm else 2]):
            schedule.step()
            refill(model, seed + 1, scale)
            step()
            norms.append(raw(optimizer.grad_norm))
        assert int(optimizer.state[model.weight]["step"]) == 3
        found.append((snapshot(model, optimizer), norms, optimizer.skipped_steps))
    assert found[0] == found[1]


def test_a_whole_training_step_with_a_loss_scaler(triton_device):
    if triton_device != "cuda":
        pytest.skip("only a GPU can capture a backward pass")
    found = []
    for in_graph in (True, False):
        (model, optimizer), scaler = build(mm.AdamFactored), torch.amp.GradScaler()
        model, batch = model.float(), torch.ones(4, 16)

        def step(model=model, optimizer=optimizer, scaler=scaler, batch=batch):
            optimizer.zero_grad()
            scaler.scale(model(batch).float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        if in_graph:
            with captured(triton_device) as graph:
                step()
        for value in (0.5, torch.inf, 2.0):
            batch.fill_(value)
            graph.replay() if in_graph else step()
        assert optimizer.skipped_steps == 1
        found.append(snapshot(model, optimizer))
    assert found[0] == found[1]


def test_a_graph_keeps_its_tables_through_an_ordinary_step_of_another_kind(triton_device):
    found = []
    for in_graph in (True, False):
        model, optimizer = build()
        train(model, optimizer, 1)
        step, gradient = optimizer.step, model.weight.grad
        if in_graph:
            with captured(triton_device) as graph:
                optimizer.step()
            ((_, (cached,)),) = optimizer._kernels._cached_kernels.values()
            step, table = graph.replay, weakref.ref(cached.kernel._apply_launches[0].program_table)
        stride_the_gradient(model, optimizer)
        optimizer.step()
        model.weight.grad = gradient
        assert not in_graph or table() is not None
        step()
        found.append(snapshot(model, optimizer))
    assert found[0] == found[1]


def stride_the_gradient(model, optimizer):
    model.weight.grad = model.weight.grad.mT.contiguous().mT


def move_the_weight(model, optimizer):
    model.weight.data = model.weight.data.clone()


def load(model, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, o: o.state.clear(), "no earlier step has made"),
        (move_the_weight, "no earlier step has made"),
        (load, "no earlier step has made"),
        (stride_the_gradient, "no earlier step has made"),
        (lambda _, o: setattr(o, "max_grad_norm", 1.0), "no earlier step has made"),
        (lambda _, o: lr_scheduler.StepLR(o, 1), r"learning rate is not on .* lr=torch.tensor"),
        (lambda _, o: o.param_groups[0].update(eps=torch.tensor(1e-8)), "is a tensor"),
        (lambda _, o: o.register_update_hook(print), r"watch\(\) reads"),
        (
            lambda _, o: (
                [group.update(lr=torch.tensor(0.1)) for group in o.param_groups],
                lr_scheduler.OneCycleLR(o, 0.1, 10),
            ),
            "cycle_momentum=False",
        ),
    ],
)
def test_what_a_replay_would_not_repeat_is_refused(change, message, triton_device):
    model, optimizer = build()
    train(model, optimizer, 1)
    change(model, optimizer)
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=f"CUDA graph: .*{message}"), captured(triton_device):
        optimizer.step()
    assert snapshot(model, optimizer) == before


@pytest.mark.parametrize(
    ("cls", "message"), [(mm.AdamW, "steps on .* portable"), (mm.Muon, "Muon")]
)
def test_another_back_end_and_muon_are_refused(cls, message, triton_device):
    model, optimizer = build(cls, backend="portable")
    train(model, optimizer, 1)
    with pytest.raises(ValueError, match=f"CUDA graph: .*{message}"), captured(triton_device):
        optimizer.step()


def test_a_sharded_step_is_refused(triton_device):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh(triton_device, (2,))
        weight = nn.Parameter(DTensor.from_local(torch.zeros(4, 8), mesh, [Shard(0)]))
        weight.grad = torch.ones_like(weight)
        (optimizer := mm.AdamW([weight], backend="triton")).step()
        with pytest.raises(ValueError, match="is sharded"), captured(triton_device):
            optimizer.step()
    finally:
        dist.destroy_process_group()


def test_a_step_in_the_backward_pass_is_refused(triton_device):
    model, optimizer = build()
    optimizer.step_in_backward()
    with pytest.raises(ValueError, match=r"step_in_backward\(\) is on"), captured(triton_device):
        model.weight.sum().backward()


@pytest.mark.parametrize("change", [move_the_weight, load])
def test_a_graph_that_has_gone_stale_gets_one_warning(change, triton_device):
    model, optimizer = build()
    train(model, optimizer, 1)
    with captured(triton_device):
        optimizer.step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        change(model, optimizer)
        optimizer.step()
    assert ["Do not replay that graph" in str(each.message) for each in caught] == [True]

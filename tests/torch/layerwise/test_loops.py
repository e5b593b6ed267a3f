"""What people's loops do between the passes and the step, and what is left when one fails."""

import copy
import gc
import io
import math
import os
import signal
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.torch.layerwise.blocks import find_blocks
from tests.torch.layerwise import subjects
from tests.torch.layerwise.subjects import Plain, build, optimizer_for, train, trained, window

FIRST, SECOND, THIRD = window("plain", 0)


def set_up(name="plain", layerwise=None, **options):
    model = build(name)
    optimizer = optimizer_for(model, **options)
    return model, optimizer, mm.layerwise(model, optimizer, **layerwise or {})


def weights(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def dropping_a_batch(zero_grad):
    def loop(model, optimizer):
        model(**FIRST)["loss"].backward()
        zero_grad(model, optimizer)
        model(**SECOND)["loss"].backward()

    return loop


def zeroing_late(model, optimizer):
    model(**FIRST)["loss"].backward()
    loss = model(**SECOND)["loss"]
    optimizer.zero_grad()
    loss.backward()


def dropping_the_window(model, optimizer):
    model(**FIRST)["loss"].backward()
    model.zero_grad()


def two_forward_passes(model, optimizer):
    (model(**FIRST)["loss"] * model(**SECOND)["loss"]).backward()


def two_backward_passes(model, optimizer):
    loss = model(**FIRST)["loss"]
    loss.backward(retain_graph=True)
    loss.square().backward()


def evaluating_between(model, optimizer):
    model(**FIRST)["loss"].backward()
    model.eval()(**SECOND)  # with no `no_grad`
    with torch.inference_mode():
        model(**SECOND)
    model.train()(**THIRD)["loss"].backward()


def with_a_penalty(model, optimizer):
    for batch in (FIRST, SECOND):
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        (model(**batch)["loss"] + 0.01 * penalty).backward()


def freezing_and_thawing(model, optimizer):
    for module in (model.embed, model.blocks[0]):
        module.requires_grad_(not next(module.parameters()).requires_grad)
    model(**FIRST)["loss"].backward()


def calling_the_parts(model, optimizer):
    hidden, _ = subjects.in_turn(model.blocks, model.embed(FIRST["input_ids"]))
    model.head(hidden).square().mean().backward()


def with_gradients_by_hand(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)


LOOPS = [
    dropping_a_batch(lambda model, optimizer: optimizer.zero_grad()),
    dropping_a_batch(lambda model, optimizer: model.zero_grad(set_to_none=False)),
    zeroing_late,
    dropping_the_window,
    two_forward_passes,
    two_backward_passes,
    evaluating_between,
    with_a_penalty,
    freezing_and_thawing,
    calling_the_parts,
    with_gradients_by_hand,
]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_trains_as_it_would_have(loop):
    runs = []
    for is_on in (False, True):
        model = build("plain")
        optimizer = optimizer_for(model)
        if is_on:
            mm.layerwise(model, optimizer)
        for _ in range(3):
            loop(model, optimizer)
            optimizer.step()
            optimizer.zero_grad()
        runs.append(weights(model))
    torch.testing.assert_close(*runs, rtol=0, atol=2e-6)


def test_a_closure_and_a_group_that_is_added_later():
    runs = []
    for is_on in (False, True):
        model = build("plain")
        model.blocks[1].requires_grad_(False)
        trained_now = [each for each in model.parameters() if each.requires_grad]
        optimizer = mm.AdamW(trained_now, max_grad_norm=0.05, eps=1e-3, moments="fp32")
        if is_on:
            mm.layerwise(model, optimizer)
        optimizer.step(lambda model=model: model(**FIRST)["loss"].backward())
        optimizer.zero_grad()
        optimizer.add_param_group({"params": model.blocks[1].requires_grad_().parameters()})
        train(model, optimizer)
        runs.append(weights(model))
    torch.testing.assert_close(*runs, rtol=0, atol=2e-6)


def test_remove_gives_the_ordinary_model_back():
    model = build("llama")
    before = {name: set(vars(module)) for name, module in model.named_modules()}
    optimizer = optimizer_for(model)
    handle = mm.layerwise(model, optimizer)
    train(model, optimizer, steps=[0])
    model(**FIRST).loss.backward()
    handle.remove()
    handle.remove()
    assert {name: set(vars(module)) for name, module in model.named_modules()} == before
    train(model, optimizer, steps=[1, 2])
    torch.testing.assert_close(model.state_dict(), trained("llama")[0], rtol=0, atol=2e-6)


def test_a_new_optimizer_takes_over():
    model, _, _ = set_up()
    optimizer = optimizer_for(model)
    mm.layerwise(model, optimizer)
    train(model, optimizer)
    assert_equal(model.state_dict(), trained("plain", {})[0])


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_an_ordinary_model_and_optimizer(duplicate):
    model, optimizer, _ = set_up()
    twin, twins_optimizer = duplicate((model, optimizer))
    train(twin, twins_optimizer)
    assert_equal(twin.state_dict(), trained("plain")[0])
    assert_equal(weights(model), weights(build("plain")))


def test_nothing_outlives_the_model_or_an_unused_forward_pass():
    model, optimizer, handle = set_up()
    train(model, optimizer)
    inputs = []
    model.blocks[1].register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    gc.disable()
    try:
        model(**FIRST)
        loss = model(**FIRST)["loss"]
        loss.backward()
        assert [each() is None for each in inputs] == [True, False]
        optimizer.step()
        assert inputs[1]() is None
    finally:
        gc.enable()
    weight = weakref.ref(model.head.weight)
    del model, optimizer, handle, loss
    gc.collect()
    assert weight() is None


# Refusals.


def after_backward(action):
    def loop(model, optimizer):
        model(**FIRST)["loss"].backward()
        action(model)

    return loop


def a_loss_on_an_inner_tensor(model, optimizer):
    seen = []
    model.blocks[1].mlp.register_forward_hook(lambda _, args, output: seen.append(output))
    (model(**FIRST)["loss"] + seen[0].square().sum()).backward()


def a_loss_on_the_embeddings(model, optimizer):
    seen = []
    model.embed.register_forward_hook(lambda _, args, output: seen.append(output))
    (model(**FIRST)["loss"] + seen[0].square().sum()).backward()


def reusing_the_batchs_memory(model, optimizer):
    batch = copy.deepcopy(FIRST)
    model(**batch)["loss"].backward()
    batch["input_ids"].zero_()


def state_on_a_block(model, optimizer):
    for batch, eps in ((FIRST, 1e-5), (SECOND, 10.0)):
        for block in model.blocks:
            block.norm.eps = eps
        model(**batch)["loss"].backward()


def reentrant_checkpoints(model, optimizer):
    model.run = lambda blocks, x: subjects.own_checkpoints(blocks, x, reentrant=True)
    model(**FIRST)["loss"].backward()


def a_prompt_with_its_own_optimizer(prompt):
    def loop(model, optimizer):
        model.run = lambda blocks, x: subjects.in_turn(blocks, x + prompt)
        model(**FIRST)["loss"].backward()
        torch.optim.SGD([prompt], lr=0.1).step()

    return loop


READS = "reads or edits gradients"
REFUSED = {
    "clip": (after_backward(lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1)), READS),
    "clip-value": (after_backward(lambda m: nn.utils.clip_grad_value_(m.parameters(), 1)), READS),
    "read": (after_backward(lambda m: m.blocks[0].norm.weight.grad.norm()), "blocks.0.norm.weight"),
    "read-head": (after_backward(lambda m: m.head.weight.grad.data.mul_(2)), READS),
    "drop-one": (after_backward(lambda m: m.blocks[0].zero_grad()), READS),
    "torchs-optimizer": (after_backward(lambda m: torch.optim.SGD(m.parameters()).step()), READS),
    "another-of-ours": (after_backward(lambda m: mm.AdamW(m).step()), READS),
    "prompt": (a_prompt_with_its_own_optimizer(nn.Parameter(torch.ones(32))), "second optimizer"),
    "plain-prompt": (a_prompt_with_its_own_optimizer(torch.ones(32, requires_grad=True)), READS),
    "create-graph": (lambda m, _: m(**FIRST)["loss"].backward(create_graph=True), "create_graph"),
    "penalty": (
        lambda m, _: torch.autograd.grad(m(**FIRST)["loss"], [*m.parameters()], create_graph=True),
        "create_graph",
    ),
    "autograd-grad": (
        lambda m, _: torch.autograd.grad(m(**FIRST)["loss"], m.embed.weight, allow_unused=True),
        "autograd.grad",
    ),
    "eval-mode": (after_backward(lambda m: m.eval()), "training mode"),
    "inner-tensor": (a_loss_on_an_inner_tensor, "from inside blocks.1"),
    "embeddings": (a_loss_on_the_embeddings, "from before the blocks"),
    "reused-batch": (reusing_the_batchs_memory, "changed in place"),
    "state": (state_on_a_block, "blocks.2, which gives another result"),
    "reentrant": (reentrant_checkpoints, "reentrant"),
}


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", REFUSED)
def test_a_loop_is_refused_before_any_update(name):
    loop, message = REFUSED[name]
    model, optimizer, _ = set_up(max_grad_norm=None)
    with pytest.raises(InputError, match=message):  # noqa: PT012
        loop(model, optimizer)
        optimizer.step()
    assert_equal(model.state_dict(), build("plain").state_dict())


def test_a_backward_pass_from_before_the_last_step_is_refused():
    model, optimizer, _ = set_up()
    late = model(**SECOND)["loss"]
    model.head.requires_grad_(False)
    train(model, optimizer, steps=[0])
    before = weights(model)
    with pytest.raises(InputError, match="between a forward pass and"):  # noqa: PT012
        late.backward()
        optimizer.step()
    assert_equal(weights(model), before)


def test_a_set_up_is_refused():
    model = build("plain")
    optimizer = optimizer_for(model)
    for arguments, options, message in [
        ((model, torch.optim.AdamW(model.parameters())), {}, "torch.optim.adamw.AdamW"),
        ((model, mm.AdamW(model.blocks)), {}, "second optimizer: embed.weight"),
        ((model.head, mm.AdamW(model.head)), {}, "no blocks"),
        ((nn.DataParallel(model), optimizer), {}, "DataParallel"),
        ((model, optimizer), {"clip": "exakt"}, "exact"),
        ((model, optimizer), {"gpu_memory": "24GB"}, "number of bytes"),
        ((model, optimizer), {"scaler": 1024.0}, "GradScaler"),
    ]:
        with pytest.raises(InputError, match=message):
            mm.layerwise(*arguments, **options)
    assert not any("forward" in vars(module) for module in model.modules())
    small_steps = optimizer_for(model, max_grad_norm=None)
    handle = small_steps.step_in_backward()
    with pytest.raises(InputError, match="step_in_backward"):
        mm.layerwise(model, optimizer)
    handle.remove()
    mm.layerwise(model, small_steps)
    with pytest.raises(InputError, match="layerwise"):
        small_steps.step_in_backward()


def test_a_cache_that_is_asked_for_is_refused_and_generation_works():
    model, _, _ = set_up("llama-in-eval-mode")
    with pytest.raises(InputError, match="use_cache=False"):
        model(**FIRST, use_cache=True)
    prompt, options = FIRST["input_ids"], {"max_new_tokens": 3, "do_sample": False}
    assert_equal(
        model.generate(prompt, **options), build("llama").eval().generate(prompt, **options)
    )


# Failures.


def fail_in_block(model, index, action):
    return model.blocks[index].norm.weight.register_post_accumulate_grad_hook(lambda _: action())


def run_out_of_memory():
    raise torch.OutOfMemoryError


def test_a_failure_in_the_first_pass_changes_nothing_and_training_goes_on():
    model, optimizer, _ = set_up()
    with fail_in_block(model, 0, run_out_of_memory), pytest.raises(torch.OutOfMemoryError):
        train(model, optimizer)
    train(model, optimizer)
    assert_equal(model.state_dict(), trained("plain", {})[0])


def test_half_a_step_is_never_saved():
    model, optimizer, handle = set_up(max_grad_norm=None)
    train(model, optimizer, steps=[0])
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    with fail_in_block(model, 0, run_out_of_memory), pytest.raises(torch.OutOfMemoryError):
        train(model, optimizer, steps=[1])
    handle.remove()
    for action in (model.state_dict, model.blocks.state_dict, optimizer.state_dict, optimizer.step):
        with pytest.raises(RuntimeError, match="half a step"):
            action()
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, steps=[1, 2])
    assert_equal(model.state_dict(), trained("plain", max_grad_norm=None)[0])


def test_ctrl_c_waits_for_the_end_of_the_step():
    model, optimizer, _ = set_up(max_grad_norm=None)
    fail_in_block(model, 1, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, steps=[0])
    ordinary = build("plain")
    train(ordinary, optimizer_for(ordinary, max_grad_norm=None), steps=[0])
    assert_equal(model.state_dict(), ordinary.state_dict())


# A loss scaler.


@pytest.mark.parametrize("max_grad_norm", [0.05, None])
def test_fp16_with_a_scaler_skips_and_steps_as_the_ordinary_step_does(max_grad_norm):
    runs = []
    for is_on in (False, True):
        model, scaler = build("plain").half(), torch.amp.GradScaler("cpu", 2.0**19)
        optimizer = optimizer_for(model, max_grad_norm=max_grad_norm)
        if is_on:
            mm.layerwise(model, optimizer, scaler=scaler)
        train(model, optimizer, steps=range(7), scaler=scaler)
        runs.append((weights(model), scaler.get_scale(), optimizer.skipped_steps))
    assert 0 < runs[0][2] < 6
    torch.testing.assert_close(*runs)


def test_an_overflow_in_the_lowest_block_changes_nothing():
    scaler = torch.amp.GradScaler("cpu")
    model, optimizer, _ = set_up(layerwise={"scaler": scaler}, max_grad_norm=None)
    train(model, optimizer, steps=[0], scaler=scaler)
    before = copy.deepcopy((weights(model), list(optimizer.state.values())))
    model.blocks[0].norm.bias.register_hook(lambda gradient: gradient * math.inf)
    scaler.scale(model(**FIRST)["loss"]).backward()
    scaler.unscale_(optimizer)  # As Lightning does.
    scaler.step(optimizer)
    scaler.update()
    assert_equal((weights(model), list(optimizer.state.values())), before)
    assert (optimizer.skipped_steps, scaler.get_scale()) == (1, 2.0**15)


@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_are_unscaled_once(frozen):
    runs = []
    for is_on in (False, True):
        model, scaler = build("plain"), torch.amp.GradScaler("cpu")
        nn.ModuleList([model.embed, model.blocks]).requires_grad_(not frozen)
        optimizer = optimizer_for(model, max_grad_norm=None)
        if is_on:
            mm.layerwise(model, optimizer, scaler=scaler)
        scaler.scale(model(**FIRST)["loss"]).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        runs.append(weights(model))
    assert_equal(*runs)


def test_a_scaler_that_was_not_given_is_refused():
    model, optimizer, _ = set_up()
    with pytest.raises(InputError, match="scaler="):
        train(model, optimizer, scaler=torch.amp.GradScaler("cpu"))


# The predicted clip.

PREDICTED = {"clip": "predicted"}


def test_the_predicted_clip_begins_exactly_and_stays_close():
    (exact, exact_norms), (found, norms) = trained("llama"), trained("llama", PREDICTED)
    assert norms[:2] == pytest.approx(exact_norms[:2], rel=1e-5)
    start = build("llama").state_dict()
    moved, expected, unclipped = (
        torch.cat([(run[name] - start[name]).flatten() for name in start])
        for run in (found, exact, trained("llama", max_grad_norm=None)[0])
    )
    assert 0 < (moved - expected).norm() < 0.05 * (unclipped - expected).norm()


def test_the_predicted_clip_follows_a_spike():
    runs = []
    for clip in ("exact", "predicted"):
        model, optimizer, _ = set_up(layerwise={"clip": clip}, cls=mm.AdamW)
        train(model, optimizer)
        (1000 * model(**FIRST)["loss"]).backward()
        optimizer.step()
        runs.append([state["exp_avg_sq"].sum() for state in optimizer.state.values()])
    torch.testing.assert_close(*runs, rtol=0.3, atol=0)


def through_a_file(source, target, folder):
    target[0].load_state_dict(source[0].state_dict())
    torch.save(source[1].state_dict(), folder / "state")
    target[1].load_state_dict(torch.load(folder / "state", weights_only=True))


def through_dcp(source, target, folder):
    dcp.save(dict(zip("mo", get_state_dict(*source), strict=True)), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(*target), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*target, model_state_dict=state["m"], optim_state_dict=state["o"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("move", [through_a_file, through_dcp])
def test_a_run_with_the_predicted_clip_resumes_exactly(move, tmp_path):
    source, target = (set_up(layerwise=PREDICTED)[:2] for _ in range(2))
    train(*source, steps=[0, 1])
    move(source, target, tmp_path)
    train(*target, steps=[2])
    assert_equal(target[0].state_dict(), trained("plain", PREDICTED)[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("move", [through_a_file, through_dcp])
def test_a_checkpoint_moves_between_the_modes(move, tmp_path):
    first, last = (set_up(layerwise=PREDICTED)[:2] for _ in range(2))
    ordinary = (model := build("plain")), optimizer_for(model)
    train(*first, steps=[0])
    move(first, ordinary, tmp_path)
    train(*ordinary, steps=[1])
    (tmp_path / "back").mkdir()
    move(ordinary, last, tmp_path / "back")
    train(*last, steps=[2])  # An ordinary step forgets the shares, so this one is exact.
    torch.testing.assert_close(last[0].state_dict(), trained("plain")[0], rtol=0, atol=2e-6)


def test_torchs_adamw_loads_what_it_would_have_without_the_mode():
    model, optimizer, _ = set_up(layerwise=PREDICTED, cls=mm.AdamW)
    train(model, optimizer)
    theirs = torch.optim.AdamW([{"params": group["params"]} for group in optimizer.param_groups])
    theirs.load_state_dict(optimizer.export_state_dict())
    assert {int(state["step"]) for state in theirs.state.values()} == {3}
    assert not any("minimoment" in key for key in theirs.param_groups[0])


def test_blocks_are_found_in_any_list():
    model = nn.Sequential(nn.Embedding(4, 32), subjects.Block(), subjects.Block(), nn.Linear(32, 4))
    assert list(find_blocks(model)) == ["1", "2"]
    with_heads = Plain(depth=2)
    with_heads.heads = nn.ModuleList(nn.Linear(32, 4) for _ in range(2))
    with_heads.stages = nn.ModuleList([nn.ModuleList([subjects.Block()])])
    assert list(find_blocks(with_heads)) == ["blocks.0", "blocks.1", "stages.0.0"]

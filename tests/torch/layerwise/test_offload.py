"""`offload=True` on the simulated GPU, whose copies are late and whose freed memory is spoilt."""

import copy
import gc
import inspect
import io
import threading
from contextlib import suppress
from functools import partial

import pytest
import torch

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.torch.layerwise import bus, chunks, free_memory, loss, pinned
from minimoment.torch.layerwise.host import WaitingRoom
from minimoment.torch.layerwise.offload import offload
from tests.torch.layerwise import subjects
from tests.torch.layerwise.subjects import Plain, build, optimizer_for, train, trained

ROOMY = 1 << 30


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    """A tiny block then goes in several pieces, as a real one does."""
    monkeypatch.setattr(bus, "BUFFER_BYTES", 8192)
    monkeypatch.setattr(pinned, "SLAB_BYTES", 20_000)
    gc.collect()


def offloaded(model, optimizer_options=(), **options):
    optimizer = optimizer_for(model, **dict(optimizer_options))
    return optimizer, mm.layerwise(model, optimizer, offload=True, device="sim", **options)


def weights_of(model):
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def assert_close(model, expected):
    torch.testing.assert_close(weights_of(model), expected, rtol=0, atol=1e-5)


def block_bytes(model):
    return sum(each.nbytes for each in model.blocks.parameters())


def run_window(model, optimizer, passes, tokens=4):
    batch = torch.arange(tokens, device="sim").remainder(subjects.VOCABULARY)[None]
    for _ in range(passes):
        model(batch, batch)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()


def tied_across_blocks():
    model = Plain()
    model.blocks[2].mlp[0].weight = model.blocks[0].mlp[0].weight
    return model


def tied_to_the_outside():
    model = Plain()
    model.head = torch.nn.Sequential(torch.nn.LayerNorm(32), model.head)
    model.head[0].weight = model.blocks[1].norm.weight
    return model


def transposed():
    model = Plain()
    for block in model.blocks:
        block.mlp[0].weight.data = block.mlp[0].weight.data.T.contiguous().T
    return model


def with_penalty():
    def run(blocks, x):
        return subjects.in_turn(blocks, x)[0], blocks[1].mlp[0].weight.square().sum() / 100

    return Plain(run)


def with_hook():
    model = Plain()
    model.blocks[1].mlp[0].weight.register_hook(torch.relu)
    return model


@pytest.mark.parametrize(
    "make", [tied_across_blocks, tied_to_the_outside, transposed, with_penalty, with_hook]
)
def test_odd_weights_train_as_on_the_cpu(second_device, monkeypatch, make):
    monkeypatch.setitem(subjects.MODELS, "odd", make)
    model = build("odd")
    train(model, offloaded(model)[0])
    assert_close(model, trained("odd")[0])


def test_long_sequences_run_in_chunks(second_device, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 16)
    monkeypatch.setattr(loss, "CHUNK_TOKENS", 16)
    model = build("plain")
    train(model, offloaded(model)[0])
    assert_close(model, trained("plain")[0])


def test_the_host_holds_the_blocks_and_their_state(second_device):
    model = build("plain").to("sim")
    optimizer, handle = offloaded(model)
    model.to("sim")
    run_window(model, optimizer, 1)
    for name, tensor in model.named_parameters():
        devices = {each.device.type for each in (tensor, optimizer.state[tensor]["exp_avg"])}
        assert devices == {"cpu" if name.startswith("blocks") else "sim"}
    handle.remove()
    train(model, optimizer)
    assert all(each.is_cpu for each in model.parameters())


def test_ten_times_the_device_trains_saves_and_resumes_exactly(second_device):
    def start():
        torch.manual_seed(0)
        model = Plain(depth=56, width=64)
        model.embed, model.head = torch.nn.Embedding(4, 64), torch.nn.Linear(64, 4)
        model.bfloat16()
        second_device.limit = second_device.allocated + block_bytes(model) // 10
        options = {"momentum": False, "master_bits": 20, "moments": "bf16"}
        return model, offloaded(model, options, clip="predicted")[0]

    model, optimizer = start()
    run_window(model, optimizer, 1)
    run_window(model, optimizer, 1)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    before = weights_of(model)
    run_window(model, optimizer, 2)
    expected = weights_of(model)
    assert not any(torch.equal(before[key], expected[key]) for key in before if "mlp" in key)
    del model, optimizer
    gc.collect()

    model, optimizer = start()
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    run_window(model, optimizer, 2)
    torch.testing.assert_close(weights_of(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("clip", "passes"), [("predicted", 1), ("predicted", 4), ("exact", 3)])
def test_a_weight_goes_up_once_for_each_forward_pass_and_once_more(second_device, clip, passes):
    model = Plain(depth=4, width=256).bfloat16()
    model.embed.requires_grad_(False), model.head.requires_grad_(False)
    optimizer, _ = offloaded(model, clip=clip)
    run_window(model, optimizer, 1)
    second_device.reset()
    run_window(model, optimizer, passes, tokens=1)
    numel = block_bytes(model) / 2
    assert second_device.to_device / numel == pytest.approx(2 * (passes + 1), rel=0.01)
    assert second_device.to_host / numel == pytest.approx(2, rel=0.01)
    assert "blocking copy" not in second_device.waits


def test_frozen_weights_only_go_up(second_device):
    model = subjects.lora(subjects.llama(hidden_size=128, intermediate_size=512))
    optimizer, _ = offloaded(model)
    second_device.reset()
    tokens = torch.tensor([[2, 3]])
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    adapters = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    assert second_device.to_host == pytest.approx(adapters, rel=0.1)


def test_as_many_blocks_stay_as_fit_and_the_weights_are_the_same(second_device):
    def run(gpu_memory):
        gc.collect()
        second_device.reset()
        torch.manual_seed(0)
        model = Plain(depth=8, width=64)
        optimizer, _ = offloaded(model, clip="predicted", gpu_memory=gpu_memory)
        for _ in range(3):
            second_device.to_device = 0
            run_window(model, optimizer, 3)
        size = block_bytes(model) / 8
        return (
            weights_of(model),
            round(second_device.to_device / size / 3),
            second_device.peak,
            size,
        )

    expected, _, least, size = run(0)
    for blocks, limit in [(3, int(least + 3.5 * size)), (8, ROOMY)]:
        found, copies, peak, _ = run(limit)
        assert copies == round((8 + 3 * (8 - blocks)) / 3)
        assert peak <= limit
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_blocks_make_way_for_a_longer_batch(second_device):
    def run(*lengths):
        gc.collect()
        model = Plain(depth=8, width=64)
        optimizer, _ = offloaded(model)
        for tokens in lengths:
            run_window(model, optimizer, 2, tokens)

    run(256, 256)
    second_device.limit = 1.02 * second_device.peak
    run(8, 8, 8, 256, 8)
    assert second_device.peak <= second_device.limit


def test_an_edit_between_steps_is_seen_though_blocks_stay(second_device):
    model, batch = build("plain"), next(subjects.window("plain", 0))
    optimizer, _ = offloaded(model, gpu_memory=ROOMY)
    train(model, optimizer)
    model(**batch)  # It has no backward pass.
    model.blocks[1].mlp[0].weight.data.zero_()
    expected = copy.deepcopy(model).cpu()(**batch)["loss"]
    torch.testing.assert_close(model(**batch)["loss"].cpu(), expected)


def test_generation_runs_a_block_at_a_time(second_device):
    model = subjects.llama(num_hidden_layers=12).eval()
    tokens = torch.tensor([[3, 4, 5]])
    generate = partial(model.generate, max_new_tokens=2, do_sample=False)
    expected = generate(tokens)
    second_device.limit = (
        second_device.allocated + sum(each.nbytes for each in model.parameters()) // 3
    )
    offload(model, "sim")
    with torch.inference_mode():
        assert torch.equal(generate(tokens.to(model.device)).cpu(), expected)
    with pytest.raises(InputError, match=r"torch\.no_grad"):
        model(tokens)
    model.cpu()
    assert torch.equal(generate(tokens), expected)
    model.to("sim", torch.bfloat16)
    assert (model.device.type, model.model.layers[0].mlp.up_proj.weight.dtype) == (
        "sim",
        torch.bfloat16,
    )
    assert generate(tokens.to("sim")).shape == expected.shape


def test_a_block_steps_while_the_next_is_computed_and_the_one_after_is_copied(second_device):
    model = Plain(depth=4)
    optimizer, _ = offloaded(model, {"max_grad_norm": None})
    run_window(model, optimizer, 1)
    lower_block_ran, overlapped, sizes = threading.Event(), [], []

    def stepped(inputs, norms):
        if inputs.tensors[0] in set(model.blocks[2].parameters()):
            overlapped.append(lower_block_ran.wait(10))

    def recomputed(*_):
        sizes.append(second_device.allocated)
        if len(sizes) == 2:
            lower_block_ran.set()

    optimizer.register_update_hook(stepped)
    model.blocks[1].norm.register_forward_pre_hook(recomputed)
    idle = second_device.allocated
    run_window(model, optimizer, 1)
    assert overlapped == [True]
    assert round((sizes[0] - idle) / (block_bytes(model) / 4)) == 2


@pytest.mark.parametrize(("can_pin", "waits"), [(True, 2), (False, 3)])
def test_every_wait_between_streams_is_needed(second_device, monkeypatch, can_pin, waits):
    """Find each place that waits, by its call stack, and then leave out one at a time."""
    from tests.simulation.device.streams import Event

    found, left_out = set(), None
    if not can_pin:
        monkeypatch.setattr(pinned, "_pin", lambda memory, device: None)

    def unless_left_out(wait):
        def patched(*arguments):
            frames, frame = [], inspect.currentframe()
            while frame := frame.f_back:
                if "/minimoment/" in frame.f_code.co_filename:
                    frames.append((frame.f_code.co_name, frame.f_lineno))
            found.add(tuple(frames))
            return None if tuple(frames) == left_out else wait(*arguments)

        return patched

    def is_right():
        second_device.reset()
        model = build("plain")
        train(model, offloaded(model, {"max_grad_norm": None})[0], steps=[0])
        close = partial(torch.allclose, rtol=0, atol=1e-5)
        same = all(map(close, weights_of(model).values(), reference.state_dict().values()))
        return same and not second_device.races

    reference = build("plain")
    train(reference, optimizer_for(reference, max_grad_norm=None), steps=[0])
    for name in ("wait", "synchronize"):
        monkeypatch.setattr(Event, name, unless_left_out(getattr(Event, name)))
    assert is_right()
    assert len(found) == waits
    for left_out in list(found):
        with suppress(InputError):  # The checks of the first step may notice it themselves.
            assert not is_right(), left_out


@pytest.mark.parametrize("block", [2, 1, 0])
def test_a_failure_in_the_stepping_thread_reaches_the_loop(second_device, block):
    model, stepped = build("plain"), []
    optimizer, _ = offloaded(model, {"max_grad_norm": None})

    def fail(inputs, norms):
        stepped.append(threading.current_thread())
        if inputs.tensors[0] in set(model.blocks[block].parameters()):
            stepped.clear()
            assert threading.current_thread() is not threading.main_thread()
            raise MemoryError("planted")

    hook, saved = optimizer.register_update_hook(fail), weights_of(model)
    state = optimizer.state_dict()
    with pytest.raises(MemoryError, match="planted"):
        run_window(model, optimizer, 2)
    assert not stepped
    with pytest.raises(RuntimeError, match="half a step"):
        model.state_dict()
    hook.remove()
    model.load_state_dict(saved)
    optimizer.load_state_dict(state)
    train(model, optimizer)
    assert_close(model, trained("plain", max_grad_norm=None)[0])


def test_a_failed_copy_reaches_the_loop_and_leaves_the_weights_on_the_host(
    second_device, monkeypatch
):
    model = build("plain")
    optimizer, handle = offloaded(model)
    with monkeypatch.context() as patch:
        patch.setattr(handle._offloading._offload.visits._lane, "_stream", object())
        with pytest.raises(AttributeError):
            run_window(model, optimizer, 1)
    assert all(each.is_cpu for each in model.blocks.parameters())
    train(model, optimizer)
    assert_close(model, trained("plain")[0])


@pytest.mark.parametrize("given", [True, False])
def test_too_small_a_gpu_is_refused_with_the_sizes(second_device, given):
    model = Plain(width=128)
    second_device.limit = ROOMY if given else second_device.allocated + (50 << 10)
    with pytest.raises(InputError, match=r"at least .* KiB of sim:0 .* two blocks.* has .* KiB"):
        offloaded(model, gpu_memory=50 << 10 if given else None)
    assert all(each.is_cpu for each in model.parameters())


def test_a_window_that_outgrows_the_host_is_refused(second_device, monkeypatch):
    model = build("plain")
    optimizer, _ = offloaded(model)
    monkeypatch.setattr(free_memory, "free_on_host", lambda: 8192)
    with pytest.raises(InputError, match=r"do not fit the host: 8.00 KiB is left.*fewer tokens"):
        train(model, optimizer)


def clamping(block, x):
    block.mlp[0].weight.data.clamp_(-0.1, 0.1)
    return x + block.mlp(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Plain(lambda blocks, x: (blocks[0].mlp(x), 0)), "inside its forward"),
        (
            lambda: Plain(block=type("Clamping", (subjects.Block,), {"forward": clamping})),
            "blocks.0, which changes its own weights",
        ),
    ],
)
def test_a_model_is_refused_in_its_first_pass(second_device, make, message):
    model = make()
    with pytest.raises(InputError, match=message):
        train(model, offloaded(model)[0])


@pytest.mark.parametrize("shape", [(), (0, 3), (7, 5), (600, 500)])
@pytest.mark.parametrize("view", [torch.clone, torch.t, lambda x: x[..., None].expand(*x.shape, 2)])
def test_a_tensor_comes_back_with_its_values_and_its_order(second_device, monkeypatch, shape, view):
    monkeypatch.setattr(bus, "BUFFER_BYTES", 1 << 18)
    up, down = (bus.Lane(torch.device("sim"), to_host=each) for each in (False, True))
    sent = view(torch.randn(shape))
    (there,) = up.send([sent]).wait()
    through_the_pool = WaitingRoom(0).add_finished(there).get()
    for back in down.send([there, through_the_pool]).wait():
        assert torch.equal(back, sent)
        assert back.stride() == torch.empty_like(sent).stride() or not sent.numel()

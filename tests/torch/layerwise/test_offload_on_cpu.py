"""`offload=True` where there is no GPU: the same copies and threads, and what is refused."""

import gc
import weakref

import pytest
import torch

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.torch.layerwise import free_memory
from minimoment.torch.layerwise.offload import offload
from tests.torch.layerwise.subjects import Plain, build, optimizer_for, train, trained

GIB = 1 << 30


@pytest.mark.parametrize("cls", [mm.AdamW, mm.AdamMini, mm.AdamFactored, mm.Muon])
@pytest.mark.parametrize("clip", ["exact", "predicted"])
def test_the_weights_are_those_of_layerwise_alone(cls, clip):
    found = trained("llama-tied", {"clip": clip, "offload": True, "device": "cpu"}, cls=cls)
    torch.testing.assert_close(
        found, trained("llama-tied", {"clip": clip}, cls=cls), rtol=0, atol=0
    )


def test_a_loss_scaler_skips_and_steps_as_without_offload():
    def run(**options):
        model, scaler = build("plain").half(), torch.amp.GradScaler("cpu", init_scale=2.0**17)
        optimizer = optimizer_for(model)
        mm.layerwise(model, optimizer, scaler=scaler, **options)
        train(model, optimizer, steps=range(5), scaler=scaler)
        assert 0 < optimizer.skipped_steps < 5
        return model.state_dict(), scaler.get_scale()

    torch.testing.assert_close(run(offload=True, device="cpu"), run(), rtol=0, atol=0)


def test_autocast_keeps_no_cast_of_a_block_that_has_left():
    model, casts = build("plain"), []

    class Casts(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten._to_copy.default and result.shape == (64, 32):
                casts.append(weakref.ref(result.untyped_storage()))
            return result

    offload(model, "cpu")
    tokens = torch.ones(1, 4, dtype=torch.int64)
    with torch.no_grad(), torch.autocast("cpu"), Casts():
        model(tokens, tokens)
        assert [cast() for cast in casts] == [None] * 3


def test_nothing_outlives_the_model():
    model = build("plain")
    optimizer = optimizer_for(model)
    mm.layerwise(model, optimizer, offload=True, device="cpu")
    train(model, optimizer)
    weight = weakref.ref(model.blocks[0].norm.weight)
    del model, optimizer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: build("qlora"), {"offload": True}, "quantised"),
        (lambda: build("plain").to("meta"), {"offload": True}, "meta device"),
        (lambda: build("plain"), {"offload": "yes"}, "True or False"),
        (lambda: build("plain"), {"offload": True, "device": "gpu"}, "device='gpu'"),
        (lambda: build("plain"), {"device": "cpu"}, "is for offload=True"),
        (lambda: offload(model := build("plain"), "cpu") and model, {}, "Pass offload=True"),
    ],
)
def test_a_set_up_is_refused(make, options, message):
    model = make()
    optimizer = optimizer_for(model)
    with pytest.raises(InputError, match=message):
        mm.layerwise(model, optimizer, **options)
    assert optimizer._layerwise is None


@pytest.mark.parametrize(("free", "fix"), [(600 << 10, "which need"), (0, "Train fewer weights")])
def test_too_small_a_host_is_refused_with_what_would_fit(monkeypatch, free, fix):
    model = Plain(depth=8, width=128).bfloat16()
    monkeypatch.setattr(free_memory, "free_on_host", lambda: free)
    with pytest.raises(InputError, match=rf"at least .* MiB of host memory .* their state.*{fix}"):
        mm.layerwise(model, mm.AdamW(model), offload=True, device="cpu")
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/\n",
            {
                "memory.max": 3 * GIB,
                "memory.current": 3 * GIB,
                "memory.stat": f"anon 5\nactive_file {GIB // 4}\ninactive_file {GIB // 4}\n",
            },
        ),
        (
            "0::/job/step\n",
            {"job/step/memory.max": "max", "job/memory.max": GIB, "job/memory.current": GIB // 2},
        ),
        (
            "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n",
            {"memory/memory.limit_in_bytes": GIB, "memory/memory.usage_in_bytes": GIB // 2},
        ),
    ],
    ids=["container with cached files", "cluster job", "version 1"],
)
def test_a_containers_limit_is_shared_by_its_ranks(monkeypatch, tmp_path, own, files):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(free_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(free_memory, "_GROUPS", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert free_memory.free_on_host() == GIB // 4

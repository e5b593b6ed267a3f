"""`offload=true` in the real Trainer. The tests with a `device` run under `--simulate device`."""

import gc
import os
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.step.state import StateSpec
from minimoment.torch.layerwise.offload import offload_of
from minimoment.trainers import request, use_optimizer
from minimoment.trainers.offload import early
from tests.heap import frozen_heap  # noqa: F401
from tests.logs import said
from tests.models import tiny_causal_lm, tiny_qwen2
from tests.trainers.common import arguments, dataset, grad_norms, train

pytestmark = pytest.mark.slow

ORDINARY = "moments=fp32"
OFFLOAD = f"{ORDINARY},offload=true"
SIM = "sim:0"
PROMPT = dataset(3)[0]["input_ids"][None]


@pytest.fixture(autouse=True)
def registered():
    mm.register()
    with mock.patch.dict(os.environ), mock.patch.object(early, "expectation", early.Expectation()):
        yield


@pytest.fixture
def device(second_device):
    """The simulated GPU's counters, with nothing on it yet, and the Trainer set to take it."""
    gc.collect()
    second_device.reset()
    os.environ["ACCELERATE_TORCH_DEVICE"] = SIM
    yield second_device
    assert not second_device.races


def settings(folder, optim_args=OFFLOAD, **more):
    on_cpu = more.pop("use_cpu", "ACCELERATE_TORCH_DEVICE" not in os.environ)
    defaults = {"optim": "adamw_factored", "per_device_train_batch_size": 1, "max_steps": 2}
    defaults |= {"save_steps": 1, "dataloader_pin_memory": False, "use_cpu": on_cpu}
    with mock.patch.dict(os.environ):
        if on_cpu:
            os.environ.pop("ACCELERATE_TORCH_DEVICE", None)
        return arguments(folder, optim_args=optim_args, **{**defaults, **more})


def build(args, model=None, **more):
    model = None if "model_init" in more else model or tiny_qwen2()
    return Trainer(model, args, train_dataset=dataset(4), eval_dataset=dataset(4, size=1), **more)


def trained(*args, resume=None, **more):
    trainer = build(*args, **more)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def weights(model):
    return {name: weight.detach().cpu() for name, weight in model.named_parameters()}


def assert_same(model, expected, atol=1e-5):
    torch.testing.assert_close(weights(model), weights(expected), rtol=0, atol=atol)


def size_of(model):
    return sum(weight.nbytes for weight in model.parameters())


def block_device(model):
    return model.model.layers[0].mlp.up_proj.weight.device.type


def generate(model):
    return model.generate(PROMPT.to(model.device), max_new_tokens=2, do_sample=False).tolist()


def deep_model():
    """Its blocks are nearly all of it."""
    return tiny_qwen2(num_hidden_layers=8, intermediate_size=1024)


# On the simulated GPU.


def test_a_model_ten_times_the_gpu_trains_evaluates_generates_saves_and_resumes(device, tmp_path):
    def huge():
        return tiny_qwen2(num_hidden_layers=48, intermediate_size=1024)

    def args(**more):
        options = "offload=true,clip=predicted"
        return settings(tmp_path, options, gradient_accumulation_steps=1, **more)

    device.limit = size_of(huge()) / 10
    whole = trained(args(save_strategy="steps"), huge())
    loss, tokens = whole.evaluate()["eval_loss"], generate(whole.model)
    whole.save_model(tmp_path / "final")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert_same(saved, whole.model, atol=0)
    assert generate(saved) == tokens
    row = {key: value[None] for key, value in whole.eval_dataset[0].items()}
    assert saved(**row).loss.item() == pytest.approx(loss, rel=1e-5)
    del whole
    gc.collect()

    again = trained(args(), huge(), resume=tmp_path / "checkpoint-1")
    assert_same(again.model, saved, atol=0)


@pytest.mark.parametrize("route", ["flag", "use_optimizer", "by hand"])
def test_the_weights_are_those_of_the_ordinary_run_on_the_cpu(device, tmp_path, caplog, route):
    def run(offloads):
        model, optimizer = tiny_qwen2(tie_word_embeddings=True), None
        options = OFFLOAD if offloads else ORDINARY
        own = {} if route == "flag" else {"optim": "adamw_torch", "optim_args": None}
        args = settings(tmp_path, use_cpu=not offloads, **{"optim_args": options, **own})
        if route == "by hand":
            optimizer = mm.AdamFactored(model, lr=3e-3, eps=1e-5, moments="fp32")
            if offloads:
                mm.layerwise(model, optimizer, offload=True)
        trainer = build(args, model, optimizers=(optimizer, None))
        if route == "use_optimizer":
            use_optimizer(trainer, "adamw_factored", options)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        return model, [before, *grad_norms(trainer), trainer.evaluate()["eval_loss"]]

    (theirs, expected), (ours, figures) = run(False), run(True)
    assert_same(ours, theirs)
    assert figures == pytest.approx(expected, rel=1e-4)
    assert (block_device(ours), ours.lm_head.weight.device.type) == ("cpu", "sim")
    assert said(caplog)[0] == (
        "minimoment steps layerwise, and offloads the blocks to the host, from where each visits "
        "sim:0: the clip at 0.25 is exact."
    )


def test_model_init_full_eval_and_the_best_model_stay_off_the_gpu(device, tmp_path):
    device.limit = size_of(deep_model()) * 0.7
    best = {"load_best_model_at_end": True, "metric_for_best_model": "step", "eval_steps": 1}
    best |= {"save_strategy": "steps", "eval_strategy": "steps", "greater_is_better": False}
    args = settings(tmp_path, gradient_accumulation_steps=1, **best)
    args.bf16_full_eval = True
    trainer = build(args, model_init=deep_model)
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    trainer.train()
    expected = load_file(tmp_path / "checkpoint-1/model.safetensors")
    torch.testing.assert_close(weights(trainer.model), expected, rtol=0, atol=0)
    assert trainer.predict(dataset(4, size=1)).predictions.shape == (1, 4, 257)
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.bfloat16}


def test_a_model_that_the_script_sends_to_the_gpu_waits_on_the_host(device, tmp_path):
    from peft import LoraConfig, get_peft_model

    (original := deep_model()).save_pretrained(tmp_path)
    load = partial(AutoModelForCausalLM.from_pretrained, tmp_path)
    device.limit = size_of(original) * 0.7
    request.store(request.Request("adamw_factored", OFFLOAD))  # There are no arguments yet.
    for device_map in ("auto", "sim", {"": 0}):
        assert generate(load(device_map=device_map)) == generate(original)
        gc.collect()
    del os.environ[request.VARIABLE]

    args = settings(tmp_path, max_steps=1, gradient_accumulation_steps=1)
    model = get_peft_model(load(), LoraConfig(target_modules=["up_proj"])).to(SIM)
    reward = tiny_qwen2().to(SIM)
    trainer = build(args, model)
    trainer.ref_model = tiny_qwen2().to(SIM)
    assert block_device(reward) == "cpu"
    trainer.train()
    assert all(weight.any() for name, weight in weights(model).items() if "lora_B" in name)
    assert (block_device(trainer.ref_model), block_device(reward)) == ("cpu", "sim")
    reward(PROMPT.to(SIM)).logits.sum().backward()
    assert all(weight.grad.any() for weight in reward.parameters())


def test_a_later_trainer_without_offload_gets_the_whole_model(device, tmp_path):
    model = build(settings(tmp_path)).model
    assert offload_of(model)
    trained(settings(tmp_path, ORDINARY, max_steps=1, optim="adamw_torch"), model)
    assert block_device(model) == block_device(tiny_qwen2().to(SIM)) == "sim"


# On the CPU.


def test_a_checkpoint_moves_between_the_modes(tmp_path):
    for first, second in [(ORDINARY, OFFLOAD), (OFFLOAD, ORDINARY)]:
        whole = trained(settings(tmp_path, first, save_strategy="steps"))
        moved = trained(settings(tmp_path, second), resume=tmp_path / "checkpoint-1")
        assert_same(moved.model, whole.model)


def test_experts_are_saved_from_their_own_memory_and_resume_from_several_files(tmp_path):
    from transformers import modeling_utils

    def mixtral():
        model = tiny_causal_lm("mixtral", num_local_experts=2)
        model.save_pretrained = partial(model.save_pretrained, max_shard_size="60KB")
        return model

    def storages(tensors):
        return {tensor.untyped_storage().data_ptr() for tensor in tensors}

    with mock.patch.object(modeling_utils, "safe_save_file", wraps=save_file) as write:
        whole = trained(settings(tmp_path, save_strategy="steps"), mixtral())
    written = {key: value for call in write.call_args_list for key, value in call.args[0].items()}
    assert "model.layers.0.block_sparse_moe.experts.1.w3.weight" in written
    assert storages(written.values()) == storages(whole.model.parameters())
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2"), whole.model, 0)
    again = trained(settings(tmp_path), mixtral(), resume=tmp_path / "checkpoint-1")
    assert_same(again.model, whole.model, atol=0)


def test_resuming_frees_each_saved_tensor_once_it_is_converted(tmp_path):
    trained(settings(tmp_path, save_strategy="steps"))
    saved, alive = [], []

    def convert_from(spec, sources, original=StateSpec.convert_from):
        alive.append(sum(each() is not None for each in saved))
        saved.append(weakref.ref(sources[0].values["exp_avg"]))
        return original(spec, sources)

    with mock.patch.object(StateSpec, "convert_from", convert_from):
        optimizer = train(build(settings(tmp_path)), tmp_path / "checkpoint-1")
    assert alive == [0] * len(optimizer.state)


def test_another_models_checkpoint_changes_nothing(tmp_path):
    trained(settings(tmp_path, save_strategy="steps", max_steps=1))
    trainer = build(settings(tmp_path), tiny_qwen2(intermediate_size=32))
    with pytest.raises(InputError, match=r"gate_proj.weight in the shape \(96, 64\), and the mod"):
        trainer.train(resume_from_checkpoint=True)
    assert_same(trainer.model, tiny_qwen2(intermediate_size=32), atol=0)


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(InputError, match="offload does not work with auto_find_batch_size"):
        settings(tmp_path, auto_find_batch_size=True)
    with pytest.raises(InputError, match="offload does not work with optim=adamw_torch"):
        trained(settings(tmp_path, optim="adamw_torch"))
    args = settings(tmp_path)
    args._n_gpu = 2
    with pytest.raises(InputError, match=r"offload does not work with nn\.DataParallel.*torchrun"):
        build(args)

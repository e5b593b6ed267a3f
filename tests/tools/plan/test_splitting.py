"""Models that are split over devices, and models of which only a part trains."""

import pytest
import torch
import transformers
from transformers.integrations import accelerate

from minimoment.core.errors import InputError
from minimoment.tools.hf.models import build_on_meta, load_config
from minimoment.tools.plan.engines.device_map import auto_device_map
from minimoment.tools.plan.tracing.trace import trace_pass
from tests.tools.plan.cases import MODELS, plan_of, write_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def llama(folder):
    return f"--model {write_model(folder, 'llama', num_hidden_layers=2)} --seq_len 256"


@pytest.mark.parametrize("name", ["qwen2", "large-head"])
def test_layers_go_where_transformers_puts_them(tmp_path, name):
    path = write_model(tmp_path, name, num_hidden_layers=24)
    trace = trace_pass(plan_of("--model", path, "--seq_len 8").job.pass_spec)
    model = build_on_meta(load_config(path))
    for gpus in (2, 3, 4):
        room = dict.fromkeys(range(gpus), 2**36)
        real = accelerate._get_device_map(model, "auto", room, None)
        planned = auto_device_map(trace, lambda weight: 4 * weight.numel, gpus)
        assert [planned[at] for at in range(24)] == [real[layer] for layer in trace.layers]
        assert planned[24] == real["lm_head"]


def test_a_device_map_holds_one_copy_of_the_model(llama):
    whole, split = plan_of(llama), plan_of(llama, "--gpus 2 --device_map true")
    assert 0.5 <= split.largest["weights"] / whole.largest["weights"] < 1
    assert split.largest["buffers"] == 0
    assert "nccl" not in split.overhead


def test_context_parallelism_leaves_each_rank_its_part_of_a_sequence(llama):
    short = plan_of(llama, "--gpus 4 --zero_stage 3")
    split = plan_of(llama, "--gpus 4 --zero_stage 3 --seq_len 1024 --context_parallel 4")
    assert split.largest["logits"] == short.largest["logits"]
    assert 1 <= split.largest["activations"] / short.largest["activations"] < 1.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 2 --pipeline_parallel 2", "pipeline parallelism, Megatron's"),
        ("--gpus 3 --tensor_parallel 2", "a multiple of 2"),
        ("--gpus 4 --tensor_parallel 4", "2 key and value heads"),
        ("--gpus 2 --tensor_parallel 2 --zero_stage 3", "tensor parallelism with ZeRO-3"),
        ("--gpus 2 --context_parallel 2 --attn_implementation eager", "needs fused attention"),
        ("--gpus 2 --zero_stage 2 --optim muon", "needs the shapes"),
    ],
)
def test_refusals(llama, flags, message):
    with pytest.raises(InputError, match=message):
        plan_of(llama, flags)


def test_frozen_parts_have_no_state_and_a_tower_that_trains_has_no_verdict(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    tower = {**sizes, "model_type": "clip_vision_model", "num_hidden_layers": 1}
    text = {**MODELS["llama"], "num_hidden_layers": 2}
    path = write_model(folder, "llava", model_type="llava", text_config=text, vision_config=tower)
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(load_config(path))
    flags = f"--model {path} --seq_len 8 --gpu_memory 8 --optim adamw_torch --freeze_vision_tower"
    frozen, trained = plan_of(flags, True), plan_of(flags, False)
    saved = trained.largest["optimizer_state"] - frozen.largest["optimizer_state"]
    assert saved == 8 * model.model.vision_tower.num_parameters()
    assert (frozen.fits, trained.fits) == (True, None)
    projector = plan_of(flags, True, "--freeze_language_model true")
    count = sum(tensor.numel() for tensor in model.model.multi_modal_projector.parameters())
    assert projector.trainable_parameters == count

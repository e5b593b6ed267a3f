"""LoRA on a model whose experts are stacked tensors."""

import peft
import pytest
import torch
import transformers

from minimoment.core.errors import InputError
from tests.tools.plan.cases import MODELS, plan_of, write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config = MODELS["llama"] | experts | {"model_type": "qwen3_moe", "num_hidden_layers": 1}
    return write_model(tmp_path_factory.mktemp("models"), "experts", **config)


def test_without_default_targets_the_error_names_the_flag(model):
    with pytest.raises(InputError, match=r"no default layers .* qwen3_moe .*--lora_target"):
        plan_of("--model", model, "--framework trl --use_peft true")


def test_dropout_on_the_experts_is_refused_as_peft_does(model):
    with pytest.raises(InputError, match="Set --lora_dropout 0, or name other layers"):
        plan_of("--model", model, "--lora_rank 4 --lora_dropout 0.1 --lora_target down_proj")


def test_the_adapters_are_those_that_peft_makes(model):
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(model)
        real = transformers.AutoModelForCausalLM.from_config(config)
        real = peft.get_peft_model(real, peft.LoraConfig(r=4, target_modules=targets))
    plan = plan_of("--model", model, "--seq_len 8 --lora_rank 4 --lora_target", ",".join(targets))
    assert plan.trainable_parameters == real.get_nb_trainable_parameters()[0]

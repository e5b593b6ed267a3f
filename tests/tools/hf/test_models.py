"""From a config to a model without weights."""

import json

import pytest
import transformers

from minimoment.tools.hf.models import build_on_meta, load_config, weight_dtype
from tests.models import TINY

CONFIG = {"model_type": "llama", **TINY}


def test_a_config_as_transformers_saves_it(tmp_path):
    """Mamba-2's has an infinity, and a multimodal model's may give the dtype only of its text."""
    transformers.Mamba2Config().save_pretrained(tmp_path)
    assert load_config(tmp_path).time_step_limit[1] == float("inf")
    transformers.LlavaConfig(text_config={**CONFIG, "dtype": "bfloat16"}).save_pretrained(tmp_path)
    assert weight_dtype(load_config(tmp_path)) == "bfloat16"


@pytest.mark.parametrize(
    ("config", "architecture"),
    [
        ({**CONFIG, "attn_implementation": "flash_attention_2"}, "LlamaForCausalLM"),
        ({**CONFIG, "architectures": ["LLaMAForCausalLM"]}, "LlamaForCausalLM"),
        ({**CONFIG, "architectures": ["LlamaModel"]}, "LlamaModel"),
        ({"model_type": "t5", "num_layers": 1}, "T5ForConditionalGeneration"),
        ({"model_type": "vit", "num_hidden_layers": 1}, "ViTModel"),
    ],
)
def test_the_model_is_built_without_memory(tmp_path, config, architecture):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = build_on_meta(load_config(tmp_path))
    assert type(model).__name__ == architecture
    assert all(parameter.is_meta for parameter in model.parameters())

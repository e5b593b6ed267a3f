"""Tiny seeded models of the real classes, for every test file."""

import torch
import transformers

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 257,
    "max_position_embeddings": 128,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def seeded(build, *args, seed=0, **kwargs):
    """Call `build` under a fixed seed, and leave the global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build(*args, **kwargs)


def tiny_causal_lm(model_type, *, seed=0, **config_overrides):
    """Any family whose config is spelt like Llama's: "qwen2", "qwen3", "phi3", "mixtral"..."""
    config = transformers.AutoConfig.for_model(model_type, **{**TINY, **config_overrides})
    return seeded(transformers.AutoModelForCausalLM.from_config, config, seed=seed)


def tiny_llama(**config_overrides):
    """Hidden size 64, 4 heads, 2 KV heads, 2 layers, a vocabulary of 257; untied by default."""
    return tiny_causal_lm("llama", **config_overrides)


def tiny_qwen2(**config_overrides):
    """The same sizes as `tiny_llama`, with biases on the queries, keys and values."""
    return tiny_causal_lm("qwen2", **config_overrides)

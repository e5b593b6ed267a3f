"""The built-in architecture that is nearest to a model whose own code is never run."""

from typing import Any

#: For each size of a Llama-like decoder, the keys that remote configs give it.
_SPELLINGS = {
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "intermediate_size": ("intermediate_size", "ffn_hidden_size"),
    "num_hidden_layers": ("num_hidden_layers", "num_layers", "n_layer"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
    "vocab_size": ("padded_vocab_size", "vocab_size"),
}
_FAMILIES = {"qwen": "qwen2", "chatglm": "glm"}


def built_in_values(values: dict[str, Any]) -> dict[str, Any] | None:
    """A built-in config with the sizes of a remote one, or None if none is near enough."""
    kind = values["model_type"]
    if kind not in _FAMILIES and not values.get("auto_map"):
        return None
    if "kv_lora_rank" in values and "n_routed_experts" in values:
        own = ("auto_map", "architectures", "quantization_config")
        return {**{k: v for k, v in values.items() if k not in own}, "model_type": "deepseek_v3"}
    sizes: dict[str, Any] = {
        name: next((values[key] for key in keys if key in values), None)
        for name, keys in _SPELLINGS.items()
    }
    has_experts = any("expert" in key and value for key, value in values.items())
    if has_experts or not all(isinstance(size, int) and size > 0 for size in sizes.values()):
        return None
    if kind == "qwen":  # Its config counts the two halves of the gated MLP together.
        sizes["intermediate_size"] //= 2
    heads = sizes["num_attention_heads"]
    groups = values.get("multi_query_group_num") if values.get("multi_query_attention") else None
    flagged = "bfloat16" if values.get("bf16") else "float16" if values.get("fp16") else None
    return {
        **sizes,
        "model_type": _FAMILIES.get(kind, "llama"),
        "num_key_value_heads": values.get("num_key_value_heads") or groups or heads,
        "head_dim": values.get("head_dim") or sizes["hidden_size"] // heads,
        "tie_word_embeddings": bool(values.get("tie_word_embeddings")),
        "torch_dtype": values.get("dtype") or values.get("torch_dtype") or flagged,
        "pad_token_id": None,
    }

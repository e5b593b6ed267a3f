"""Approximates a model that needs remote code by a built-in architecture of the same sizes."""

from typing import Any

#: For each size of a Llama-like decoder, the keys that remote configs give it.
_SIZE_KEYS = {
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "intermediate_size": ("intermediate_size", "ffn_hidden_size"),
    "num_hidden_layers": ("num_hidden_layers", "num_layers", "n_layer"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
    "vocab_size": ("padded_vocab_size", "vocab_size"),
}
#: The built-in `model_type` for a remote one. Any other is treated as a Llama.
_FAMILIES = {"qwen": "qwen2", "chatglm": "glm"}


def built_in_values(values: dict[str, Any]) -> dict[str, Any] | None:
    """A built-in config with the sizes of a remote one, or None if none is near enough."""
    model_type = values["model_type"]
    if model_type not in _FAMILIES and not values.get("auto_map"):
        return None
    if "kv_lora_rank" in values and "n_routed_experts" in values:
        remote_only = ("auto_map", "architectures", "quantization_config")
        kept = {key: value for key, value in values.items() if key not in remote_only}
        return kept | {"model_type": "deepseek_v3"}
    sizes: dict[str, Any] = {
        name: next((values[key] for key in keys if key in values), None)
        for name, keys in _SIZE_KEYS.items()
    }
    has_experts = any("expert" in key and value for key, value in values.items())
    if has_experts or not all(isinstance(size, int) and size > 0 for size in sizes.values()):
        return None
    if model_type == "qwen":  # Qwen's config counts both halves of the gated MLP together.
        sizes["intermediate_size"] //= 2
    heads = sizes["num_attention_heads"]
    groups = values.get("multi_query_group_num") if values.get("multi_query_attention") else None
    dtype = values.get("dtype") or values.get("torch_dtype") or None
    if not dtype and values.get("bf16"):
        dtype = "bfloat16"
    elif not dtype and values.get("fp16"):
        dtype = "float16"
    return {
        **sizes,
        "model_type": _FAMILIES.get(model_type, "llama"),
        "num_key_value_heads": values.get("num_key_value_heads") or groups or heads,
        "head_dim": values.get("head_dim") or sizes["hidden_size"] // heads,
        "tie_word_embeddings": bool(values.get("tie_word_embeddings")),
        "torch_dtype": dtype,
        "pad_token_id": None,
    }

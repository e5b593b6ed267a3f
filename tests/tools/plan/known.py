"""The sizes of well-known models, from their public configs."""

from tests.tools.plan.cases import write_model


def _decoder(kind, hidden, inner, layers, heads, groups, vocabulary, **more):
    return {
        "model_type": kind,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": vocabulary,
        "torch_dtype": "bfloat16",
        **more,
    }


_QWEN3_EXPERTS = {
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
KNOWN = {
    "Llama-2-7B": _decoder("llama", 4096, 11008, 32, 32, 32, 32000),
    "Llama-3-8B": _decoder("llama", 4096, 14336, 32, 32, 8, 128256),
    "Llama-3-70B": _decoder("llama", 8192, 28672, 80, 64, 8, 128256),
    "Llama-3.2-1B": _decoder("llama", 2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True),
    "Llama-3.2-3B": _decoder("llama", 3072, 8192, 28, 24, 8, 128256, tie_word_embeddings=True),
    "Qwen2-7B": _decoder("qwen2", 3584, 18944, 28, 28, 4, 152064),
    "Qwen2.5-14B": _decoder("qwen2", 5120, 13824, 48, 40, 8, 152064),
    "Qwen2.5-32B": _decoder("qwen2", 5120, 27648, 64, 40, 8, 152064),
    "Qwen2-72B": _decoder("qwen2", 8192, 29568, 80, 64, 8, 152064),
    "Qwen3-30B-A3B": _decoder("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, **_QWEN3_EXPERTS),
    "Qwen-1.8B": _decoder("qwen", 2048, 11008, 24, 16, 16, 151936),
    "Qwen-7B": _decoder("qwen", 4096, 22016, 32, 32, 32, 151936),
    "Qwen-14B": _decoder("qwen", 5120, 27392, 40, 40, 40, 152064),
}


def known_model(folder, name):
    return write_model(folder, name, **KNOWN[name])

"""Recognises layers and parameters by their names, in any framework.

The role readers use these where a layer's class does not say enough. A `path` is the segments of a
dotted name, such as `["layers", "0", "self_attn", "q_proj"]`.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from minimoment.core.roles import Role, by_shape, is_vector_shape, matrix, table, vector

#: The parts of attention that each word in a name stands for.
_LETTERS = {
    **dict.fromkeys(("q", "wq", "query", "queries"), "q"),
    **dict.fromkeys(("k", "wk", "key", "keys"), "k"),
    **dict.fromkeys(("v", "wv", "value", "values"), "v"),
    **dict.fromkeys(("qk", "wqk"), "qk"),
    **dict.fromkeys(("kv", "wkv"), "kv"),
    **dict.fromkeys(("qkv", "wqkv", "qkvz"), "qkv"),
}
#: Names of a fused QKV that contain none of those words.
_FUSED_QKV = {"c_attn", "w_pack", "in_proj_weight"}
#: Layers that compute both inputs of a gated feed-forward network.
_GATE_UP = re.compile(r"gate_?up|up_gate|(^|_)w1[23]$|^input_linear$")
#: With any of these words in its name, a layer is not a query, key or value.
_NOT_PROJECTIONS = {"down", "points", "lora", "adapter"}
_KINDS = {"q": "query", "k": "key", "v": "value"}
_LORA = re.compile(r"lora_(?:embedding_)?([ab])")
_EMBEDDING = re.compile(r"embed(s|dings?)?(_|$)|(^|_)(emb|wte|wpe|tokens?)$")
_NORM = re.compile(r"(layer|rms|batch|group)norm|(^|_)(norm|ln|bn)\d*(_|$)")
_NORM_CLASS = re.compile(r"Norm(alization)?(?![a-z])")
#: In an unknown layer, a three-dimensional weight is taken for a convolution if its last size is at
#: most this, and otherwise for a stack of matrices.
_WIDEST_KERNEL = 31
_ATTENTION = re.compile(r"attention|attn|mha", re.IGNORECASE)


def words(name: str) -> list[str]:
    """The words of a name in snake case, without trailing digits: `query1` gives "query"."""
    return [word.rstrip("0123456789") for word in name.lower().split("_")]


def projection_letters(name: str) -> str | None:
    """The parts of attention that a layer of this name computes: "q", "kv", "qkv" and so on."""
    if name.lower() in _FUSED_QKV:
        return "qkv"
    words_in_name = words(name)
    letters = "".join(_LETTERS.get(word, "") for word in words_in_name)
    # Latent attention's `q_a_proj` leads into a bottleneck, and has no heads.
    if _NOT_PROJECTIONS.intersection(words_in_name) or (
        letters == "q" and "a" in words_in_name[1:]
    ):
        return None
    if (
        letters == "qk" and "conv" in words_in_name
    ):  # mixes queries and keys that are already projected
        return None
    return letters if letters in ("q", "k", "v", "qk", "kv", "qkv") else None


def stem(name: str) -> list[str]:
    """The words of a projection's name, without those that say which part it is."""
    return [word for word in words(name) if word not in _LETTERS]


def projection_kind(letters: str) -> str:
    """The `Role.kind` of a projection, such as "query" or "fused QKV"."""
    return _KINDS.get(letters) or f"fused {letters.upper()}"


def is_gate_up(name: str) -> bool:
    return bool(_GATE_UP.search(name.lower()))


def lora_kind(path: Sequence[str]) -> str | None:
    """The kind of a LoRA factor, or None. PEFT puts an adapter's name after `lora_A`."""
    for part in path[-3:]:
        if match := _LORA.fullmatch(part.lower()):
            return f"LoRA {match[1].upper()}"
    return None


def is_bias(name: str) -> bool:
    return "bias" in name.lower()


def is_norm(name: str) -> bool:
    return bool(_NORM.search(name.lower()))


def is_norm_class(name: str) -> bool:
    return bool(_NORM_CLASS.search(name))


def is_attention(name: str) -> bool:
    """Whether the name of a layer, or of its class, says that it is attention."""
    return bool(_ATTENTION.search(name))


def is_output_head(path: Sequence[str]) -> bool:
    """Whether the layer at this path scores tokens. torchtitan's is a top-level `output`."""
    return bool(path) and (path[-1] in ("lm_head", "embed_out") or list(path) == ["output"])


def class_names(layer: object) -> list[str]:
    """The names of a layer's class and its bases, which identify it without importing them."""
    return [cls.__name__ for cls in type(layer).__mro__]


def guess_role(path: Sequence[str], shape: Sequence[int]) -> Role:
    """The role of a parameter that is not the weight of a known layer, from its path and shape."""
    telling_parts = [part for part in path if not _is_generic(part)]
    name = telling_parts[-1] if telling_parts else ""
    if is_bias(name):
        return vector("bias", shape)
    if is_vector_shape(shape):
        in_norm = any(is_norm(part) for part in path[-3:])
        return vector("norm" if in_norm else "vector", shape)
    if kind := lora_kind(path):
        return matrix(kind, shape)
    if is_norm(name) or (name in ("scale", "gamma") and any(is_norm(part) for part in path[-2:])):
        return vector("norm", shape)
    # Dimensions of one are there for broadcasting, and are not neurons.
    sizes = [size for size in shape if size != 1]
    # A shape of [1, positions, width] is a table of position embeddings.
    like_embedding = _EMBEDDING.search(name.lower()) or (len(shape) == 3 and shape[0] == 1)
    if like_embedding and shape[-1] != 1 and (len(sizes) == 2 or shape[-1] == max(shape)):
        return table(shape)
    stacked = len(shape) == len(sizes) == 3 and shape[-1] > _WIDEST_KERNEL
    return replace(matrix("matrix", sizes, stacked=stacked), shape=tuple(shape))


def role_by_path(path: Sequence[str], shape: Sequence[int]) -> Role:
    """Like `guess_role`, but also recognises output heads and projections by their names."""
    role = guess_role(path, shape)
    layers = [part for part in path if not _is_generic(part)]
    if role.kind != "matrix" or not layers:
        return role
    if is_output_head(layers):
        return replace(role, kind="output head")
    if letters := projection_letters(layers[-1]):
        return replace(role, kind=projection_kind(letters), headless=letters != "v")
    return by_shape(shape)


def _is_generic(part: str) -> bool:
    """Whether a segment of a name says nothing about the parameter's role."""
    return part.isdigit() or part in ("weight", "linear")

"""What the name of a layer or a parameter says about it, in any framework."""

import re
from collections.abc import Sequence
from dataclasses import replace

from minimoment.core.roles import Role, by_shape, is_flat, matrix, table, vector

_LETTERS = {
    **dict.fromkeys(("q", "wq", "query", "queries"), "q"),
    **dict.fromkeys(("k", "wk", "key", "keys"), "k"),
    **dict.fromkeys(("v", "wv", "value", "values"), "v"),
    **dict.fromkeys(("qk", "wqk"), "qk"),
    **dict.fromkeys(("kv", "wkv"), "kv"),
    **dict.fromkeys(("qkv", "wqkv", "qkvz"), "qkv"),
}
_FUSED = {"c_attn", "w_pack", "in_proj_weight"}
#: Layers that compute both inputs of a gated feed-forward network.
_GATE_UP = re.compile(r"gate_?up|up_gate|(^|_)w1[23]$|^input_linear$")
_NOT_PROJECTIONS = {"down", "points", "lora", "adapter"}
_KINDS = {"q": "query", "k": "key", "v": "value"}
_LORA = re.compile(r"lora_(?:embedding_)?([ab])")
_EMBEDDING = re.compile(r"embed(s|dings?)?(_|$)|(^|_)(emb|wte|wpe|tokens?)$")
_NORM = re.compile(r"(layer|rms|batch|group)norm|(^|_)(norm|ln|bn)\d*(_|$)")
_NORM_CLASS = re.compile(r"Norm(alization)?(?![a-z])")
#: A bare three-dimensional weight is a convolution up to this last size, and a stack beyond it.
_WIDEST_KERNEL = 31
_ATTENTION = re.compile(r"attention|attn|mha", re.IGNORECASE)


def words(name: str) -> list[str]:
    """The words of a name in snake case, less their numbers: `query1` is a query."""
    return [word.rstrip("0123456789") for word in name.lower().split("_")]


def projection(name: str) -> str | None:
    """The parts of attention that a layer of this name computes: "q", "kv", "qkv" and so on."""
    if name.lower() in _FUSED:
        return "qkv"
    said = words(name)
    letters = "".join(_LETTERS.get(word, "") for word in said)
    # Latent attention's `q_a_proj` leads into a bottleneck, and has no heads.
    if _NOT_PROJECTIONS.intersection(said) or (letters == "q" and "a" in said[1:]):
        return None
    if letters == "qk" and "conv" in said:  # mixes queries and keys that are already projected
        return None
    return letters if letters in ("q", "k", "v", "qk", "kv", "qkv") else None


def stem(name: str) -> list[str]:
    """The words of a projection's name, without those that say which part it is."""
    return [word for word in words(name) if word not in _LETTERS]


def projection_kind(letters: str) -> str:
    """The role that `describe()` prints for a projection."""
    return _KINDS.get(letters) or f"fused {letters.upper()}"


def is_gate_up(name: str) -> bool:
    return bool(_GATE_UP.search(name.lower()))


def lora_kind(path: Sequence[str]) -> str | None:
    """The role of a LoRA factor. PEFT puts an adapter's name between `lora_A` and `weight`."""
    found = next(filter(None, (_LORA.fullmatch(part.lower()) for part in path[-3:])), None)
    return f"LoRA {found[1].upper()}" if found else None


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
    """The names of a layer's class and its bases, by which it is known without importing it."""
    return [cls.__name__ for cls in type(layer).__mro__]


def loose_role(path: Sequence[str], shape: Sequence[int]) -> Role:
    """The role of a parameter that is not the weight of a known layer."""
    name = next((part for part in reversed(path) if not _is_filler(part)), "")
    if is_bias(name):
        return vector("bias", shape)
    if is_flat(shape):
        return vector("norm" if any(map(is_norm, path[-3:])) else "vector", shape)
    if kind := lora_kind(path):
        return matrix(kind, shape)
    if is_norm(name) or (name in ("scale", "gamma") and any(map(is_norm, path[-2:]))):
        return vector("norm", shape)
    # Dimensions of one are there for broadcasting, and are not neurons.
    sizes = [size for size in shape if size != 1]
    looked_up = _EMBEDDING.search(name.lower()) or (len(shape) == 3 and shape[0] == 1)
    if looked_up and shape[-1] != 1 and (len(sizes) == 2 or shape[-1] == max(shape)):
        return table(shape)
    stacked = len(shape) == 3 and shape[-1] > _WIDEST_KERNEL
    return replace(matrix("matrix", sizes, stacked=stacked and len(sizes) == 3), shape=tuple(shape))


def role_by_path(path: Sequence[str], shape: Sequence[int]) -> Role:
    """The role of a parameter of which only the segments of its name and its shape are known."""
    role = loose_role(path, shape)
    layers = [part for part in path if not _is_filler(part)]
    if role.kind != "matrix" or not layers:
        return role
    if is_output_head(layers):
        return replace(role, kind="output head")
    if letters := projection(layers[-1]):
        return replace(role, kind=projection_kind(letters), headless=letters != "v")
    return by_shape(shape)


def _is_filler(part: str) -> bool:
    return part.isdigit() or part in ("weight", "linear")

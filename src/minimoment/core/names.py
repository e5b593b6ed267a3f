"""What the name of a layer or a parameter says about it, in any framework."""

import re
from collections.abc import Sequence

from minimoment.core.roles import Role, by_shape, matrix, vector

_LETTERS = {
    **dict.fromkeys(("q", "wq", "query", "queries"), "q"),
    **dict.fromkeys(("k", "wk", "key", "keys"), "k"),
    **dict.fromkeys(("v", "wv", "value", "values"), "v"),
    **dict.fromkeys(("qk", "wqk"), "qk"),
    **dict.fromkeys(("kv", "wkv"), "kv"),
    **dict.fromkeys(("qkv", "wqkv"), "qkv"),
}
_FUSED = {"c_attn": "qkv", "w_pack": "qkv"}
_NOT_PROJECTIONS = {"norm", "layernorm", "bias", "gate", "head", "tokens", "points", "emb"}
_KINDS = {"q": "query", "k": "key", "v": "value"}
_OUTPUT_HEADS = {"lm_head", "embed_out"}
_EMBEDDING = re.compile(r"(embed|embeds|embeddings?|embed_tokens|wte|wpe|_emb|tokens)$")
_NORM = re.compile(r"layernorm|rmsnorm|(^|_)(norm|ln|bn)(\d*|_.*)$")


def words(name: str) -> list[str]:
    return name.lower().split("_")


def projection(name: str) -> str | None:
    """The parts of attention that a layer of this name computes: "q", "kv", "qkv" and so on."""
    if name.lower() in _FUSED:
        return _FUSED[name.lower()]
    if _NOT_PROJECTIONS.intersection(words(name)):
        return None
    letters = "".join(_LETTERS.get(word, "") for word in words(name))
    return letters if letters in ("q", "k", "v", "qk", "kv", "qkv") else None


def projection_kind(letters: str) -> str:
    """The role that `describe()` prints for a projection."""
    return _KINDS.get(letters) or f"fused {letters.upper()}"


def is_bias(name: str) -> bool:
    return "bias" in name.lower()


def is_norm(name: str) -> bool:
    return bool(_NORM.search(name.lower()))


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name.lower()))


def is_output_head(path: Sequence[str]) -> bool:
    """Whether the layer at this path scores tokens. torchtitan's is a top-level `output`."""
    return bool(path) and (path[-1] in _OUTPUT_HEADS or list(path) == ["output"])


def role_by_path(path: Sequence[str], shape: Sequence[int]) -> Role:
    """The role of a parameter of which only the segments of its name and its shape are known."""
    layers = [part for part in path if not part.isdigit() and part != "weight"]
    name = layers[-1] if layers else ""
    if is_bias(name):
        return vector("bias", shape)
    if is_norm(name):
        return vector("norm", shape)
    if len(shape) != 2:
        return by_shape(shape)
    if is_output_head(layers):
        return matrix("output head", shape)
    if is_embedding(name):
        return matrix("embedding", shape)
    letters = "qkv" if name == "in_proj_weight" else projection(name)
    if letters is None:
        return by_shape(shape)
    role = matrix(projection_kind(letters), shape)
    return Role(role.kind, role.shape, role.view, headless=letters != "v")

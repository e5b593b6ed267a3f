"""Finds the heads in the query, key and value projections of an attention layer.

`RoleReader` calls `ParentLayer.role` for each linear layer. The heads come from attributes such as
`num_heads` and `head_dim`, which layers have in any framework. Nothing is guessed: if those sizes
do not add up to the tensor, its role is marked `headless`, and the optimizer warns about it.

In this file, the *letters* of a layer are what it computes: "q", "k", "v", or for a fused layer
"qk", "kv" or "qkv". A *line* is a row or a column, as `roles.py` explains.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple

from minimoment.core import names
from minimoment.core.roles import Role, attention, divide_neurons, with_two_parts

#: The attribute names that models use for the width of a head, the number of heads, and the hidden
#: size. The first that a layer has wins.
_HEAD_DIM = (
    *("qk_head_dim", "head_k_dim", "head_dim", "attention_head_size", "head_size", "head_width"),
    *("d_head", "dim_head", "dim_per_head", "key_value_proj_dim", "d_kv"),
    *("hidden_size_per_attention_head", "index_head_dim"),
)
_NUM_HEADS = (
    *("num_heads", "num_attention_heads", "n_heads", "n_head", "num_head", "nhead", "nheads"),
    *("heads", "num_k_heads", "num_attention_heads_per_partition"),
)
_HIDDEN_SIZE = ("hidden_size", "d_model", "embed_dim", "n_embd", "dim")

#: The (class, attribute) of each fused QKV whose name does not say that it is one.
_UNNAMED_QKV = {
    ("BarkSelfAttention", "att_proj"),
    ("DisentangledSelfAttention", "in_proj"),
    ("EsmFoldSelfAttention", "proj"),
}
#: The prefixes of classes whose fused QKV is ordered by head, though no name or attribute says so.
_INTERLEAVED_QKV = (
    *("DisentangledSelfAttention", "EsmFold", "GPTBigCode", "InternLM"),
    "MiniMaxLightningAttention",
)


class FusedOrder(NamedTuple):
    """The order of the neurons in a fused projection.

    Attributes:
        letters: The order of the parts, such as "qkv".
        repeats: How often that order repeats. None means once for each key head.
    """

    letters: str
    repeats: int | None


#: All queries, then all keys, then all values.
CONCATENATED = FusedOrder("qkv", repeats=1)
#: For each key head: its queries, its key and its value.
INTERLEAVED = FusedOrder("qkv", repeats=None)


class _QueryHeads(NamedTuple):
    """A query layer's number of heads, and the lines of the gate after each (0 without a gate)."""

    heads: int
    gate_lines: int


def read_attribute(source: object, name: str) -> object:
    """An attribute, or None. Some configs raise their own errors for values that vary by layer."""
    try:
        return getattr(source, name, None)
    except Exception:
        return None


def read_size(source: object, *attributes: str) -> int:
    """The value of the first of these attributes that is a positive integer, or 0."""
    for name in attributes:
        value = read_attribute(source, name)
        if isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0:
            return int(value)
    return 0


def nearest_config(layers: Iterable[object]) -> object:
    """The config of the first layer that has one, or None. List the innermost layer first."""
    for layer in layers:
        for name in ("config", "model_args"):
            config = read_attribute(layer, name)
            if config is not None:
                return config
    return None


def hidden_size(source: object) -> int:
    """The hidden size that a layer or a config states, or 0."""
    return read_size(source, *_HIDDEN_SIZE)


@dataclass
class ParentLayer:
    """A layer whose children include linear layers, and which may therefore be attention.

    Attributes:
        layer: Any object. Only its attributes and the names of its classes are read.
        name: The layer's name in its own parent.
        config: The layer's config, or that of the nearest layer around it.
        neurons: The number of output neurons of each linear child, by the child's name.
    """

    layer: object
    name: str = ""
    config: object = None
    neurons: dict[str, int] = field(default_factory=dict)

    def role(self, name: str, linear: Role) -> Role:
        """Refine the role `linear` of the child `name`, if that is a query, key or value."""
        letters = self._letters(name)
        if letters is None or not self._is_attention():
            return self._flag_unnamed_qkv(linear)
        role = replace(linear, kind=names.projection_kind(letters))
        if letters == "q":
            return self._query_role(role, name)
        if letters == "k":
            return self._key_role(role, name)
        if letters == "v":
            return self._value_role(role)
        return self._uneven_role(role, name, letters) or self._fused_role(role, name, letters)

    # What kind of layer this is.

    def _letters(self, name: str) -> str | None:
        if any((cls, name) in _UNNAMED_QKV for cls in names.class_names(self.layer)):
            return "qkv"
        if name == "c_attn" and "q_attn" in self.neurons:  # GPT-2's cross-attention
            return "kv"
        return names.projection_letters(name)

    def _children_with(self, letters: str) -> list[str]:
        return [name for name in self.neurons if self._letters(name) == letters]

    def _is_attention(self) -> bool:
        """Keys and values alone do not show attention: RWKV's feed-forward network has them too."""
        letters = "".join(self._letters(name) or "" for name in self.neurons)
        return ("q" in letters and "k" in letters) or self._is_named_attention()

    def _is_named_attention(self) -> bool:
        by_name = names.is_attention(self.name) and not names.is_norm(self.name)
        return by_name or names.is_attention(type(self.layer).__name__)

    def _class_starts_with(self, prefixes: Sequence[str]) -> bool:
        return any(cls.startswith(tuple(prefixes)) for cls in names.class_names(self.layer))

    def _flag_unnamed_qkv(self, role: Role) -> Role:
        """In attention with no named projection, a child that triples its input is a fused QKV."""
        lines = role.view.lines(role.axis)
        triples_input = lines * lines == 3 * role.numel
        if triples_input and self._is_named_attention():
            has_named_projection = any(self._letters(name) for name in self.neurons)
            if not has_named_projection:
                return replace(role, kind=names.projection_kind("qkv"), headless=True)
        return role

    # The sizes that it states. 0 means unknown.

    def _layer_or_config_size(self, *attributes: str) -> int:
        return read_size(self.layer, *attributes) or read_size(self.config, *attributes)

    def _head_dim(self) -> int:
        """The lines in one query head."""
        if head_dim := read_size(self.layer, *_HEAD_DIM):
            return head_dim
        children = self._children_with("q") or self._children_with("k")
        widths = [self.neurons[name] for name in children]
        num_heads = read_size(self.layer, *_NUM_HEADS)
        if num_heads and widths:
            return 0 if widths[0] % num_heads else widths[0] // num_heads
        # A config may describe another tower of the model, so its sizes have to fit exactly.
        num_heads = num_heads or read_size(self.config, *_NUM_HEADS)
        head_dim = read_size(self.config, *_HEAD_DIM)
        if not head_dim and num_heads:
            head_dim = (read_size(self.layer, "qk_dim") or hidden_size(self.config)) // num_heads
        return head_dim if num_heads * head_dim in widths else 0

    # Separate projections.

    def _query_role(self, role: Role, name: str) -> Role:
        query, head_dim = self._query_heads(name), self._head_dim()
        if query is None:
            return replace(role, headless=True)
        if not query.gate_lines:
            return attention(role, [("q", query.heads)], head_dim)
        # A gate is treated like a value: it gets one v for each neuron.
        parts = [("q", 1, head_dim), ("v", 1, query.gate_lines)]
        return divide_neurons(replace(role, kind="query and gate"), parts, repeat=query.heads)

    def _key_role(self, role: Role, name: str) -> Role:
        # A key belongs to the queries that are named like it: `layout_query` for `layout_key`.
        # If the layer's sizes do not fit those queries, they do not describe this key either.
        queries = [q for q in self._children_with("q") if names.stem(q) == names.stem(name)]
        sizes_fit = all(self._query_heads(query) is not None for query in queries)
        head_dim = self._head_dim() if sizes_fit else 0
        return attention(role, [("k", _count_heads(role, head_dim))], head_dim)

    def _value_role(self, role: Role) -> Role:
        head_dim = read_size(self.layer, "v_head_dim", "head_v_dim") or self._head_dim()
        return attention(role, [("v", _count_heads(role, head_dim))], head_dim)

    def _query_heads(self, name: str) -> _QueryHeads | None:
        """The heads of the query layer `name`, or None if the stated sizes do not add up to it."""
        lines, head_dim = self.neurons[name], self._head_dim()
        if not head_dim:
            return None
        num_heads = self._layer_or_config_size(*_NUM_HEADS)
        if num_heads and lines % num_heads == 0 and lines > num_heads * head_dim:
            doubled = lines == 2 * num_heads * head_dim and self._has_gated_queries()
            if doubled or "gate" in names.words(name):
                return _QueryHeads(num_heads, gate_lines=lines // num_heads - head_dim)
        heads = read_size(self.layer, *_NUM_HEADS) or lines // head_dim
        return _QueryHeads(heads, gate_lines=0) if heads * head_dim == lines else None

    def _has_gated_queries(self) -> bool:
        """Whether the query layer is twice as wide as the keys imply, and so holds gates too."""
        queries_per_key = read_size(self.layer, "num_key_value_groups")
        widths = {self._letters(name): lines for name, lines in self.neurons.items()}
        return widths.get("q") == 2 * queries_per_key * widths.get("k", 0)

    # Fused projections.

    def _uneven_role(self, role: Role, name: str, letters: str) -> Role | None:
        """The role of a fused layer whose keys and values differ in width, or None for any other.

        Gates count as values.
        """
        layer, words = self.layer, names.words(name)
        num_heads = self._layer_or_config_size(*_NUM_HEADS)
        if letters == "kv" and "a" in words:  # DeepSeek's latent attention: the down projection
            role = replace(role, kind="latent KV")
            rope_dim = self._layer_or_config_size("qk_rope_head_dim")
            if not rope_dim:
                return role
            latent_dim = role.view.lines(role.axis) - rope_dim
            return divide_neurons(role, [("v", 1, latent_dim), ("k", 1, rope_dim)])
        if letters == "kv" and "b" in words:  # and its up projection
            key_dim = self._layer_or_config_size("qk_nope_head_dim")
            value_dim = self._layer_or_config_size("v_head_dim")
            return divide_neurons(role, [("k", 1, key_dim), ("v", 1, value_dim)], repeat=num_heads)
        if key_dim := read_size(layer, "head_k_dim"):  # gated DeltaNet
            values = read_size(layer, "value_dim")
            if "qkvz" in words and num_heads:
                parts = [("q", 1, key_dim), ("k", 1, key_dim), ("v", 1, 2 * values // num_heads)]
                return divide_neurons(role, parts, repeat=num_heads)
            parts = [("q", num_heads, key_dim), ("k", num_heads, key_dim), ("v", 1, values)]
            return divide_neurons(role, parts)
        if self._class_starts_with(["Levit"]) and num_heads:
            key_dim = read_size(layer, "key_dim")
            value_dim = key_dim * read_size(layer, "attention_ratio")
            parts = [(letter, 1, value_dim if letter == "v" else key_dim) for letter in letters]
            return divide_neurons(role, parts, repeat=num_heads)
        if (keys := read_size(layer, "qk_dim")) and num_heads:  # xLSTM
            values_and_gates = 2 * read_size(layer, "v_dim")
            parts = [("q", 2 * num_heads, keys // num_heads), ("v", 1, values_and_gates)]
            return divide_neurons(role, parts)
        return None

    def _fused_role(self, role: Role, name: str, letters: str) -> Role:
        """The role of a fused layer in which all heads have the same width."""
        head_dim = self._head_dim()
        if not head_dim and letters != "kv":
            head_dim = self._fused_head_dim(role.view.lines(role.axis), letters)
        total_heads = _count_heads(role, head_dim)
        # Query and key heads are treated alike. A single head is both the key and the value.
        if letters == "qk" or total_heads == 1:
            role = attention(role, [("k", total_heads)], head_dim)
            return with_two_parts(role) if letters == "qk" else role
        if letters == "kv":
            query_heads = 0
        else:
            query_heads = self._layer_or_config_size(*_NUM_HEADS) or total_heads // 3
        key_heads = (total_heads - query_heads) // 2
        order = self._fused_order(name)
        if key_heads <= 0 or query_heads % key_heads or order is None:
            return replace(role, headless=True)
        repeats = order.repeats or key_heads
        heads = {"q": query_heads, "k": key_heads, "v": key_heads}
        parts = [(letter, heads[letter] // repeats) for letter in order.letters]
        return attention(role, parts, head_dim, repeat=repeats)

    def _fused_head_dim(self, lines: int, letters: str) -> int:
        """The width of a head in a fused layer, worked out from the number of heads."""
        source = self.layer if read_size(self.layer, *_NUM_HEADS) else self.config
        num_heads = read_size(source, *_NUM_HEADS)
        if not num_heads:
            return 0
        key_heads = read_size(source, "num_key_value_heads", "num_kv_heads", "n_kv_heads")
        head_dim = lines // (num_heads + (key_heads or num_heads) * (len(letters) - 1))
        if source is self.layer:
            return head_dim
        # As in `_head_dim`, a config's sizes have to fit exactly.
        stated = read_size(source, *_HEAD_DIM) or hidden_size(source) // num_heads
        return head_dim if head_dim == stated else 0

    def _fused_order(self, name: str) -> FusedOrder | None:
        """The order of the neurons in the fused child `name`, or None if it is unknown."""
        if self._class_starts_with(["CodeGen"]):
            return FusedOrder("qvk", repeats=read_size(self.layer, "mp_num") or 4)
        if self._class_starts_with(_INTERLEAVED_QKV):
            return INTERLEAVED
        if name == "query_key_value":
            # This is Megatron's name and order. ChatGLM concatenates under multi-query attention.
            multi_query = read_attribute(self.layer, "multi_query_attention") is True
            return CONCATENATED if multi_query else INTERLEAVED
        if name in ("wqkv", "linear_qkv"):  # Models use these names for both orders.
            return None
        return CONCATENATED


def _count_heads(role: Role, head_dim: int) -> int:
    """How many heads of this width fit in a weight, or 0 if the width is unknown."""
    return role.view.lines(role.axis) // head_dim if head_dim else 0

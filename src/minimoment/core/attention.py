"""Finding the heads of an attention layer, from plain attributes that any framework's layers have.

Nothing is guessed: where the numbers that a layer states do not add up to a tensor, the tensor is
marked as headless, and the optimizer warns about it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral

from minimoment.core import names
from minimoment.core.roles import Role, attention, divide, halves

_WIDTH = (
    *("qk_head_dim", "head_k_dim", "head_dim", "attention_head_size", "head_size", "head_width"),
    *("d_head", "dim_head", "dim_per_head", "key_value_proj_dim", "d_kv"),
    *("hidden_size_per_attention_head", "index_head_dim"),
)
_COUNT = (
    *("num_heads", "num_attention_heads", "n_heads", "n_head", "num_head", "nhead", "nheads"),
    *("heads", "num_k_heads", "num_attention_heads_per_partition"),
)
_MODEL_WIDTH = ("hidden_size", "d_model", "embed_dim", "n_embd", "dim")

#: Layers that keep a fused QKV under a name that does not say so.
_UNNAMED = {
    ("BarkSelfAttention", "att_proj"),
    ("DisentangledSelfAttention", "in_proj"),
    ("EsmFoldSelfAttention", "proj"),
}
#: Layers that keep each head's parts together, though neither a name nor an attribute says so.
_INTERLEAVED = (
    *("DisentangledSelfAttention", "EsmFold", "GPTBigCode", "InternLM"),
    "MiniMaxLightningAttention",
)


def setting(source: object, name: str) -> object:
    """An attribute, or None. Configs raise errors of their own for values that differ by layer."""
    try:
        return getattr(source, name, None)
    except Exception:
        return None


def number(source: object, *spellings: str) -> int:
    """The first of these attributes that is a positive whole number, or 0."""
    for name in spellings:
        value = setting(source, name)
        if isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0:
            return int(value)
    return 0


def nearest_config(layers: Iterable[object]) -> object:
    """The first config among layers that are listed from the inside out."""
    configs = (setting(layer, name) for layer in layers for name in ("config", "model_args"))
    return next((config for config in configs if config is not None), None)


def model_width(source: object) -> int:
    """The hidden size that a layer or a config states, or 0."""
    return number(source, *_MODEL_WIDTH)


@dataclass
class Owner:
    """A layer that holds linear layers, and so may be attention.

    Attributes:
        layer: Any object. Only its attributes and the names of its classes are read.
        name: What its parent calls it.
        config: Its config, or that of the nearest layer around it.
        neurons: The output neurons of each linear layer that it holds, by name.
    """

    layer: object
    name: str = ""
    config: object = None
    neurons: dict[str, int] = field(default_factory=dict)

    def role(self, name: str, linear: Role) -> Role:
        """The role of one of its linear layers, with heads if that is a part of attention."""
        letters = self._letters(name)
        if letters is None or not self._is_attention():
            return self._unknown(linear)
        role = replace(linear, kind=names.projection_kind(letters))
        if len(letters) == 1:
            return self._separate(role, name, letters)
        return self._uneven(role, name, letters) or self._fused(role, name, letters)

    def head(self) -> int:
        """The lines in one query head, or 0."""
        queries = [self.neurons[name] for name in self._holding("q") or self._holding("k")]
        width, count = number(self.layer, *_WIDTH), number(self.layer, *_COUNT)
        if width:
            return width
        if count and queries:
            return 0 if queries[0] % count else queries[0] // count
        # A config may describe another tower of the model, so it has to fit exactly.
        count = count or number(self.config, *_COUNT)
        whole = number(self.layer, "qk_dim") or model_width(self.config)
        width = number(self.config, *_WIDTH) or (count and whole // count)
        return width if count * width in queries else 0

    def _letters(self, name: str) -> str | None:
        if any((cls, name) in _UNNAMED for cls in names.class_names(self.layer)):
            return "qkv"
        if name == "c_attn" and "q_attn" in self.neurons:
            return "kv"
        return names.projection(name)

    def _holding(self, letters: str) -> list[str]:
        return [name for name in self.neurons if self._letters(name) == letters]

    def _is_attention(self) -> bool:
        """Other layers have keys and values too, such as RWKV's feed-forward network."""
        parts = "".join(self._letters(name) or "" for name in self.neurons)
        return ("q" in parts and "k" in parts) or self._is_called_attention()

    def _is_called_attention(self) -> bool:
        called = names.is_attention(self.name) and not names.is_norm(self.name)
        return called or names.is_attention(type(self.layer).__name__)

    def _is_family(self, prefixes: Sequence[str]) -> bool:
        return any(cls.startswith(tuple(prefixes)) for cls in names.class_names(self.layer))

    def _unknown(self, role: Role) -> Role:
        """A layer three times as wide as its input, in attention with no queries, is a QKV."""
        lines = role.view.lines(role.axis)
        triples = lines * lines == 3 * role.numel
        if triples and self._is_called_attention() and not any(map(self._letters, self.neurons)):
            return replace(role, kind=names.projection_kind("qkv"), headless=True)
        return role

    def _separate(self, role: Role, name: str, letter: str) -> Role:
        lines, head = role.view.lines(role.axis), self.head()
        if letter == "v":
            head = number(self.layer, "v_head_dim", "head_v_dim") or head
        heads = head and lines // head
        if letter == "k" and not all(map(self._query_parts, self._partners(name))):
            head = 0  # the layer's numbers do not fit this key's queries, so they are not its own
        if letter != "q":
            return attention(role, [(letter, heads)], head)
        if (found := self._query_parts(name)) is None:
            return replace(role, headless=True)
        heads, gate = found
        if not gate:
            return attention(role, [("q", heads)], head)
        return divide(replace(role, kind="query and gate"), [("q", 1, head), ("v", 1, gate)], heads)

    def _partners(self, key: str) -> list[str]:
        """The queries that are named like a key: `layout_query` for `layout_key`."""
        return [name for name in self._holding("q") if names.stem(name) == names.stem(key)]

    def _query_parts(self, name: str) -> tuple[int, int] | None:
        """A query layer's heads and the lines of the gate that follows each, if they add up."""
        lines, head, stated = self.neurons[name], self.head(), number(self.layer, *_COUNT)
        if not head:
            return None
        count = stated or number(self.config, *_COUNT)
        if count and lines % count == 0 and lines > count * head:
            doubled = lines == 2 * count * head and self._is_gated()
            if doubled or "gate" in names.words(name):
                return count, lines // count - head
        heads = stated or lines // head
        return (heads, 0) if heads * head == lines else None

    def _is_gated(self) -> bool:
        """Whether the queries are twice as wide as the heads that the layer attends with."""
        groups = number(self.layer, "num_key_value_groups")
        widths = {self._letters(name): lines for name, lines in self.neurons.items()}
        return widths.get("q") == 2 * groups * widths.get("k", 0)

    def _uneven(self, role: Role, name: str, letters: str) -> Role | None:
        """The fused layers whose keys and values differ in width. Gates count as values."""
        layer, lines, said = self.layer, role.view.lines(role.axis), names.words(name)
        count = number(layer, *_COUNT) or number(self.config, *_COUNT)
        if letters == "kv" and ("a" in said or "b" in said):  # DeepSeek's latent attention
            if "a" in said:
                rope = self._stated("qk_rope_head_dim")
                role = replace(role, kind="latent KV")
                return divide(role, [("v", 1, lines - rope), ("k", 1, rope)]) if rope else role
            key, value = self._stated("qk_nope_head_dim"), self._stated("v_head_dim")
            return divide(role, [("k", 1, key), ("v", 1, value)], count)
        if key := number(layer, "head_k_dim"):  # gated DeltaNet
            values = number(layer, "value_dim")
            if "qkvz" in said and count:
                gated = 2 * values // count
                return divide(role, [("q", 1, key), ("k", 1, key), ("v", 1, gated)], count)
            return divide(role, [("q", count, key), ("k", count, key), ("v", 1, values)])
        if self._is_family(["Levit"]) and count:
            key = number(layer, "key_dim")
            value = key * number(layer, "attention_ratio")
            return divide(role, [(p, 1, value if p == "v" else key) for p in letters], count)
        if (keys := number(layer, "qk_dim")) and count:  # xLSTM
            gated = 2 * number(layer, "v_dim")
            return divide(role, [("q", 2 * count, keys // count), ("v", 1, gated)])
        return None

    def _stated(self, name: str) -> int:
        return number(self.layer, name) or number(self.config, name)

    def _fused(self, role: Role, name: str, letters: str) -> Role:
        lines, head = role.view.lines(role.axis), self.head()
        count = number(self.layer, *_COUNT)
        if not head and letters != "kv":
            head = self._fused_head(lines, letters, count)
        total = head and lines // head
        if letters == "qk" or total == 1:  # all heads alike, or one that is both key and value
            role = attention(role, [("k", total)], head)
            return halves(role) if letters == "qk" else role
        if letters == "kv":
            queries, keys = 0, total // 2
        else:
            queries = count or number(self.config, *_COUNT) or total // 3
            keys = (total - queries) // 2
        layout = self._layout(name)
        if keys <= 0 or queries % keys or layout is None:
            return replace(role, headless=True)
        order, groups = layout[0], layout[1] or keys
        heads = {"q": queries // groups, "k": keys // groups, "v": keys // groups}
        return attention(role, [(part, heads[part]) for part in order], head, groups)

    def _fused_head(self, lines: int, letters: str, count: int) -> int:
        """The width of a head, where the layer states only how many there are, or nothing."""
        source = self.layer if count else self.config
        count = count or number(source, *_COUNT)
        if not count:
            return 0
        keys = number(source, "num_key_value_heads", "num_kv_heads", "n_kv_heads") or count
        head = lines // (count + keys * (len(letters) - 1))
        if source is self.layer:
            return head
        return head if head == (number(source, *_WIDTH) or model_width(source) // count) else 0

    def _layout(self, name: str) -> tuple[str, int] | None:
        """The order of the parts and how often it repeats, where 0 is once for each key head."""
        if self._is_family(["CodeGen"]):
            return "qvk", number(self.layer, "mp_num") or 4
        if self._is_family(_INTERLEAVED):
            return "qkv", 0
        if name == "query_key_value":  # Megatron's name and order, which ChatGLM leaves for MQA
            return "qkv", 1 if setting(self.layer, "multi_query_attention") is True else 0
        if name in ("wqkv", "linear_qkv"):  # in use for both orders
            return None
        return "qkv", 1

"""The interface of the `adam-mini` package, on our kernels.

from minimoment.compat import Adam_mini  # was: from adam_mini import Adam_mini
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.core.blocks import Blocks, blocks_for
from minimoment.core.errors import InputError, some_of
from minimoment.core.roles import Role, by_shape
from minimoment.step.parameters import ParameterInfo, TensorLayout
from minimoment.torch import engines
from minimoment.torch.optimizers import AdamMini
from minimoment.torch.registry import Group
from minimoment.torch.roles import clean_name

__all__ = ["Adam_mini"]

#: Each name set with its rule and its default words. The first set with a word in a name wins.
_NAME_SETS = {
    "adam_block_names": ("element", {"bias"}),
    "wqk_names": ("head", {"k_proj", "q_proj", "wq", "wk", "query", "key"}),
    "embd_names": ("neuron", {"embed", "embd", "wte"}),
    "output_names": ("neuron", {"lm_head", "output", "final_layer"}),
    "wv_names": ("neuron", {"v_proj", "wv", "value"}),
    "attn_proj_names": ("neuron", {"o_proj", "wo", "attn.proj"}),
    "mlp_names": ("neuron", {"feed_forward", "linear", "mlp"}),
}
_UNDECAYED = ("norm", "ln", "bias")


class Adam_mini(AdamMini):
    """`minimoment.AdamMini` with the arguments, groups and blocks of adam-mini 1.1.1.

    Blocks go by words in a parameter's name, as there. The sets of words are attributes that may
    be changed until the first step: `embd_names`, `output_names`, `wqk_names`, `wv_names`,
    `attn_proj_names`, `mlp_names` and `adam_block_names`. Each parameter has a group of its own,
    with its `name`, `beta1` and `beta2`. `load_state_dict` also reads that package's checkpoints.

    >>> import torch
    >>> from minimoment.compat import Adam_mini
    >>> model = torch.nn.ModuleDict({"v_proj": torch.nn.Linear(8, 8, bias=False)})
    >>> optimizer = Adam_mini(model.named_parameters(), dim=8, n_heads=2, verbose=False)
    >>> optimizer.wv_names = {}
    >>> optimizer.describe()[0].blocks
    1

    Args:
        model_sharding: Accepted and not needed: any sharding is recognised by itself.
        dim, n_heads: A head of a query or key is `dim * dim / n_heads` elements.
        n_kv_heads: Must divide `n_heads`.
        verbose: Print the blocks once, before the first step.
        moments: By default as wide as each weight, and `master_bits` 16, so that the state is no
            larger than that package's. The arguments from here on are those of `AdamMini`.
    """

    embd_names: Collection[str]
    output_names: Collection[str]
    wqk_names: Collection[str]
    wv_names: Collection[str]
    attn_proj_names: Collection[str]
    mlp_names: Collection[str]
    adam_block_names: Collection[str]

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, nn.Parameter]],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        model_sharding: bool | None = None,
        dim: int = 2048,
        n_heads: int = 32,
        n_kv_heads: int | None = None,
        verbose: bool = True,
        moments: str | None = None,
        master_bits: int = 16,
        **options: Any,
    ) -> None:
        n_kv_heads = n_heads if n_kv_heads is None else n_kv_heads
        for name, size in (("dim", dim), ("n_heads", n_heads), ("n_kv_heads", n_kv_heads)):
            if not hasattr(size, "__index__") or size <= 0:
                raise InputError(f"{name} must be a whole number above 0, not {size!r}.")
        if n_heads % n_kv_heads:
            raise InputError(f"n_kv_heads={n_kv_heads} must divide n_heads={n_heads}.")
        self.dim, self.n_heads, self.n_kv_heads, self.verbose = dim, n_heads, n_kv_heads, verbose
        for attribute, (_, words) in _NAME_SETS.items():
            setattr(self, attribute, set(words))
        self._moments = moments
        self._words: list[frozenset[str]] | None = None
        self._betas: dict[str, tuple[float, float]] = {}
        super().__init__(
            _groups(named_parameters),
            lr,
            betas,
            eps,
            weight_decay,
            moments=moments or "bf16",
            master_bits=master_bits,
            **options,
            # Stands until the name sets are read, and keeps the search for heads quiet.
            blocks={"*": "tensor"},
        )
        # Not an override of `step`: torch would run the user's hooks around each of the two.
        self.register_step_pre_hook(Adam_mini._before_step)

    def _check_keys(self, group: Mapping[str, Any]) -> None:
        super()._check_keys({key: group[key] for key in group.keys() - {"beta1", "beta2"}})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group as that package takes it: `{"name": ..., "params": ...}`."""
        name, given = param_group.get("name"), param_group["params"]
        if not isinstance(name, str):
            raise InputError('Adam_mini finds blocks by name: give the group a "name".')
        tensors = [given] if isinstance(given, Tensor) else list(given)
        param_group["params"] = [(name, tensor) for tensor in tensors]
        param_group["name"] = name.lower()
        wide = all(tensor.dtype == torch.float32 for tensor in tensors)
        param_group.setdefault("moments", self._moments or ("fp32" if wide else "bf16"))
        if any(word in name.lower() for word in _UNDECAYED):
            param_group.setdefault("weight_decay", 0.0)
        beta1, beta2 = param_group.get("betas", self.defaults["betas"])
        betas = param_group.setdefault("beta1", beta1), param_group.setdefault("beta2", beta2)
        param_group["betas"] = betas
        super().add_param_group(param_group)
        self._words, self._betas[name.lower()] = None, betas

    def _before_step(self, *hook_arguments: Any) -> None:
        self._follow_name_sets()
        if self.verbose and not engines.is_start_up_step():
            self.verbose = False
            if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
                print(self.describe())

    def _check_options(self, groups: Sequence[Group]) -> None:
        self._follow_betas(groups)
        super()._check_options(groups)

    def _layouts(self) -> list[list[TensorLayout]]:
        self._follow_name_sets()
        return super()._layouts()

    def _follow_betas(self, groups: Sequence[Group]) -> None:
        """The user may set `beta1` and `beta2`, and a scheduler `betas`: whichever changed wins."""
        for group in groups:
            own = group["beta1"], group["beta2"]
            betas = own if own != self._betas.get(group["name"]) else tuple(group["betas"])
            group["betas"] = self._betas[group["name"]] = betas
            group["beta1"], group["beta2"] = betas

    def _follow_name_sets(self) -> None:
        sets = {attribute: getattr(self, attribute) for attribute in _NAME_SETS}
        for attribute, given in sets.items():
            if isinstance(given, str):
                raise InputError(f"{attribute} is a set of words: write {{{given!r}}}.")
        words = [frozenset(given) for given in sets.values()]
        if words == self._words:
            return
        chosen = {info: self._blocks(info) for info in self._registry.parameters}
        changed = [t for t, blocks in chosen.items() if blocks != t.blocks]
        records = [r for state in self.state.values() for r in state.get("records", [state])]
        stepped = {record["ordinal"] for record in records if record.get("step")}
        if late := [info.name for info in changed if info.ordinal in stepped]:
            raise InputError(
                f"The name sets now give other blocks to {some_of(late)}, whose state exists. "
                "Change them before the first step and before loading a checkpoint."
            )
        self._words = words
        if changed:
            if not stepped:
                self.state.clear()  # DeepSpeed may have had it made at start-up
            for info in changed:
                info.blocks = chosen[info]
            self._drop_kernels()

    def _blocks(self, info: ParameterInfo) -> Blocks:
        name, role = info.name.lower(), by_shape(info.role.shape)
        rules = (
            rule
            for attribute, (rule, _) in _NAME_SETS.items()
            if any(word in name for word in getattr(self, attribute))
        )
        rule = next(rules, "tensor")
        if rule == "head":
            role = self._with_heads(role, name)
            rule = "head" if role.head else "neuron"
        # That package fails on a vector in a layer of neurons, such as a norm in an MLP.
        return blocks_for("mini", role, "tensor" if role.is_vector and rule == "neuron" else rule)

    def _with_heads(self, role: Role, name: str) -> Role:
        """A query or key with its heads. A vector and a LoRA factor have none."""
        if role.is_vector or "lora_" in name or not role.numel:
            return role
        lines, spare = divmod(self.dim * self.dim // self.n_heads, role.view.columns)
        if spare or not lines or role.view.rows % lines:
            raise InputError(
                f"{name} of shape {role.shape} is not made of heads of dim={self.dim} and "
                f"n_heads={self.n_heads}. Pass the model's own figures, take its word out of "
                "wqk_names, or use minimoment.AdamMini(model), which finds heads by itself."
            )
        return replace(role, head=lines)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state, `torch.optim.AdamW`'s, or that of the adam-mini package."""
        groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
        if groups and all("beta1" in group and "betas" not in group for group in groups):
            state_dict = _translate(state_dict, self._registry.parameters)
        names = [group["name"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, name in zip(self.param_groups, names, strict=True):
            group["name"] = name
            group["beta1"], group["beta2"] = self._betas[name] = group["betas"]

    def state_dict(self) -> dict[str, Any]:
        """The state in minimoment's form, which that package cannot read."""
        self._follow_betas(self.param_groups)
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        own = [*_NAME_SETS, "dim", "n_heads", "n_kv_heads", "verbose"]
        own += ["_moments", "_words", "_betas"]
        return {**super().__getstate__(), **{key: getattr(self, key) for key in own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_words" in state:
            self.register_step_pre_hook(Adam_mini._before_step)


def _groups(named_parameters: Iterable[Any]) -> list[dict[str, Any]]:
    groups = []
    for pair in [None] if isinstance(named_parameters, nn.Module) else named_parameters:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise InputError("Adam_mini finds blocks by name: give it model.named_parameters().")
        name, tensor = pair
        if tensor.requires_grad:
            groups.append({"name": name, "params": tensor})
    return groups


def _translate(saved: Mapping[str, Any], ours: Iterable[ParameterInfo]) -> dict[str, Any]:
    """That package's checkpoint as one of AdamW, in which a block's elements all have its v.

    Loading takes the mean of v over our blocks, which gives it back.
    """
    known = {_plain(info.name): info for info in ours}
    groups, state = [], {}
    for group in saved["param_groups"]:
        name, keys = group["name"], group["params"]
        info = known.get(_plain(name))
        if info is None:
            raise InputError(f"The checkpoint has {name}, which this optimizer does not train.")
        betas = group["beta1"], group["beta2"]
        groups.append({**group, "betas": betas, "param_names": [info.name] * len(keys)})
        for key in keys:
            if values := saved["state"].get(key):
                state[key] = _as_adamw(values, info)
    return {"state": state, "param_groups": groups}


def _as_adamw(values: Mapping[str, Any], info: ParameterInfo) -> dict[str, Any]:
    shape, numel = info.role.shape, info.role.numel
    m, v = values.get("m"), values.get("v", values.get("vmean"))
    if type(m) is not Tensor or type(v) is not Tensor or m.numel() != numel:
        raise InputError(
            f"The checkpoint does not hold all of the state of {info.name} {shape}: it is of "
            "another model, or one rank's part. adam-mini's checkpoints load only if they were "
            "saved without ZeRO or FSDP; otherwise resume from the weights alone."
        )
    blocks = max(v.numel(), 1)
    if shape and shape[0] and shape[0] % blocks == 0:
        # A view with no memory of its own, so that loading needs no second copy of the model.
        v = v.float().reshape(-1).repeat_interleave(shape[0] // blocks)
        v = v.view(-1, *[1] * (len(shape) - 1)).expand(shape)
    else:
        v = v.float().reshape(-1).repeat_interleave(numel // blocks).view(shape)
    return {"step": values["step"], "exp_avg": m.reshape(shape), "exp_avg_sq": v}


def _plain(name: str) -> str:
    return clean_name(name).removeprefix("module.").lower()

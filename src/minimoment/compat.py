"""A replacement for the class of the `adam-mini` package, which runs on minimoment's kernels.

Only the import changes:

    from minimoment.compat import Adam_mini  # was: from adam_mini import Adam_mini

That package chooses a parameter's blocks by looking for words in its name. A *name set* is one of
its sets of such words.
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
#: A parameter with any of these words in its name gets no weight decay.
_NO_DECAY_WORDS = ("norm", "ln", "bias")


class Adam_mini(AdamMini):
    """`minimoment.AdamMini` with the arguments, groups and blocks of adam-mini 1.1.1.

    As in that package, words in a parameter's name choose its blocks. The sets of words are
    attributes that may be changed until the first step: `embd_names`, `output_names`, `wqk_names`,
    `wv_names`, `attn_proj_names`, `mlp_names` and `adam_block_names`. Each parameter has a group of
    its own, with its `name`, `beta1` and `beta2`. `load_state_dict` also reads that package's
    checkpoints.

    >>> import torch
    >>> from minimoment.compat import Adam_mini
    >>> model = torch.nn.ModuleDict({"v_proj": torch.nn.Linear(8, 8, bias=False)})
    >>> optimizer = Adam_mini(model.named_parameters(), dim=8, n_heads=2, verbose=False)
    >>> optimizer.wv_names = {}
    >>> optimizer.describe()[0].blocks
    1

    Args:
        model_sharding: Ignored, because sharding is detected automatically.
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
        # The name sets as they were last applied, and each group's betas as they were last seen.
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
            # A placeholder until the name sets are applied. It also avoids the warning about heads.
            blocks={"*": "tensor"},
        )
        # This is a hook because torch's `_patch_step_function` wraps each class's `step`. With an
        # override, the user's hooks would run twice, around it and around `super().step()`:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/optimizer.py#L561
        self.register_step_pre_hook(Adam_mini._before_step)

    def _check_keys(self, group: Mapping[str, Any]) -> None:
        super()._check_keys({key: group[key] for key in group.keys() - {"beta1", "beta2"}})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group as that package takes it: `{"name": ..., "params": ...}`."""
        name, params = param_group.get("name"), param_group["params"]
        if not isinstance(name, str):
            raise InputError('Adam_mini finds blocks by name: give the group a "name".')
        tensors = [params] if isinstance(params, Tensor) else list(params)
        param_group["params"] = [(name, tensor) for tensor in tensors]
        param_group["name"] = name.lower()
        all_fp32 = all(tensor.dtype == torch.float32 for tensor in tensors)
        param_group.setdefault("moments", self._moments or ("fp32" if all_fp32 else "bf16"))
        if any(word in name.lower() for word in _NO_DECAY_WORDS):
            param_group.setdefault("weight_decay", 0.0)
        beta1, beta2 = param_group.get("betas", self.defaults["betas"])
        betas = param_group.setdefault("beta1", beta1), param_group.setdefault("beta2", beta2)
        param_group["betas"] = betas
        super().add_param_group(param_group)
        self._betas[name.lower()] = betas
        self._words = None  # Apply the name sets again, to include the new parameters.

    def _before_step(self, *hook_arguments: Any) -> None:
        self._apply_name_sets()
        if self.verbose and not engines.is_start_up_step():
            self.verbose = False
            if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
                print(self.describe())

    def _check_options(self, groups: Sequence[Group]) -> None:
        self._sync_betas(groups)
        super()._check_options(groups)

    def _layouts(self) -> list[list[TensorLayout]]:
        self._apply_name_sets()
        return super()._layouts()

    def _sync_betas(self, groups: Sequence[Group]) -> None:
        """Make `betas` and (`beta1`, `beta2`) agree. A scheduler sets one, and users the other."""
        for group in groups:
            separate = group["beta1"], group["beta2"]
            user_changed = separate != self._betas.get(group["name"])
            betas = separate if user_changed else tuple(group["betas"])
            group["betas"] = self._betas[group["name"]] = betas
            group["beta1"], group["beta2"] = betas

    def _apply_name_sets(self) -> None:
        """Choose the blocks again if the name sets have changed since the last call."""
        words = self._read_name_sets()
        if words == self._words:
            return
        chosen = {info: self._blocks(info) for info in self._registry.parameters}
        changed = [info for info, blocks in chosen.items() if blocks != info.blocks]
        stepped = self._stepped_ordinals()
        if too_late := [info.name for info in changed if info.ordinal in stepped]:
            raise InputError(
                f"The name sets now give other blocks to {some_of(too_late)}, whose state exists. "
                "Change them before the first step and before loading a checkpoint."
            )
        self._words = words
        if changed:
            if not stepped:
                self.state.clear()  # DeepSpeed's start-up step may have allocated it.
            for info in changed:
                info.blocks = chosen[info]
            self._drop_kernels()

    def _read_name_sets(self) -> list[frozenset[str]]:
        name_sets = []
        for attribute in _NAME_SETS:
            words = getattr(self, attribute)
            if isinstance(words, str):
                raise InputError(f"{attribute} is a set of words: write {{{words!r}}}.")
            name_sets.append(frozenset(words))
        return name_sets

    def _stepped_ordinals(self) -> set[int]:
        """The ordinals of the parameters that have taken a step."""
        ordinals = set()
        for state in self.state.values():
            # A flat buffer's state has a record for each parameter in it.
            for record in state.get("records", [state]):
                if record.get("step"):
                    ordinals.add(record["ordinal"])
        return ordinals

    def _rule_for(self, name: str) -> str:
        for attribute, (rule, _) in _NAME_SETS.items():
            if any(word in name for word in getattr(self, attribute)):
                return rule
        return "tensor"

    def _blocks(self, info: ParameterInfo) -> Blocks:
        name, role = info.name.lower(), by_shape(info.role.shape)
        rule = self._rule_for(name)
        if rule == "head":
            role = self._with_heads(role, name)
            rule = "head" if role.head else "neuron"
        if role.is_vector and rule == "neuron":
            rule = "tensor"  # That package fails on such a vector, for example a norm in an MLP.
        return blocks_for("mini", role, rule)

    def _with_heads(self, role: Role, name: str) -> Role:
        """The role of a query or key, with its heads. A vector and a LoRA factor have none."""
        if role.is_vector or "lora_" in name or not role.numel:
            return role
        lines, remainder = divmod(self.dim * self.dim // self.n_heads, role.view.columns)
        if remainder or not lines or role.view.rows % lines:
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
            state_dict = _checkpoint_as_adamw(state_dict, self._registry.parameters)
        names = [group["name"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, name in zip(self.param_groups, names, strict=True):
            group["name"] = name
            group["beta1"], group["beta2"] = self._betas[name] = group["betas"]

    def state_dict(self) -> dict[str, Any]:
        """The state in minimoment's form, which that package cannot read."""
        self._sync_betas(self.param_groups)
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        keys = [*_NAME_SETS, "dim", "n_heads", "n_kv_heads", "verbose"]
        keys += ["_moments", "_words", "_betas"]
        return {**super().__getstate__(), **{key: getattr(self, key) for key in keys}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_words" in state:  # This is a pickle or a copy, and those leave out the hooks.
            self.register_step_pre_hook(Adam_mini._before_step)


def _groups(named_parameters: Iterable[Any]) -> list[dict[str, Any]]:
    """One group for each trained parameter."""
    problem = "Adam_mini finds blocks by name: give it model.named_parameters()."
    if isinstance(named_parameters, nn.Module):
        raise InputError(problem)
    groups = []
    for pair in named_parameters:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise InputError(problem)
        name, tensor = pair
        if tensor.requires_grad:
            groups.append({"name": name, "params": tensor})
    return groups


def _checkpoint_as_adamw(
    saved: Mapping[str, Any], infos: Iterable[ParameterInfo]
) -> dict[str, Any]:
    """Turn a checkpoint of the adam-mini package into one of `torch.optim.AdamW`.

    Every element gets the v of its block. Loading then averages v over each block, which restores
    the saved value.
    """
    known = {_comparable_name(info.name): info for info in infos}
    groups, state = [], {}
    for group in saved["param_groups"]:
        name, keys = group["name"], group["params"]
        info = known.get(_comparable_name(name))
        if info is None:
            raise InputError(f"The checkpoint has {name}, which this optimizer does not train.")
        betas = group["beta1"], group["beta2"]
        groups.append({**group, "betas": betas, "param_names": [info.name] * len(keys)})
        for key in keys:
            if values := saved["state"].get(key):
                state[key] = _state_as_adamw(values, info)
    return {"state": state, "param_groups": groups}


def _state_as_adamw(values: Mapping[str, Any], info: ParameterInfo) -> dict[str, Any]:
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


def _comparable_name(name: str) -> str:
    return clean_name(name).removeprefix("module.").lower()

"""Read a state dict, ours or `torch.optim.AdamW`'s. All is checked before anything is changed."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.core.options import check_rates
from minimoment.core.tracked import Piece
from minimoment.torch.checkpoints import RECORDS_KEY, VERSION, VERSION_KEY
from minimoment.torch.checkpoints.adopting import flat_source
from minimoment.torch.checkpoints.matching import match_parameters
from minimoment.torch.checkpoints.saving import pieces_of
from minimoment.torch.checkpoints.sources import Source
from minimoment.torch.engines.holding import Holding
from minimoment.torch.layout import Held
from minimoment.torch.registry import Group, Registry, check_dtype
from minimoment.torch.roles import clean_name
from minimoment.torch.state import State

#: What a load leaves as this optimizer has it, and the switches of torch's own implementations.
_NOT_LOADED = {
    *("params", "param_names", "moments", "master_bits", VERSION_KEY, RECORDS_KEY),
    *("amsgrad", "maximize", "decoupled_weight_decay"),
    *("foreach", "fused", "capturable", "differentiable"),
}


class Loaded(NamedTuple):
    """What one of our groups takes from a checkpoint: options, and sources for each tensor."""

    options: dict[str, Any]
    sources: list[list[Source | None]]


def check_algorithm(group: Mapping[str, Any]) -> None:
    """Refuse a group, given or saved, that asks for something other than AdamW."""
    for switch in ("amsgrad", "maximize"):
        if group.get(switch):
            raise InputError(f"minimoment has no {switch}=True. Use torch.optim.AdamW for it.")
    if group.get("decoupled_weight_decay") is False and group.get("weight_decay"):
        raise InputError(
            "This is torch.optim.Adam with an L2 penalty, and minimoment's decay is decoupled. "
            "To switch all the same, set decoupled_weight_decay=True in its param_groups."
        )


def read_checkpoint(
    checkpoint: Any, groups: Sequence[Group], held: Sequence[Sequence[Held]], registry: Registry
) -> list[Loaded]:
    if not isinstance(checkpoint, Mapping) or not {"state", "param_groups"} <= checkpoint.keys():
        raise InputError("An optimizer's state dict has the keys 'state' and 'param_groups'.")
    saved, state = checkpoint["param_groups"], checkpoint["state"]
    for group in saved:
        if group.get(VERSION_KEY, VERSION) > VERSION:
            raise InputError(
                f"This state has format version {group[VERSION_KEY]}, and this release reads up to "
                f"{VERSION}. Upgrade minimoment."
            )
        check_algorithm(group)
    read = _by_buffer if _is_of_buffers(saved, state, held) else _by_parameter
    loaded = read(saved, state, groups, held, registry)
    for group, pairs, (options, sources) in zip(groups, held, loaded, strict=True):
        check_rates(*({**group, **options}[key] for key in ("lr", "betas", "eps", "weight_decay")))
        for (tensor, holding), found in zip(pairs, sources, strict=True):
            for source in filter(None, found):
                check_dtype(holding.name, tensor)
                source.check(tensor)
    return loaded


def _is_of_buffers(saved: Sequence[Group], state: Any, held: Sequence[Sequence[Held]]) -> bool:
    """Whether the state is that of one rank's flat buffers, and not of whole parameters."""
    keys = [key for group in saved for key in group["params"]]
    if any(RECORDS_KEY in group for group in saved):
        return not all(isinstance(key, str) for key in keys)
    pairs = [pair for each in held for pair in each]
    if not any(holding.flat for _, holding in pairs) or len(keys) != len(pairs):
        return False
    return all(
        "blocks" not in state[key] or not holding.flat
        for key, (_, holding) in zip(keys, pairs, strict=True)
        if state.get(key)
    ) and all(
        getattr(state[key].get("exp_avg"), "shape", None) == tensor.shape
        for key, (tensor, _) in zip(keys, pairs, strict=True)
        if state.get(key)
    )


def _by_parameter(
    saved: Sequence[Group],
    state: Any,
    groups: Sequence[Group],
    held: Sequence[Sequence[Held]],
    registry: Registry,
) -> list[Loaded]:
    members = [
        [tracked for member in roster.members for tracked in member.tracked]
        for group in groups
        for roster in registry.rosters
        if roster.group is group
    ]
    pairs = [pair for each in held for pair in each]
    trained = [p.tracked for t, holding in pairs if t.requires_grad for p in holding.pieces]
    keys = match_parameters(saved, state, members, trained, registry)
    home = {key: group for group in saved for key in group["params"]}

    def source(piece: Piece) -> Source | None:
        key = keys.get(piece.tracked)
        if not state.get(key):
            return None
        # FSDP1's gathered state has its records in the groups.
        record = home[key].get(RECORDS_KEY, {}).get(clean_name(str(key)), {})
        values = {**state[key], **record}
        if record.get("blocks"):
            values.pop("exp_avg_sq", None)
        return Source(piece, values, local=False, beta2=_beta2(home[key]))

    loaded = []
    for index, (own, each) in enumerate(zip(members, held, strict=True)):
        homes = list({id(home[keys[t]]): home[keys[t]] for t in own if t in keys}.values())
        if not own and len(saved) == len(groups):
            homes = [saved[index]]
        options = _agreed_options(homes, index)
        if len(saved) < len(groups) and not groups[index]["weight_decay"]:
            # Our group of biases and norms stays undecayed when one saved group is split.
            options.pop("weight_decay", None)
        loaded.append(Loaded(options, [[*map(source, holding.pieces)] for _, holding in each]))
    return loaded


def _by_buffer(
    saved: Sequence[Group],
    state: Any,
    groups: Sequence[Group],
    held: Sequence[Sequence[Held]],
    registry: Registry,
) -> list[Loaded]:
    if [len(group["params"]) for group in saved] != [len(pairs) for pairs in held]:
        raise _other_sharding(registry.tracked[0].name)
    # torch's AdamW under FSDP1 has no state, and so no count, for an empty shard.
    step = max((float(values["step"]) for values in state.values() if "step" in values), default=0)
    loaded = []
    for index, (group, pairs) in enumerate(zip(saved, held, strict=True)):
        sources = [
            _buffer_sources(group, state.get(key) or {}, tensor, holding, step)
            for key, (tensor, holding) in zip(group["params"], pairs, strict=True)
        ]
        loaded.append(Loaded(_agreed_options([group], index), sources))
    return loaded


def _buffer_sources(
    group: Group, buffers: State, tensor: Tensor, holding: Holding, step: float
) -> list[Source | None]:
    beta2, records = _beta2(group), group.get(RECORDS_KEY)
    if buffers.get("pieces", pieces_of(holding)) != pieces_of(holding):
        raise _other_sharding(holding.name)
    if not holding.flat:
        if records and holding.name in records:
            raise _other_sharding(holding.name)
        return [Source(holding.pieces[0], buffers, False, beta2) if buffers else None]
    if tensor.numel() and "exp_avg" in buffers and buffers["exp_avg"].numel() != tensor.numel():
        raise _other_sharding(holding.name)
    sources: list[Source | None] = []
    for piece in holding.pieces:
        record = None
        if records is not None:
            record = records.get(piece.tracked.name)
            if record is None and buffers and tensor.requires_grad:
                raise InputError(f"The saved state knows nothing of {piece.tracked.name}.")
        elif tensor.numel():
            record = {"step": buffers["step"]} if "step" in buffers else dict(buffers) or None
        elif step and tensor.requires_grad:
            record = {"step": step}
        own = buffers if tensor.numel() else {}
        sources.append(flat_source(piece, own, record, beta2) if record else None)
    return sources


def _other_sharding(name: str) -> InputError:
    return InputError(
        f"The saved state of {name} is one rank's part under another sharding. Resume with the "
        "same ranks and engine settings, or reshard it as docs/sharding.md describes."
    )


def _beta2(group: Group) -> float:
    if "betas" not in group:
        raise InputError("The saved groups have no betas, so this is not a state of AdamW's kind.")
    return float(group["betas"][1])


def _agreed_options(homes: Sequence[Group], index: int) -> dict[str, Any]:
    """The options of the saved groups that one of our groups draws its parameters from."""
    options = {}
    for key in homes[0].keys() - _NOT_LOADED if homes else ():
        if all(repr(home.get(key)) == repr(homes[0][key]) for home in homes):
            options[key] = copy.deepcopy(homes[0][key])
        else:
            warnings.warn(
                f"The parameters of group {index} were saved in groups that differ in {key}, so it "
                "keeps its own. Build the optimizer with the saved groups to keep theirs.",
                stacklevel=2,
            )
    return options

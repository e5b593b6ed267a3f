"""The bodies of an optimizer's `state_dict`, `load_state_dict` and `export_state_dict`."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from minimoment.step.parameters import TensorLayout
from minimoment.step.state import Source, State, has_moments
from minimoment.torch.checkpoints import SHARES_KEY
from minimoment.torch.checkpoints.exporting import adamw_state_dict
from minimoment.torch.checkpoints.loading import (
    read_checkpoint,
    saved_skipped_steps,
    split_state_dict,
)
from minimoment.torch.checkpoints.saving import add_gradient_shares, to_saved_form
from minimoment.torch.registry import Group

if TYPE_CHECKING:
    from minimoment.torch.base import Optimizer


def save(optimizer: "Optimizer") -> dict[str, Any]:
    layouts, groups, state = _settled_layouts(optimizer), optimizer.param_groups, optimizer.state
    if not any(has_moments(state.get(tensor)) for group in groups for tensor in group["params"]):
        # From a sharded FSDP1 checkpoint, Accelerate reads only the keys that it finds here.
        for group, pairs in zip(groups, layouts, strict=True):
            for tensor, layout in pairs:
                if layout.flat == "fsdp1" and tensor.requires_grad:
                    optimizer._states.ensure(tensor, layout, group, state)

    def finish(_: Any, packed: dict[str, Any]) -> None:
        to_saved_form(packed, layouts, optimizer.skipped_steps)
        add_gradient_shares(packed["param_groups"][0], optimizer._gradient_shares)

    # As the first hook, so that the user's own hooks see the finished form.
    with optimizer.register_state_dict_post_hook(finish, prepend=True):
        return torch.optim.Optimizer.state_dict(optimizer)


def export_for_adamw(optimizer: "Optimizer", master_weights: bool) -> dict[str, Any]:
    layouts = _settled_layouts(optimizer)
    return adamw_state_dict(optimizer.param_groups, layouts, optimizer.state, master_weights)


def load(optimizer: "Optimizer", state_dict: dict[str, Any]) -> None:
    state_dict = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict
    # torch's own method would cast every state tensor to its parameter's dtype, so it is replaced
    # whole. Its hooks still run as they do there:
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/optimizer.py#L930
    for pre_hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state_dict = pre_hook(optimizer, state_dict) or state_dict

    # Check the checkpoint and build the whole new state. A refusal here has changed nothing.
    groups, layouts = optimizer.param_groups, optimizer._layouts()
    saved_groups, saved_state = split_state_dict(state_dict)
    loaded = read_checkpoint(
        saved_groups, saved_state, groups, layouts, optimizer._registry, optimizer._momentum
    )
    parameter_keys = {key for group in saved_groups for key in group["params"]}
    extra_state = copy.deepcopy({k: v for k, v in saved_state.items() if k not in parameter_keys})
    # If the caller has let go of the saved tensors too, each is freed once it is converted.
    del state_dict, saved_state
    new_states = []
    for group, pairs, (options, sources) in zip(groups, layouts, loaded, strict=True):
        for pair, own in zip(pairs, sources, strict=True):
            if any(own):
                new_states.append((*pair, _new_state(optimizer, pair, {**group, **options}, own)))
                own.clear()

    # Replace the old state.
    optimizer._drop_kernels()
    optimizer._skips.set_total(saved_skipped_steps(saved_groups))
    optimizer._gradient_shares = saved_groups[0].get(SHARES_KEY, {})
    optimizer.state.clear()
    optimizer.state.update(extra_state)
    for group, (options, _) in zip(groups, loaded, strict=True):
        group.update(options)
    for tensor, layout, new in new_states:
        optimizer._states.store(tensor, layout, new, optimizer.state)

    for post_hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        post_hook(optimizer)


def _settled_layouts(optimizer: "Optimizer") -> list[list[TensorLayout]]:
    """Each group's layouts, after moving the state to any tensor that an engine has swapped in."""
    layouts = optimizer._layouts()
    for group, pairs in zip(optimizer.param_groups, layouts, strict=True):
        for tensor, layout in pairs:
            optimizer._states.inherit(tensor, layout, group, optimizer.state)
    return layouts


def _new_state(
    optimizer: "Optimizer", pair: TensorLayout, group: Group, sources: Sequence[Source | None]
) -> State:
    """A tensor saved with only the user's keys, as a frozen one may be, gets no moments."""
    saved = [source.values for source in sources if source]
    if not any(map(has_moments, saved)):
        return saved[0]
    return optimizer._states.spec(*pair, group).convert_from(sources)

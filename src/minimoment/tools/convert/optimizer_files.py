"""Rewrite the optimizer's files: that of whole parameters, or those of ZeRO's ranks."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from minimoment.core.errors import InputError
from minimoment.core.shards import FlatShard
from minimoment.step.parameters import Fragment
from minimoment.step.state import State, has_moments, user_entries
from minimoment.tools.convert import files
from minimoment.tools.convert.geometry import Geometry
from minimoment.torch.checkpoints import LOW_BITS, RECORDS_KEY, VERSION_KEY
from minimoment.torch.checkpoints.exporting import adamw_group, adamw_step, write_moments
from minimoment.torch.checkpoints.loading import saved_shapes, saved_values, unpack
from minimoment.torch.checkpoints.sources import SavedFragment, flat_source
from minimoment.torch.engines import deepspeed
from minimoment.torch.registry import Group
from minimoment.torch.roles import clean_name

Report = Callable[[str, int, int], None]
Shapes = dict[str, tuple[int, ...]]
#: The shapes that a state without momentum lists, by ordinal.
Listed = dict[int, tuple[int, ...]]
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Rewriter(NamedTuple):
    """What the files of one checkpoint have in common."""

    geometry: Geometry
    fused: bool
    report: Report

    def rewrite(self, source: Path, target: Path, shapes: Shapes | None = None) -> bool:
        """Convert a file, and say whether it had remainders. `shapes` marks a ZeRO rank's."""
        whole = files.read(source)
        state_dict = _optimizer_in(whole, shapes)
        groups, old = unpack(state_dict)
        if not any(VERSION_KEY in group for group in groups):
            raise InputError(f"{source} was not saved by minimoment, and needs no converting.")
        listed = saved_shapes(state_dict)
        found = {
            key: list(self._sources(group, key, old, shapes, listed))
            for group in groups
            for key in group["params"]
            if has_moments(old.get(key))
        }
        state, blanks = {}, list[torch.Tensor]()
        for key, sources in found.items():
            shape = _partition_shape(old[key]) if shapes else sources[0].fragment.info.role.shape
            moments = {name: files.blank(shape) for name in _MOMENTS}
            blanks += moments.values()
            step = max((adamw_step(each) for each in sources), key=float)
            # Under ZeRO, DeepSpeed's own Adam may take torch's place. Both accept a plain count.
            state[key] = {
                **user_entries(old[key]),
                "step": int(step) if shapes else step,
                **moments,
            }
        more: Group = {"fused": self.fused or None} | ({"bias_correction": True} if shapes else {})
        state_dict["state"] = state
        state_dict["param_groups"] = [adamw_group(g, g["params"]) | more for g in groups]

        mapped = _optimizer_in(files.write(whole, blanks, target), shapes)["state"]
        for done, (key, sources) in enumerate(found.items(), 1):
            for each in sources:
                start, size = each.fragment.offset, each.fragment.shard.numel
                write_moments(
                    each, *(mapped[key][m].view(-1)[start : start + size] for m in _MOMENTS)
                )
            self.report(source.name, done, len(found))
        return any("remainder" in old[key] for key in found)

    def _sources(
        self, group: Group, key: Any, state: dict[Any, State], shapes: Shapes | None, listed: Listed
    ) -> Iterator[SavedFragment]:
        for source in (
            self._fragments(group, key, state, shapes)
            if shapes
            else [self._whole(group, key, state, listed)]
        ):
            source.check(torch.empty(0))
            source.check_not_cast(group)
            yield source

    def _whole(
        self, group: Group, key: Any, state: dict[Any, State], listed: Listed
    ) -> SavedFragment:
        values, names = saved_values(group, key, state), group.get("param_names")
        named = names and not isinstance(key, str) and len(names) == len(group["params"])
        name = group["param_names"][group["params"].index(key)] if named else str(key)
        if RECORDS_KEY in group and not isinstance(key, str):
            raise InputError("This is one rank's part of an FSDP1 or ZeRO state, not a full one.")
        if "exp_avg" in values:
            shape = tuple(values["exp_avg"].shape)
        elif (ordinal := values["ordinal"] & LOW_BITS) in listed:
            shape = listed[ordinal]
        else:
            raise InputError(f"The saved state of {name!r} has neither an exp_avg nor a shape.")
        info = self.geometry.info(repr(name), shape, values)
        return SavedFragment(Fragment(info, FlatShard(0, info.role.numel)), values, False, 0.0)

    def _fragments(
        self, group: Group, key: Any, state: dict[Any, State], shapes: Shapes
    ) -> Iterator[SavedFragment]:
        for name, start, stop, offset in state[key]["pieces"]:
            if name not in shapes:
                raise InputError(f"DeepSpeed saved no shape for {name!r}. Was it given its model=?")
            record = group[RECORDS_KEY][name]
            info = self.geometry.info(repr(name), shapes[name], record)
            yield flat_source(Fragment(info, FlatShard(start, stop), offset), state[key], record, 0)


def zero_shapes(ranks: list[Path], record: Path) -> Shapes:
    """The parameters' shapes, if the checkpoint has the files of all its ranks."""
    if len(ranks) != (due := deepspeed.saved_ranks(files.read(ranks[0]))):
        raise InputError(
            f"A rank's file is missing: {record.parent} has {len(ranks)} of {due}. Gather those of "
            "all nodes there."
        )
    shapes = deepspeed.saved_shapes(files.read(record))
    return {clean_name(name): shape for name, shape in shapes.items()}


def _partition_shape(state: State) -> tuple[int, ...]:
    return tuple(state["exp_avg"].shape) if "exp_avg" in state else (state["partition_size"],)


def _optimizer_in(file: Any, shapes: Shapes | None) -> Any:
    return deepspeed.saved_rank(file).state_dict if shapes else file

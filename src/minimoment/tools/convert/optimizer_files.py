"""Translate one optimizer file into torch's format. `folder.py` calls this for each file.

A file holds either whole parameters (optimizer.pt or optimizer.bin) or one ZeRO rank's partitions.
The new file is first written with placeholders for its moments. They are then decoded into it, one
tensor at a time, so the whole fp32 state is never in memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from minimoment.core.errors import InputError
from minimoment.core.shards import FlatShard
from minimoment.step.parameters import Fragment
from minimoment.step.state import State, has_moments, user_entries
from minimoment.tools.convert import torch_files
from minimoment.tools.convert.block_search import BlockSearch
from minimoment.torch.checkpoints import LOW_BITS, RECORDS_KEY, VERSION_KEY
from minimoment.torch.checkpoints.exporting import adamw_group, adamw_step, write_moments
from minimoment.torch.checkpoints.loading import saved_shapes, saved_values, split_state_dict
from minimoment.torch.checkpoints.sources import SavedFragment, flat_source
from minimoment.torch.engines import deepspeed
from minimoment.torch.registry import Group
from minimoment.torch.roles import clean_name

#: Called as `report(label, done, total)` to show progress.
Report = Callable[[str, int, int], None]
ShapesByName = dict[str, tuple[int, ...]]
ShapesByOrdinal = dict[int, tuple[int, ...]]


@dataclass(frozen=True)
class FileConverter:
    """Converts the optimizer files of one checkpoint.

    Attributes:
        fused: Whether the new groups select torch's fused AdamW.
        zero_shapes: The parameters' shapes if this is a ZeRO checkpoint, and otherwise None.
    """

    block_search: BlockSearch
    fused: bool
    zero_shapes: ShapesByName | None
    report: Report

    def convert(self, file: Path, target: Path) -> bool:
        """Write the translation of `file` to `target`. Returns whether remainders were dropped."""
        contents = torch_files.read(file)
        state_dict = self._state_dict_in(contents)
        groups, old_state = split_state_dict(state_dict)
        if not any(VERSION_KEY in group for group in groups):
            raise InputError(f"{file} was not saved by minimoment, and needs no converting.")
        sources_by_key = self._checked_sources(groups, old_state, saved_shapes(state_dict))

        new_state, placeholders = {}, []
        for key, sources in sources_by_key.items():
            new_state[key] = self._placeholder_state(old_state[key], sources)
            placeholders += [new_state[key]["exp_avg"], new_state[key]["exp_avg_sq"]]
        state_dict["state"] = new_state
        state_dict["param_groups"] = [self._new_group(group) for group in groups]
        mapped_contents = torch_files.write(contents, placeholders, target)

        mapped_state = self._state_dict_in(mapped_contents)["state"]
        for done, (key, sources) in enumerate(sources_by_key.items(), start=1):
            momentum = mapped_state[key]["exp_avg"].view(-1)
            variance = mapped_state[key]["exp_avg_sq"].view(-1)
            for source in sources:
                start = source.fragment.offset
                stop = start + source.fragment.shard.numel
                write_moments(source, momentum[start:stop], variance[start:stop])
            self.report(file.name, done, len(sources_by_key))
        return any("remainder" in old_state[key] for key in sources_by_key)

    def _state_dict_in(self, contents: Any) -> Any:
        return deepspeed.saved_rank(contents).state_dict if self.zero_shapes else contents

    def _checked_sources(
        self, groups: list[Group], state: dict[Any, State], listed_shapes: ShapesByOrdinal
    ) -> dict[Any, list[SavedFragment]]:
        """For each key that has a state: one source, or one for each parameter of a partition."""
        sources_by_key = {}
        for group in groups:
            for key in group["params"]:
                if not has_moments(state.get(key)):
                    continue
                if self.zero_shapes:
                    sources = list(self._partition_sources(group, state[key], self.zero_shapes))
                else:
                    sources = [self._parameter_source(group, key, state, listed_shapes)]
                for source in sources:
                    source.check(torch.empty(0))  # No live tensor exists. Any plain one will do.
                    source.check_not_cast(group)
                sources_by_key[key] = sources
        return sources_by_key

    def _parameter_source(
        self, group: Group, key: Any, state: dict[Any, State], listed_shapes: ShapesByOrdinal
    ) -> SavedFragment:
        values, name = saved_values(group, key, state), _parameter_name(group, key)
        if RECORDS_KEY in group and not isinstance(key, str):
            raise InputError("This is one rank's part of an FSDP1 or ZeRO state, not a full one.")
        if "exp_avg" in values:
            shape = tuple(values["exp_avg"].shape)
        else:
            ordinal = values["ordinal"] & LOW_BITS
            if ordinal not in listed_shapes:
                raise InputError(f"The saved state of {name!r} has neither an exp_avg nor a shape.")
            shape = listed_shapes[ordinal]
        info = self.block_search.parameter_info(repr(name), shape, values)
        fragment = Fragment(info, FlatShard(0, info.role.numel))
        return SavedFragment(fragment, values, local=False, beta2=0.0)

    def _partition_sources(
        self, group: Group, partition: State, shapes: ShapesByName
    ) -> Iterator[SavedFragment]:
        for name, start, stop, offset in partition["pieces"]:
            if name not in shapes:
                raise InputError(f"DeepSpeed saved no shape for {name!r}. Was it given its model=?")
            record = group[RECORDS_KEY][name]
            info = self.block_search.parameter_info(repr(name), shapes[name], record)
            fragment = Fragment(info, FlatShard(start, stop), offset)
            yield flat_source(fragment, partition, record, beta2=0.0)

    def _placeholder_state(self, old: State, sources: list[SavedFragment]) -> State:
        """torch's state for one key, with placeholders for the two moments."""
        step: Any = max((adamw_step(source) for source in sources), key=float)
        if self.zero_shapes:
            shape = tuple(old["exp_avg"].shape) if "exp_avg" in old else (old["partition_size"],)
            # Under ZeRO, DeepSpeed's own Adam may replace torch's. Both accept a plain int.
            step = int(step)
        else:
            shape = sources[0].fragment.info.role.shape
        return {
            **user_entries(old),
            "step": step,
            "exp_avg": torch_files.placeholder(shape),
            "exp_avg_sq": torch_files.placeholder(shape),
        }

    def _new_group(self, old: Group) -> Group:
        group = adamw_group(old, keys=old["params"])
        group["fused"] = True if self.fused else None
        if self.zero_shapes:
            # DeepSpeed's own Adam needs this option. See `FusedAdam.step`:
            # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/ops/adam/fused_adam.py#L127
            group["bias_correction"] = True
        return group


def _parameter_name(group: Group, key: Any) -> str:
    """The name to use in messages. Without `param_names`, that is the key."""
    names = group.get("param_names")
    if names and not isinstance(key, str) and len(names) == len(group["params"]):
        return names[group["params"].index(key)]
    return str(key)


def read_zero_shapes(rank_files: list[Path], engine_file: Path) -> ShapesByName:
    """Check that no rank's file is missing, and read the parameters' shapes from `engine_file`."""
    rank_count = deepspeed.saved_world_size(torch_files.read(rank_files[0]))
    if len(rank_files) != rank_count:
        raise InputError(
            f"A rank's file is missing: {engine_file.parent} has {len(rank_files)} of "
            f"{rank_count}. Gather those of all nodes there."
        )
    shapes = deepspeed.saved_shapes(torch_files.read(engine_file))
    return {clean_name(name): shape for name, shape in shapes.items()}

"""Which GPUs a run has, and how it spreads over them before anything is sharded."""

import re
from contextlib import suppress

from minimoment.core.errors import InputError
from minimoment.tools.cards import find_card
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Sourced, assumed

_ALL = ("auto", "gpu", "cpu", "xpu", "-1", "all")


def resolve_devices(run: Resolution) -> None:
    launcher, split = run.launcher, values.split
    run.settle(
        "tensor_parallel",
        launcher.find(split, "parallelism_config_tp_size"),
        run.in_json(split, "tensor_parallel.autotp_size"),
    )
    run.settle("pipeline_parallel")
    run.settle(
        "context_parallel",
        launcher.find(split, "parallelism_config_cp_size", "parallelism_config_sp_size"),
        run.in_json(split, "sequence_parallel_size"),
    )
    _resolve_count(run)
    _resolve_card(run)
    run.settle("expandable_segments")


def shard_group(run: Resolution) -> Sourced | None:
    """The ranks that shard one copy of the model, if they are given."""
    found = run.stated("shard_group")
    found = found or run.launcher.find(values.degree, "parallelism_config_dp_shard_size")
    return found if found and found.value > 1 else None


def _resolve_count(run: Resolution) -> None:
    stated = run.stated("gpus")
    with run.overridden(stated):
        visible = run.arguments.find(_listed, "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
        visible = visible or run.launcher.get("slurm_gpus")
        each = _processes_on_a_node(run, visible)
        nodes = run.launcher.find(_nodes, "nnodes", "num_nodes") or run.arguments.find(
            _nodes, "NNODES"
        )
        total = run.launcher.find(_count, "num_processes")
    total = total or (each and Sourced(each.value * (nodes.value if nodes else 1), each.origin))
    total = total or run.launcher.get("slurm_tasks")

    # GPUs that a process sees, and that no other process takes.
    spare = visible if visible and visible.value >= 2 * (each.value if each else 1) else None
    alone = (total is None or total.value == 1) and not _spreads(run)
    asked = run.stated("device_map") or (run.default("device_map") if spare else None)
    splits = asked if asked and asked.value else None
    if splits and not alone and splits.origin.kind != "flag":
        if not run.framework.launches_itself:  # Those take no notice of it then.
            run.doubt(
                splits.origin if splits.origin.stated else spare.origin,  # type: ignore[union-attr]
                "has each of several processes split the layers over GPUs, which is not modelled",
            )
        splits = None
    elif spare and alone and not splits and not stated:
        why = "shows several GPUs to one process, which the Trainer would use by DataParallel"
        run.doubt(spare.origin, f"{why}. That is not modelled")

    group = shard_group(run)
    least = run.ranks_per_batch * (group.value if group else 1)
    guess = assumed(least, "no --gpus was given")
    run.decide("gpus", stated, splits and spare, total, _gpus_of_batch(run), guess)
    run.decide("device_map", splits if run["gpus"] > 1 else None, run.as_default(False))


def _spreads(run: Resolution) -> bool:
    """Whether the launcher starts a process on every GPU that it sees."""
    by, asked = run.sources.launched_by, run.launcher.get("nproc_per_node")
    if by == "torchrun":  # One process, unless it is told another number.
        return asked is not None and not str(asked.value).isdecimal()
    return by != "python" if by else run.framework.launches_itself


def _processes_on_a_node(run: Resolution, visible: Sourced | None) -> Sourced | None:
    # `$(nvidia-smi -L | wc -l)` and its like come to the GPUs that Slurm gives.
    with run.overridden(run.launcher.get("slurm_gpus")):
        each = run.launcher.choose(
            nproc_per_node=_count,
            num_gpus=_count,
            **dict.fromkeys(("include", "gpus", "devices", "gpu_ids"), _listed),
        )
    each = each or run.arguments.find(_count, "NPROC_PER_NODE")
    return each or (visible if _spreads(run) else None)


def _count(value: object) -> object:
    return ... if str(value) in _ALL else values.whole(1)(value)


def _nodes(value: object) -> object:
    return _count(str(value).split(":")[-1])


def _listed(value: object) -> object:
    """The devices in "0,1", or in DeepSpeed's "host:0,1@other:0,1"."""
    hosts = () if str(value) in _ALL else str(value).split("@")
    return sum(len(re.findall(r"[^,\s]+", host.split(":")[-1])) for host in hosts) or ...


def _gpus_of_batch(run: Resolution) -> Sourced | None:
    """Three literal batch sizes leave DeepSpeed one possible number of GPUs."""
    total = run.in_json(values.whole(1), "train_batch_size")
    micro = run.in_json(values.whole(1), "train_micro_batch_size_per_gpu")
    steps = run.in_json(values.whole(1), "gradient_accumulation_steps")
    if not (total and micro and steps) or total.value % (micro.value * steps.value):
        return None
    return assumed(total.value // (micro.value * steps.value), f"from {total.origin}")


def _resolve_card(run: Resolution) -> None:
    named, kind = run.stated("gpu"), run.launcher.get("slurm_gpu")
    if not named and kind and not run.stated("gpu_memory"):
        with suppress(InputError):  # A cluster names its kinds as it likes.
            named = Sourced(find_card(kind.value).name, kind.origin)
    run.decide("gpu", named)
    run.settle("gpu_memory", named and Sourced(find_card(named.value).memory, named.origin))

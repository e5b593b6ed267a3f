"""Decides the number and the model of a run's GPUs, and its degrees of parallelism."""

import re
from contextlib import suppress

from minimoment.core.errors import InputError
from minimoment.tools.cards import find_card
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks import TRAINER
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Sourced, assumed

_ALL_DEVICES = ("auto", "gpu", "cpu", "xpu", "-1", "all")


def resolve_devices(run: Resolution) -> None:
    launcher = run.launcher
    degree = values.degree_above_one
    run.decide_from_arguments(
        "tensor_parallel",
        launcher.find(degree, "parallelism_config_tp_size"),
        run.from_deepspeed(degree, "tensor_parallel.autotp_size"),
    )
    run.decide_from_arguments("pipeline_parallel")
    run.decide_from_arguments(
        "context_parallel",
        launcher.find(degree, "parallelism_config_cp_size", "parallelism_config_sp_size"),
        run.from_deepspeed(degree, "sequence_parallel_size"),
    )
    _resolve_count(run)
    _resolve_card(run)
    run.decide_from_arguments("host_memory")
    run.decide_from_arguments("expandable_segments")


def shard_group(run: Resolution) -> Sourced | None:
    """The number of ranks that shard one copy of the model, if it is given and above 1."""
    group = run.stated("shard_group")
    group = group or run.launcher.find(values.degree, "parallelism_config_dp_shard_size")
    return group if group and group.value > 1 else None


def _resolve_count(run: Resolution) -> None:
    """Decide `gpus` and `device_map`: one process for each GPU, or one for all of them."""
    stated = run.stated("gpus")
    with run.overridden_by(stated):
        variables = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
        visible = run.arguments.find(_count_listed_devices, *variables)
        visible = visible or run.launcher.get("slurm_gpus")
        per_node = _processes_on_a_node(run, visible)
        nodes = run.launcher.find(_nodes, "nnodes", "num_nodes")
        nodes = nodes or run.arguments.find(_nodes, "NNODES")
        processes = run.launcher.find(_count, "num_processes")
    if not processes and per_node:
        processes = Sourced(per_node.value * (nodes.value if nodes else 1), per_node.origin)
    processes = processes or run.launcher.get("slurm_tasks")

    # The visible GPUs, if there are enough for each process to have several to itself.
    has_spare = visible and visible.value >= 2 * (per_node.value if per_node else 1)
    spare_gpus = visible if has_spare else None
    one_process = (processes is None or processes.value == 1) and not _uses_all_visible_gpus(run)
    device_map = run.stated("device_map") or (run.default("device_map") if spare_gpus else None)
    if device_map and not device_map.value:
        device_map = None

    if device_map and not one_process and device_map.origin.kind != "flag":
        # A framework that starts its own processes ignores `device_map` when it starts several.
        # A script must do so too, or Accelerate stops it, unless each process has its own GPUs.
        if not run.framework.launches_itself and (spare_gpus or run.framework is not TRAINER):
            cause = device_map if device_map.origin.stated or not spare_gpus else spare_gpus
            why = "has each of several processes split the layers over GPUs, which is not modelled"
            run.report_not_understood(cause.origin, why)
        device_map = None
    elif spare_gpus and one_process and not device_map and not stated:
        why = "shows several GPUs to one process, which the Trainer would use by DataParallel"
        run.report_not_understood(spare_gpus.origin, f"{why}. That is not modelled")

    group = shard_group(run)
    minimum = run.ranks_per_batch * (group.value if group else 1)
    run.decide(
        "gpus",
        stated,
        spare_gpus if device_map else None,
        processes,
        _gpus_from_batch_sizes(run),
        assumed(minimum, "no --gpus was given"),
    )
    run.decide("device_map", device_map if run["gpus"] > 1 else None, run.as_default(False))


def _uses_all_visible_gpus(run: Resolution) -> bool:
    """Whether the launcher starts a process on every GPU that it sees."""
    launched_by = run.sources.launched_by
    if not launched_by:
        return run.framework.launches_itself
    if launched_by == "torchrun":  # It starts one process, unless it is given a word like "auto".
        per_node = run.launcher.get("nproc_per_node")
        return per_node is not None and not str(per_node.value).isdecimal()
    return launched_by != "python"


def _processes_on_a_node(run: Resolution, visible: Sourced | None) -> Sourced | None:
    # Under Slurm, an unknown count such as `$(nvidia-smi -L | wc -l)` equals the allocated GPUs.
    with run.overridden_by(run.launcher.get("slurm_gpus")):
        per_node = run.launcher.choose(
            nproc_per_node=_count,
            num_gpus=_count,
            **dict.fromkeys(("include", "gpus", "devices", "gpu_ids"), _count_listed_devices),
        )
    per_node = per_node or run.arguments.find(_count, "NPROC_PER_NODE")
    return per_node or (visible if _uses_all_visible_gpus(run) else None)


def _count(value: object) -> object:
    """A count. A word such as "auto" does not decide it."""
    return values.UNDECIDED if str(value) in _ALL_DEVICES else values.integer(1)(value)


def _nodes(value: object) -> object:
    """A number of nodes. Of torchrun's "min:max", the maximum is taken."""
    return _count(str(value).split(":")[-1])


def _count_listed_devices(value: object) -> object:
    """The number of devices in "0,1", or in DeepSpeed's "host:0,1@other:0,1"."""
    hosts = () if str(value) in _ALL_DEVICES else str(value).split("@")
    return (
        sum(len(re.findall(r"[^,\s]+", host.split(":")[-1])) for host in hosts) or values.UNDECIDED
    )


def _gpus_from_batch_sizes(run: Resolution) -> Sourced | None:
    """If a DeepSpeed JSON has numbers for all three batch sizes, only one number of GPUs fits."""
    total = run.from_deepspeed(values.integer(1), "train_batch_size")
    micro = run.from_deepspeed(values.integer(1), "train_micro_batch_size_per_gpu")
    steps = run.from_deepspeed(values.integer(1), "gradient_accumulation_steps")
    if not (total and micro and steps) or total.value % (micro.value * steps.value):
        return None
    return assumed(total.value // (micro.value * steps.value), f"from {total.origin}")


def _resolve_card(run: Resolution) -> None:
    card, slurm_type = run.stated("gpu"), run.launcher.get("slurm_gpu")
    if not card and slurm_type and not run.stated("gpu_memory"):
        with suppress(InputError):  # A cluster may use any name for a type of GPU.
            card = Sourced(find_card(slurm_type.value).name, slurm_type.origin)
    run.decide("gpu", card)
    run.decide_from_arguments(
        "gpu_memory", card and Sourced(find_card(card.value).memory, card.origin)
    )

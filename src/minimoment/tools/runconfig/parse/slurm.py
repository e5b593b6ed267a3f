"""Reads the nodes, GPUs and tasks that a script asks Slurm for, in `#SBATCH` lines and `srun`."""

import re
from collections.abc import Sequence

from minimoment.tools.runconfig.arguments import ArgumentLayer
from minimoment.tools.runconfig.origins import Origin, Sourced
from minimoment.tools.runconfig.parse.expansion import Word

_SHORT = {"-N": "--nodes", "-n": "--ntasks", "-G": "--gpus"}
_OPTION = re.compile(
    r"(?<!\S)(--(?:nodes|ntasks(?:-per-node)?|gres|gpus(?:-per-(?:node|task))?)(?=[=\s])|-[NnG])"
    r"""[=\s]*["']?([^\s"']+)"""
)
_VARIABLES = {
    "slurm_nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "slurm_gpus": ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
    "slurm_tasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
}


def directives(text: str) -> list[Word]:
    """The `#SBATCH` lines. Slurm stops reading them at the first command."""
    sbatch_lines = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("#SBATCH"):
            sbatch_lines.append(Word(line.removeprefix("#SBATCH").partition(" #")[0], number))
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    return sbatch_lines


def read_allocation(lines: Sequence[Word], file: str) -> ArgumentLayer:
    """What the options in `lines` ask for. An entry that they do not give is left out.

    The entries are `slurm_nodes`, `slurm_gpus` (on each node), `slurm_gpu` (the type of GPU) and
    `slurm_tasks` (on all nodes together).
    """
    allocation: ArgumentLayer = {}
    counts: ArgumentLayer = {}
    for line in lines:
        for option, value in _OPTION.findall(line.text):
            origin = Origin("file", option, file, line.line)
            name = _SHORT.get(option, option)
            if name == "--gres":
                gpu_resource = re.search(r"\bgpu:([^,]+)", value)
                name, value = "--gpus-per-node", gpu_resource[1] if gpu_resource else ""
            # "4", "a100:4", or a range such as "2-4", of which the largest is taken.
            match = re.fullmatch(r"(?:(.+):|\d+-)?([1-9]\d{0,6})", value)
            if match:
                gpu_type, count = match.groups()
                counts[name] = Sourced(int(count), origin)
                if gpu_type:
                    allocation["slurm_gpu"] = Sourced(gpu_type, origin)

    def scaled(name: str, *, times: int = 1, divided_by: int = 1) -> Sourced | None:
        entry = counts.get(name)
        return entry and Sourced(max(entry.value * times // divided_by, 1), entry.origin)

    nodes = counts["--nodes"].value if "--nodes" in counts else 1
    tasks = counts.get("--ntasks") or scaled("--ntasks-per-node", times=nodes)
    gpus_per_node = (
        counts.get("--gpus-per-node")
        or scaled("--gpus-per-task", times=tasks.value if tasks else nodes, divided_by=nodes)
        or scaled("--gpus", divided_by=nodes)
    )
    if "--nodes" in counts:
        allocation["slurm_nodes"] = counts["--nodes"]
    if gpus_per_node:
        allocation["slurm_gpus"] = gpus_per_node
    if tasks:
        allocation["slurm_tasks"] = tasks
    return allocation


def variables(allocation: ArgumentLayer) -> dict[str, Word]:
    """The environment variables that Slurm would set for a script with this allocation."""
    return {
        variable: Word(str(entry.value), entry.origin.line)
        for name, entry in allocation.items()
        for variable in _VARIABLES.get(name, ())
    }

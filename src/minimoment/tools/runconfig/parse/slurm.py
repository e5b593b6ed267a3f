"""What a batch script asks Slurm for, in its `#SBATCH` lines and on `srun`."""

import re
from collections.abc import Sequence

from minimoment.tools.runconfig.arguments import Layer
from minimoment.tools.runconfig.origins import Origin, Sourced
from minimoment.tools.runconfig.parse.words import Word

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
    found = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("#SBATCH"):
            found.append(Word(line.removeprefix("#SBATCH").partition(" #")[0], number))
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    return found


def read_allocation(lines: Sequence[Word], file: str) -> Layer:
    """The nodes, the GPUs on each, their kind, and the tasks on all, as far as they are given."""
    asked: Layer = {}
    kind: Layer = {}
    for line in lines:
        for option, value in _OPTION.findall(line.text):
            origin, name = Origin("file", option, file, line.line), _SHORT.get(option, option)
            if name == "--gres":
                value = "".join(re.findall(r"\bgpu:([^,]+)", value)[:1])
            if found := re.fullmatch(r"(?:(.+):|\d+-)?([1-9]\d{0,6})", value):
                asked[name.replace("gres", "gpus-per-node")] = Sourced(int(found[2]), origin)
                kind |= {"slurm_gpu": Sourced(found[1], origin)} if found[1] else {}

    def scaled(name: str, times: int = 1, parts: int = 1) -> Sourced | None:
        entry = asked.get(name)
        return entry and Sourced(max(entry.value * times // parts, 1), entry.origin)

    nodes = asked["--nodes"].value if "--nodes" in asked else 1
    tasks = asked.get("--ntasks") or scaled("--ntasks-per-node", nodes)
    each = scaled("--gpus-per-task", tasks.value if tasks else nodes, nodes)
    gpus = asked.get("--gpus-per-node") or each or scaled("--gpus", parts=nodes)
    counts = {"slurm_nodes": asked.get("--nodes"), "slurm_gpus": gpus, "slurm_tasks": tasks}
    return kind | {name: entry for name, entry in counts.items() if entry}


def variables(allocation: Layer) -> dict[str, Word]:
    """Those that Slurm gives the script."""
    return {
        variable: Word(str(entry.value), entry.origin.line)
        for name, entry in allocation.items()
        for variable in _VARIABLES.get(name, ())
    }

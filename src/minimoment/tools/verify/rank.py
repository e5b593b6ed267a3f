"""One rank's process: `python -m minimoment.tools.verify.rank FOLDER`.

It reads the folder's job.json, and writes its phase and then its report or its error beside it.
"""

import gc
import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from minimoment.core.errors import InputError
from minimoment.tools.verify.job import CouldNotRun, VerifyJob


def end_with_parent() -> None:
    """The parent holds our stdin open. If it is killed outright, so are we and our compilers."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def start(rendezvous: str | None, timeout: float, use_cpu: bool) -> None:
    """Choose the device, which DeepSpeed fixes when it is imported, and join the other ranks."""
    import torch

    # A launcher has already decided how many ranks share this node's GPUs.
    needed = int(os.environ["WORLD_SIZE"]) if rendezvous else 1
    if use_cpu or torch.cuda.device_count() < needed:
        chosen = os.environ.get("DS_ACCELERATOR", "cuda")
        if use_cpu or chosen in ("cuda", "cpu"):
            os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    from minimoment.tools.verify import engine

    engine.connect(rendezvous, timeout)
    gc.freeze()  # DeepSpeed collects garbage a dozen times as it starts an engine.


def main(folder: Path) -> None:
    end_with_parent()
    rank, order = os.environ["RANK"], json.loads((folder / "job.json").read_text())
    job = VerifyJob(**order["job"])

    def write(kind: str, value: Any) -> None:
        draft = folder / f"{rank}.draft"
        draft.write_text(json.dumps(value))
        draft.replace(folder / f"{rank}.{kind}")

    status = 2
    try:
        write("phase", "importing DeepSpeed and connecting")
        start(order["rendezvous"], order["timeout"], job.use_cpu)
        from torch.distributed import barrier

        from minimoment.tools.verify.measure import measure

        write("report", measure(job, lambda phase: write("phase", phase)))
        barrier()
        status = 0
    except Exception as error:
        traceback.print_exc()
        ours = isinstance(error, CouldNotRun | InputError)
        write("error", str(error) if ours else f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Tearing down a process group can hang, or crash after the verdict.


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""One rank's process, which launch.py starts as `python -m minimoment.tools.verify.rank FOLDER`.

It reads FOLDER/job.json. It answers in the same folder, with the JSON files RANK.phase while it
runs, and RANK.report or RANK.error at the end.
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
    """Kill this process and any compiler that it has started, as soon as the parent is gone.

    The parent holds our stdin open and never writes to it, so a read returns only when it dies.
    """

    def wait_and_kill() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait_and_kill, daemon=True).start()


def start(rendezvous: str | None, timeout: float, use_cpu: bool) -> None:
    """Choose the device, which DeepSpeed fixes when it is imported, and join the other ranks."""
    import torch

    # A launcher has already decided how many ranks share this node's GPUs.
    gpus_needed = int(os.environ["WORLD_SIZE"]) if rendezvous else 1
    if use_cpu or torch.cuda.device_count() < gpus_needed:
        accelerator = os.environ.get("DS_ACCELERATOR", "cuda")
        if use_cpu or accelerator in ("cuda", "cpu"):
            os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    from minimoment.tools.verify import engine

    engine.connect(rendezvous, timeout)
    gc.freeze()  # This speeds up the dozen collections with which DeepSpeed starts an engine.


def main(folder: Path) -> None:
    end_with_parent()
    rank = os.environ["RANK"]
    request = json.loads((folder / "job.json").read_text())
    job = VerifyJob(**request["job"])

    def write(kind: str, value: Any) -> None:
        # Write and then rename, so that the parent never reads half a file.
        draft = folder / f"{rank}.draft"
        draft.write_text(json.dumps(value))
        draft.replace(folder / f"{rank}.{kind}")

    status = 2
    try:
        write("phase", "importing DeepSpeed and connecting")
        start(request["rendezvous"], request["timeout"], use_cpu=job.use_cpu)
        from torch.distributed import barrier

        from minimoment.tools.verify.measure import measure

        write("report", measure(job, lambda phase: write("phase", phase)))
        barrier()
        status = 0
    except Exception as error:
        traceback.print_exc()
        has_clear_message = isinstance(error, CouldNotRun | InputError)
        write("error", str(error) if has_clear_message else f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Tearing down a process group can hang, or crash after the report.


if __name__ == "__main__":
    main(Path(sys.argv[1]))

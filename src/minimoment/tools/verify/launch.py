"""Runs the ranks as child processes in a temporary folder, and ends them whatever happens.

cli/verify.py calls `launch`. rank.py is the other side, and describes the files that they share.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from minimoment.tools.verify.job import CouldNotRun, VerifyJob

Child = subprocess.Popen[bytes]

LOCAL_RANKS = 2
#: The variables that say where libraries keep what they compile. All get the temporary folder.
_CACHE_VARIABLES = (
    "TMPDIR",
    "XDG_CACHE_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
    "CUDA_CACHE_PATH",
    "NUMBA_CACHE_DIR",
    "MINIMOMENT_CACHE_DIR",
)
_RANK_COMMAND = (sys.executable, "-m", "minimoment.tools.verify.rank")


def launcher_rank() -> int | None:
    """This process's rank, if a launcher such as torchrun started it."""
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if all(os.environ.get(name) for name in names) and os.environ["RANK"].isdecimal():
        return int(os.environ["RANK"])
    return None


def launch(
    job: VerifyJob,
    timeout: float,
    announce: Callable[[str], None] = lambda phase: None,
    show_log: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Run the job and return its report. Under a launcher, run this process's rank alone."""
    for package in ("torch", "deepspeed"):
        if find_spec(package) is None:
            raise CouldNotRun(
                f"{package} is not installed. Run verify in the environment that you train in."
            )
    if os.name != "posix":
        raise CouldNotRun("verify needs Linux or macOS.")
    own_rank = launcher_rank()
    standalone = own_rank is None
    ranks = range(LOCAL_RANKS) if own_rank is None else [own_rank]
    with _ending_on_signals(), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="minimoment-verify-")))
        rendezvous = f"file://{folder / 'rendezvous'}" if standalone else None
        request = {"job": asdict(job), "rendezvous": rendezvous, "timeout": timeout + 10}
        (folder / "job.json").write_text(json.dumps(request))
        if show_log:
            stack.callback(_show_logs, folder, ranks, show_log)
        children = {
            rank: stack.enter_context(_child(folder, rank, standalone=standalone)) for rank in ranks
        }
        _wait(folder, children, timeout, announce)
        return _read(folder, ranks[0], "report")


def _show_logs(folder: Path, ranks: Iterable[int], show_log: Callable[[str], None]) -> None:
    for rank in ranks:
        show_log(_log(folder, rank))


def _environment(folder: Path, rank: int, *, standalone: bool) -> dict[str, str]:
    environment = {
        **os.environ,
        **dict.fromkeys(_CACHE_VARIABLES, str(folder)),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        # The child runs in the temporary folder, and must still find what this process finds.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "PATH": os.pathsep.join(
            [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
        ),
    }
    if standalone:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(LOCAL_RANKS))
        environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
        # The ranks meet in a file, but DeepSpeed expects these to be set.
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    return environment


@contextmanager
def _child(folder: Path, rank: int, *, standalone: bool) -> Iterator[Child]:
    """Start a rank, and kill its process group on leaving. `standalone` means no launcher."""
    with (
        (folder / f"{rank}.log").open("wb") as log,
        subprocess.Popen(
            [*_RANK_COMMAND, str(folder)],
            env=_environment(folder, rank, standalone=standalone),
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Its own process group, which holds any compiler it starts.
        ) as child,
    ):
        try:
            yield child
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)


def _wait(
    folder: Path, children: dict[int, Child], timeout: float, announce: Callable[[str], None]
) -> None:
    """Announce each new phase, until all ranks have ended or one has failed."""
    first_rank = min(children)
    deadline = time.monotonic() + timeout
    phase = None
    while True:
        codes = {rank: child.poll() for rank, child in children.items()}
        new_phase = _read(folder, first_rank, "phase")
        if new_phase != phase:
            phase = new_phase
            announce(phase)
        if any(codes.values()) or None not in codes.values():
            break
        if time.monotonic() > deadline:
            raise CouldNotRun(
                f"The ranks were ended after {timeout:g} seconds, while {phase or 'starting'}. "
                "If the machine is only slow, raise --timeout."
            )
        time.sleep(0.05)
    if _read(folder, first_rank, "report") is None:
        raise CouldNotRun(_failure_message(folder, codes))


def _failure_message(folder: Path, codes: dict[int, int | None]) -> str:
    """Describe the rank that failed first. The others have only lost their connection to it."""
    hint = "--verbose shows the ranks' output."
    for rank, code in codes.items():
        if code is not None and _read(folder, rank, "error") is None:
            how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
            lines = _log(folder, rank).strip().splitlines()
            last_line = f"Its last line: {lines[-1]}" if lines else ""
            return f"Rank {rank} {how}. {last_line}\n{hint}"
    oldest_error = min(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
    rank = int(oldest_error.stem)
    phase, error = _read(folder, rank, "phase"), _read(folder, rank, "error")
    return f"Rank {rank} failed while {phase}. {error.strip()[:2000]}\n{hint}"


def _read(folder: Path, rank: int, kind: str) -> Any:
    path = folder / f"{rank}.{kind}"
    return json.loads(path.read_text()) if path.exists() else None


def _log(folder: Path, rank: int) -> str:
    path = folder / f"{rank}.log"
    return path.read_text(errors="replace") if path.exists() else ""


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM or SIGHUP, so that clean-up runs as it does on Ctrl-C."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            in_main = threading.current_thread() is threading.main_thread()
            if in_main and signal.getsignal(number) == signal.SIG_DFL:
                previous_handler = signal.signal(number, leave)
                stack.callback(signal.signal, number, previous_handler)
        yield

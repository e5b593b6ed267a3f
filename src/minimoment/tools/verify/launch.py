"""Run the ranks as child processes in a temporary folder, and end them whatever happens."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from minimoment.tools.verify.job import CouldNotRun, VerifyJob

Child = subprocess.Popen[bytes]

LOCAL_RANKS = 2
#: Where the libraries keep what they compile.
_CACHES = (
    *("TMPDIR", "XDG_CACHE_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR"),
    *("TRITON_CACHE_DIR", "TRITON_HOME", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR"),
    "MINIMOMENT_CACHE_DIR",
)
_RANK = (sys.executable, "-m", "minimoment.tools.verify.rank")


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
    own = launcher_rank()
    ranks = range(LOCAL_RANKS) if own is None else [own]
    with _ending_on_signals(), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="minimoment-verify-")))
        rendezvous = f"file://{folder / 'rendezvous'}" if own is None else None
        order = {"job": asdict(job), "rendezvous": rendezvous, "timeout": timeout + 10}
        (folder / "job.json").write_text(json.dumps(order))
        if show_log:
            stack.callback(lambda: [show_log(_log(folder, rank)) for rank in ranks])
        children = {rank: stack.enter_context(_child(folder, rank, own is None)) for rank in ranks}
        _wait(folder, children, timeout, announce)
        return _read(folder, ranks[0], "report")


def _environment(folder: Path, rank: int, local: bool) -> dict[str, str]:
    environment = {
        **os.environ,
        **dict.fromkeys(_CACHES, str(folder)),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        # The child runs in the temporary folder, and must still find what this process finds.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "PATH": os.pathsep.join(
            [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
        ),
    }
    if local:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(LOCAL_RANKS))
        environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
        # The ranks meet in a file, but DeepSpeed expects these to be set.
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    return environment


@contextmanager
def _child(folder: Path, rank: int, local: bool) -> Iterator[Child]:
    with (
        (folder / f"{rank}.log").open("wb") as log,
        subprocess.Popen(
            [*_RANK, str(folder)],
            env=_environment(folder, rank, local),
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
    first, deadline, phase = min(children), time.monotonic() + timeout, None
    while True:
        codes = {rank: child.poll() for rank, child in children.items()}
        if phase != (phase := _read(folder, first, "phase")):
            announce(phase)
        if any(codes.values()) or None not in codes.values():
            break
        if time.monotonic() > deadline:
            raise CouldNotRun(
                f"The ranks were ended after {timeout:g} seconds, while {phase or 'starting'}. "
                "If the machine is only slow, raise --timeout."
            )
        time.sleep(0.05)
    if _read(folder, first, "report") is None:
        raise CouldNotRun(_failure(folder, codes))


def _failure(folder: Path, codes: dict[int, int | None]) -> str:
    """Blame the rank that failed first: the others only lose their connection to it."""
    more = "--verbose shows the ranks' output."
    for rank, code in codes.items():
        if code is not None and _read(folder, rank, "error") is None:
            how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
            last = "".join(_log(folder, rank).strip().splitlines()[-1:])
            return f"Rank {rank} {how}. {f'Its last line: {last}' if last else ''}\n{more}"
    first = min(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
    rank = int(first.stem)
    phase, error = _read(folder, rank, "phase"), _read(folder, rank, "error")
    return f"Rank {rank} failed while {phase}. {error.strip()[:2000]}\n{more}"


def _read(folder: Path, rank: int, kind: str) -> Any:
    path = folder / f"{rank}.{kind}"
    return json.loads(path.read_text()) if path.exists() else None


def _log(folder: Path, rank: int) -> str:
    path = folder / f"{rank}.log"
    return path.read_text(errors="replace") if path.exists() else ""


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """Unwind on a scheduler's SIGTERM or a closed terminal, as Python does on Ctrl-C."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            in_main = threading.current_thread() is threading.main_thread()
            if in_main and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, leave))
        yield

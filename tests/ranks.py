"""Start real gloo ranks on this machine. A launch is slow, so each should run many cases."""

import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]


def free_port():
    """One below those that the system hands out, which a socket may get before the rank does."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def launch(world, *arguments, timeout=900, environment=None, python=sys.executable):
    """Run `python ARGUMENTS` on each rank and return rank 0's output. Any failure ends them all."""
    shared = {
        **os.environ,
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src")]),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(world),
        "LOCAL_WORLD_SIZE": str(world),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
        **(environment or {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        logs, ranks = [Path(folder, str(rank)) for rank in range(world)], []
        try:
            for rank, log in enumerate(logs):
                own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
                with log.open("w") as out:
                    command = [python, ROOT / "tests/rank.py", *map(str, arguments)]
                    ranks.append(subprocess.Popen(command, env=own, stdout=out, stderr=out))
            deadline = time.monotonic() + timeout
            while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        outputs = [log.read_text(errors="replace") for log in logs]
    worst = next((rank for rank, code in enumerate(codes) if code), 0)
    assert codes == [0] * world, f"exit codes {codes}; rank {worst}:\n{outputs[worst][-6000:]}"
    return outputs[0]

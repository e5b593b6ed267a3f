"""Release 0.1.0 from the repository's history, under another name, to be measured beside us."""

import io
import re
import subprocess
import sys
import tarfile
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

COMMIT, PACKAGE = "71e9242", "minimoment_released"
_ROOT = Path(__file__).parents[2]


def module(name: str) -> Any:
    """One of its modules, such as "torch.optimizers"."""
    _unpack()
    return import_module(f"{PACKAGE}.{name}")


@cache
def _unpack() -> None:
    command = ["git", "-C", _ROOT, "archive", f"{COMMIT}:src/minimoment"]
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise SystemExit(f"This benchmark needs commit {COMMIT}. Run `git fetch --unshallow`.")
    folder = _ROOT / "build" / COMMIT
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        for member in archive:
            if member.name.endswith(".py") and (source := archive.extractfile(member)):
                (path := folder / PACKAGE / member.name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(re.sub(rb"\bminimoment\b", PACKAGE.encode(), source.read()))
    sys.path.append(str(folder))

"""One rank: `python -m tests.torch.engines FOLDER [PATTERN]` runs the cases for this many ranks."""

import datetime
import gc
import json
import re
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from minimoment.torch.muon import newton_schulz
from tests.torch.engines import (  # noqa: F401  (all cases)
    harness,
    layerwise_cases,
    muon_cases,
    small_step_cases,
)

# Its bf16 rounding would hide what a sharding changes. One case turns it back on.
newton_schulz.working_dtype = lambda device: torch.float32
harness.folder = Path(sys.argv[1])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
rank, world = harness.place()
failures = {}
for name, (worlds, function) in harness.CASES.items():
    if world in worlds and re.search(sys.argv[2] if len(sys.argv) > 2 else "", name):
        gc.freeze()  # DeepSpeed collects at every start, which is slow over all loaded modules
        began, error = time.process_time(), None
        try:
            function()
        except pytest.skip.Exception as reason:
            error = f"{harness.SKIPPED}{reason}"
        except BaseException:
            error = traceback.format_exc()
            print(error, flush=True)
        errors = [None] * world
        dist.all_gather_object(errors, error)
        failures[name] = next(filter(None, errors), None)
        print(f"case {name}: {time.process_time() - began:.1f} s", flush=True)
        if rank == 0:
            (harness.folder / f"{world}.json").write_text(json.dumps(failures))
dist.destroy_process_group()

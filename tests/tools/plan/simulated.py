"""Train a case on the simulated GPU, and count the bytes on the device and those that left it.

A GPU such as "sm_90" must be installed first: see `tests/simulation/gpu.py`.
"""

import gc
import tempfile
import weakref
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import minimoment as mm
from minimoment.tools.plan.planner import make_plan
from minimoment.tools.plan.timeline import MemoryTimeline
from minimoment.torch.layerwise.pinned import Pool
from tests.simulation.device import DEVICE, counters
from tests.tools.plan.cases import job_for
from tests.tools.plan.measure import STEPS, build_model, build_optimizer, chunks_of, tokens


@contextmanager
def counting_the_host():
    host, lease = MemoryTimeline(), Pool.lease

    def counted(pool, size):
        host.allocate("activations", size)
        weakref.finalize(leased := lease(pool, size), host.free, "activations", size)
        return leased

    with mock.patch.object(Pool, "lease", counted):
        yield host


def train(job, steps=STEPS):
    """Return the bytes that the last step copied to the device and to the host."""
    model = build_model(job) if job.offload else build_model(job).to(DEVICE)
    if job.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = build_optimizer(job, model)
    optimizer.max_grad_norm = job.max_grad_norm or None
    device = DEVICE if job.offload else None
    mm.layerwise(model, optimizer, clip=job.clip, offload=job.offload, device=device)
    batch = tokens(job, job.batch_size).to(DEVICE)
    for _ in range(steps):
        counters.to_device = counters.to_host = 0
        for _ in range(job.gradient_accumulation_steps):
            result = model(input_ids=batch, labels=batch).loss
            result.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"to_gpu": counters.to_device, "to_host": counters.to_host}


def measure_simulated(case):
    """The planned and the counted peak on the device, and on the host or else the bus's bytes."""
    with tempfile.TemporaryDirectory() as folder, chunks_of(case.chunk):
        job = replace(job_for(case, folder, 1)[0], device="gpu", attn_implementation="eager")
        plan = make_plan(job)
        # A process's first step checks the kernels on a few MiB, which is much for a tiny model.
        train(replace(job, seq_len=2, gradient_accumulation_steps=1), steps=1)
        gc.collect()
        counters.reset()
        before = counters.allocated
        with counting_the_host() as host:
            copied = train(job)
    planned, measured = {"peak": plan.peak}, {"peak": counters.peak - before}
    if plan.bus:  # `integration/planning/resident.py` measures an offloaded run's host.
        planned |= {"to_gpu": plan.bus.to_gpu, "to_host": plan.bus.to_host}
        measured |= copied
    else:
        planned["host"], measured["host"] = plan.host_peak, host.peak
    return {"ranks": 1, "phase": plan.peak_phase, "planned": planned, "measured": measured}

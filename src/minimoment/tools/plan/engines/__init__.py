"""Simulates a training step, by replaying a traced pass among an engine's own allocations.

An engine is what holds the weights and reduces the gradients: one process, DDP, ZeRO or FSDP. The
sizes follow each engine's source. `simulate`, below, picks the simulator. Read `base` first, whose
`EngineSimulator.run` is the order of a step. `replicas` (the simplest), `zero`, `zero3` and `fsdp`
fill in its hooks. `layerwise` has that mode's order of a step, and `offload` adds the blocks'
visits to it. `device_map` divides a trace among the GPUs of one process.
"""

from dataclasses import replace

from minimoment.tools.plan.engines.base import EngineSimulator
from minimoment.tools.plan.engines.device_map import auto_device_map, traces_by_gpu
from minimoment.tools.plan.engines.fsdp import FsdpSimulator
from minimoment.tools.plan.engines.layerwise import (
    LayerwiseFsdpSimulator,
    LayerwiseReplicaSimulator,
)
from minimoment.tools.plan.engines.offload import OffloadSimulator
from minimoment.tools.plan.engines.replicas import ReplicaSimulator
from minimoment.tools.plan.engines.zero import ZeroSimulator, ranks_to_simulate
from minimoment.tools.plan.engines.zero3 import Zero3Simulator
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.tracing.trace import Trace


def simulate(job: TrainingJob, trace: Trace) -> EngineSimulator:
    """Simulate each device that could have the highest peak, and return the one that has."""
    if job.tensor_parallel > 1:
        # The trace already has one rank's part of the model. The engine spans only the
        # data-parallel ranks.
        engine = "single" if job.engine == "ddp" else job.engine
        job = replace(job, gpus=job.gpus // job.tensor_parallel, engine=engine)
    simulators = _simulators(job, trace)
    for simulator in simulators:
        simulator.run()
    return max(simulators, key=lambda simulator: simulator.device_timeline.peak)


def _simulators(job: TrainingJob, trace: Trace) -> list[EngineSimulator]:
    replica = LayerwiseReplicaSimulator if job.layerwise else ReplicaSimulator
    if job.device_map and job.gpus > 1:
        gpu_of = auto_device_map(trace, ReplicaSimulator(job, trace).weight_bytes, job.gpus)
        parts = traces_by_gpu(trace, gpu_of, autocast=bool(job.mixed_precision))
        return [replica(job, part) for part in parts]
    if job.engine == "deepspeed" and job.zero_stage == 3:
        return [Zero3Simulator(job, trace)]
    if job.engine == "deepspeed" and job.zero_stage:
        return [ZeroSimulator(job, trace, rank) for rank in ranks_to_simulate(job, trace)]
    if job.engine == "fsdp" or job.zero_stage == 3:
        return [(LayerwiseFsdpSimulator if job.layerwise else FsdpSimulator)(job, trace)]
    return [(OffloadSimulator if job.offload else replica)(job, trace)]

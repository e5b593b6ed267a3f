"""What each engine allocates around a traced pass. The sizes follow the engines' source."""

from dataclasses import replace

from minimoment.tools.plan.engines.base import EngineSimulator
from minimoment.tools.plan.engines.fsdp import FsdpSimulator
from minimoment.tools.plan.engines.replicas import ReplicaSimulator
from minimoment.tools.plan.engines.zero import ZeroSimulator, fullest_ranks
from minimoment.tools.plan.engines.zero3 import Zero3Simulator
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.placement import balance, traces_by_gpu
from minimoment.tools.plan.trace import Trace


def simulate(job: TrainingJob, trace: Trace) -> EngineSimulator:
    """The engine of the fullest device, after it has loaded the model and taken a step."""
    engines: list[EngineSimulator]
    if job.tensor_parallel > 1:  # The trace is of one part, which is all that the engine sees.
        ranks = job.gpus // job.tensor_parallel
        job = replace(job, gpus=ranks, engine="single" if job.engine == "ddp" else job.engine)
    if job.device_map and job.gpus > 1:
        gpu_of = balance(trace, ReplicaSimulator(job, trace).size, job.gpus)
        parts = traces_by_gpu(trace, gpu_of, autocast=bool(job.mixed_precision))
        engines = [ReplicaSimulator(job, part) for part in parts]
    elif job.engine == "deepspeed" and job.zero_stage == 3:
        engines = [Zero3Simulator(job, trace)]
    elif job.engine == "deepspeed" and job.zero_stage:
        engines = [ZeroSimulator(job, trace, rank) for rank in fullest_ranks(job, trace)]
    elif job.engine == "fsdp" or job.zero_stage == 3:
        engines = [FsdpSimulator(job, trace)]
    else:
        engines = [ReplicaSimulator(job, trace)]
    for engine in engines:
        engine.run()
    return max(engines, key=lambda engine: engine.device.peak)

"""What each engine allocates around a traced pass. The sizes follow the engines' source."""

from minimoment.planner.engines.base import Engine
from minimoment.planner.engines.fsdp import Fsdp
from minimoment.planner.engines.replicas import Replicas
from minimoment.planner.engines.zero import Zero, fullest_ranks
from minimoment.planner.engines.zero3 import Zero3
from minimoment.planner.job import Job
from minimoment.planner.trace import Trace


def simulate(job: Job, trace: Trace) -> Engine:
    """The engine of the fullest device, after it has loaded the model and taken a step."""
    engines: list[Engine]
    if job.engine == "deepspeed" and job.zero_stage == 3:
        engines = [Zero3(job, trace)]
    elif job.engine == "deepspeed" and job.zero_stage:
        engines = [Zero(job, trace, rank) for rank in fullest_ranks(job, trace)]
    elif job.engine == "fsdp" or job.zero_stage == 3:
        engines = [Fsdp(job, trace)]
    else:
        engines = [Replicas(job, trace)]
    for engine in engines:
        engine.run()
    return max(engines, key=lambda engine: engine.device.peak)

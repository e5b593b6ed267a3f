"""The memory that a run needs besides its tensors, on the GPU and on the host."""

from typing import NamedTuple

from minimoment.tools.plan.allocator import peak_reserved, requests_of_two_steps
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.timeline import MemoryTimeline

_GIB = 2**30
# torch's out-of-memory message gives a process's memory and its allocator's. They differ by 0.3 to
# 0.7 GiB with no NCCL (qingze-bai/VSmTrans#3, hiyouga/LlamaFactory#3816), and by 2.05 GiB under
# ZeRO-3 on 48 cards (hiyouga/LlamaFactory#7532).
CUDA_CONTEXT_BYTES = 3 * _GIB // 4
_NCCL_BYTES = 5 * _GIB // 4
_FROM_REPORTS = "an allowance, from users' out-of-memory reports"
# A Trainer script with a tiny model has an RSS of 0.6 GiB besides its tensors, with torch's build
# for CPUs. What CUDA's libraries add to that is a guess.
_PROCESS_BYTES = 3 * _GIB // 4
_CUDA_LIBRARIES_BYTES = 5 * _GIB // 4
#: A real run can need this share more than its plan. Plans were up to 8% below all but one of the
#: twenty published GPU figures, and up to 9% below a process's RSS: see docs/testing.md.
PLANNING_ERROR = 0.10


class Overhead(NamedTuple):
    """One item of overhead: its bytes, and a phrase for the user on where the figure comes from."""

    size: int
    source: str


def total_size(overhead: dict[str, Overhead]) -> int:
    return sum(item.size for item in overhead.values())


def is_thin(needed: int, memory: int) -> bool:
    """Whether a run fits in this memory, but with less to spare than a plan can be off."""
    return needed <= memory < (1 + PLANNING_ERROR) * needed


def host_overhead(job: TrainingJob) -> dict[str, Overhead]:
    """What one process takes on the host."""
    overhead = {"process": Overhead(_PROCESS_BYTES, "an allowance for Python and its libraries")}
    if job.device == "gpu":
        overhead["cuda_libraries"] = Overhead(_CUDA_LIBRARIES_BYTES, "an allowance, not measured")
    return overhead


def on_all_hosts(job: TrainingJob, tensors: int) -> int:
    """The host memory of the whole run, if each device keeps these bytes of tensors there."""
    processes = 1 if job.device_map else job.gpus
    return job.gpus * tensors + processes * total_size(host_overhead(job))


def fixed_overhead(job: TrainingJob) -> dict[str, Overhead]:
    """The GPU's items that do not depend on the tensors."""
    if not job.has_cuda_overhead:
        return {}
    overhead = {"cuda_context": Overhead(CUDA_CONTEXT_BYTES, _FROM_REPORTS)}
    if job.gpus > 1 and not job.device_map:
        overhead["nccl"] = Overhead(_NCCL_BYTES, _FROM_REPORTS)
    return overhead


def all_overhead(job: TrainingJob, timeline: MemoryTimeline) -> dict[str, Overhead]:
    """The fixed items, the allocator's fragmentation, and the share of a colocated vLLM."""
    if not job.has_cuda_overhead:
        return {}
    overhead = fixed_overhead(job)
    fixed = total_size(overhead)
    reserved = _least_capacity(timeline, expandable=job.expandable_segments)
    mode = "with" if job.expandable_segments else "without"
    source = f"torch's allocator replayed, {mode} expandable segments"
    overhead["allocator_slack"] = Overhead(reserved - timeline.peak, source)
    if job.vllm_share:
        overhead["vllm"] = _vllm_overhead(
            job, in_training=fixed + reserved, between_steps=fixed + timeline.total
        )
    return overhead


def _least_capacity(timeline: MemoryTimeline, *, expandable: bool) -> int:
    """The memory with which torch's allocator gets through the first two steps."""
    requests = list(requests_of_two_steps(timeline))
    capacity = timeline.peak
    while True:
        reserved = peak_reserved(requests, capacity, expandable=expandable)
        if reserved <= capacity:
            return capacity
        if expandable:
            return reserved
        # With more capacity the allocator releases fewer segments, which can fragment its memory
        # more. So the larger capacity must be tried too. Expandable segments have no such effect.
        capacity = reserved


def _vllm_overhead(job: TrainingJob, *, in_training: int, between_steps: int) -> Overhead:
    """vLLM holds its share of the whole GPU: all the time, or only between steps if it sleeps.

    `in_training` and `between_steps` are the trainer's memory at those times.
    """
    share = job.vllm_share
    beside_vllm = between_steps if job.vllm_sleeps else in_training
    gpu_memory = job.gpu_memory or beside_vllm / (1 - share)
    together = beside_vllm + int(share * gpu_memory)
    source = f"{share:.0%} of the GPU"
    if job.vllm_sleeps:
        source += ", less what it gives back to sleep"
    return Overhead(max(together - in_training, 0), source)

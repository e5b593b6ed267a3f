"""What a GPU holds beside the run's tensors."""

from typing import NamedTuple

from minimoment.tools.plan.allocator import first_steps, most_reserved
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.ledger import Ledger

_GIB = 2**30
# torch's out-of-memory message gives a process's memory and its allocator's. They differ by 0.3 to
# 0.7 GiB with no NCCL (qingze-bai/VSmTrans#3, hiyouga/LlamaFactory#3816), and by 2.05 GiB under
# ZeRO-3 on 48 cards (hiyouga/LlamaFactory#7532).
CONTEXT, _NCCL = 3 * _GIB // 4, 5 * _GIB // 4
_REPORTED = "an allowance, from users' out-of-memory reports"


class Allowance(NamedTuple):
    """Bytes that the verdict leaves free, and where the figure comes from."""

    size: int
    source: str


def fixed_room(job: TrainingJob) -> dict[str, Allowance]:
    """The part that does not depend on the tensors."""
    if job.device == "cpu":
        return {}
    room = {"cuda_context": Allowance(CONTEXT, _REPORTED)}
    if job.gpus > 1 and not job.device_map:
        room["nccl"] = Allowance(_NCCL, _REPORTED)
    return room


def room_for(job: TrainingJob, device: Ledger) -> dict[str, Allowance]:
    """With the peak of the tensors, it adds up to the smallest GPU that the run fits on."""
    if not (room := fixed_room(job)):
        return room
    fixed = sum(each.size for each in room.values())
    reserved = _least_reserved(device, job.expandable_segments)
    options = "with" if job.expandable_segments else "without"
    source = f"torch's allocator replayed, {options} expandable segments"
    room["allocator_slack"] = Allowance(reserved - device.peak, source)
    if job.vllm_share:
        room["vllm"] = _vllm(job, training=fixed + reserved, idle=fixed + device.total)
    return room


def _least_reserved(device: Ledger, expandable: bool) -> int:
    """The room with which torch's allocator gets through the first two steps."""
    requests, reserved = list(first_steps(device)), device.peak
    # With more room it gives back fewer segments, which can leave it worse off. Not so with pages.
    while (wanted := most_reserved(requests, reserved, expandable=expandable)) > reserved:
        if expandable:
            return wanted
        reserved = wanted
    return reserved


def _vllm(job: TrainingJob, training: int, idle: int) -> Allowance:
    """It takes its share of the whole GPU: all the time, or only between steps if it sleeps."""
    beside, share = idle if job.vllm_sleeps else training, job.vllm_share
    size = share * (job.gpu_memory or beside / (1 - share))
    when = ", less what it gives back to sleep" if job.vllm_sleeps else ""
    return Allowance(max(beside + int(size) - training, 0), f"{share:.0%} of the GPU{when}")

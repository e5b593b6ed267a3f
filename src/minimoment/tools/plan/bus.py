"""What our offload copies between the host and a GPU in one step, and when computing hides that.

The bytes are counted from the trace, for a GPU with no memory to spare. The speeds are assumptions.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.integers import ceil_div
from minimoment.tools.cards import find_card
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.tracing.meta_model import Weight
from minimoment.tools.plan.tracing.recorder import Event
from minimoment.tools.plan.tracing.trace import Trace
from minimoment.tools.runconfig.settings import PAIRED_OBJECTIVES

_CARD_IF_NONE_IS_NAMED = "RTX4090"
#: About four fifths of what 16 lanes carry each way, by the generation of PCIe.
_BYTES_PER_SECOND = {3: 12.5e9, 4: 25e9, 5: 50e9}
_SHARE_REACHED = 0.5
_EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


@dataclass(frozen=True)
class AssumedSpeeds:
    """`flops` is the card's nominal rate, of which a forward pass gets `share_reached`."""

    card: str
    bytes_per_second: float
    flops: float
    share_reached: float


@dataclass(frozen=True)
class BusTraffic:
    """One GPU's copies.

    Attributes:
        to_gpu, to_host: The bytes in one step.
        tokens_to_hide: The tokens in a micro-batch from which a block's forward pass takes as long
            as the next block's copy. The backward pass computes more for each copy.
        batch_size_to_hide: The smallest batch size that has those tokens.
    """

    to_gpu: int
    to_host: int
    tokens_to_hide: int
    batch_size_to_hide: int
    assumed: AssumedSpeeds


def bus_traffic(job: TrainingJob, trace: Trace, *, second_pass: bool) -> BusTraffic | None:
    if not job.offload or job.device == "cpu":
        return None
    passes = 2 if second_pass else 1
    weights_up, gradients_down = _weights_and_gradients(job, trace, passes)
    waiting_up, waiting_down = _waiting_tensors(job, trace, passes)
    speeds = _assumed_speeds(job)
    tokens = _tokens_to_hide(job, trace, speeds)
    sequences = 2 if job.objective in PAIRED_OBJECTIVES else 1
    return BusTraffic(
        to_gpu=weights_up + waiting_up,
        to_host=gradients_down + waiting_down,
        tokens_to_hide=tokens,
        batch_size_to_hide=ceil_div(tokens, sequences * (job.seq_len + job.completion_len)),
        assumed=speeds,
    )


def _whole_bytes(weights: Iterable[Weight]) -> int:
    return sum(weight.numel * ITEM_BYTES[weight.dtype] for weight in weights)


def _copied_bytes(job: TrainingJob, weights: Iterable[Weight]) -> int:
    """Under FSDP2 a rank copies only its shard, and gathers the rest from the other GPUs."""
    return ceil_div(_whole_bytes(weights), job.gpus)


def _weights_and_gradients(job: TrainingJob, trace: Trace, passes: int) -> tuple[int, int]:
    """The bytes of weights that go up, and those of gradients that come down."""
    micro_batches = job.gradient_accumulation_steps
    visits = {"pre_forward": micro_batches, "block": passes}
    up = sum(
        visits[event.kind] * _copied_bytes(job, trace.block_weights[event.name])
        for event in trace.events
        if event.kind in visits and event.name in trace.block_weights
    )
    in_blocks = trace.weights_in_blocks
    reference_passes = sum(event.kind == "reference" for event in trace.events)
    up += micro_batches * reference_passes * _whole_bytes(in_blocks)
    if job.pass_spec.generation_batch_size:  # Each new token takes a forward pass.
        up += job.completion_len * _copied_bytes(job, in_blocks)
    down = passes * _copied_bytes(job, (weight for weight in in_blocks if weight.trainable))

    others = [weight for weight in trace.weights if weight not in in_blocks]
    other_gradients = _copied_bytes(job, (weight for weight in others if weight.trainable))
    if job.engine == "fsdp":  # They are on the host too.
        return up + (micro_batches + passes) * _copied_bytes(job, others), down + other_gradients
    if job.waits_for_norm and job.clip == "exact":
        return up + other_gradients, down + other_gradients
    return up, down


def _waiting_tensors(job: TrainingJob, trace: Trace, passes: int) -> tuple[int, int]:
    """The bytes of checkpointed inputs and of gradients between blocks, up and down."""

    def sent(events: Iterable[Event]) -> int:
        sizes = (event.size for event in events if event.kind == "host" and event.size > 0)
        return job.gradient_accumulation_steps * sum(sizes)

    inputs = sent(takewhile(lambda event: event.kind != "block", trace.events))
    gradients = sent(trace.events) - inputs
    # In a short window, a gradient that is copied in the background is used before it has left.
    is_used_first = job.gradient_accumulation_steps <= 2
    return passes * (inputs + (0 if is_used_first else gradients)), inputs + passes * gradients


def _assumed_speeds(job: TrainingJob) -> AssumedSpeeds:
    card = job.card or find_card(_CARD_IF_NONE_IS_NAMED)
    flops = card.teraflops * 1e12
    return AssumedSpeeds(card.name, _BYTES_PER_SECOND[card.pcie], flops, _SHARE_REACHED)


def _tokens_to_hide(job: TrainingJob, trace: Trace, speeds: AssumedSpeeds) -> int:
    """A token takes two operations for each weight that it uses. Attention's own are left out."""
    weights = [weight for weight in trace.weights_in_blocks if weight.layer is not None]
    routed = _share_of_experts_used(job)
    used = sum(weight.numel * (routed if ".experts." in weight.name else 1) for weight in weights)
    seconds_to_copy = _copied_bytes(job, weights) / speeds.bytes_per_second
    seconds_for_a_token = 2 * used / (speeds.flops * speeds.share_reached)
    return math.ceil(seconds_to_copy / seconds_for_a_token) if used else 1


def _share_of_experts_used(job: TrainingJob) -> float:
    config = job.config and job.config.get_text_config()
    experts = next(filter(None, (getattr(config, key, None) for key in _EXPERT_COUNT_KEYS)), None)
    chosen = getattr(config, "num_experts_per_tok", None)
    return chosen / experts if isinstance(chosen, int) and isinstance(experts, int) else 1.0

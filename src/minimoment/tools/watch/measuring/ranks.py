"""All communication of a watch: one agreement at the start, and an exchange at each step's end."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from minimoment.tools.watch.measuring.buffers import Buffers, StepInfo
from minimoment.tools.watch.readings import Array
from minimoment.torch.adapter import accepted_device

#: How long the first step waits for the other ranks to begin watching.
AGREEMENT_TIMEOUT = timedelta(seconds=60)
_agreement_numbers = count()


def rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class RankAgreement:
    """Settles whether all ranks watch the same `subject`, before the watch's first collective.

    A collective would hang the run if one rank did not watch. So the ranks vote in the process
    group's key-value store, where a wait can time out. Creating this object casts the vote.
    """

    def __init__(self, subject: object) -> None:
        self._store: Any = None
        _, ranks = rank_and_world_size()
        if ranks == 1:
            return
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        prefix = f"minimoment/watch/{attempt}/{next(_agreement_numbers)}"
        # This uses torch's private `_get_default_store`:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/distributed_c10d.py#L1433
        store = self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        digest = hashlib.sha256(repr(subject).encode()).hexdigest()
        store.add(digest, 1)
        is_last_vote = store.add("ranks", 1) == ranks
        if is_last_vote:
            unanimous = store.add(digest, 0) == ranks
            store.compare_set("verdict", "", "yes" if unanimous else "no")

    @classmethod
    def vote_no(cls) -> None:
        """Cast a vote that differs from that of every rank which has a subject."""
        cls(subject=None)

    def holds(self) -> bool:
        """Wait for the verdict. A rank that times out sets it to "no" for all, late ones too."""
        if self._store is None:
            return True
        with suppress(RuntimeError):
            self._store.wait(["verdict"], AGREEMENT_TIMEOUT)
        return self._store.compare_set("verdict", "", "no") == b"yes"


class _PendingCopy(NamedTuple):
    """A step's buffers on the host. They are valid once `event` has happened, if there is one."""

    info: StepInfo
    summed: torch.Tensor
    per_rank: torch.Tensor
    event: Any


class Exchange:
    """Combines each step's buffers over the ranks, and copies them to the host without waiting.

    That takes one small all-reduce at each step, and an all-gather as well at a check.
    """

    def __init__(self) -> None:
        self._pending: deque[_PendingCopy] = deque()

    def send(self, info: StepInfo, buffers: Buffers) -> None:
        summed, per_rank = buffers.flat_summed, buffers.flat_per_rank[None]
        if info.ranks > 1:
            device = accepted_device(summed.device, dist.get_backend_config())
            summed, per_rank = summed.to(device), per_rank.to(device)
            dist.all_reduce(summed)
            if info.is_check:
                of_this_rank = per_rank[0]
                per_rank = per_rank.new_empty(info.ranks, len(of_this_rank))
                dist.all_gather(list(per_rank), of_this_rank)
        host_summed = summed.to("cpu", non_blocking=True)
        host_per_rank = per_rank.to("cpu", non_blocking=True)
        event = None
        if not summed.is_cpu:
            device_module = torch.get_device_module(summed.device)
            event = device_module.Event()
            event.record(device_module.current_stream(summed.device))
        self._pending.append(_PendingCopy(info, host_summed, host_per_rank, event))

    def arrived(self, *, wait: bool) -> Iterator[tuple[StepInfo, Array, Array]]:
        """The steps whose copies are complete, oldest first. With `wait`, all that were sent."""
        while self._pending:
            info, summed, per_rank, event = self._pending[0]
            if event is not None and not event.query():
                if not wait:
                    return
                event.synchronize()
            self._pending.popleft()
            yield info, summed.numpy(), per_rank.numpy()

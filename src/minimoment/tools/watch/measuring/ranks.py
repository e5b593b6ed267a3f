"""Bringing a step's buffers together over the ranks, and to the host without waiting for them."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from minimoment.tools.watch.measuring.buffers import Buffers, Facts
from minimoment.tools.watch.readings import Array
from minimoment.torch.adapter import accepted_device

#: How long the first step waits for the other ranks to begin watching.
PATIENCE = timedelta(seconds=60)
_agreements = count()


def place() -> tuple[int, int]:
    """This rank, and how many there are."""
    joined = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)


class Agreement:
    """Whether all ranks watch the same. A collective that one of them left out would hang the run,
    so this is settled through the store at which they met.
    """

    def __init__(self, subject: object) -> None:
        self._store: Any = None
        if (ranks := place()[1]) == 1:
            return
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        prefix = f"minimoment/watch/{attempt}/{next(_agreements)}"
        store = self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        digest = hashlib.sha256(repr(subject).encode()).hexdigest()
        store.add(digest, 1)
        if store.add("ranks", 1) == ranks:
            store.compare_set("verdict", "", "yes" if store.add(digest, 0) == ranks else "no")

    def holds(self) -> bool:
        """The same answer on every rank that asks, however late."""
        if self._store is None:
            return True
        with suppress(RuntimeError):
            self._store.wait(["verdict"], PATIENCE)
        return self._store.compare_set("verdict", "", "no") == b"yes"


class Exchange:
    """One small all-reduce at each step, and one all-gather more at a check."""

    def __init__(self) -> None:
        self._travelling: deque[tuple[Facts, list[torch.Tensor], Any]] = deque()

    def send(self, facts: Facts, buffers: Buffers) -> None:
        sums, own = buffers.flat_sums, buffers.flat_own[None]
        if facts.ranks > 1:
            device = accepted_device(sums.device, dist.get_backend_config())
            sums, own = sums.to(device), own.to(device)
            dist.all_reduce(sums)
            if facts.checking:
                mine, own = own[0], own.new_empty(facts.ranks, own.shape[1])
                dist.all_gather(list(own), mine)
        copies, event = [each.to("cpu", non_blocking=True) for each in (sums, own)], None
        if not sums.is_cpu:
            devices = torch.get_device_module(sums.device)
            event = devices.Event()
            event.record(devices.current_stream(sums.device))
        self._travelling.append((facts, copies, event))

    def arrived(self, *, wait: bool) -> Iterator[tuple[Facts, Array, Array]]:
        while self._travelling:
            facts, (sums, own), event = self._travelling[0]
            if event is not None and not event.query():
                if not wait:
                    return
                event.synchronize()
            self._travelling.popleft()
            yield facts, sums.numpy(), own.numpy()

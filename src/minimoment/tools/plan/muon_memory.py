"""The memory of minimoment's Muon besides its state, for the engine simulators.

Muon orthogonalises matrices of one shape in batches. It keeps a scratch buffer for the batches
between steps, and the Newton-Schulz iteration allocates temporaries.
"""

import weakref
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from minimoment.core.hidden_matrices import is_hidden
from minimoment.core.integers import ceil_div
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.tracing.meta_model import Weight, unsplit_weights
from minimoment.torch.muon.newton_schulz import orthogonalise, working_dtype
from minimoment.torch.muon.schedule import HELD_BATCHES, Shape, batch_limit


class MuonMemory:
    """Muon's memory on the rank with the largest batch.

    Args:
        job: The job as the engine sees it, whose `gpus` counts only the data-parallel ranks.
    """

    def __init__(self, job: TrainingJob) -> None:
        self._on_cpu = job.device == "cpu"
        if self._on_cpu:
            self._dtype = working_dtype(torch.device("cpu"))
        else:
            self._dtype = torch.float32 if job.card and not job.card.bf16 else torch.bfloat16
        self._shards = job.tensor_parallel * (job.gpus if job.zero_stage else 1)
        replicas_share_work = job.engine in ("ddp", "fsdp") and not job.zero_stage
        self._replicas = job.gpus if replicas_share_work else 1
        #: Whether a rank holds a slice of a flat buffer, and not an equal part of every matrix.
        self._flat = job.fsdp_version == 1 or (job.engine == "deepspeed" and job.zero_stage < 3)
        #: Muon orthogonalises whole matrices, also those that tensor parallelism has split.
        self._unsplit_roles = {}
        if job.tensor_parallel > 1:
            self._unsplit_roles = {w.name: w.role for w in unsplit_weights(job.pass_spec)}

    def _batch_bytes(self, weights: Iterable[Weight]) -> dict[Shape, int]:
        """The bytes in one batch, for each shape of matrix."""
        counts: Counter[Shape] = Counter()
        for weight in weights:
            role = self._unsplit_roles.get(weight.name, weight.role)
            if is_hidden(weight.name, role):
                counts[Shape.of(role)] += role.view.stacks
        workers = self._shards * self._replicas
        sizes = {}
        for shape, count in counts.items():
            per_worker = ceil_div(count, workers)
            matrices = min(batch_limit(counts, self._on_cpu) // shape.numel, per_worker)
            sizes[shape] = matrices * shape.numel * self._dtype.itemsize
        return sizes

    def scratch(self, weights: Iterable[Weight]) -> int:
        """The buffer for a rank's shards of the batches that all ranks work on at once."""
        batches = min(HELD_BATCHES, self._shards) if self._flat else 1
        return batches * max(self._batch_bytes(weights).values(), default=0)

    def temporaries(self, weights: Iterable[Weight]) -> list[int]:
        """The temporaries that are alive at the peak of these weights' step."""
        candidates = []
        for shape, batch_bytes in self._batch_bytes(weights).items():
            matrices = batch_bytes // self._dtype.itemsize // shape.numel
            # Shards arrive in one buffer, and are joined in another.
            gathering = [batch_bytes, batch_bytes] if self._shards > 1 else []
            iteration = [matrices * size for size in _newton_schulz_sizes(shape, self._dtype)]
            candidates.append(gathering + iteration)
        return max(candidates, key=sum, default=[])


class _PeakStorages(TorchDispatchMode):
    """Finds the sizes of the storages that live when their sum is largest."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self._live: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func._schema.returns[0].alias_info:
            storage = result.untyped_storage()
            self._live[storage] = storage.nbytes()
            self.sizes = max(self.sizes, list(self._live.values()), key=sum)
        return result


@lru_cache(maxsize=64)
def _newton_schulz_sizes(shape: Shape, dtype: torch.dtype) -> tuple[int, ...]:
    """The temporaries for one matrix, from running the optimizer's own code on a fake tensor."""
    with FakeTensorMode():
        matrix = torch.empty(1, shape.rows, shape.columns, dtype=dtype)
        with _PeakStorages() as peak:
            orthogonalise(matrix, shape.axis, shape.parts)
    return tuple(peak.sizes)

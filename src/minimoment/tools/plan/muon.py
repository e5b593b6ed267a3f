"""What our Muon takes beside its state: a scratch buffer that stays, and Newton-Schulz's work."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from minimoment.core.hidden_matrices import is_hidden
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.skeleton import Weight, build_skeleton
from minimoment.torch.muon.newton_schulz import orthogonalise, working_dtype
from minimoment.torch.muon.schedule import HELD_BATCHES, Shape, batch_limit


class MuonWork:
    """On the rank with the largest batch. The job's `gpus` leave out its tensor parallelism."""

    def __init__(self, job: TrainingJob) -> None:
        self._on_cpu = job.device == "cpu"
        self._dtype = torch.float32 if job.card and not job.card.bf16 else torch.bfloat16
        if self._on_cpu:
            self._dtype = working_dtype(torch.device("cpu"))
        self._shards = job.tensor_parallel * (job.gpus if job.zero_stage else 1)
        shares_work = job.engine in ("ddp", "fsdp") and not job.zero_stage
        self._replicas = job.gpus if shares_work else 1
        #: Whether ranks hold runs of whole matrices, and not an equal part of each.
        self._uneven = job.fsdp_version == 1 or (job.engine == "deepspeed" and job.zero_stage < 3)
        self._whole = {}
        if job.tensor_parallel > 1:
            whole = build_skeleton(replace(job.one_pass, tensor_parallel=1)).weights()
            self._whole = {weight.name: weight.role for weight in whole}

    def _batches(self, weights: Iterable[Weight]) -> dict[Shape, int]:
        """The bytes in one batch of each shape of matrix."""
        counts: Counter[Shape] = Counter()
        for weight in weights:
            if is_hidden(weight.name, role := self._whole.get(weight.name, weight.role)):
                counts[Shape.of(role)] += role.view.stacks
        workers, batches = self._shards * self._replicas, {}
        for shape, count in counts.items():
            together = min(batch_limit(counts, self._on_cpu) // shape.numel, -(-count // workers))
            batches[shape] = together * shape.numel * self._dtype.itemsize
        return batches

    def scratch(self, weights: Iterable[Weight]) -> int:
        """A rank's shards of the batches that all ranks work on at once."""
        held = min(HELD_BATCHES, self._shards) if self._uneven else 1
        return held * max(self._batches(weights).values(), default=0)

    def temporaries(self, weights: Iterable[Weight]) -> list[int]:
        """The most that exists at once while these weights step."""
        rounds = []
        for shape, size in self._batches(weights).items():
            count = size // self._dtype.itemsize // shape.numel
            # Shards arrive in one buffer, and are joined in another.
            joined = [size, size] if self._shards > 1 else []
            rounds.append(joined + [count * each for each in _iteration(shape, self._dtype)])
        return max(rounds, key=sum, default=[])


class _Fullest(TorchDispatchMode):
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
def _iteration(shape: Shape, dtype: torch.dtype) -> tuple[int, ...]:
    """The optimizer's own code, on one fake matrix."""
    with FakeTensorMode():
        matrix = torch.empty(1, shape.rows, shape.columns, dtype=dtype)
        with _Fullest() as fullest:
            orthogonalise(matrix, shape.axis, shape.parts)
    return tuple(fullest.sizes)

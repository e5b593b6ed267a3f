"""The gradient norm that a trainer asks for before `optimizer.step()`, and logs after it.

Hugging Face's Trainer logs any tensor's `item()`:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L2305
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minimoment.torch import dispatch


class LateNorm(Tensor):
    """Stands for the tensor that `read()` returns, and calls that only when it is used."""

    read: Callable[[], Tensor]

    def __new__(cls, read: Callable[[], Tensor]) -> "LateNorm":
        self = torch.zeros((), device="cpu").as_subclass(cls)
        self.read = read
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = dispatch.map_tensors(cls, lambda each: each.read(), (args, kwargs or {}))
        return func(*args, **kwargs)

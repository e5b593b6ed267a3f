"""The gradient norm that a Trainer asks for before `optimizer.step()`, and logs after it.

Under `layerwise` it is known only once the step has run. The Trainer logs any tensor's `item()`:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L2305
"""

from typing import Any

import torch
from torch import Tensor

from minimoment.torch.layerwise import dispatch
from minimoment.trainers.layerwise import unsupported_error


class LateNorm(Tensor):
    """Stands for `optimizer.grad_norm` after the coming step, and refuses to be read before it."""

    optimizer: Any

    def __new__(cls, optimizer: Any) -> "LateNorm":
        self = torch.zeros((), device="cpu").as_subclass(cls)
        self.optimizer, optimizer.grad_norm = optimizer, None
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        late = [each for each in dispatch.leaves_of(arguments) if isinstance(each, cls)]
        if any(each.optimizer.grad_norm is None for each in late):
            raise unsupported_error(
                "code that reads the gradient norm before optimizer.step(), which computes it",
                "Read optimizer.grad_norm after the step",
            )
        args, kwargs = dispatch.map_tensors(cls, lambda each: each.optimizer.grad_norm, arguments)
        return func(*args, **kwargs)

"""Two modes, under which a script's code runs on the CPU with a real batch and fake weights.

Code that reads its batch, such as a count of labels or of image tokens, gets the true values.
Whatever depends on a weight has a shape and no values.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from minimoment.tools.plan.from_trainer.marks import SENT_TO_DEVICE
from minimoment.torch.dispatch import is_fake, leaves_of, map_tensors, writes

aten = torch.ops.aten

#: A larger result, such as the mask of a long sequence, is fake even if its inputs are real.
_MOST_REAL_BYTES = 2**25
_NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


class OnCpu(TorchFunctionMode):
    """Gives the CPU to each call that names a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.pin_memory:
            return args[0]
        if func is torch.device and args and isinstance(args[0], int):
            args = ("cuda", args[0])
        if func is Tensor.cuda:
            func, args, kwargs = Tensor.to, (args[0], "cuda"), {}
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            if isinstance(args[0], torch.nn.Parameter):
                vars(args[0])[SENT_TO_DEVICE] = True
            args = (args[0], _on_cpu(args[1]), *args[2:])
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and is_fake(args[0]):
            with torch._C._DisableTorchDispatch():
                return func(_ones_like(args[0]), *args[1:], **kwargs)
        return func(*args, **kwargs)


def run_backward(loss: Tensor, gradient: Any = None, retain_graph: Any = None, **_: Any) -> None:
    """`loss.backward()` would turn the function modes off, which a recomputation needs too.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/autograd/graph.py#L869
    """
    gradients = (torch.ones_like(loss) if gradient is None else gradient,)
    torch.autograd.graph._engine_run_backward(
        (loss,), gradients, bool(retain_graph), False, (), True, accumulate_grad=True
    )


def _on_cpu(device: Any) -> Any:
    return device if str(device) == "meta" else "cpu"


def _ones_like(fake: Tensor) -> Tensor:
    return torch.ones((), dtype=fake.dtype).expand(fake.shape)


class RealWherePossible(TorchDispatchMode):
    """Runs an operator for real if all its tensors are real and its result is small.

    It writes only to tensors that it has made, so that a script's counter stays as it is.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._own = weakref.WeakSet[Any]()

    def fake_like(self, tensor: Tensor) -> Tensor:
        with self.fake_mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "c10d":
            raise RuntimeError(f"{func} would wait for the other ranks")
        args, kwargs = map_tensors(Tensor, self._off_gpu, (args, kwargs))
        tensors = [each for each in leaves_of((args, kwargs)) if isinstance(each, Tensor)]
        if any(map(is_fake, tensors)):
            result = self._without_values(func, args, kwargs)
        elif writes(func):
            target = kwargs.get("out", args[0])
            is_own = all(each.untyped_storage() in self._own for each in leaves_of(target))
            return func(*args, **kwargs) if is_own else target
        else:
            result = self._with_values(func, args, kwargs)
        # `torch.tensor` hands over its new tensor as if it were a view.
        if func is aten.lift_fresh.default or not (func.is_view or writes(func)):
            self._own.update(
                x.untyped_storage() for x in leaves_of(result) if isinstance(x, Tensor)
            )
        return result

    def _off_gpu(self, tensor: Tensor) -> Tensor:
        """A script may keep a tensor on the GPU, such as the weights of its classes."""
        if tensor.is_cpu or tensor.is_meta:
            return tensor
        return self.fake_like(tensor) if tensor.nbytes > _MOST_REAL_BYTES else tensor.cpu()

    def _with_values(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.is_view or func.namespace != "aten":
            return func(*args, **kwargs)
        try:
            with self.fake_mode:
                result = func(*args, **kwargs)
        except _NEEDS_VALUES:
            return func(*args, **kwargs)
        # A random draw is fake, so that no layer is dropped by chance.
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        size = sum(each.nbytes for each in leaves_of(result) if isinstance(each, Tensor))
        return result if is_random or size > _MOST_REAL_BYTES else func(*args, **kwargs)

    def _without_values(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.index.Tensor:
            args = (args[0], [each for index in args[1] for each in self._as_positions(index)])
        try:
            with self.fake_mode:
                result = func(*args, **kwargs)
        except _NEEDS_VALUES:
            # A mask of ones selects everything, which is the most that it can.
            args, kwargs = map_tensors(
                Tensor, lambda x: _ones_like(x) if is_fake(x) else x, (args, kwargs)
            )
            return func(*args, **kwargs)
        if writes(func):  # A real tensor that was written to keeps its old values.
            target = kwargs.get("out", args[0])
            return target if isinstance(result, Tensor) and isinstance(target, Tensor) else result
        if func is aten.topk.default:  # A router spreads its tokens evenly over the experts.
            choices = args[0].shape[args[2] if len(args) > 2 else -1]
            return result[0], (torch.arange(result[1].numel()) % choices).view(result[1].shape)
        if func is aten.all.default:  # A check such as `assert x.isfinite().all()` passes.
            return torch.ones_like(_ones_like(result))
        return result

    def _as_positions(self, index: Tensor | None) -> list[Tensor | None]:
        """A boolean mask as fake indices, since the shape of the result depends on its values."""
        if index is None or index.dtype != torch.bool:
            return [index]
        count = index.numel() if is_fake(index) else int(index.count_nonzero())
        with self.fake_mode:
            return [torch.empty(count, dtype=torch.int64)] * index.dim()

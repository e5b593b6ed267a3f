"""Stand-ins for what a traced step cannot do: launch a GPU kernel, or talk to other ranks.

The code around a kernel allocates its results, so leaving the kernel out changes no size.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from itertools import product
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from minimoment.tools.plan.job import PassSpec
from minimoment.tools.plan.tracing import losses
from minimoment.tools.plan.tracing.gpu_ops import flash_attn_func
from minimoment.tools.plan.tracing.meta_model import pretrained_parts
from minimoment.torch import dispatch


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _gather(outputs: list[Tensor], tensor: Tensor, *_: Any, **__: Any) -> None:
    for output in outputs:
        output.copy_(tensor)


def _gather_into(output: Tensor, tensor: Tensor, *_: Any, **__: Any) -> None:
    output.view(-1, tensor.numel()).copy_(tensor.reshape(1, -1))


def _gather_objects(outputs: list[Any], value: Any, *_: Any, **__: Any) -> None:
    outputs[:] = [value] * len(outputs)


#: Every rank is taken to have what this one has.
COLLECTIVES = {
    **dict.fromkeys(("all_reduce", "reduce", "barrier", "monitored_barrier"), _nothing),
    **dict.fromkeys(("broadcast", "broadcast_object_list"), _nothing),
    **dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), _gather_into),
    "all_gather": _gather,
    "all_gather_object": _gather_objects,
}
#: On a CPU, TRL replaces its Triton kernels by operators with large temporaries:
#: https://github.com/huggingface/trl/blob/v1.20.0/trl/kernels/chunked_logprob.py#L565
_TRL_KERNELS = ("trl.kernels.chunked_logprob", "trl.kernels.chunked_divergence")


@contextmanager
def stand_ins(spec: PassSpec, model: nn.Module) -> Iterator[None]:
    with ExitStack() as patches:

        def patch(owner: Any, name: str, value: Any) -> None:
            patches.enter_context(mock.patch.object(owner, name, value, create=True))

        for name, function in COLLECTIVES.items():
            patch(torch.distributed, name, function)
        # A reentrant checkpoint keeps the same tensors, but hides its layer from the recorder.
        patch(checkpoint.CheckpointFunction, "apply", _checkpoint)
        patch(torch.autocast, "__init__", partialmethod(_autocast_on_cpu, torch.autocast.__init__))
        if triton := sys.modules.get("triton.runtime.jit"):
            patch(triton.KernelInterface, "__getitem__", lambda *_: _nothing)
        for module in filter(None, map(sys.modules.get, _TRL_KERNELS)):
            for name in vars(module) if spec.device == "gpu" else ():
                if name.endswith("_tile") or name == "_addmm_fp32":
                    patch(module, name, _nothing)
        # Before transformers 4.53, and in remote code, an attention class calls these itself.
        flash = {type(x).__module__ for x in model.modules() if "Flash" in type(x).__name__}
        for source, name in product(flash, ("_flash_attention_forward", "flash_attn_varlen_func")):
            patch(sys.modules[source], name, flash_attn_func)
        yield


def _autocast_on_cpu(
    self: Any, init: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    init(self, "cpu", dtype or (None if device_type == "cpu" else torch.float16), *args, **kwargs)


def _checkpoint(function: Any, _preserve_rng_state: bool, *args: Any) -> Any:
    return dispatch.checkpoint(function, *args, use_reentrant=False)


def autocast_forward(model: nn.Module, dtype: str) -> None:
    """Do what Accelerate does to a model under mixed precision."""
    from accelerate.utils import convert_outputs_to_fp32

    forward = torch.autocast("cpu", getattr(torch, dtype))(model.forward)
    vars(model)["forward"] = convert_outputs_to_fp32(forward)


def liger_loss(model: nn.Module, spec: PassSpec) -> None:
    """Liger takes the loss in chunks where the model gets labels, and then returns no logits."""
    part = pretrained_parts(model)[0]
    head, forward = part.get_output_embeddings(), part.forward

    def chunked(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is None:
            return forward(*args, **kwargs)
        with mock.patch.dict(vars(head)), mock.patch.dict(vars(part)):
            losses.install_loss(part, spec)
            output = forward(*args, **kwargs)
        return type(output)(**{**output, "logits": None})

    vars(part)["forward"] = chunked

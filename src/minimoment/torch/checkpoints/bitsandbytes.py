"""Read the state of bitsandbytes' 8-bit, 32-bit and paged Adam, without importing that package.

An 8-bit moment has three parts: a one-byte code for each element, a table that maps the codes to
values between -1 and 1, and a scale for each block of consecutive elements. `loading.py` calls
`as_adamw` for a state that neither minimoment nor torch has saved.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.step.state import State
from minimoment.torch.checkpoints.sources import SplitTensor

#: Newer releases nest the tensors under this key, so that FSDP does not try to gather them. See
#: `Optimizer8bit.state_dict`:
#: https://github.com/bitsandbytes-foundation/bitsandbytes/blob/0.50.2/bitsandbytes/optim/optimizer.py#L161
_NESTED_KEY = "__bnb_optimizer_quant_state__"
#: The number of elements that share a scale: 256 in current releases, and 2048 in old ones.
_BLOCK_SIZES = (256, 2048)


@dataclass(frozen=True)
class _QuantizedTensor(SplitTensor):
    """An 8-bit moment that is decoded on demand, so a load holds one decoded tensor at a time."""

    code_map: Tensor
    scales: Tensor
    block_size: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def read(self, start: int, stop: int) -> Tensor:
        values = self.code_map[super().read(start, stop).int()]
        first_block, skipped = divmod(start, self.block_size)
        end_block = math.ceil(stop / self.block_size)
        scales = self.scales[first_block:end_block].repeat_interleave(self.block_size)
        return values.mul_(scales[skipped : skipped + stop - start])


def as_adamw(name: str, saved: State) -> State:
    """Give a parameter's bitsandbytes state torch's keys. Any other state is returned unchanged."""
    values = {**saved, **saved.get(_NESTED_KEY, {})}
    if not {"step", "state1", "state2"} <= values.keys():
        return saved
    return {
        "step": values["step"],
        "exp_avg": _read_moment(name, values, number=1),
        "exp_avg_sq": _read_moment(name, values, number=2),
    }


def _read_moment(name: str, values: State, number: int) -> Tensor | SplitTensor:
    codes = values[f"state{number}"]
    code_map, scales = values.get(f"qmap{number}"), values.get(f"absmax{number}")
    if not isinstance(codes, Tensor):
        return codes  # `SavedFragment.check` refuses it.
    if code_map is None and codes.is_floating_point():
        return codes  # A 32-bit moment is not quantized.
    if codes.dtype == torch.uint8 and isinstance(code_map, Tensor) and isinstance(scales, Tensor):
        for block_size in _BLOCK_SIZES:
            block_count = math.ceil(codes.numel() / block_size)
            if code_map.shape == (256,) and scales.shape == (block_count,):
                return _QuantizedTensor(
                    shape=tuple(codes.shape),
                    parts=[(0, codes.reshape(-1))],
                    code_map=code_map.to(codes.device, torch.float32),
                    scales=scales.to(codes.device, torch.float32),
                    block_size=block_size,
                )
    raise InputError(
        f"The saved state{number} of {name} is not in the block-wise 8-bit form of bitsandbytes. "
        "It has been cast or cut, or was saved with block_wise=False."
    )

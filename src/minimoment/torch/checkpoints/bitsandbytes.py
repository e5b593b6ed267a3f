"""The state of bitsandbytes' 8-bit, 32-bit and paged Adam. It is read without the package.

An 8-bit moment is a code for each element, a saved map from the codes to values between -1 and 1,
and a scale for each block of consecutive elements.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.step.state import State
from minimoment.torch.checkpoints.sources import Scattered

#: Newer releases keep the tensors below this key, out of FSDP's sight.
_NESTED = "__bnb_optimizer_quant_state__"
#: The elements in a block: in today's releases, and in old ones.
_BLOCK_SIZES = (256, 2048)


@dataclass(frozen=True)
class _Quantized(Scattered):
    """Codes that are decoded only when they are read, so that a load holds one tensor's values."""

    code_map: Tensor
    scales: Tensor
    block_size: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def between(self, start: int, stop: int) -> Tensor:
        values = self.code_map[super().between(start, stop).int()]
        first, skip = divmod(start, self.block_size)
        scales = self.scales[first : -(-stop // self.block_size)]
        return values.mul_(scales.repeat_interleave(self.block_size)[skip : skip + stop - start])


def as_adamw(name: str, saved: State) -> State:
    """A parameter's state under torch's keys. One that is not that package's is left as it is."""
    values = {**saved, **saved.get(_NESTED, {})}
    if not {"step", "state1", "state2"} <= values.keys():
        return saved
    momentum, variance = (_moment(name, values, number) for number in (1, 2))
    return {"step": values["step"], "exp_avg": momentum, "exp_avg_sq": variance}


def _moment(name: str, values: State, number: int) -> Tensor | Scattered:
    codes = values[f"state{number}"]
    code_map, scales = values.get(f"qmap{number}"), values.get(f"absmax{number}")
    if not isinstance(codes, Tensor) or (code_map is None and codes.is_floating_point()):
        return codes
    if codes.dtype == torch.uint8 and isinstance(code_map, Tensor) and isinstance(scales, Tensor):
        for size in _BLOCK_SIZES:
            if (code_map.shape, scales.shape) == ((256,), (-(-codes.numel() // size),)):
                tables = (table.to(codes.device, torch.float32) for table in (code_map, scales))
                parts = [(0, codes.reshape(-1))]
                return _Quantized(tuple(codes.shape), parts, next(tables), next(tables), size)
    raise InputError(
        f"The saved state{number} of {name} is not in the block-wise 8-bit form of bitsandbytes. "
        "It has been cast or cut, or was saved with block_wise=False."
    )

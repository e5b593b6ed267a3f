"""Dtypes as strings such as "bfloat16", which are the same in torch, Paddle and NumPy."""

from typing import Any

from minimoment.core.errors import InputError

WEIGHT_DTYPES = ("float32", "bfloat16", "float16")
#: The dtype that each value of a `--dtype` option stands for.
DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
DTYPE_ALIASES |= {name: name for name in WEIGHT_DTYPES}
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int16": 2, "int8": 1, "uint8": 1}


def dtype_name(dtype: Any) -> str:
    """The name of any framework's dtype: `torch.float32` gives "float32"."""
    return str(dtype).rpartition(".")[2]


def check_dtype(name: str, tensor: Any) -> None:
    """Refuse a parameter whose dtype the kernels cannot update."""
    if dtype_name(tensor.dtype) not in WEIGHT_DTYPES:
        raise InputError(
            f"{name} is {dtype_name(tensor.dtype)}, and minimoment steps only float32, bfloat16 "
            "and float16. Cast it to float32, or leave it to the framework's own AdamW."
        )

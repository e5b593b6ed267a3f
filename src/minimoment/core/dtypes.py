"""Dtypes, spelt as torch, Paddle and NumPy spell them."""

from typing import Any

from minimoment.core.errors import InputError

WEIGHT_DTYPES = ("float32", "bfloat16", "float16")
SPELLINGS = dict(zip(("fp32", "bf16", "fp16", *WEIGHT_DTYPES), WEIGHT_DTYPES * 2, strict=True))
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int16": 2, "int8": 1, "uint8": 1}


def dtype_name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def check_dtype(name: str, tensor: Any) -> None:
    if dtype_name(tensor.dtype) not in WEIGHT_DTYPES:
        raise InputError(
            f"{name} is {dtype_name(tensor.dtype)}, and minimoment steps only float32, bfloat16 "
            "and float16. Cast it to float32, or leave it to the framework's own AdamW."
        )

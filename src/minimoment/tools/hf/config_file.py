"""Reads a model's config.json and checks its sizes, without importing transformers."""

import json
import re
from math import inf
from pathlib import Path
from typing import Any

from minimoment.core.errors import InputError
from minimoment.tools.nesting import TOO_DEEP, check_nesting

_MAX_BYTES = 64 << 20
#: Patterns of keys, each with its minimum and maximum. A key has a maximum if transformers loops
#: over it, because a huge value would then hang the process.
_RANGES = (
    (re.compile(r"(num|n)_(hidden_)?layers?|(en|de)coder_layers"), 1, 1000),
    (re.compile(r".*(layers|blocks|depth)"), -inf, 1000),
    (re.compile(r".*experts|num_labels"), -inf, 100_000),
    (re.compile(r"hidden_size|n_embd|d_model|vocab_size"), 1, inf),
)
_DTYPE = re.compile(r"(torch\.)?(b?float\w*|half|double)")


def read_config(file: Path) -> dict[str, Any]:
    """The values in a config file. Raises InputError if no model could be trained with them."""
    try:
        with file.open("rb") as stream:
            raw = stream.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise InputError("is too large to be a config. Pass the model's config.json")
        values = json.loads(raw, object_hook=_decode_special_float)
        check_nesting(values)
        if not isinstance(values, dict):
            raise InputError("does not hold a JSON object, so it is not a model's config.json")
        return _checked(values)
    except InputError as error:
        cause = str(error)
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        cause = "is not Unicode text. Save the file as UTF-8"
    except ValueError as error:
        cause = f"is not valid JSON: {error}"
    except RecursionError:
        cause = f"{TOO_DEEP}. Pass the model's config.json"
    raise InputError(f"{file} {cause}.")


def _decode_special_float(values: dict[str, Any]) -> Any:
    """Decode {"__float__": "Infinity"}, which transformers writes because JSON has no infinity.

    See `PreTrainedConfig._decode_special_floats`:
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/configuration_utils.py#L1173
    """
    special = len(values) == 1 and values.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(values["__float__"]) if special else values


def _checked(values: dict[str, Any]) -> dict[str, Any]:
    """Check a config and its nested configs, and return it without the keys that name kernels."""
    for key, value in values.items():
        if isinstance(value, int | float):
            _check_range(key, value)
        # A quantiser's section has a "dtype" too, for the values that it stores.
        is_weight_dtype = key == "torch_dtype" or (key == "dtype" and "model_type" in values)
        if is_weight_dtype and value and not _DTYPE.fullmatch(str(value)):
            raise InputError(
                f"has {key} = {value!r:.40}, and only floating-point weights can be trained. "
                "Set it to float32, bfloat16 or float16"
            )
    # A config can name a kernel that transformers would fetch from the Hub, and no shape depends
    # on it. See `PreTrainedModel._check_and_adjust_attn_implementation`:
    # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/modeling_utils.py#L1710
    kernel_keys = ("attn_implementation", "experts_implementation")
    return {
        key: _checked(value) if isinstance(value, dict) and key != "label2id" else value
        for key, value in values.items()
        if not key.endswith(kernel_keys) and "_implementation_internal" not in key
    }


def _check_range(key: str, value: float) -> None:
    for pattern, minimum, maximum in _RANGES:
        if not minimum <= value <= maximum and pattern.fullmatch(key):
            bound = f"the limit is {maximum:,}" if value > maximum else "a model needs at least 1"
            raise InputError(f"has {key} = {value}, and {bound}. Correct it")

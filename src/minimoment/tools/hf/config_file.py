"""Reading a model's config.json, with no framework."""

import json
import re
from math import inf
from pathlib import Path
from typing import Any

from minimoment.core.errors import InputError
from minimoment.tools.nesting import TOO_DEEP, check_nesting

_LARGEST = 64 << 20
#: Keys, and their least and largest values. transformers loops over those that have a largest.
_RANGES = (
    (re.compile(r"(num|n)_(hidden_)?layers?|(en|de)coder_layers"), 1, 1000),
    (re.compile(r".*(layers|blocks|depth)"), -inf, 1000),
    (re.compile(r".*experts|num_labels"), -inf, 100_000),
    (re.compile(r"hidden_size|n_embd|d_model|vocab_size"), 1, inf),
)
_DTYPE = re.compile(r"(torch\.)?(b?float\w*|half|double)")


def read_config(file: Path) -> dict[str, Any]:
    """The values in a config file, if a model could be trained with them."""
    try:
        with file.open("rb") as stream:
            raw = stream.read(_LARGEST + 1)
        if len(raw) > _LARGEST:
            raise InputError("is too large to be a config. Pass the model's config.json")
        values = json.loads(raw, object_hook=_special_float)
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


def _special_float(values: dict[str, Any]) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}, since JSON has none."""
    special = len(values) == 1 and values.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(values["__float__"]) if special else values


def _checked(values: dict[str, Any]) -> dict[str, Any]:
    """A config or one of its parts, without the keys that name kernels."""
    for key, value in values.items():
        for pattern, least, most in _RANGES if isinstance(value, int | float) else ():
            if not least <= value <= most and pattern.fullmatch(key):
                bound = f"the limit is {most:,}" if value > most else "a model needs at least 1"
                raise InputError(f"has {key} = {value}, and {bound}. Correct it")
        # A quantiser's section has a dtype of its own, for what it stores.
        of_weights = key == "torch_dtype" or (key == "dtype" and "model_type" in values)
        if of_weights and value and not _DTYPE.fullmatch(str(value)):
            raise InputError(
                f"has {key} = {value!r:.40}, and only floating-point weights can be trained. "
                "Set it to float32, bfloat16 or float16"
            )
    # A config can name attention kernels to be fetched from the Hub, and no shape depends on them.
    kernels = ("attn_implementation", "experts_implementation")
    return {
        key: _checked(value) if isinstance(value, dict) and key != "label2id" else value
        for key, value in values.items()
        if not key.endswith(kernels) and "_implementation_internal" not in key
    }

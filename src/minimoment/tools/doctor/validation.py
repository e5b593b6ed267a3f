"""Runs a config through the installed DeepSpeed's own config classes, for `deepspeed-refuses`.

Importing DeepSpeed takes seconds and looks for a compiler and a GPU. So `find_refusals` runs this
file as a separate process, and only for a config with values that the usual templates do not have.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minimoment.tools.runconfig.translate.deepspeed_keys import keys_of

#: The sizes for which the rule `fractional-bucket` reports a fraction.
ZERO_SIZE = re.compile(
    r"zero_optimization\.\w*(bucket_size|threshold|parameters|distance|group_size)"
)
#: The keys at which every release accepts true or false.
_SWITCH = re.compile(
    r"(fp16|bf16)\.enabled|fp16\.auto_cast|wall_clock_breakdown|zero_allow_untested_optimizer"
    r"|zero_optimization\.(overlap_comm|contiguous_gradients|reduce_scatter|allgather_partitions"
    r"|round_robin_gradients|stage3_gather_16bit_weights_on_model_save|offload_\w+\.pin_memory)"
)
#: The keys at which every release accepts a positive whole number.
_COUNT = re.compile(
    r"steps_per_print|fp16\.(loss_scale_window|initial_scale_power|hysteresis|min_loss_scale)"
    r"|zero_optimization\.((reduce|allgather|stage3_prefetch)_bucket_size|sub_group_size"
    r"|stage3_(param_persistence_threshold|max_live_parameters|max_reuse_distance))"
)
_CHOICES: dict[str, tuple[Any, ...]] = {
    "fp16.loss_scale": (0,),
    "zero_optimization.stage": (0, 1, 2, 3),
    "zero_optimization.offload_optimizer.device": ("cpu", "none"),
    "zero_optimization.offload_param.device": ("cpu", "none"),
}
#: Other rules check these, and DeepSpeed's config classes have nothing to add.
_CHECKED_ELSEWHERE = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("gradient_clipping", "optimizer", "scheduler"),
)
_MAX_SECTIONS = 20
_TIMEOUT_SECONDS = 120


class Refusal(NamedTuple):
    """One error that DeepSpeed raises for a config.

    Attributes:
        key: The dotted key at fault, or empty if no single key is.
        kind: pydantic's type of error, or empty if the error is not pydantic's.
    """

    key: str
    kind: str
    message: str


def keys_to_validate(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config to show DeepSpeed. It is empty if every release accepts all of it."""
    relevant = {
        key: config[key] for key in keys_of("") if key in config and key not in _CHECKED_ELSEWHERE
    }
    return {} if all(_is_usual(key, value) for key, value in relevant.items()) else relevant


def find_refusals(config: dict[str, Any]) -> list[Refusal]:
    """Run `ask_deepspeed` in a new process. Raises OSError if that process fails."""
    try:
        process = subprocess.run(
            [sys.executable, "-m", __name__],
            input=json.dumps(config),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            cwd=Path(__file__).parents[3],  # Nothing in the user's folder is imported.
            env=os.environ | {"DS_ACCELERATOR": "cpu"},
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"no answer in {_TIMEOUT_SECONDS} s") from None
    if process.returncode:
        raise OSError(process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}")
    answer = next(line for line in process.stdout.splitlines() if line.startswith(__name__))
    return [Refusal(*row) for row in json.loads(answer.removeprefix(__name__))]


def _is_usual(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(_is_usual(f"{key}.{name}", item) for name, item in value.items())
    if isinstance(value, bool):
        return bool(_SWITCH.fullmatch(key))
    if _COUNT.fullmatch(key):
        return value == "auto" or (isinstance(value, int | float) and value >= 1 and not value % 1)
    return value in _CHOICES.get(key, ())


def ask_deepspeed(config: dict[str, Any]) -> Iterator[Refusal]:
    """Yield DeepSpeed's errors. It stops at the first bad section, so each is removed in turn."""
    from deepspeed.runtime.config import DeepSpeedConfig

    def error_with(keys: list[str]) -> Exception | None:
        try:
            DeepSpeedConfig({key: config[key] for key in keys} | {"train_batch_size": 1})
        except Exception as error:  # DeepSpeed raises many types, AssertionError among them.
            return error
        return None

    keys = list(config)
    for _ in range(_MAX_SECTIONS):
        error = error_with(keys)
        if error is None:
            return
        # The section at fault is the one whose removal changes the error.
        without = {key: [other for other in keys if other != key] for key in keys}
        culprit = next((key for key in keys if str(error_with(without[key])) != str(error)), "")
        if hasattr(error, "errors"):
            for detail in error.errors():
                key = ".".join(map(str, (culprit, *detail["loc"])))
                yield Refusal(key, detail["type"], detail["msg"].removeprefix("Value error, "))
        else:
            yield Refusal(culprit, "", str(error))
        if not culprit:
            return
        keys = without[culprit]


if __name__ == "__main__":
    assert __spec__ is not None
    print(f"\n{__spec__.name}{json.dumps(list(ask_deepspeed(json.load(sys.stdin))))}")

"""Asking the installed DeepSpeed's own config classes what they refuse.

Importing DeepSpeed takes seconds and looks for a compiler and a GPU, so this file runs as a
process of its own, and only for a config that has more than the usual templates' values.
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

#: Keys at which every release takes true or false, and a positive whole number.
_SWITCH = re.compile(
    r"(fp16|bf16)\.enabled|fp16\.auto_cast|wall_clock_breakdown|zero_allow_untested_optimizer"
    r"|zero_optimization\.(overlap_comm|contiguous_gradients|reduce_scatter|allgather_partitions"
    r"|round_robin_gradients|stage3_gather_16bit_weights_on_model_save|offload_\w+\.pin_memory)"
)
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
_MOST_SECTIONS, _SECONDS = 20, 120


class Refusal(NamedTuple):
    """`key` is dotted, and empty if no one key is at fault. `kind` is pydantic's, if it spoke."""

    key: str
    kind: str
    message: str


def worth_asking(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that DeepSpeed's classes read, or none if every release takes all their values."""
    read = {
        key: config[key] for key in keys_of("") if key in config and key not in _CHECKED_ELSEWHERE
    }
    return {} if all(_is_usual(key, value) for key, value in read.items()) else read


def find_refusals(config: dict[str, Any]) -> list[Refusal]:
    """Raises OSError if DeepSpeed cannot be asked."""
    try:
        ran = subprocess.run(
            [sys.executable, "-m", __name__],
            input=json.dumps(config),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            cwd=Path(__file__).parents[3],  # Nothing in the user's folder is imported.
            env=os.environ | {"DS_ACCELERATOR": "cpu"},
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"no answer in {_SECONDS} s") from None
    if ran.returncode:
        raise OSError(ran.stderr.strip().rpartition("\n")[2] or f"status {ran.returncode}")
    answer = next(line for line in ran.stdout.splitlines() if line.startswith(__name__))
    return [Refusal(*row) for row in json.loads(answer.removeprefix(__name__))]


def _is_usual(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(_is_usual(f"{key}.{name}", x) for name, x in value.items())
    if isinstance(value, bool):
        return bool(_SWITCH.fullmatch(key))
    if _COUNT.fullmatch(key):
        return value == "auto" or (isinstance(value, int | float) and value >= 1 and not value % 1)
    return value in _CHOICES.get(key, ())


def ask_deepspeed(config: dict[str, Any]) -> Iterator[Refusal]:
    """DeepSpeed stops at the first bad section, so each is found and taken out in turn."""
    from deepspeed.runtime.config import DeepSpeedConfig

    def failure(keys: list[str]) -> Exception | None:
        try:
            DeepSpeedConfig({key: config[key] for key in keys} | {"train_batch_size": 1})
        except Exception as error:  # It asserts, raises, and trips over values of the wrong type.
            return error
        return None

    keys = list(config)
    for _ in range(_MOST_SECTIONS):
        if (error := failure(keys)) is None:
            return
        without = {key: [other for other in keys if other != key] for key in keys}
        culprit = next((key for key in keys if str(failure(without[key])) != str(error)), "")
        if hasattr(error, "errors"):
            for each in error.errors():
                key = ".".join(map(str, (culprit, *each["loc"])))
                yield Refusal(key, each["type"], each["msg"].removeprefix("Value error, "))
        else:
            yield Refusal(culprit, "", str(error))
        if not culprit:
            return
        keys = without[culprit]


if __name__ == "__main__":
    assert __spec__ is not None
    print(f"\n{__spec__.name}{json.dumps(list(ask_deepspeed(json.load(sys.stdin))))}")

"""Recognises the frameworks that minimoment does not read, and refuses their files by name."""

import re

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.origins import Origin

DRY_RUN = 'To plan what a script builds, put "minimoment run --dry-run" before its command.'
#: For each framework, a pattern that matches its commands and the keys that only its files have.
_UNSUPPORTED = {
    "verl": r"\bverl\.trainer\b|\bactor_rollout_ref\b",
    "torchtune": r"(^|\s)tune run\b|\btorchtune\.|\b_component_\b",
    "torchtitan": r"\btorchtitan[./]train\b",
    "OpenRLHF": r"\bopenrlhf[./]cli[./]",
    "a Hydra program": r"^_target_$",
}


def refuse_unsupported(text: str, origin: Origin) -> None:
    """Raise if `text`, a command or a file's keys one to a line, is for such a framework."""
    for name, pattern in _UNSUPPORTED.items():
        if re.search(pattern, text, re.MULTILINE):
            raise unsupported_error(name, origin)


def unsupported_error(framework: str, origin: Origin) -> InputError:
    return InputError(
        f"{origin} is for {framework}, whose settings minimoment does not read. Describe the model "
        "that trains with flags: --model, --batch_size, --seq_len, --gpus and so on."
    )

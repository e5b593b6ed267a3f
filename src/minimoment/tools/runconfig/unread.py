"""The frameworks whose settings are not read. Their commands and files are refused by name."""

import re

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.origins import Origin

#: A pattern for each one's commands, and for keys that only its files have.
_UNREAD = {
    "verl": r"\bverl\.trainer\b|\bactor_rollout_ref\b",
    "torchtune": r"(^|\s)tune run\b|\btorchtune\.|\b_component_\b",
    "torchtitan": r"\btorchtitan[./]train\b",
    "OpenRLHF": r"\bopenrlhf[./]cli[./]",
    "a Hydra program": r"^_target_$",
}


def refuse_unread(text: str, origin: Origin) -> None:
    """Refuse a command, or a file's keys on lines of their own, if they are of such a framework."""
    for name, pattern in _UNREAD.items():
        if re.search(pattern, text, re.MULTILINE):
            raise refusal(name, origin)


def refusal(framework: str, origin: Origin) -> InputError:
    return InputError(
        f"{origin} is for {framework}, whose settings minimoment does not read. Describe the model "
        "that trains with flags: --model, --batch_size, --seq_len, --gpus and so on."
    )

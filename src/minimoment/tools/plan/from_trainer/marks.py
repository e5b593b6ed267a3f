"""What a dry run notes on a script's objects, in the place of what it has kept them from doing."""

from typing import Any

#: On the training arguments: the values of those that were switched off.
HIDDEN = "_minimoment_hidden"
#: On a model: whether it was loaded after DeepSpeed's config was read, and so under `zero.Init`.
AFTER_DEEPSPEED = "_minimoment_after_deepspeed"
#: On a model: the number of GPUs that its `device_map` would use.
SPLIT_OVER = "_minimoment_split_over"
#: On a parameter that was sent to a device.
SENT_TO_DEVICE = "_minimoment_sent_to_device"


def argument(args: Any, name: str) -> Any:
    """A training argument as the script has set it. None if this release does not have it."""
    return vars(args).get(HIDDEN, {}).get(name, getattr(args, name, None))

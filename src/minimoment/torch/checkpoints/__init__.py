"""Saving and loading the optimizer's state. docs/checkpoints.md describes the format."""

#: Saved in each parameter group, because FSDP and `torch.distributed.checkpoint` keep nothing else.
VERSION_KEY = "minimoment_version"
#: A group is saved as the earliest version that can describe it.
VERSION, LATEST_VERSION = 1, 3
#: Numbers that later versions add lie above these bits of the first version's.
LOW_BITS = 0xFFFFFFFF

#: The saved group's key for the records of the parameters in its flat buffers.
RECORDS_KEY = "records"
#: The saved state of such a parameter if it has no tensor. An empty state means that there is none.
ONLY_A_RECORD = {RECORDS_KEY: "in param_groups"}
#: Never saved: `loading.unpack` marks with it a group that was saved without a momentum.
NO_MOMENTUM_KEY = "minimoment_no_momentum"

"""Saving and loading the optimizer's state. docs/checkpoints.md describes the format."""

#: Saved in each parameter group, because FSDP and `torch.distributed.checkpoint` keep nothing else.
VERSION_KEY = "minimoment_version"
VERSION = 1

#: The saved group's key for the records of the parameters in its flat buffers.
RECORDS_KEY = "records"

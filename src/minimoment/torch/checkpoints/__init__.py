"""Save and load a torch optimizer's state. docs/internals.md specifies the saved format.

Start with `state_dict.py`, which has the bodies of the optimizer's methods.

`optimizer.state_dict()` does this, in order:

1. It lets `torch.optim.Optimizer.state_dict` number the parameters and collect their states.
2. It rewrites the result into a form that FSDP, ZeRO and `torch.distributed.checkpoint` can carry,
   and marks each group with its format version (`saving.py`).

`optimizer.load_state_dict()` does this, in order. An error in steps 1 to 4 changes nothing.

1. It checks the structure and the format version of the state dict (`loading.py`).
2. It decides which saved parameter belongs to which live one (`matching.py`). If the state is that
   of one rank's flat buffers under ZeRO or FSDP1, they are matched by position.
3. It wraps each parameter's saved values in a `SavedFragment`, and checks their shapes, dtypes
   and blocks (`sources.py`).
4. It builds each new state from those, cut to this rank's shard and converted to this optimizer's
   format (`step/state.py`).
5. It replaces the old state, and copies the saved options, such as `lr`, into the live groups.

The other files serve special cases:

- `bitsandbytes.py` and `torch_muon.py` translate other optimizers' states for a load.
- `exporting.py` translates our state for `torch.optim.AdamW`.
- `resharding.py` loads a ZeRO checkpoint on a different number of ranks.
- `packing.py` converts between the two layouts of a 4-bit remainder.
- `pickles.py` opens optimizer objects that an earlier release pickled.
"""

#: Each parameter group carries the format version under this key. It cannot be a top-level key,
#: because FSDP and `torch.distributed.checkpoint` keep only "state" and "param_groups". See
#: `_split_optim_state_dict`:
#: https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/checkpoint/state_dict.py#L982
VERSION_KEY = "minimoment_version"
#: A group is saved with the lowest version that can describe it, starting from this one.
VERSION = 1
#: The highest version that this release reads and writes.
LATEST_VERSION = 4
#: Versions 2 and 3 store their extra numbers in the high bits of version 1's integers. This mask
#: recovers the original integer.
LOW_BITS = 0xFFFFFFFF

#: A record is the small part of a parameter's state, such as its step count (see `step/state.py`).
#: The records of the parameters in a flat buffer are saved in their group, under this key.
RECORDS_KEY = "records"
#: The placeholder state of a parameter that has a record but no per-element tensor. An empty dict
#: would mean that the parameter has no state at all.
ONLY_A_RECORD = {RECORDS_KEY: "in param_groups"}
#: `loading.split_state_dict` adds this key to a group that was saved without momentum.
#: The key itself is never saved.
NO_MOMENTUM_KEY = "minimoment_no_momentum"
#: Likewise, this key gets the shares of `layerwise`'s predicted clip. Version 4 saves them under
#: `VERSION_KEY`, as the pair `(version, ((ordinal, share), ...))`.
SHARES_KEY = "minimoment_gradient_shares"

"""The PyTorch optimizers. `minimoment` itself exports their public names.

Start with `optimizers.py`, the four classes, and then `Optimizer.step` in `base.py`.

    When the optimizer is built     catalog.py, roles/: what each parameter is for
                                    registry.py: the record of its parameters and groups
    At every step                   groups.py: the tensors, gradients and options
                                    adapter.py, device_ops.py: torch's side of the shared step
    When a tensor has changed       layouts.py, engines/: which shards it holds
                                    state.py: creating or converting its state
    For one feature each            backward.py, layerwise/, graphs.py, muon/, checkpoints/,
                                    callers/, deferred_clip.py with late_norm.py

`dispatch.py` has torch's private API for tensor subclasses.
"""

from minimoment.core.extras import require

require("torch", extra="torch")

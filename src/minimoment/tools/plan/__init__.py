"""Where a training run's memory goes.

`skeleton` builds the model without weights, `trace` records what one forward and backward pass
allocates, and an engine from `engines` replays that record among its own tensors on a `ledger`.
"""

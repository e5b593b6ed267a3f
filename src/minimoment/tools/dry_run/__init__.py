"""`minimoment run --dry-run`: runs a script as far as `train()`, with no weights and no GPU.

`supervisor` starts the user's command, and ends it once one of its processes has made the plan.
In each of those processes, `patches.install` hooks these modules into the libraries:

- `launchers` starts one process in the place of all the ranks.
- `gpu` tells the script that it has the GPUs that it is planned for.
- `models` builds each model from its config, with weights from `hollow` that take no memory.
  `modes` keeps them so, `quantization` marks a quantised base, and `shortcuts` skips work on them.
- `trainer` keeps the engines from starting, and hands over the Trainer at `train()`.
- `outputs` stops saves, uploads and downloads of weights.
- `packages` stands in for loggers, and for GPU libraries that are not installed.
"""

"""The three Adam optimizers for PaddlePaddle, with the arguments of `paddle.optimizer.AdamW`.

Start with `optimizers.py`, and then `Optimizer.step` in `base.py`. A file with the same name as one
in `minimoment/torch/` has the same job.
"""

from minimoment.core.extras import require

require("paddle", extra="paddle")

from minimoment.paddle.optimizers import AdamFactored, AdamMini, AdamW  # noqa: E402

__all__ = ["AdamFactored", "AdamMini", "AdamW"]

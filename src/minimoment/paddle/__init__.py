"""The PaddlePaddle front end: the three optimizers, spelt as Paddle spells its own."""

from minimoment.core.extras import require

require("paddle", extra="paddle")

from minimoment.paddle.optimizers import AdamFactored, AdamMini, AdamW  # noqa: E402

__all__ = ["AdamFactored", "AdamMini", "AdamW"]

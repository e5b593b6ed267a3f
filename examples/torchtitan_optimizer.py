"""`AdamFactored` for torchtitan, whose configs are Python. In the function that builds yours:

config.optim.optimizer.optimizers = [AdamFactored.Config(pattern=".*", lr=8e-4)]
"""

from dataclasses import dataclass

from torchtitan.components.optim.optimizer import BaseOptimizer

import minimoment as mm


class AdamFactored(mm.AdamFactored, BaseOptimizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseOptimizer.Config):
        lr: float = 8e-4
        betas: tuple[float, float] = (0.9, 0.95)
        weight_decay: float = 0.1
        moments: str = "bf16"

    def __init__(self, config, *, params):
        super().__init__(
            params,
            lr=config.lr,
            betas=config.betas,
            weight_decay=config.weight_decay,
            moments=config.moments,
        )

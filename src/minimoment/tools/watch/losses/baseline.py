"""How far a loss lies above its level, and which heights count as what."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Baseline:
    """What a loss is held against.

    Attributes:
        offset: It is added to both losses of a ratio. So a loss near zero, whose ratios are all
            large, has to rise by much to count.
        noise: The standard deviation of `rise` from step to step.
        first_loss: That of the run's first step.
    """

    level: float
    offset: float
    noise: float = 0.0
    first_loss: float = 0.0

    def rise(self, loss: float) -> float:
        """The logarithm of the ratio to the level."""
        return math.log(max(loss + self.offset, 1e-30) / max(self.level + self.offset, 1e-30))

    def is_above(self, loss: float, ratio: float, difference: float) -> bool:
        return self.rise(loss) >= math.log(ratio) and loss - self.level >= difference

    def is_clearly_above(self, loss: float) -> bool:
        return self.is_above(loss, 1.3, 1) or self.is_above(loss, 2, 0)

    def is_far_above(self, loss: float, *, lasting: bool = False) -> bool:
        """Further than one sound data set lies from another."""
        # A choice between two, as in DPO, begins at ln 2. A confident mistake then costs up to 10.
        if not lasting and abs(self.first_loss - math.log(2)) < 0.1 and loss < 10:
            return False
        ratio, difference = (1.6, 3) if lasting else (2.2, 3.5)
        return self.is_above(loss, ratio, difference) or self.is_above(loss, 8, 0)

    def may_be_sound_data(self, loss: float) -> bool:
        """A language model's loss stays below 7 on real text, and is above 10 on random tokens."""
        return loss < max(7, 2 * self.first_loss)

    def is_worse_than_untrained(self, loss: float) -> bool:
        """A model that has learnt much scores garbage worse than it scored anything at first."""
        has_learnt = self.first_loss >= 3 and self.level < 0.8 * self.first_loss
        return has_learnt and loss >= 1.2 * self.first_loss and self.is_sharp(loss)

    def is_sharp(self, loss: float) -> bool:
        """So far outside the noise that its size does not matter."""
        return self.rise(loss) > 10 * self.noise > 0

"""Finds out what a backward pass is for, in a loop where not every pass trains the watched model.

A GAN's generator learns from a pass through the discriminator, an attack from a pass to the inputs,
and SAM moves the weights after a first pass. The script then discards the gradients that such a
*side pass* has left on the watched weights.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

#: So many first passes are surveyed, and later those of each check.
_FIRST_PASSES = 32


class PassSurvey:
    """Walks the graphs of some passes, and remembers which weights they have reached.

    Attributes:
        is_adversarial: Two optimizers take turns, and the passes of one run through the other's
            weights. Neither loss is then meant to fall.
        has_side_passes: Some passes have served something else, and others have not.
    """

    def __init__(self) -> None:
        self.is_adversarial = self.has_side_passes = False
        self._served_others: set[bool] = set()
        self._kinds: set[str] = set()
        self._passes = 0
        self._versions: list[tuple[Tensor, int]] = []

    @property
    def is_young(self) -> bool:
        return self._passes < _FIRST_PASSES

    def note_weights(self, weights: Sequence[Tensor]) -> None:
        """torch counts the changes that are made to a tensor in place."""
        self._versions = [(weight, weight._version) for weight in weights]

    def have_weights_moved(self) -> bool:
        return any(weight._version != version for weight, version in self._versions)

    def add(self, roots: Sequence[Tensor], stepped: Sequence[Tensor], in_model: bool) -> bool:
        """Survey a finished pass. Returns whether it gave a gradient to anything but `stepped`.

        Args:
            stepped: The leaves of the weights that the watched optimizer steps.
            in_model: The pass gave a gradient to the watched model, which may have other weights.
        """
        self._passes += 1
        stepped_ids, leaves = set(map(id, stepped)), list(_leaves(roots))
        others = [leaf for leaf in leaves if id(leaf) not in stepped_ids]
        has_other_weights = any(isinstance(leaf, nn.Parameter) for leaf in others)
        if len(others) < len(leaves):
            self._served_others.add(bool(others))
            self.has_side_passes = len(self._served_others) > 1
            self._kinds.add("both" if has_other_weights else "ours")
        elif has_other_weights:
            self._kinds.add("theirs, in the model" if in_model else "theirs")
        # "ours" and "theirs" alone are two models that have nothing to do with each other.
        self.is_adversarial = len(self._kinds) > 1 and self._kinds != {"ours", "theirs"}
        self.is_adversarial &= not self._kinds.isdisjoint({"ours", "both"})
        return bool(others)


def _leaves(roots: Sequence[Tensor]) -> Iterator[Tensor]:
    waiting = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if type(node).__name__ == "AccumulateGrad":
            yield node.variable  # type: ignore[attr-defined]
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)

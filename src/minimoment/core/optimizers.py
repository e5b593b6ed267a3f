"""The one table of optimizers."""

from typing import NamedTuple


class OptimizerSpec(NamedTuple):
    """All that sets one optimizer apart, in every framework and tool.

    Attributes:
        optim_names: What `--optim` calls it. The first is the usual one.
        second_moment: Which elements share a v: "adamw" (none), "mini" or "factored".
        rule: Its update rule, as `module:function`.
        max_grad_ratio: The default.
    """

    class_name: str
    optim_names: tuple[str, ...]
    second_moment: str
    rule: str = "minimoment.kernels.rules.adam:adam"
    max_grad_ratio: float | None = None


OPTIMIZERS = {
    "mini": OptimizerSpec("AdamMini", ("adamw_mini", "adam_mini"), "mini"),
    "adamw": OptimizerSpec("AdamW", ("adamw_16bit_moment",), "adamw"),
    # One huge element inflates mean(c), which makes every other element's v far too small.
    "factored": OptimizerSpec("AdamFactored", ("adamw_factored",), "factored", max_grad_ratio=10.0),
}

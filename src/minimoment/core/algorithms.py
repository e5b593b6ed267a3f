"""The one table of optimizers. Every framework, trainer and tool takes its names from here."""

from typing import NamedTuple


class Algorithm(NamedTuple):
    """All that sets one optimizer apart.

    Attributes:
        optim_names: What `--optim` calls it. The first is the usual one.
        second_moment: Which elements share a v: none as in "adamw", "mini" or "factored".
        rule: Its update rule, as `module:function`.
        max_grad_ratio: The default.
        muon: Hidden matrices follow Muon, and only the rest `rule`. It is for torch alone.
    """

    class_name: str
    optim_names: tuple[str, ...]
    second_moment: str
    rule: str = "minimoment.kernels.rules.adam:adam"
    max_grad_ratio: float | None = None
    muon: bool = False


OPTIMIZERS = {
    "adamw": Algorithm("AdamW", ("adamw_16bit_moment",), "adamw"),
    "mini": Algorithm("AdamMini", ("adamw_mini", "adam_mini"), "mini"),
    # One huge element inflates mean(c), which makes every other element's v far too small.
    "factored": Algorithm("AdamFactored", ("adamw_factored",), "factored", max_grad_ratio=10.0),
    "muon": Algorithm("Muon", ("muon_factored",), "factored", max_grad_ratio=10.0, muon=True),
}

#: The key in `OPTIMIZERS` of each `--optim` name.
NAMES = {name: key for key, row in OPTIMIZERS.items() for name in row.optim_names}
#: One name for each that can stand in for AdamW in any run.
OUR_NAMES = tuple(row.optim_names[0] for row in OPTIMIZERS.values() if not row.muon)
CLASS_NAMES = {key: row.class_name for key, row in OPTIMIZERS.items()}

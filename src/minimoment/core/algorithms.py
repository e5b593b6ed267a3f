"""The table of optimizers. Every framework, trainer and tool takes their names from here."""

from typing import NamedTuple


class Algorithm(NamedTuple):
    """What distinguishes one optimizer from the others.

    Attributes:
        class_name: The name of its class, in `minimoment` and in `minimoment.paddle`.
        optim_names: Its names for `--optim`. The first is the usual one.
        second_moment: Which elements share a v: "adamw" (none), "mini" or "factored".
        rule: Its update rule, as `module:function`.
        max_grad_ratio: The default of the argument of this name.
        muon: Whether hidden matrices follow Muon, and only the other parameters follow `rule`.
            Such an optimizer exists only for torch.
    """

    class_name: str
    optim_names: tuple[str, ...]
    second_moment: str
    rule: str = "minimoment.kernels.rules.adam:adam"
    max_grad_ratio: float | None = None
    muon: bool = False


#: The keys are what the rest of the code calls an `algorithm`.
OPTIMIZERS = {
    "adamw": Algorithm("AdamW", ("adamw_16bit_moment",), "adamw"),
    "mini": Algorithm("AdamMini", ("adamw_mini", "adam_mini"), "mini"),
    # A factored v is row * column / mean(column). One huge gradient inflates that mean, which makes
    # the v of every other element far too small. So these two have a `max_grad_ratio`.
    "factored": Algorithm("AdamFactored", ("adamw_factored",), "factored", max_grad_ratio=10.0),
    "muon": Algorithm("Muon", ("muon_factored",), "factored", max_grad_ratio=10.0, muon=True),
}

#: The key in `OPTIMIZERS` of each `--optim` name.
OPTIM_NAMES = {name: key for key, row in OPTIMIZERS.items() for name in row.optim_names}
#: The usual `--optim` name of each optimizer that can replace AdamW in any run.
DROP_IN_NAMES = tuple(row.optim_names[0] for row in OPTIMIZERS.values() if not row.muon)
CLASS_NAMES = {key: row.class_name for key, row in OPTIMIZERS.items()}

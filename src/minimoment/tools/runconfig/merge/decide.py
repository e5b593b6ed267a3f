"""The entry point of stage 5: decides the settings, in the order in which they need each other."""

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.merge.devices import resolve_devices
from minimoment.tools.runconfig.merge.objective import resolve_objective
from minimoment.tools.runconfig.merge.optimizer import resolve_optimizer
from minimoment.tools.runconfig.merge.program import find_unplanned_code
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.merge.sharding import resolve_sharding
from minimoment.tools.runconfig.merge.training import (
    resolve_adapters,
    resolve_batch,
    resolve_forward,
    resolve_precision,
)
from minimoment.tools.runconfig.merge.unmodelled import find_unmodelled
from minimoment.tools.runconfig.settings import LIMITS
from minimoment.tools.runconfig.translate.translation import Translation


def merge_settings(
    translation: Translation,
    hidden_size: int | None = None,
    model_dtype: str | None = None,
    *,
    use_deepspeed_values: bool = True,
) -> Resolution:
    """Decide every field of `RunSettings`.

    Args:
        hidden_size, model_dtype: From the model's config, if it has been read.
        use_deepspeed_values: Whether a value in the DeepSpeed JSON replaces a missing argument.
    """
    run = Resolution(
        translation, hidden_size, model_dtype, use_deepspeed_values=use_deepspeed_values
    )
    resolve_devices(run)
    resolve_sharding(run)
    resolve_adapters(run)
    resolve_objective(run)
    resolve_precision(run)
    resolve_forward(run)
    resolve_batch(run)
    resolve_optimizer(run)
    _check_limits(run)
    run.not_understood += find_unmodelled(run)
    if run.sources.code:
        run.not_understood += find_unplanned_code(run, run.sources.code)
    return run


def _check_limits(run: Resolution) -> None:
    for name, limit in LIMITS.items():
        if run[name] > limit:
            origin = run.decided[name].origin
            raise InputError(f"{origin}: {name} is {run[name]:,}, past the limit of {limit:,}.")

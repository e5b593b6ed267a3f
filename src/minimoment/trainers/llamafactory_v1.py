"""Adds our optimizers to LLaMA-Factory's v1 trainer, as plugins that `optim_config` can name.

That trainer has a loop of its own, so the patches in `transformers.py` do not reach it.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe, parse_options, parse_recipe
from minimoment.trainers import first_step, modes, request
from minimoment.trainers.patching import require_attribute, wrap

_ADAM_KEYS = ("lr", "betas", "eps", "weight_decay")


def add_optimizers(module: ModuleType) -> None:
    """Register each of our names as a `name` for `optim_config`."""
    for name in OPTIM_NAMES:
        require_attribute(module, "OptimizerPlugin")(name).register()(_build)


def patch_arguments(module: ModuleType) -> None:
    """Check `optim_config` before a model is loaded, and give it the run's learning rate.

    A plugin cannot get the rate otherwise: it is called with only the model and `optim_config`.
    https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/v1/core/base_trainer.py#L201
    """

    def post_init(original: Callable[..., None], args: Any) -> None:
        original(args)
        _apply_request(args)
        config = args.optim_config
        if config and config["name"] in OPTIM_NAMES:
            _recipe(config)
            if "lr" in config:
                raise InputError("Take lr out of optim_config, and write it as learning_rate.")
            config["lr"] = args.learning_rate

    wrap(require_attribute(module, "TrainingArguments"), "__post_init__", post_init)


def _apply_request(args: Any) -> None:
    """Put the optimizer that `minimoment run` was given into `optim_config`."""
    config = args.optim_config or {"name": "adamw"}
    configured = config["name"], _optim_args(config)
    name, optim_args = request.resolve_optimizer(*configured)
    if name in OPTIM_NAMES and (name, optim_args) != configured:
        from llamafactory.v1.config.arg_utils import get_plugin_config

        adam = {key: config[key] for key in _ADAM_KEYS if key in config}
        args.optim_config = get_plugin_config({"name": name, **adam, **parse_options(optim_args)})


def _optim_args(config: Mapping[str, Any]) -> str:
    """Our options in `optim_config`, written as for `--optim_args`."""
    keys = [key for key in config if key not in ("name", *_ADAM_KEYS)]
    return ",".join(f"{key}={config[key]}" for key in keys)


def _recipe(config: Mapping[str, Any]) -> Recipe:
    recipe = parse_recipe(config["name"], _optim_args(config))
    if mode := modes.mode_of(recipe):
        raise modes.unsupported_error(mode, "LLaMA-Factory's v1 trainer", "Run without USE_V1")
    return recipe


def _build(model: Any, config: Mapping[str, Any]) -> Any:
    """Build our optimizer as the trainer builds AdamW: with one group, all of which decays."""
    from minimoment.torch.optimizers import optimizer_class

    recipe = _recipe(config)
    adam = {key: config[key] for key in _ADAM_KEYS if key in config}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = optimizer_class(recipe.algorithm)(
        trained, model=model, **adam, **recipe.arguments()
    )
    first_step.check_trainer_optimizer(
        optimizer, config["name"], _optim_args(config), model.parameters()
    )
    return optimizer

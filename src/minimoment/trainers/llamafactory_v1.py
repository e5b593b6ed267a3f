"""The optimizer plugins for LLaMA-Factory's v1 trainer. All that we assume of it is here."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from minimoment.core.algorithms import NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe, parse_options, parse_recipe
from minimoment.trainers import backward, first_step, request
from minimoment.trainers.patching import need, wrap

_ADAM_KEYS = ("lr", "betas", "eps", "weight_decay")


def add_optimizers(module: ModuleType) -> None:
    """Register each of our names as a `name` for `optim_config`."""
    for name in NAMES:
        need(module, "OptimizerPlugin")(name).register()(_build)


def patch_arguments(module: ModuleType) -> None:
    """Check `optim_config` before a model is loaded, and give it the run's learning rate.

    A plugin is called with the model and `optim_config` alone.
    """

    def post_init(original: Callable[..., None], args: Any) -> None:
        original(args)
        _override(args)
        config = args.optim_config
        if config and config["name"] in NAMES:
            _recipe(config)
            if "lr" in config:
                raise InputError("Take lr out of optim_config, and write it as learning_rate.")
            config["lr"] = args.learning_rate

    wrap(need(module, "TrainingArguments"), "__post_init__", post_init)


def _override(args: Any) -> None:
    """Put the optimizer that `minimoment run` was given into `optim_config`."""
    config = args.optim_config or {"name": "adamw"}
    own = config["name"], _optim_args(config)
    name, optim_args = request.optimizer(*own)
    if name in NAMES and (name, optim_args) != own:
        from llamafactory.v1.config.arg_utils import get_plugin_config

        adam = {key: config[key] for key in _ADAM_KEYS if key in config}
        args.optim_config = get_plugin_config({"name": name, **adam, **parse_options(optim_args)})


def _optim_args(config: Mapping[str, Any]) -> str:
    ours = (f"{key}={value}" for key, value in config.items() if key not in ("name", *_ADAM_KEYS))
    return ",".join(ours)


def _recipe(config: Mapping[str, Any]) -> Recipe:
    recipe = parse_recipe(config["name"], _optim_args(config))
    if recipe.in_backward:
        raise backward.refusal("LLaMA-Factory's v1 trainer", "Run without USE_V1")
    return recipe


def _build(model: Any, config: Mapping[str, Any]) -> Any:
    """As the trainer builds torch's AdamW: one group, which decays every trained parameter."""
    from minimoment.torch.optimizers import optimizer_class

    recipe = _recipe(config)
    adam = {key: config[key] for key in _ADAM_KEYS if key in config}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    built = optimizer_class(recipe.algorithm)(trained, model=model, **adam, **recipe.arguments())
    first_step.in_trainer(built, config["name"], _optim_args(config), model.parameters())
    return built

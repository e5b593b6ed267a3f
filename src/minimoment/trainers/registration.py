"""`register()`, which patches each training framework when it is imported. It imports none."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

import wrapt

#: A framework's module, and the function of this package that is called with it, once, as soon as
#: its body has run. The module's parents may be only partly imported at that time.
PATCHES: dict[str, str] = {
    "torch.optim.optimizer": "torch_optim:patch_optimizers",
    "transformers.training_args": "transformers:patch_arguments",
    "transformers.modeling_utils": "transformers:patch_models",
    "transformers.hf_argparser": "transformers:patch_parser",
    "transformers.trainer_callback": "transformers:patch_callbacks",
    "transformers.trainer": "transformers:patch_trainer",
    "accelerate.accelerator": "accelerate:patch_accelerator",
    "accelerate.utils.fsdp_utils": "offload.references:patch_fsdp2_prepare_model",
    "lightning.pytorch.plugins.precision.precision": "clipping:patch_lightning",
    "pytorch_lightning.plugins.precision.precision": "clipping:patch_lightning",
    "trl.models.utils": "offload.references:patch_prepare_fsdp",
    "axolotl.loaders.model": "axolotl_loader:patch_loader",
    "llamafactory": "children:register_in_children",
    "llamafactory.hparams.parser": "llamafactory:patch_parser",
    "llamafactory.train.trainer_utils": "llamafactory:patch_optimizers",
    "llamafactory.v1.config.training_args": "llamafactory_v1:patch_arguments",
    "llamafactory.v1.plugins.trainer_plugins.optimizer": "llamafactory_v1:add_optimizers",
    "swift.cli": "children:register_in_children",
    "swift.optimizers.mapping": "swift:add_optimizers",
    "swift.rlhf_trainers.utils": "offload.references:patch_prepare_fsdp",
    "swift.trainers.arguments": "swift:patch_arguments",
    "paddle.optimizer": "paddle:patch_optimizers",
    "paddlenlp.trainer.training_args": "paddle:patch_arguments",
    "paddlenlp.trainer.trainer": "paddle:patch_trainer",
    "paddleformers.trainer.training_args": "paddle:patch_arguments",
    "paddleformers.trainer.trainer": "paddle:patch_trainer",
}

_hooked: set[str] = set()


def register() -> None:
    """Make the `--optim` names known to the installed Trainers.

    Call it before the training arguments are parsed. A framework that is already imported is
    patched now, and any other when it is imported. Calling it again changes nothing.
    """
    for name in PATCHES:
        if name not in _hooked:
            _add_import_hook(name)
            _hooked.add(name)


def _add_import_hook(name: str) -> None:
    wrapt.register_post_import_hook(partial(_patch, name), name)


def _patch(name: str, module: ModuleType) -> None:
    # wrapt runs a hook only once, but reloading a module makes new, unpatched classes. So add the
    # hook again. The module is hidden meanwhile, because `register_post_import_hook` runs a hook
    # at once for a module that is in `sys.modules`:
    # https://github.com/GrahamDumpleton/wrapt/blob/2.5.2/src/wrapt/importer.py#L49
    module = sys.modules.pop(name, module)
    try:
        _add_import_hook(name)
    finally:
        sys.modules[name] = module
    patch_module, function = PATCHES[name].split(":")
    getattr(import_module(f"{__package__}.{patch_module}"), function)(module)

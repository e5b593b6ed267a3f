"""`install`, which patches each library of a dry run's process when it is imported."""

import os
import pkgutil
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from minimoment.tools.dry_run import packages
from minimoment.trainers.registration import register

#: A library's module, and the function of this package that is called with it.
_PATCHES = (
    ("torch", "gpu:patch_torch"),
    ("torch", "launchers:patch_process_group"),
    ("torch", "outputs:patch_torch_save"),
    ("torch.distributed.launcher.api", "launchers:patch_torchrun"),
    ("torch.utils.tensorboard", "outputs:patch_tensorboard"),
    ("deepspeed", "launchers:patch_deepspeed_engine"),
    ("deepspeed.launcher.runner", "launchers:patch_deepspeed"),
    ("accelerate.state", "trainer:patch_accelerate_state"),
    ("accelerate.accelerator", "trainer:patch_accelerator"),
    ("huggingface_hub.hf_api", "outputs:patch_hub"),
    ("huggingface_hub._snapshot_download", "outputs:patch_snapshot_download"),
    ("modelscope.hub.snapshot_download", "outputs:patch_snapshot_download"),
    ("safetensors.torch", "outputs:patch_safetensors"),
    ("datasets.dataset_dict", "outputs:patch_push_to_hub"),
    ("transformers.utils.hub", "outputs:patch_push_to_hub"),
    ("transformers.utils.import_utils", "gpu:patch_transformers"),
    ("transformers.modeling_utils", "models:patch_models"),
    ("transformers.modeling_utils", "outputs:patch_save_pretrained"),
    ("transformers.training_args", "trainer:patch_arguments"),
    ("transformers.trainer_callback", "trainer:patch_callbacks"),
    ("lightning.pytorch.trainer.trainer", "trainer:patch_lightning"),
    ("pytorch_lightning.trainer.trainer", "trainer:patch_lightning"),
    ("paddlenlp.trainer.trainer", "trainer:refuse_paddle"),
    ("paddleformers.trainer.trainer", "trainer:refuse_paddle"),
    ("transformers.generation.utils", "shortcuts:patch_generation"),
    ("trl.trainer.utils", "shortcuts:patch_trl_hash"),
    ("trl.trainer.dpo_trainer", "shortcuts:patch_dpo"),
    ("peft.utils.save_and_load", "models:patch_peft"),
    ("peft.peft_model", "outputs:patch_save_pretrained"),
    ("torch", "modes:turn_on"),
)


def install(on_train: Callable[[Any], None]) -> None:
    """`on_train` gets the Trainer in the place of its `train()`."""
    register()  # First, so that these patches come around its own.
    packages.install()
    os.environ["DS_ACCELERATOR"] = "cpu"
    for name, function in _PATCHES:
        wrapt.register_post_import_hook(partial(_patch, function), name)
    hook = partial(_patch, "trainer:patch_trainer", on_train=on_train)
    wrapt.register_post_import_hook(hook, "transformers.trainer")


def _patch(function: str, module: ModuleType, **options: Any) -> None:
    pkgutil.resolve_name(f"{__package__}.{function}")(module, **options)

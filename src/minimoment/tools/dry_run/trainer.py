"""Lets Hugging Face's Trainer be built without a GPU or an engine, and stops it at `train()`."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from minimoment.core.introspection import direct_caller
from minimoment.tools.dry_run import supervisor
from minimoment.tools.dry_run.packages import Inert
from minimoment.tools.plan.from_trainer.marks import HIDDEN
from minimoment.trainers.engines import uses_deepspeed
from minimoment.trainers.patching import require_attribute, temporary_attribute, wrap

Original = Callable[..., Any]
#: The arguments that are switched off once they are checked, with the values that they get.
_SWITCHED_OFF: dict[str, Any] = {
    **dict.fromkeys(("push_to_hub", "use_liger_kernel", "use_vllm", "torch_compile"), False),
    **dict.fromkeys(("fsdp_plugin_args", "parallelism_config"), None),
    **dict.fromkeys(("activation_offloading", "enable_jit_checkpoint"), False),
    "report_to": [],
}
_ENGINE_VARIABLES = ("DEEPSPEED", "FSDP", "PARALLELISM_CONFIG")


@dataclass
class Progress:
    """`has_deepspeed_config`: a model that is loaded from now on gets ZeRO-3's `zero.Init`."""

    has_deepspeed_config: bool = False


progress = Progress()


@contextmanager
def _engines_hidden() -> Iterator[None]:
    """Take out the variables by which `accelerate launch` asks for an engine."""
    names = [f"ACCELERATE_USE_{name}" for name in _ENGINE_VARIABLES]
    values = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(values)


def patch_arguments(module: ModuleType) -> None:
    def post_init(original: Original, args: Any, *rest: Any, **kwargs: Any) -> None:
        progress.has_deepspeed_config |= uses_deepspeed(args)
        with (
            _engines_hidden(),
            temporary_attribute(args, "deepspeed", None),
            temporary_attribute(args, "ddp_backend", None),
        ):
            original(args, *rest, **kwargs)
        hidden = vars(args).setdefault(HIDDEN, {})
        for name in _SWITCHED_OFF.keys() & vars(args).keys():
            if value := getattr(args, name):
                hidden[name] = value
                setattr(args, name, copy(_SWITCHED_OFF[name]))

    wrap(require_attribute(module, "TrainingArguments"), "__post_init__", post_init)
    # Whether the card has these is part of the verdict.
    for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
        setattr(module, name, lambda: True)


def patch_accelerate_state(module: ModuleType) -> None:
    """Ranks are on the CPU, and have no engine."""

    def partial_state(original: Original, state: Any, cpu: bool = False, **kwargs: Any) -> None:
        with _engines_hidden():
            original(state, True, **{**kwargs, "backend": None})

    def state(original: Original, *args: Any, **kwargs: Any) -> None:
        with _engines_hidden():
            original(*args[:2], **{**kwargs, "cpu": True})

    wrap(require_attribute(module, "PartialState"), "__init__", partial_state)
    wrap(require_attribute(module, "AcceleratorState"), "__init__", state)
    module.AcceleratorState.deepspeed_plugin = property(_deepspeed_plugin)


def _deepspeed_plugin(state: Any) -> Any:
    """There is none, but axolotl writes to it without asking.

    https://github.com/axolotl-ai-cloud/axolotl/blob/v0.19.0/src/axolotl/core/builders/causal.py#L461
    """
    return Inert if direct_caller().module.startswith("axolotl.core.builders") else None


def patch_accelerator(module: ModuleType) -> None:
    def init(original: Original, *args: Any, **kwargs: Any) -> None:
        without = dict.fromkeys(("deepspeed_plugin", "fsdp_plugin", "log_with"))
        kwargs.pop("parallelism_config", None)
        with _engines_hidden(), mock.patch.dict(os.environ, ACCELERATE_DYNAMO_BACKEND="no"):
            original(*args, **{**kwargs, **without})

    def prepare_model(original: Original, accelerator: Any, model: Any, *_: Any, **__: Any) -> Any:
        if accelerator.mixed_precision != "no":  # The trace puts it under autocast.
            vars(model)["_original_forward"] = model.forward
        return model

    wrap(require_attribute(module, "Accelerator"), "__init__", init)
    wrap(module.Accelerator, "prepare_model", prepare_model)


def patch_callbacks(module: ModuleType) -> None:
    """Callbacks are where loggers start. None is called."""

    def call_event(
        _: Original, handler: Any, event: str, args: Any, state: Any, control: Any, **__: Any
    ) -> Any:
        if event == "on_train_begin":
            stop_own_loop()
        return control

    wrap(require_attribute(module, "CallbackHandler"), "call_event", call_event)


def stop_own_loop(*_: Any, **__: Any) -> None:
    supervisor.stop(
        "The program trains in a loop of its own, and a dry run plans only a Trainer's train(). "
        "Give its settings to minimoment plan as flags."
    )


def patch_lightning(module: ModuleType) -> None:
    message = "A dry run plans Hugging Face's Trainer, not Lightning's. --fit works with both."
    wrap(module.Trainer, "__init__", lambda *_, **__: supervisor.stop(message))


def refuse_paddle(_: ModuleType) -> None:
    supervisor.stop("A dry run is for PyTorch. Give the files of a Paddle run to minimoment plan.")


def patch_trainer(module: ModuleType, on_train: Callable[[Any], None]) -> None:
    cls = require_attribute(module, "Trainer")

    new_folders: list[Path] = []

    def init(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
        folders = (getattr(each, "output_dir", None) for each in (*args, *kwargs.values()))
        for folder in map(Path, filter(None, folders)):
            new_folders.extend(each for each in (folder, *folder.parents) if not each.exists())
        original(trainer, *args, **kwargs)

    def train(_: Original, trainer: Any, *__: Any, **___: Any) -> None:
        for folder in new_folders:  # A script may take one that exists for a run that has begun.
            with suppress(OSError):
                folder.rmdir()
        on_train(trainer)

    def metrics(*_: Any, **__: Any) -> Any:
        return defaultdict(float)

    wrap(cls, "__init__", init)
    wrap(cls, "train", train)
    wrap(cls, "evaluate", metrics)
    wrap(
        cls,
        "predict",
        lambda *_, **__: SimpleNamespace(predictions=[], label_ids=[], metrics=metrics()),
    )
    for name in ("init_hf_repo", "push_to_hub", "save_model", "save_state", "save_metrics"):
        wrap(cls, name, lambda *_, **__: None)
    module.get_reporting_integration_callbacks = lambda _: []  # type: ignore[attr-defined]

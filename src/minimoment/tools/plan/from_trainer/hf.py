"""Makes a `Subject` of Hugging Face's Trainer, or of a trainer that is built on it."""

import math
import os
import re
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.errors import InputError
from minimoment.tools.plan.from_trainer import hf_engines, kernels, sandbox, weights
from minimoment.tools.plan.from_trainer.marks import argument
from minimoment.tools.plan.from_trainer.optimizers import add_optimizer
from minimoment.tools.plan.from_trainer.subject import Subject, doubt, uses_expandable_segments
from minimoment.tools.plan.notes import OnlyAdds
from minimoment.tools.plan.tracing.meta_model import pretrained_parts
from minimoment.tools.runconfig import Origin
from minimoment.trainers import request, trainer_modes
from minimoment.trainers.engines import uses_fsdp
from minimoment.trainers.identify import unwrap_optimizer
from minimoment.trainers.trainer import optim_name

#: The first of these packages that a trainer's class or its bases come from is its framework.
_FRAMEWORKS = ("llamafactory", "swift", "axolotl", "trl")
#: By the name of the trainer's class or of one of its bases.
_OBJECTIVES = {
    "grpo": "GRPO|RLOO",
    "dpo": "DPO",
    "kto": "KTO",
    "orpo": "ORPO|CPO",
    "reward": "Reward|Pairwise",
}
_TORCH_ADAMW = ("adamw_torch", "adamw_torch_fused")


def subject_of(trainer: Any, *, visible_gpus: int) -> Subject:
    """`visible_gpus` are those that this process sees. With none, the run is on the CPU."""
    args, model = trainer.args, trainer.model
    request.override(args)
    held = [
        x for value in vars(trainer).values() for x in (value if type(value) is list else [value])
    ]
    subject = Subject(
        model=model,
        device=args.device,
        loader=_loader(trainer),
        epochs=_epochs(trainer),
        step=partial(_step, trainer),
        state=_state(trainer),
        settings=_settings(trainer, on_cpu=args.use_cpu or not visible_gpus),
        enable_checkpointing=partial(_enable_checkpointing, trainer),
        can_checkpoint=getattr(model, "supports_gradient_checkpointing", False),
        autocast=kernels.autocast_forward,
        reference=getattr(trainer, "ref_model", None),
        helpers=[each for each in held if isinstance(each, nn.Module)],
    )
    _add_optimizer(trainer, subject)
    if visible_gpus > 1 and subject.settings["gpus"] == 1 and not args.use_cpu:
        why = "is what one process does with several GPUs, and is not modelled. Use torchrun"
        subject.doubts.append(doubt("nn.DataParallel", f"{why}, or show it one GPU"))
    if hf_engines.splits_tensors_or_sequences(args):
        why = "splits tensors or sequences over GPUs, which only minimoment plan counts"
        subject.doubts.append(doubt("parallelism_config", why, only_saves=True))
    options = getattr(args, f"{checkpointing_argument()}_kwargs", None) or {}
    savings = {name: argument(args, name) for name in ("torch_compile", "activation_offloading")}
    for name, is_on in {**savings, "checkpointing's offload": options.get("offload")}.items():
        if is_on:
            subject.doubts.append(doubt(name, "is not counted", only_saves=True))
    if subject.settings["objective"] == "grpo":
        steps = argument(args, "steps_per_generation") or args.gradient_accumulation_steps
        subject.generated_at_once = steps * args.per_device_train_batch_size
        if {"image", "images"} & set(getattr(trainer.train_dataset, "column_names", None) or ()):
            why = "in GRPO's prompts are not counted"
            subject.doubts.append(OnlyAdds(Origin("flag", "images"), why))
    return subject


def _state(trainer: Any) -> list[object]:
    return [trainer, trainer.args, trainer.state, trainer.control, trainer.accelerator]


def _loader(trainer: Any) -> Any:
    if _objective(trainer) == "grpo":
        return DataLoader(trainer.train_dataset, collate_fn=partial(_prompt_tokens, trainer))
    with sandbox.restored(_state(trainer)):
        return trainer.get_train_dataloader()


def _prompt_tokens(trainer: Any, examples: list[Any]) -> dict[str, Tensor]:
    """GRPO's batches are of text, which its step turns into tokens."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    prompt = examples[0].get("prompt") or examples[0].get("messages")
    if prompt is None:
        raise InputError("GRPO's examples have no prompt or messages, so their length is unknown.")
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    tokens = tokenizer(prompt)["input_ids"][: argument(trainer.args, "max_prompt_length")]
    return {"input_ids": torch.tensor([tokens])}


def _epochs(trainer: Any) -> int:
    args = trainer.args
    epochs = args.num_train_epochs
    if args.max_steps > 0 and hasattr(trainer.train_dataset, "__len__"):
        per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        epochs = args.max_steps * per_step / max(len(trainer.train_dataset), 1)
    return max(math.ceil(epochs), 1)


def _settings(trainer: Any, *, on_cpu: bool) -> dict[str, Any]:
    args, packages = trainer.args, trainer_modes.packages_of(trainer)
    mixed = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    settings = {
        "framework": next((name for name in _FRAMEWORKS if name in packages), "trainer"),
        "use_cpu": on_cpu,
        "gpus": args.world_size,
        "objective": _objective(trainer),
        "reference_model": getattr(trainer, "ref_model", None) not in (None, trainer.model),
        "batch_size": args.per_device_train_batch_size,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "mixed_precision": "bf16" if args.bf16 else "fp16" if args.fp16 else mixed,
        "max_grad_norm": args.max_grad_norm or 0,
        "gradient_checkpointing": bool(getattr(args, checkpointing_argument())),
        "chunked_loss": bool(argument(args, "use_liger_kernel")),
        "expandable_segments": uses_expandable_segments(),
        **weights.settings_of(trainer.model),
        **hf_engines.engine_settings(args, trainer.model),
    }
    if settings["objective"] == "grpo":
        settings |= _generation_settings(args)
    return settings


def _objective(trainer: Any) -> str:
    names = " ".join(cls.__name__ for cls in type(trainer).__mro__)
    found = next((key for key, pattern in _OBJECTIVES.items() if re.search(pattern, names)), "sft")
    return "sft" if found == "grpo" and not hasattr(trainer.args, "num_generations") else found


def _generation_settings(args: Any) -> dict[str, Any]:
    colocated = argument(args, "use_vllm") and argument(args, "vllm_mode") == "colocate"
    return {
        "num_generations": args.num_generations,
        "completion_len": args.max_completion_length,
        "use_vllm": bool(argument(args, "use_vllm")),
        "vllm_share": args.vllm_gpu_memory_utilization if colocated else 0,
        "vllm_sleeps": bool(argument(args, "vllm_enable_sleep_mode")),
    }


def checkpointing_argument() -> str:
    """transformers 5.27 has renamed it."""
    is_new = hasattr(transformers.PreTrainedModel, "activation_checkpointing_enable")
    return "activation_checkpointing" if is_new else "gradient_checkpointing"


def _enable_checkpointing(trainer: Any) -> None:
    name = checkpointing_argument()
    is_on = weights.settings_of(trainer.model).get("gradient_checkpointing")
    if is_on and not getattr(trainer.args, name):
        return
    options = dict(getattr(trainer.args, f"{name}_kwargs", None) or {})
    every = {"every_n_layers": options.pop("every_n_layers")} if "every_n_layers" in options else {}
    options.pop("offload", None)
    for part in pretrained_parts(trainer.model)[:1]:
        getattr(part, f"{name}_enable")({**options, "use_reentrant": False}, **every)


def _step(trainer: Any, model: nn.Module, batch: Any) -> None:
    """Do what the training loop does for a micro-batch. The sandbox undoes these assignments."""
    args = trainer.args
    trainer.accelerator.backward = lambda loss, **_: loss.backward()
    trainer.log = lambda *_, **__: None
    trainer.current_gradient_accumulation_steps = args.gradient_accumulation_steps
    trainer.state.max_steps, trainer.state.epoch = max(args.max_steps, 1), 0.0
    trainer.optimizer = torch.optim.SGD([torch.empty(0)], lr=args.learning_rate)
    args.torch_empty_cache_steps = None
    if not args.use_cpu:  # Without a GPU, transformers 4 would put the whole loss under autocast.
        trainer.use_cpu_amp = False
    if _objective(trainer) == "sft":
        args.use_liger_kernel = argument(args, "use_liger_kernel")
    if args.world_size > 1 and not uses_fsdp(args):
        model = _Replica(model)
    (batch,), items = trainer.get_batch_samples(iter([batch]), 1, torch.device("cpu"))
    trainer.training_step(model, batch, items)


class _Replica(nn.DataParallel[nn.Module]):
    """Under DDP and DeepSpeed, a step gets the model as the `module` of a wrapper."""

    def __init__(self, model: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module, self.device_ids = model, []

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "module" else getattr(self.module, name)


class _FromArguments(torch.optim.Optimizer):
    """Stands for the optimizer that the arguments name, whose library may not be installed."""

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, options)

    def step(self, closure: Any = None) -> Any:
        raise NotImplementedError


def _add_optimizer(trainer: Any, subject: Subject) -> None:
    """A script may pass its own optimizer, or build one in an override."""
    args, optimizer = trainer.args, _built_optimizer(trainer)
    if isinstance(optimizer, _FromArguments):
        name = optim_name(args)
        subject.settings |= {"optim": name, "optim_args": args.optim_args}
        if name not in (*OPTIM_NAMES, *_TORCH_ADAMW):
            subject.keeps_optimizer = f"{name} is not torch's AdamW"
    else:
        add_optimizer(subject, optimizer)
    if recipe := trainer_modes.running_recipe(trainer.callback_handler):  # by `use_optimizer`
        options = (f"{key}={value}".lower() for key, value in recipe.options.items())
        subject.settings["optim_args"] = ",".join(options)
        subject.keeps_optimizer = "the script has turned on a mode itself"


def _built_optimizer(trainer: Any) -> Any:
    def choose(*_: Any, **__: Any) -> Any:
        return _FromArguments, {"lr": trainer.args.learning_rate}

    name = "get_optimizer_cls_and_kwargs"
    with (
        sandbox.restored(_state(trainer)),
        mock.patch.object(transformers.Trainer, name, staticmethod(choose)),
    ):
        if hasattr(trainer, "_prepare_for_training"):
            trainer.create_optimizer()
        else:  # Older releases call this, which a script may have overridden.
            trainer.create_optimizer_and_scheduler(1000)
        return unwrap_optimizer(trainer.optimizer)

"""A tiny run of the real Trainer, the same in one process and on ranks."""

from contextlib import contextmanager

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import Trainer, TrainingArguments

from minimoment.tools.profiling.memory import PeakMeter
from minimoment.trainers import use_optimizer
from tests.models import tiny_qwen2

STEPS = 4
#: Sequences in one step, over all ranks and all accumulated batches.
BATCH = 8
MUON = {"optim": "muon_factored", "optim_args": "moments=fp8,muon_beta=0.9"}
IN_BACKWARD = {
    "optim": "adamw_factored",
    "optim_args": "step_in_backward=true,momentum=false,master_bits=20",
}


def dataset(length=12, vocabulary=257, size=64):
    tokens = torch.randint(vocabulary, (size, length), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def ragged_dataset(size):
    """Sequences of unequal lengths, for batches of one."""
    rows = enumerate(dataset(5 + 3 * size, size=size))
    return [{key: tokens[: 5 + 3 * index] for key, tokens in row.items()} for index, row in rows]


def arguments(folder, world=1, **overrides):
    """Accumulation, a clip that always bites, and no default left in AdamW's numbers."""
    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH // 2 // world,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.25,
        "learning_rate": 3e-3,
        "adam_beta1": 0.8,
        "adam_beta2": 0.95,
        "adam_epsilon": 1e-5,
        "weight_decay": 0.1,
        "optim": "adamw_mini",
        "save_strategy": "no",
        "save_steps": STEPS // 2,
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return TrainingArguments(**{**settings, **overrides})


def trainer_for(args, model=None, cls=Trainer, **more):
    return cls(model=model or tiny_qwen2(), args=args, train_dataset=dataset(), **more)


@contextmanager
def stepping():
    """Collect every `torch.optim.Optimizer` that really steps, however deep it is wrapped."""
    seen = []

    def note(optimizer, *_):
        if not any(optimizer is other for other in seen):
            seen.append(optimizer)

    with register_optimizer_step_post_hook(note):
        yield seen


def train(trainer, resume=None):
    """Train, and return the one optimizer that stepped."""
    with stepping() as seen:
        trainer.train(resume_from_checkpoint=resume and str(resume))
    (optimizer,) = seen
    return optimizer


def weights(model):
    return {name: tensor.detach().clone() for name, tensor in model.named_parameters()}


def grad_norms(trainer):
    return [float(line["grad_norm"]) for line in trainer.state.log_history if "grad_norm" in line]


def bytes_a_parameter(folder, optim_args, tokens, **sizes):
    """The peak of `train()`, weights included: two steps of two batches, with checkpointing."""
    model = tiny_qwen2(**sizes).bfloat16()
    settings = {"per_device_train_batch_size": 1, "gradient_checkpointing": True, "max_steps": 2}
    args = arguments(folder, optim="adamw_torch", **settings)
    trainer = Trainer(model=model, args=args, train_dataset=dataset(tokens))
    use_optimizer(trainer, "adamw_factored", optim_args)
    with PeakMeter(held=model) as meter:
        trainer.train()
    print(f"{model.num_parameters():,} parameters peak at {meter.peak_bytes:,} bytes")
    return meter.peak_bytes / model.num_parameters()


def zero(stage, **more):
    """A DeepSpeed config as the Trainer's users write it."""
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    small_buckets = {"reduce_bucket_size": 20_000, "allgather_bucket_size": 20_000}
    return {
        **dict.fromkeys(automatic, "auto"),
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": stage, **small_buckets, **more},
    }


def compat_optimizer(cls, model):
    """Either `Adam_mini`, built and adjusted as that package's users do."""
    optimizer = cls(
        model.named_parameters(), 3e-3, (0.8, 0.95), 1e-5, 0.1, dim=64, n_heads=4, verbose=False
    )
    optimizer.wv_names = {}
    return optimizer

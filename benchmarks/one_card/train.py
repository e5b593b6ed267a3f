"""An ordinary Trainer script, on random weights and tokens. It knows nothing of minimoment."""

import time
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

#: Drawing billions of random numbers takes minutes, so a matrix repeats after this prime count.
PERIOD = 16_411


@dataclass
class ScriptArguments:
    model_name_or_path: str
    max_length: int
    build_on_cpu: bool = False


class Timer(transformers.TrainerCallback):
    """The Trainer reads the loss before it logs, and so the GPU has finished by then."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.monotonic()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.last_step_seconds = time.monotonic() - self._began


def first_values(number: int, weight: torch.Tensor) -> torch.Tensor:
    """The random values that are repeated to initialise the parameter with this index."""
    values = 0.02 * torch.randn(PERIOD, generator=torch.Generator().manual_seed(number))
    return (values if weight.dim() > 1 else torch.ones(PERIOD)).to(weight.device, weight.dtype)


def random_model(path: str, device: torch.device) -> torch.nn.Module:
    config = transformers.AutoConfig.from_pretrained(path)
    with no_init_weights(), device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype)
    for number, weight in enumerate(model.parameters()):
        values, flat = first_values(number, weight), weight.data.view(-1)
        whole, rest = divmod(len(flat), PERIOD)
        flat[: whole * PERIOD].view(whole, PERIOD).copy_(values)
        flat[whole * PERIOD :].copy_(values[:rest])
    return model


if __name__ == "__main__":
    parser = transformers.HfArgumentParser([ScriptArguments, transformers.TrainingArguments])
    own, arguments = parser.parse_args_into_dataclasses()
    transformers.set_seed(arguments.seed)
    device = torch.device("cpu") if own.build_on_cpu else arguments.device
    model, timer = random_model(own.model_name_or_path, device), Timer()
    rows = torch.randint(model.config.vocab_size, (64, own.max_length))
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[timer])
    trainer.train()

"""An ordinary Trainer script, on random weights and tokens. It knows nothing of minimoment."""

from dataclasses import dataclass

import torch
import transformers
from transformers.initialization import no_init_weights

#: Drawing billions of random numbers takes minutes, so a matrix repeats after this prime count.
PERIOD = 16_411


@dataclass
class ScriptArguments:
    model_name_or_path: str
    max_length: int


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
    model = random_model(own.model_name_or_path, arguments.device)
    rows = torch.randint(model.config.vocab_size, (64, own.max_length))
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()

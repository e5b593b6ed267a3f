"""Finds the model's sizes for the rules, without transformers or the network where possible."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minimoment.core.errors import InputError
from minimoment.core.extras import require
from minimoment.tools.hf.config_file import read_config
from minimoment.tools.runconfig import Setup, values
from minimoment.tools.runconfig.parse.documents import parse_json
from minimoment.tools.runconfig.read import read_file


@dataclass(frozen=True)
class ModelSizes:
    hidden: int
    intermediate: int
    layers: int
    vocabulary: int
    dtype: str | None
    #: The method, such as "gptq", if the checkpoint was saved quantised.
    quantization: str | None = None

    @property
    def parameters(self) -> int:
        """An estimate that treats the model as a dense Llama with tied embeddings."""
        layer = self.hidden * (4 * self.hidden + 3 * self.intermediate)
        return self.layers * layer + self.vocabulary * self.hidden

    def lora_parameters(self, rank: int) -> int:
        """An estimate of LoRA's parameters, with adapters on every linear layer."""
        return rank * self.layers * (11 * self.hidden + 3 * self.intermediate)


def find_model_sizes(setup: Setup) -> ModelSizes | None:
    """The sizes of the set-up's model, or None if they are not known.

    A model that a file names is used only if its config is on this machine. A model that `--model`
    names may be downloaded, and raises an error if it cannot be read.
    """
    model = setup.settings.model
    if not model:
        return None
    sizes = file = None
    with suppress(ValueError, OSError, RuntimeError):
        file = _local_config(model)
        sizes = (
            _sizes_from_config(parse_json(read_file(str(file)), str(file)).values) if file else None
        )
    origin = setup.origins["model"]
    is_typed = (origin.kind, origin.key) == ("flag", "--model")
    if sizes and is_typed and file:
        read_config(file)  # Raises if the config describes a model that could not train.
    if sizes or not is_typed:
        return sizes
    require("torch", "transformers", extra="hf")
    from minimoment.tools.hf.models import load_config

    try:
        return _sizes_from_config(load_config(model).to_dict())
    except InputError:
        raise
    except ValueError:
        return None


def _local_config(model: str) -> Path | None:
    """The config.json at a path, in a folder, or in the Hugging Face cache."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path / "config.json"
    if path.exists():
        return path if path.is_file() else None
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    hub = os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME", cache), "hub")
    repository = Path(hub).expanduser() / f"models--{model.replace('/', '--')}"
    commit = (repository / "refs/main").read_text().strip()
    return repository / "snapshots" / commit / "config.json"


def _sizes_from_config(config: dict[str, Any]) -> ModelSizes:
    """Raises ValueError if it is not the config of a language model."""
    if isinstance(config.get("text_config"), dict):
        config = config | {key: value for key, value in config["text_config"].items() if value}

    def size(*keys: str, otherwise: int | None = None) -> int:
        return values.integer(1)(next((config[key] for key in keys if config.get(key)), otherwise))

    quantized = config.get("quantization_config")
    method = quantized.get("quant_method") if isinstance(quantized, dict) else None
    hidden = size("hidden_size", "n_embd", "d_model")
    return ModelSizes(
        hidden=hidden,
        intermediate=size(
            "intermediate_size", "ffn_hidden_size", "n_inner", "d_ff", otherwise=4 * hidden
        ),
        layers=size("num_hidden_layers", "n_layer", "num_layers"),
        vocabulary=size("vocab_size", "padded_vocab_size"),
        dtype=values.dtype(config.get("dtype") or config.get("torch_dtype") or "float32"),
        quantization=str(method).lower()[:40] if method else None,
    )

"""Loads a transformers config from a Hub name, folder or file, and builds its model on "meta".

No weights are loaded, and no code that comes with a model is ever run.
"""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors, hf_hub_download
from torch import nn
from transformers import PretrainedConfig

from minimoment.core.errors import InputError
from minimoment.tools.hf.config_file import read_config
from minimoment.tools.hf.remote import built_in_values


def load_config(model: str | Path) -> PretrainedConfig:
    """The config of a model on the Hugging Face Hub, of a folder, or in a JSON file."""
    file = _find_config(str(model))
    return _config_from(read_config(file), file, model)


@lru_cache(maxsize=8)
def nearest_config(model: str) -> tuple[PretrainedConfig, str | None]:
    """As `load_config`, but a model that needs remote code gets the nearest built-in architecture.

    The second value is the model's own `model_type` if it was replaced, and otherwise None. The
    result is cached, so copy the config before changing it.
    """
    file = _find_config(model)
    values = read_config(file)
    model_type = values.get("model_type")
    if isinstance(model_type, str) and model_type not in transformers.CONFIG_MAPPING:
        built_in = built_in_values(values)
        if built_in is not None:
            return _config_from(built_in, file, model), model_type
    return _config_from(values, file, model), None


def _config_from(values: dict[str, Any], file: Path, model: str | Path) -> PretrainedConfig:
    model_type = values.get("model_type")
    if not isinstance(model_type, str):
        base = values.get("base_model_name_or_path")
        hint = f" It describes an adapter: pass its base model, {base}." if base else ""
        raise InputError(f"{file} has no model_type, so it is not a model's config.json.{hint}")
    if model_type not in transformers.CONFIG_MAPPING:
        if values.get("auto_map"):
            raise InputError(
                f"{model} needs code from its own repository (model_type {model_type!r}), which "
                "minimoment never runs. Use a version of the model that transformers has built "
                "in, or load it yourself and call describe() on its optimizer."
            )
        close = get_close_matches(model_type.lower(), list(transformers.CONFIG_MAPPING.keys()), n=1)
        guess = f"Did you mean {close[0]}? If not, upgrade" if close else "Upgrade"
        raise InputError(
            f"transformers {transformers.__version__} does not know the model_type {model_type!r} "
            f"of {model}. {guess} transformers."
        )
    try:
        with quiet():
            config = transformers.CONFIG_MAPPING[model_type].from_dict(values)
    except Exception as error:
        raise InputError(
            f"{file} is not a valid {model_type} config: {summarize_error(error)}"
        ) from error
    config.name_or_path = str(model)
    return config


def build_on_meta(config: PretrainedConfig) -> nn.Module:
    """The model that a config describes, with shapes and tied weights but no memory.

    The class is the first of the config's `architectures` that transformers has. Without one, it
    is the family's language model, or else its bare model.
    """
    build, source = _model_class(config), config.name_or_path or "the config"
    try:
        with quiet(), torch.device("meta"):
            model: nn.Module = build(config)
    except Exception as error:
        raise InputError(
            f"transformers could not build {build.__name__} from {source}: {summarize_error(error)}"
        ) from error
    if not any(tensor.numel() for tensor in model.parameters()):
        raise InputError(f"{source} describes a model with no parameters. Check its sizes.")
    return model


def weight_dtype(config: PretrainedConfig) -> str:
    """The name of the dtype that a config's weights were saved in: float32 if it does not say."""
    parts = [config, getattr(config, "text_config", None) or config]
    stated = (vars(part).get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return str(next(filter(None, stated), "float32")).removeprefix("torch.")


def _find_config(model: str) -> Path:
    if not model.strip():
        raise InputError("The model is empty. Give a Hub name, a folder or a config.json.")
    path = Path(model).expanduser()
    if os.path.isdir(path):  # Unlike `Path.is_dir`, this does not raise for a very long name.
        for name in ("config.json", "adapter_config.json"):
            if (path / name).is_file():
                return path / name
        raise InputError(f"The folder {model} has no config.json.")
    if os.path.exists(path):
        return path
    if model.startswith((".", "/", "~")) or model.endswith(".json") or model.count("/") > 1:
        raise InputError(f"{model} does not exist. Give a Hub name, a folder or a config.json.")
    return _download(model)


def _download(name: str) -> Path:
    try:
        return Path(hf_hub_download(name, "config.json"))
    except errors.GatedRepoError:
        cause = "its repository is gated. Accept its terms on the Hub and run `hf auth login`"
    except errors.LocalEntryNotFoundError:
        cause = "the Hub cannot be reached and the config is not in the cache. Go online"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "the Hub has no public model of that name. Check the spelling"
    except errors.EntryNotFoundError:
        cause = "its repository has no config.json. Name a transformers model"
    except Exception as error:  # Each release of huggingface_hub may use another HTTP client.
        cause = f"the Hub did not send it ({summarize_error(error)}). Try again"
    raise InputError(
        f"{name} is not a local file or folder, and {cause}, or pass the path of a config.json."
    )


def _model_class(config: PretrainedConfig) -> Any:
    for name in config.architectures if isinstance(config.architectures, list) else ():
        model_class = getattr(transformers, name, None) if isinstance(name, str) else None
        if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
            return model_class
    for task in ("SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM", None):
        mapping = getattr(transformers, f"MODEL_FOR_{task}_MAPPING" if task else "MODEL_MAPPING")
        if type(config) in mapping:
            model_class = mapping[type(config)]
            return model_class[0] if isinstance(model_class, tuple) else model_class
    raise InputError(
        f"transformers has no model for a {config.model_type} config. Name its class in the "
        "config's `architectures`."
    )


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' advice on generation and kernels, since the model is never run."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def summarize_error(error: Exception) -> str:
    """A library's error as one short line."""
    return " ".join(str(error).split())[:300] or type(error).__name__

"""Makes `from_pretrained` build a model from its config alone, with hollow weights."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import nn

from minimoment.tools.dry_run import gpu, trainer
from minimoment.tools.dry_run.quantization import quantize, take_switches
from minimoment.tools.hf.models import weight_dtype
from minimoment.tools.plan.from_trainer.marks import AFTER_DEEPSPEED, SENT_TO_DEVICE, SPLIT_OVER
from minimoment.tools.plan.tracing.gpu_ops import flash_attention
from minimoment.trainers import first_step, request
from minimoment.trainers.offload.early import AUTOMATIC_MAPS
from minimoment.trainers.patching import require_attribute, wrap

Original = Callable[..., Any]
#: The arguments that say where a model's files are.
_HUB_OPTIONS = ("cache_dir", "local_files_only", "token", "revision", "subfolder", "proxies")


def patch_models(module: ModuleType) -> None:
    cls = require_attribute(module, "PreTrainedModel")
    wrap(cls, "from_pretrained", _load)
    wrap(cls, "__init__", _init)
    if hasattr(cls, "_autoset_attn_implementation"):  # Older releases check it before `__init__`.
        wrap(cls, "_autoset_attn_implementation", _choose_attention)
    wrap(cls, "resize_token_embeddings", _resize)
    module.ALL_ATTENTION_FUNCTIONS.update(
        {f"flash_attention_{version}": flash_attention for version in (2, 3, 4)}
    )


@contextmanager
def _flash_hidden(config: Any) -> Iterator[None]:
    """transformers would check that FlashAttention is installed, and has a GPU."""
    flash = [each for each in _parts(config) if "flash" in str(each._attn_implementation)]
    for each in flash:
        each._attn_implementation = None
    yield
    for each in flash:
        each._attn_implementation = "flash_attention_2"


def _parts(config: Any) -> list[Any]:
    inner = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(each for each in inner if hasattr(each, "_attn_implementation"))]


def _init(original: Original, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled as is_zero3

    with _flash_hidden(config):
        original(model, config, *args, **kwargs)
    vars(model)[AFTER_DEEPSPEED] = trainer.progress.has_deepspeed_config or is_zero3()


def _choose_attention(original: Original, cls: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    with _flash_hidden(config):
        return original(cls, config, *args, **kwargs)


def _resize(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """New rows would be drawn from the covariance of the old ones."""
    return original(model, *args[:2], **{**kwargs, "mean_resizing": False})


def _load(_: Original, cls: Any, name: Any = None, *args: Any, **kwargs: Any) -> Any:
    name = kwargs.pop("pretrained_model_name_or_path", name)
    hub = {key: kwargs.pop(key) for key in _HUB_OPTIONS if kwargs.get(key) is not None}
    quantization = kwargs.pop("quantization_config", None) or take_switches(kwargs)
    device_map, dtype = kwargs.pop("device_map", None), kwargs.pop("torch_dtype", None)
    dtype = kwargs.pop("dtype", None) or dtype
    config, adapter = kwargs.pop("config", None), None
    if isinstance(config, transformers.PretrainedConfig):
        config = copy.deepcopy(config)
    else:
        name, adapter = _base_and_adapter(name, hub)
        config = cls.config_class.from_pretrained(config or name, **hub, **kwargs)
    if kwargs.get("use_flash_attention_2"):
        kwargs["attn_implementation"] = "flash_attention_2"
    for key in ("attn_implementation", "experts_implementation"):
        if value := kwargs.get(key):
            for part in _parts(config) if isinstance(value, str) else [config]:
                setattr(part, f"_{key}", value)
    config.name_or_path = name

    own_options = {k: v for k, v in kwargs.items() if k in inspect.signature(cls).parameters}
    model = _build(cls, config, _dtype(dtype, config, bool(quantization)), args, own_options).eval()
    if model.can_generate() and name is not None:
        with suppress(OSError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    if quantization := quantization or getattr(config, "quantization_config", None):
        quantize(model, quantization)
    _note_placement(model, device_map)
    if adapter := adapter or (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        model.add_adapter(_adapter_config(adapter, hub))
    return (model, defaultdict(list)) if kwargs.get("output_loading_info") else model


def _adapter_config(name: Any, hub: dict[str, Any]) -> Any:
    import peft

    return peft.PeftConfig.from_pretrained(name, **hub)


def _base_and_adapter(name: Any, hub: dict[str, Any]) -> tuple[Any, Any]:
    """A folder may hold only adapters, and name the model that they belong to."""
    from transformers.utils import find_adapter_config_file

    if name is None or find_adapter_config_file(name, **hub) is None:
        return name, None
    return _adapter_config(name, hub).base_model_name_or_path, name


def _dtype(asked: Any, config: Any, is_quantized: bool) -> torch.dtype:
    if requested := (request.current() or request.Request()).dtype:
        first_step.progress.dtype_applied, asked = True, requested
    if asked is None and transformers.__version__.startswith("4."):
        asked = "float16" if is_quantized else "float32"
    if isinstance(asked, Mapping):
        asked = asked.get("text_config") or asked.get("")
    if asked in (None, "auto"):
        asked = weight_dtype(config)
    dtype: torch.dtype = getattr(torch, asked) if isinstance(asked, str) else asked
    return dtype


def _build(cls: Any, config: Any, dtype: torch.dtype, args: Any, options: dict[str, Any]) -> Any:
    key = "dtype" if "dtype" in vars(config) else "torch_dtype"
    for part in _parts(config):
        setattr(part, key, dtype)
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return cls(config, *args, **options)
    finally:
        torch.set_default_dtype(default)


def _note_placement(model: nn.Module, device_map: Any) -> None:
    places = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    gpus = {str(each) for each in places} - {"None", "cpu", "disk", "meta"}
    for weight in model.parameters() if gpus else ():
        vars(weight)[SENT_TO_DEVICE] = True
    if not torch.distributed.is_initialized():
        splits = not gpus.isdisjoint(AUTOMATIC_MAPS)
        vars(model)[SPLIT_OVER] = gpu.visible_gpus() if splits else len(gpus)


def patch_peft(module: ModuleType) -> None:
    """Saved adapters are weights too."""
    wrap(module, "load_peft_weights", lambda *_, **__: {})

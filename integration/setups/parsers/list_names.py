"""Print, as JSON, the argument names that one installed framework takes.

`integration/setups/names.py` runs this once for each framework, in that framework's environment.
Each function returns the packages that it read, and whether each name is a switch.
"""

import dataclasses
import inspect
import json
import os
import sys
from contextlib import redirect_stdout
from importlib import import_module, metadata
from types import NoneType, UnionType
from typing import Union, get_args, get_origin

from common import isolate


def is_switch(annotation):
    """Whether a field's type is `bool` or `bool | None`."""
    if isinstance(annotation, str):
        return annotation in ("bool", "bool | None", "Optional[bool]")
    if get_origin(annotation) in (Union, UnionType):
        return set(get_args(annotation)) == {bool, NoneType}
    return annotation is bool


def fields_of(*classes, prefix=""):
    """The fields of dataclasses or pydantic models, and whether each is a switch."""
    types = {}
    for cls in classes:
        if dataclasses.is_dataclass(cls):
            types |= {field.name: field.type for field in dataclasses.fields(cls) if field.init}
        else:
            types |= {name: field.annotation for name, field in cls.model_fields.items()}
    public = {name: kind for name, kind in types.items() if not name.startswith("_")}
    return {prefix + name: is_switch(kind) for name, kind in public.items()}


def trainer():
    from transformers import Seq2SeqTrainingArguments

    return ["transformers"], fields_of(Seq2SeqTrainingArguments)


def trl():
    isolate("datasets", "pandas", "pyarrow", "kernels")
    import trl

    trainers = ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO")
    configs = [getattr(trl, f"{name}Config") for name in trainers]
    scripts = (trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig)
    return ["trl"], fields_of(*configs, *scripts)


def llamafactory():
    os.environ["DISABLE_VERSION_CHECK"] = "1"
    isolate("datasets", "kernels")
    from llamafactory.hparams import parser

    return ["llamafactory"], fields_of(*parser._TRAIN_ARGS)


def llamafactory_v1():
    os.environ["DISABLE_VERSION_CHECK"] = "1"
    isolate("datasets", "kernels")
    from llamafactory.v1.config import arg_parser as v1

    classes = (v1.ModelArguments, v1.DataArguments, v1.TrainingArguments, v1.SampleArguments)
    return ["llamafactory"], fields_of(*classes)


def swift():
    isolate("datasets", "modelscope", "pandas", "pyarrow", "aiohttp", "kernels")
    isolate("megatron", "mcore_bridge", "swift.megatron.init", "evalscope", "msgspec")
    from swift.arguments import RLHFArguments, SftArguments

    return ["ms-swift"], fields_of(SftArguments, RLHFArguments)


def axolotl():
    os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"
    isolate("axolotl.telemetry", "datasets", "mistral_common", "ring_flash_attn")
    from axolotl.utils.schemas.config import AxolotlInputConfig
    from axolotl.utils.schemas.trl import TRLConfig
    from axolotl.utils.schemas.vllm import VllmConfig

    sections = fields_of(TRLConfig, prefix="trl.") | fields_of(VllmConfig, prefix="vllm.")
    return ["axolotl"], fields_of(AxolotlInputConfig) | sections


def paddlenlp():
    isolate("datasets", "multiprocess", "aistudio_sdk", "sentencepiece", "jieba", "colorlog")
    isolate("colorama", "scipy", "sklearn", "seqeval", "pandas", "dill", "omegaconf")
    isolate("paddlenlp.server", "paddlenlp.taskflow", "paddlenlp.peft", "paddlenlp.experimental")
    from paddlenlp.trl import DataConfig, ModelConfig, SFTConfig

    return ["paddlenlp"], fields_of(SFTConfig, ModelConfig, DataConfig)


def launcher():
    """The flags of `accelerate launch` and torchrun. None of them is read as a switch."""
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    actions = [*launch_command_parser()._actions, *get_args_parser()._actions]
    names = {action.dest for action in actions if action.option_strings} - {"help"}
    # FSDP's options have a list of their own, and runs with the other two are not modelled.
    listed = [name for name in names if not name.startswith(("fsdp_", "fp8_", "megatron_lm_"))]
    return ["accelerate", "torch"], dict.fromkeys(listed, False)


def deepspeed():
    """The keys of each section of a DeepSpeed JSON, and the `params` of each `type`."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
    from deepspeed.runtime.config import DeepSpeedConfig
    from torch.optim import AdamW

    sections = {}

    def add_section(section, model):
        fields = model.model_fields
        aliases = {field.alias for field in fields.values() if field.alias}
        sections[section] = sorted({*fields, *aliases})
        for name, field in fields.items():
            for inner in (field.annotation, *get_args(field.annotation)):
                if hasattr(inner, "model_fields"):
                    add_section(f"{section}.{name}", inner)

    config = DeepSpeedConfig({"train_batch_size": 1})
    add_section("zero_optimization", type(config.zero_config))
    add_section("fp16", type(config.float16_config))
    add_section("bf16", type(config.bfloat16_config))
    add_section("bfloat16", type(config.bfloat16_config))
    for name in ("tensorboard", "wandb", "csv_monitor"):
        add_section(name, type(getattr(config.monitor_config, name)))

    def keywords(*classes):
        names = {name for cls in classes for name in inspect.signature(cls).parameters}
        return sorted(names - {"params", "model_params", "optimizer"})

    params = {name: keywords(FusedAdam, DeepSpeedCPUAdam, AdamW) for name in ("adam", "adamw")}
    schedules = import_module("deepspeed.runtime.lr_schedules")
    for name in ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR"):
        params[name.lower()] = keywords(getattr(schedules, name))
    return ["deepspeed", "torch"], {"sections": sections, "params": params}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        packages, names = globals()[sys.argv[1]]()
    releases = [f"{name} {metadata.version(name).partition('+')[0]}" for name in packages]
    json.dump({"source": ", ".join(releases), "names": names}, sys.stdout)

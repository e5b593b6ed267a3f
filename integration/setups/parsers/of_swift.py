"""Answers `survey.py` with ms-swift's parser, and a mock of the model that it would download."""

import os
from pathlib import Path
from unittest import mock

from common import batch, engine, isolate, lora, serve

isolate("datasets", "modelscope", "pandas", "pyarrow", "aiohttp", "kernels")
isolate("megatron", "mcore_bridge", "swift.megatron.init", "evalscope", "msgspec")

import torch  # noqa: E402
from swift import arguments  # noqa: E402
from swift.arguments.base_args import base_args, model_args  # noqa: E402
from swift.cli.main import parse_yaml_args  # noqa: E402
from swift.ray.megatron import driver_utils as ray  # noqa: E402
from swift.trainers.arguments import TrainArgumentsMixin  # noqa: E402
from swift.utils import parse_args  # noqa: E402

CLASSES = {"sft": "SftArguments", "pt": "PretrainArguments", "rlhf": "RLHFArguments"}
OBJECTIVES = {"cpo": "orpo", "simpo": "orpo", "rm": "reward", None: "sft"}
#: The methods of ms-swift's argument classes that load, start or write something.
SKIPPED = """
_import_external_plugins _init_adapters _init_ckpt_dir _init_device _add_version _init_swanlab
_init_external_vllm _check_grpo _init_metric _init_new_special_tokens _init_rope_scaling
"""


def _model(**given):
    info = mock.MagicMock(torch_dtype=torch.bfloat16, max_model_len=None, task_type="causal_lm")
    return info, mock.MagicMock(is_multimodal=False, template="default")


model_args.get_model_info_meta = _model
base_args.get_hub = mock.MagicMock()
arguments.SftArguments.get_quantization_config = TrainArgumentsMixin._init_liger = mock.Mock()
for _name in SKIPPED.split():
    for _class in (arguments.SftArguments, arguments.RLHFArguments):
        setattr(_class, _name, mock.Mock())


def parse(words):
    if not words[1:]:
        text = Path(words[0]).read_text(encoding="utf-8")
        tool = "megatron" if "micro_batch_size" in text else "swift"
        on_ray = ["--config"] * ("\ntrain:" in text)
        words = [tool, "rlhf" if "rlhf_type" in text else "sft", *on_ray, *words]
    elif words[0].endswith(".py"):
        words = ["swift", Path(words[0]).stem, *words[1:]]
    tool, task, *given = words
    if "--config" in given:
        _, groups, shared = ray.parse_ray_yaml(given[-1])
        given = ray._dict_to_argv(ray.merge_group_dict(shared, groups["train"]))
    parse_yaml_args(given)
    given = list(map(str, given))
    if tool == "megatron":
        return _megatron(task, given)
    args, _ = parse_args(getattr(arguments, CLASSES[task]), given)
    return {
        **_shared(args),
        **batch(args.training_args),
        "context_parallel": args.sequence_parallel_size,
        "tensor_parallel": args.deepspeed_autotp_size or 1,
        **engine(args.deepspeed, args.fsdp),
    }


def _megatron(task, given):
    from swift.megatron import arguments

    kind = getattr(arguments, f"Megatron{CLASSES[task]}")
    with mock.patch.object(kind, "__post_init__"):  # Which starts Megatron
        args, _ = parse_args(kind, given)
    return {
        **_shared(args),
        "batch_size": args.micro_batch_size,
        "tensor_parallel": args.tensor_model_parallel_size,
        "pipeline_parallel": args.pipeline_model_parallel_size,
        "context_parallel": args.context_parallel_size,
        "engine": "megatron",
    }


def _shared(args):
    loss, rank = getattr(args, "rlhf_type", None), args.lora_rank * ("lora" in args.tuner_type)
    targets = args.target_regex or args.target_modules
    settings = {
        "seq_len": (args.packing and args.packing_length) or args.max_length,
        "objective": OBJECTIVES.get(loss, loss),
        **lora(rank, targets, args.modules_to_save, args.quant_bits),
        "freeze_vision_tower": args.freeze_vit,
        "freeze_projector": args.freeze_aligner,
        "freeze_language_model": args.freeze_llm,
    }
    if loss == "grpo":
        settings["completion_len"] = args.max_completion_length
        settings["num_generations"] = args.num_generations
    return settings


# As on a first rank, which has no GPUs to count.
os.environ.update(RANK="0", LOCAL_RANK="0", SWIFT_SINGLE_DEVICE_MODE="1")
serve(parse)

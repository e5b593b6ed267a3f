"""Small models, and set-ups whose plans are held against real runs on the CPU."""

import json
from pathlib import Path
from typing import NamedTuple

from minimoment.tools.plan.job import build_job
from minimoment.tools.plan.planner import make_plan
from minimoment.tools.runconfig import read_setup

_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 5,
    "vocab_size": 2003,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOWS = ["sliding_attention", "sliding_attention", "full_attention"] * 2
MODELS = {
    "llama": {**_SIZES, "model_type": "llama"},
    "qwen2": {**_SIZES, "model_type": "qwen2", "tie_word_embeddings": True, "vocab_size": 6007},
    "large-head": {**_SIZES, "model_type": "llama", "vocab_size": 24001},
    "wide": {**_SIZES, "model_type": "llama", "hidden_size": 320, "intermediate_size": 864},
    "phi3": {**_SIZES, "model_type": "phi3"},
    "gemma3": {
        **_SIZES,
        "model_type": "gemma3_text",
        "head_dim": 32,
        "sliding_window": 32,
        "num_hidden_layers": 6,
        "layer_types": _WINDOWS,
    },
    "mixtral": {**_SIZES, "model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 4},
    "gpt2": {"model_type": "gpt2", "n_embd": 128, "n_head": 4, "n_layer": 5, "vocab_size": 2003},
}


class Case(NamedTuple):
    """A model, the flags of its plan, and the `zero_optimization` section if it has one.

    `chunk` replaces the tokens in each of `layerwise`'s chunks, so that a short run has several.
    Each keeps 5 KB of random state, which no plan counts, so tiny chunks distort the comparison.
    """

    model: str
    flags: str
    zero: dict | None = None
    chunk: int | None = None

    @property
    def label(self):
        zero = self.zero or {}
        words = [f"ZeRO-{zero['stage']}"] if zero else []
        words += [key for key in ("overlap_comm", "offload_optimizer") if key in zero]
        words += ["few live parameters"] * ("stage3_max_live_parameters" in zero)
        words += [f"chunks of {self.chunk}"] if self.chunk else []
        return ", ".join([*words, f"`{self.flags.replace(' true', '')}`"])

    def __str__(self):
        return f"{self.model}: {self.label}"


_CHECKPOINTS = "--gradient_checkpointing true"
_TWICE = "--gradient_accumulation_steps 2"
IN_BACKWARD = "--optim adamw_factored --optim_args step_in_backward=true,momentum=false,master_bits"
_SMALL_STEPS = f"--dtype bfloat16 {_TWICE} {IN_BACKWARD}"
_MUON = "--seq_len 8 --optim muon_factored"
ONE_PROCESS = [
    Case("llama", "--seq_len 256"),
    Case("llama", "--seq_len 16 --optim adamw_torch"),
    Case("llama", f"--seq_len 256 {_CHECKPOINTS} --optim adamw_mini {_TWICE}"),
    Case("llama", "--seq_len 256 --attn_implementation eager --lora_rank 8"),
    Case("llama", f"--seq_len 64 --bf16 true {_CHECKPOINTS}"),
    Case("llama", "--seq_len 64 --dtype bfloat16 --optim adamw_factored"),
    Case("llama", "--seq_len 16 --optim adamw_mini --step_in_backward true --max_grad_norm 0"),
    Case("qwen2", "--seq_len 16 --optim adamw_16bit_moment"),
    Case("qwen2", f"--seq_len 128 --batch_size 2 --lora_rank 16 --lora_dropout 0.1 {_CHECKPOINTS}"),
    Case("qwen2", "--seq_len 16 --optim adam_mini_package"),
    Case("gpt2", "--seq_len 128 --batch_size 2"),
    Case("gemma3", "--seq_len 256 --optim adafactor"),
    Case("mixtral", "--seq_len 128"),
    Case("phi3", f"--seq_len 128 --batch_size 2 {_CHECKPOINTS} --optim sgd"),
    Case("large-head", f"--seq_len 16 {_CHECKPOINTS} {_SMALL_STEPS}=16"),
    Case("llama", f"--seq_len 256 --bf16 true {_CHECKPOINTS} {_SMALL_STEPS}=20"),
    Case("qwen2", f"--seq_len 16 {_SMALL_STEPS}=20"),
    Case("llama", "--seq_len 16 --optim muon"),
    Case("llama", f"{_MUON} --optim_args moments=fp8"),
    Case("phi3", f"{_MUON} --dtype bfloat16"),
    Case("mixtral", _MUON),
    Case("llama", f"{_MUON} --optim_args step_in_backward=true"),
]
LAYERWISE = "--optim adamw_factored --optim_args layerwise=true"
_ONE_CARD = f"--dtype bfloat16 {LAYERWISE},momentum=false,master_bits=20"
_FIVE = "--gradient_accumulation_steps 5"
_NO_CLIP = "--max_grad_norm 0"
ALONE_LAYERWISE = [
    Case("llama", f"--seq_len 4200 {_TWICE} {LAYERWISE}"),
    Case("qwen2", f"--seq_len 16 {_TWICE} {_NO_CLIP} {_ONE_CARD}"),
    Case("llama", f"--seq_len 128 {LAYERWISE}"),
    Case("llama", f"--seq_len 640 {_TWICE} {_NO_CLIP} {LAYERWISE}"),
    Case("llama", f"--seq_len 16 {_FIVE} {LAYERWISE},clip=predicted"),
    Case("llama", f"--seq_len 64 --bf16 true {_TWICE} {_CHECKPOINTS} {LAYERWISE}", chunk=16),
    Case("llama", f"--seq_len 512 --lora_rank 8 {_FIVE} {_CHECKPOINTS} {LAYERWISE}", chunk=256),
    Case("large-head", f"--seq_len 16 {_TWICE} {_ONE_CARD}"),
    Case("large-head", f"--seq_len 128 {_NO_CLIP} {_ONE_CARD}", chunk=32),
    Case("qwen2", f"--seq_len 16 {_ONE_CARD}"),
    Case("qwen2", f"--seq_len 512 {_FIVE} {_ONE_CARD},clip=predicted", chunk=256),
    Case("wide", f"--seq_len 16 {_TWICE} {_NO_CLIP} {LAYERWISE} --optim adamw_16bit_moment"),
    Case("wide", f"--seq_len 8 {_TWICE} {LAYERWISE} --optim muon_factored"),
    Case("gpt2", f"--seq_len 128 --batch_size 2 {_TWICE} {LAYERWISE} --optim adamw_mini", chunk=64),
    Case("gemma3", f"--seq_len 1024 {_FIVE} {LAYERWISE}", chunk=512),
    Case("mixtral", f"--seq_len 32 {_TWICE} {_NO_CLIP} {LAYERWISE}"),
    Case("mixtral", f"--seq_len 256 {_FIVE} {LAYERWISE}", chunk=64),
]
_STAGE_2 = {"stage": 2, "reduce_bucket_size": 200_000}
_STAGE_3 = {
    "stage": 3,
    "reduce_bucket_size": 200_000,
    "stage3_prefetch_bucket_size": 50_000,
    "stage3_param_persistence_threshold": 1000,
}
_NARROW = {"stage3_max_live_parameters": 200_000, "stage3_max_reuse_distance": 200_000}
_FSDP = "--fsdp_version 2 --zero_stage"
RANKS = [
    Case("llama", "--seq_len 64"),
    Case("llama", "--seq_len 32", {**_STAGE_2, "stage": 1}),
    Case("llama", "--seq_len 128", _STAGE_2),
    Case("qwen2", f"--seq_len 16 --optim adamw_mini {_TWICE}", {**_STAGE_2, "overlap_comm": True}),
    Case("gpt2", "--seq_len 16 --bf16 true --optim adamw_torch", _STAGE_2),
    Case("llama", "--seq_len 64", {**_STAGE_2, "offload_optimizer": {"device": "cpu"}}),
    Case("llama", "--seq_len 128", _STAGE_3),
    Case("llama", "--seq_len 16 --bf16 true --optim adamw_mini", _STAGE_3 | _NARROW),
    Case("qwen2", f"--seq_len 64 {_CHECKPOINTS} --optim adamw_factored", _STAGE_3 | _NARROW),
    Case("phi3", f"--seq_len 64 --lora_rank 8 {_CHECKPOINTS}", _STAGE_3),
    Case("llama", f"--seq_len 128 {_FSDP} 3"),
    Case("qwen2", f"--seq_len 16 {_FSDP} 3 --optim adamw_mini {_CHECKPOINTS}"),
    Case("phi3", f"--seq_len 32 {_FSDP} 2 {_TWICE}"),
    Case("llama", f"--seq_len 32 {_FSDP} 3 --bf16 true"),
    Case("llama", "--seq_len 32 --fsdp_version 1 --zero_stage 3"),
    Case("llama", f"--seq_len 16 {_FSDP} 3 {_CHECKPOINTS} {_SMALL_STEPS}=16"),
    Case("qwen2", f"--seq_len 16 {_FSDP} 3 {_SMALL_STEPS}=20"),
    Case("llama", "--seq_len 256 --tensor_parallel 2"),
    Case("qwen2", f"--seq_len 128 --tensor_parallel 2 {_CHECKPOINTS} --bf16 true"),
    Case("large-head", f"--seq_len 8 --tensor_parallel 2 --optim adamw_torch {_TWICE}"),
    Case("phi3", "--seq_len 128 --batch_size 2 --tensor_parallel 2"),
    Case("llama", f"{_MUON} {_FSDP} 3"),
    Case("llama", _MUON),
    Case("llama", _MUON, _STAGE_2),
    Case("llama", _MUON, _STAGE_3 | _NARROW),
    Case("llama", f"{_MUON} --tensor_parallel 2"),
]
RANKS_LAYERWISE = [
    Case("wide", f"--seq_len 16 {_FIVE} {_ONE_CARD}"),
    Case("large-head", f"--seq_len 64 {_TWICE} {_NO_CLIP} {_ONE_CARD}", chunk=16),
    Case("qwen2", f"--seq_len 256 {_TWICE} {LAYERWISE}", chunk=64),
    Case("wide", f"--seq_len 16 {_FSDP} 3 {_FIVE} {_ONE_CARD}"),
    Case("large-head", f"--seq_len 128 {_FSDP} 3 {_TWICE} {_NO_CLIP} {_ONE_CARD}", chunk=16),
    Case("qwen2", f"--seq_len 16 {_FSDP} 3 {LAYERWISE},clip=predicted"),
    Case("wide", f"--seq_len 128 {_FSDP} 2 {_TWICE} --bf16 true {LAYERWISE}", chunk=32),
]
RANKS += RANKS_LAYERWISE
#: For the simulated GPU, which has neither autocast nor a fused attention.
SIMULATED = [
    Case("llama", f"--seq_len 96 {_FIVE} {_ONE_CARD}", chunk=32),
    Case("qwen2", f"--seq_len 16 {_TWICE} {_NO_CLIP} {_ONE_CARD}"),
    Case("llama", f"--seq_len 128 {LAYERWISE}"),
    Case("llama", f"--seq_len 640 {_TWICE} {_NO_CLIP} {LAYERWISE}"),
    Case("llama", f"--seq_len 16 {_FIVE} {_ONE_CARD},clip=predicted"),
    Case("llama", f"--seq_len 128 --lora_rank 8 {_FIVE} {_CHECKPOINTS} {LAYERWISE}", chunk=32),
    Case("large-head", f"--seq_len 128 {_TWICE} {_ONE_CARD}", chunk=32),
    Case("qwen2", f"--seq_len 128 {_TWICE} {_ONE_CARD},clip=predicted", chunk=32),
]
OFFLOAD = "--optim adamw_factored --optim_args offload=true"
_LEAST = f"--dtype bfloat16 {OFFLOAD},momentum=false,master_bits=20"
#: The tests run the first three.
SIMULATED_OFFLOAD = [
    Case("qwen2", f"--seq_len 16 {_TWICE} {_LEAST},clip=predicted"),
    Case("mixtral", f"--seq_len 16 {_LEAST}"),
    Case("llama", f"--seq_len 32 --lora_rank 8 --gradient_accumulation_steps 3 {OFFLOAD}"),
    Case("llama", f"--seq_len 16 {_LEAST}"),
    Case("llama", f"--seq_len 64 --gradient_accumulation_steps 3 {_LEAST}"),
    Case("llama", f"--seq_len 96 {_FIVE} {_LEAST},clip=predicted", chunk=32),
    Case("llama", f"--seq_len 640 {_TWICE} {_NO_CLIP} {OFFLOAD}"),
    Case("llama", f"--seq_len 256 {OFFLOAD},clip=predicted", chunk=64),
    Case("wide", f"--seq_len 16 {_FIVE} {OFFLOAD} --optim adamw_16bit_moment"),
    Case("wide", f"--seq_len 8 {_TWICE} {OFFLOAD} --optim muon_factored"),
    Case("large-head", f"--seq_len 128 {_FIVE} {_LEAST}", chunk=32),
    Case("qwen2", f"--seq_len 128 {_FIVE} {_LEAST}", chunk=32),
    Case("mixtral", f"--seq_len 128 {_FIVE} {OFFLOAD},clip=predicted"),
    Case("gemma3", f"--seq_len 128 --batch_size 2 {_TWICE} {OFFLOAD}"),
]
_GRPO = "--objective grpo --num_generations 2"
TRL_ONE_PROCESS = [
    Case("wide", "--objective dpo --seq_len 128"),
    Case("qwen2", f"--objective dpo --seq_len 96 --batch_size 2 {_CHECKPOINTS} --bf16 true"),
    Case("wide", "--objective dpo --seq_len 128 --lora_rank 8"),
    Case("wide", "--objective kto --seq_len 96 --batch_size 2"),
    Case("qwen2", "--objective orpo --seq_len 128"),
    Case("wide", "--objective reward --seq_len 128 --batch_size 2"),
    Case("wide", f"{_GRPO} --batch_size 4 --seq_len 56 --completion_len 8"),
    Case("qwen2", f"{_GRPO} --batch_size 2 --seq_len 56 --completion_len 8 --reference_model true"),
    Case(
        "wide",
        f"{_GRPO} --batch_size 1 --gradient_accumulation_steps 12 --seq_len 120 --completion_len 4 "
        f"--lora_rank 8 {_CHECKPOINTS}",
    ),
    Case("qwen2", "--framework trl --seq_len 256"),
]
TRL_RANKS = [
    Case("wide", "--objective dpo --seq_len 64"),
    Case("wide", "--objective dpo --seq_len 64", _STAGE_2),
    Case("wide", f"--objective dpo --seq_len 64 {_CHECKPOINTS}", _STAGE_3),
    Case("wide", f"{_GRPO} --batch_size 2 --seq_len 44 --completion_len 4"),
    Case("wide", f"{_GRPO} --batch_size 2 --seq_len 44 --completion_len 4", _STAGE_3),
    Case("wide", f"{_GRPO} --batch_size 1 --seq_len 44 --completion_len 4 {_TWICE}", _STAGE_3),
]
#: Their measured peaks, by TRL's release. `make planning-objectives` writes them.
TRL_PEAKS = Path(__file__).with_name("trl_peaks.json")


def write_model(folder, name, **changes):
    path = Path(folder, name)
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps({**MODELS.get(name, {}), **changes}))
    return path


def plan_of(*words):
    """The plan for the words of a command line. A string is split at its spaces."""
    return make_plan(build_job(setup_of(*words)))


def setup_of(*words):
    return read_setup([], " ".join(map(str, words)).split())


def job_for(case, folder, ranks):
    """The case's job on the CPU, and its DeepSpeed file."""
    flags = f"--model {write_model(folder, case.model)} --use_cpu true --gpus {ranks}"
    flags += " --per_device_train_batch_size 1" * ("--batch_size" not in case.flags)
    file = None
    if case.zero:
        file = Path(folder, "deepspeed.json")
        auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        config = {**dict.fromkeys(auto, "auto"), "bf16": {"enabled": "auto"}}
        config |= {"zero_force_ds_cpu_optimizer": False, "zero_optimization": case.zero}
        file.write_text(json.dumps(config))
        flags += f" --deepspeed {file}"
    return build_job(setup_of(flags, case.flags)), file

"""Keys and arguments that do not exist."""

import re
from difflib import get_close_matches

from minimoment.doctor.evidence import source
from minimoment.doctor.rule import Problem, Problems, RunCase, certain, rule
from minimoment.runconfig.translate.deepspeed import ZERO, get

# What any release of DeepSpeed from 0.11 to 0.20 reads.
_TOP_KEYS = """
activation_checkpointing aio allgather_size amp autotuning bf16 bfloat16 checkpoint comet
comms_logger communication_data_type compile compression_training csv_monitor curriculum_learning
data_efficiency data_parallel_size data_types dataloader_drop_last datastates_ckpt
deterministic_mode disable_allgather disable_python_gc dump_state eigenvalue elasticity
expert_parallel flops_profiler fp16 gradient_accumulation_steps gradient_allreduce_op
gradient_clipping gradient_predivide_factor graph_harvesting hybrid_engine log_level
managed_gradient_accumulation memory_breakdown nebula optimizer pipeline prescale_gradients
progressive_layer_drop quantization quantize_training scheduler
seq_parallel_communication_data_type sequence_parallel_size sparse_attention sparse_gradients
steps_per_print tensor_parallel tensorboard timers torch_autocast train_batch_size
train_micro_batch_size_per_gpu use_data_before_expert_parallelism vocabulary_size
wall_clock_breakdown wandb weight_quantization zero_allow_untested_optimizer
zero_force_ds_cpu_optimizer zero_optimization
""".split()  # noqa: SIM905
_STAGE3_KEYS = """
allgather_sequential gather_16bit_weights_on_model_save max_live_parameters max_reuse_distance
model_persistence_threshold module_granularity_threshold param_persistence_threshold
prefetch_bucket_size use_all_reduce_for_fetch_params
""".split()  # noqa: SIM905
_ZERO_KEYS = """
allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients cpu_offload
cpu_offload_param cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks
ignore_unused_parameters leaf_module legacy_stage1 load_from_fp32_weights log_trace_cache_warnings
memory_efficient_linear mics_hierarchical_params_gather mics_shard_size offload_optimizer
offload_param overlap_comm override_module_apply parameter_alignment pipeline_loading_checkpoint
reduce_bucket_size reduce_scatter reflow retain_gpu_grad_partition_until_step round_robin_gradients
save_muon_momentum_buffer_in_memory stage stage3_gather_fp16_weights_on_model_save sub_group_size
use_multi_rank_bucket_allreduce zenflow zero_hpz_partition_size zero_quantized_gradients
zero_quantized_nontrainable_weights zero_quantized_weights zeropp_loco_param
""".split()  # noqa: SIM905
_ZERO_KEYS += [*_STAGE3_KEYS, *(f"stage3_{key}" for key in _STAGE3_KEYS)]
_MOST_REPORTED = 20

#: The first release of transformers without an argument, and what to write instead.
_REMOVED = {
    "evaluation_strategy": ("4.51.0", "Rename it to eval_strategy."),
    "overwrite_output_dir": ("5.0.0", "Remove it."),
    "save_safetensors": ("5.0.0", "Remove it."),
    "no_cuda": ("5.0.0", "Rename it to use_cpu."),
    "group_by_length": ("5.2.0", "Write train_sampling_strategy group_by_length."),
    "warmup_ratio": ("5.15.0", "Give the same fraction to warmup_steps."),
    "logging_dir": ("5.15.0", "Remove it."),
}
_REDEFINED = {
    "llamafactory": ("overwrite_output_dir",),
    "swift": ("warmup_ratio", "logging_dir", "group_by_length"),
    "paddlenlp": tuple(_REMOVED),
}


@rule(
    "A key of the DeepSpeed JSON is misspelt or misplaced. DeepSpeed ignores one at the top level "
    "in silence, and refuses one inside `zero_optimization`.",
    "Correct the key, or remove it.",
    source("deepspeed", "config.py"),
    source("deepspeed", "config_utils.py"),
)
def unknown_key(case: RunCase) -> Problems:
    config = case.setup.deepspeed
    if not config or config.source != "json":
        return
    # People write comments as keys, since JSON has none.
    unknown = [key for key in config.written if key not in _TOP_KEYS]
    for key in [key for key in unknown if not re.match(r"[_#/$]|comment", key)][:_MOST_REPORTED]:
        fix = _mend(key, _TOP_KEYS, _ZERO_KEYS, f'inside "{ZERO}"')
        message = "DeepSpeed does not read this key here, and will not say so."
        yield Problem("error" if fix else "warning", config.origin(key), message, fix)
    unknown = [key for key in get(config.written, ZERO, {}) if key not in _ZERO_KEYS]
    for key in unknown[:_MOST_REPORTED]:
        fix = _mend(key, _ZERO_KEYS, _TOP_KEYS, "to the top level")
        # It drops every "auto" before it looks at the keys.
        action = "ignore" if config.written[ZERO][key] == "auto" else "refuse"
        message = f"DeepSpeed 0.20 and earlier do not know this key here, and will {action} it."
        yield Problem("error" if fix else "warning", config.origin(f"{ZERO}.{key}"), message, fix)


def _mend(key: str, here: list[str], there: list[str], place: str) -> str:
    close = get_close_matches(key.lower()[:100], [*here, *there], n=1, cutoff=0.8)
    if not close:
        return ""
    if close[0] in here:
        return f'Did you mean "{close[0]}"?'
    return f"Move it {place}" + ("." if close[0] == key else f', as "{close[0]}".')


@rule(
    "This release of transformers no longer has an argument, such as `evaluation_strategy` or "
    "`warmup_ratio`, and the framework does not redefine it.",
    "Use the argument that replaced it.",
    source("transformers", "training_args.py"),
)
def argument_removed(case: RunCase) -> Problems:
    framework, release = case.setup.framework, case.transformers
    for name, (gone, fix) in _REMOVED.items():
        if name not in case.arguments or name in _REDEFINED.get(framework, ()):
            continue
        if (affected := release.within(gone)) is False:
            continue
        here = f"{release} will refuse" if affected else "Later releases refuse"
        message = f"transformers removed this argument in {gone}. {here} it"
        if framework == "trainer":
            message += ", unless the script defines it."
        elif not release.given:
            # These pin their own transformers, which need not be the one that is installed here.
            affected, message = None, f"{message}. Give the run's own release with --versions."
        else:
            message += "."
        yield Problem(certain(affected), case.arguments[name].origin, message, fix)

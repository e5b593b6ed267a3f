"""LLaMA-Factory."""

from typing import TYPE_CHECKING

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks._base import TrainingFramework, objective, renamed
from minimoment.tools.runconfig.frameworks._writers import attention, no_key, switches, tuner
from minimoment.tools.runconfig.origins import assumed
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.values import when_on

if TYPE_CHECKING:
    from minimoment.tools.runconfig.merge.resolution import Resolution

ARGUMENTS = """
# LLaMA-Factory 0.9
adapter_folder additional_target apollo_layerwise? apollo_proj apollo_proj_type apollo_rank
apollo_scale apollo_scale_front? apollo_scale_type apollo_target apollo_update_interval asft_alpha
audio_sampling_rate badam_mask_mode badam_mode badam_start_block badam_switch_interval
badam_switch_mode badam_update_ratio badam_verbose bf16_mixed buffer_size compute_accuracy?
context_parallel_size create_new_adapter? cutoff_len data_shared_file_system? dataset dataset_dir
default_system disable_gradient_checkpointing? disable_shuffling? do_sample? double_quantization?
dpo_label_smoothing eaft_alpha early_stopping_steps enable_liger_kernel? enable_thinking?
enable_torch_profiler? eval_dataset eval_num_beams eval_on_each_dataset? expert_model_parallel_size
export_device export_dir export_hub_model_id export_legacy_format? export_quantization_bit
export_quantization_dataset export_quantization_maxlen export_quantization_nsamples export_size
flash_attn fp8_backend fp8_enable_fsdp_float8_all_gather? freeze_language_model?
freeze_multi_modal_projector? freeze_trainable_layers freeze_vision_tower? galore_layerwise?
galore_proj_type galore_rank galore_scale galore_target galore_update_interval hf_hub_token
hyper_parallel_args hyper_parallel_cp_size ignore_pad_token_for_loss? image_min_pixels
include_effective_tokens_per_second? infer_backend infer_dtype init_special_tokens interleave_probs
kt_config kt_cpu_activation kt_expert_checkpoint_path kt_lora_expert_intermediate_size
kt_lora_expert_num kt_non_expert_weight_path kt_use_lora_experts? kt_weight_path kto_chosen_weight
kto_rejected_weight ld_alpha length_penalty lora_rank lora_target loraplus_lr_embedding
loraplus_lr_ratio mask_history? master_addr master_port max_new_tokens max_samples media_dir
mix_strategy module_dropout moe_aux_loss_coef ms_hub_token neat_packing? num_beams offload_folder
oft_block_size oft_rank oft_target om_hub_token packing? pipeline_model_parallel_size pissa_convert?
pissa_init? pissa_iter placement_strategy plot_loss? ppo_buffer_size ppo_epochs ppo_score_norm?
ppo_target ppo_whiten_rewards? pref_bco_weight pref_beta pref_ftx pref_loss preprocessing_batch_size
preserve_thinking? print_param_status? profile_modules profiler_active_steps profiler_output_dir
profiler_profile_memory? profiler_record_shapes? profiler_repeat profiler_wait_steps
profiler_warmup_steps profiler_with_stack? pure_bf16? quantization_bit quantization_device_map
quantization_type ray_init_kwargs ray_num_workers ray_run_name recompute_granularity
ref_model_adapters ref_model_quantization_bit repetition_penalty resources_per_worker
reward_model_adapters reward_model_quantization_bit reward_model_type rope_scaling sglang_config
sglang_lora_backend sglang_maxlen sglang_mem_fraction sglang_tp_size simpo_gamma
skip_special_tokens? split_special_tokens? streaming? swanlab_api_key swanlab_lark_secret
swanlab_lark_webhook_url swanlab_logdir swanlab_mode swanlab_project swanlab_run_name
swanlab_workspace temperature template tensor_model_parallel_size tokenized_path tool_format top_k
top_p train_from_scratch? train_on_prompt? upcast_lmhead_output? use_adam_mini? use_apollo?
use_badam? use_galore? use_kv_cache? use_mca? use_megatron_bridge? use_muon? use_reentrant_gc?
use_swanlab? use_unsloth? val_size video_min_pixels vllm_config vllm_enforce_eager? vllm_gpu_util
vllm_max_lora_rank vllm_maxlen FORCE_TORCHRUN OPTIM_TORCH USE_MCA USE_MEGATRON_BRIDGE
# Those that it shares with other scripts, in this release or in earlier ones
lora_dropout max_source_length max_target_length model_name_or_path
"""
UNMODELLED = """
adapter_name_or_path add_special_tokens add_tokens crop_to_patches? finetuning_type=full,freeze,lora
fp8? freeze_extra_modules image_do_pan_and_scan? image_max_pixels mixture_of_depths
new_special_tokens_config quantization_method=bnb,bitsandbytes ref_model resize_vocab? reward_model
stage=pt,sft,dpo,kto,rm upcast_layernorm? use_asft_loss? use_audio_in_video? use_dft_loss?
use_eaft_loss? use_hyper_parallel? use_kt? use_llama_pro? video_fps video_max_pixels video_maxlen
"""
SAVERS = "freeze_trainable_modules=all shift_attn? use_unsloth_gc? use_v1_kernels?"

_EARLY = assumed("float32", "train_bash.py is early LLaMA-Factory, which before 0.5 cast them")
_OPTIMIZERS = {
    "use_galore": "galore_adamw",
    "use_apollo": "apollo_adamw",
    "use_badam": "badam",
    "use_adam_mini": "adam_mini_package",
    "use_muon": "muon",
}
#: Its usual parser refuses these, so they mean that one of its Megatron back ends runs.
_MEGATRON_KEYS = tuple(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
_MEGATRON_SWITCHES = ("USE_MCA", "USE_MEGATRON_BRIDGE", "use_mca", "use_megatron_bridge")


def _expandable_segments(run: "Resolution") -> bool:
    """Its command sets them for the ranks that it starts."""
    ranks = run["gpus"] > 1 or run.arguments.on("FORCE_TORCHRUN")
    wanted = run.arguments.value(values.switch, "OPTIM_TORCH", otherwise=True)
    return bool(ranks and wanted and not run.sources.launched_by)


def _write_dtype(new: RunSettings) -> dict[str, object]:
    """It loads the weights as they were saved, and can only be kept from lifting them."""
    return {"pure_bf16": True} if (new.trainable_dtype or new.dtype) == "bfloat16" else {}


def _write_optimizer(new: RunSettings) -> dict[str, object]:
    own = switches("requested_optim", **_OPTIMIZERS)(new)
    return own if any(own.values()) else {"optim": new.requested_optim, **own}


FRAMEWORK = TrainingFramework(
    name="llamafactory",
    title="LLaMA-Factory",
    precedence=1,
    arguments=ARGUMENTS,
    unmodelled=UNMODELLED,
    savers=SAVERS,
    adapt=lambda layer: renamed(
        layer, max_length="generation_max_length", mixed_precision="bf16_mixed"
    ),
    sure_signs={"finetuning_type"},
    signs={"cutoff_len", "use_adam_mini", "pure_bf16", "plot_loss", "pref_beta"},
    commands={"llamafactory-cli": ("train",), "lmf": ("train",)},
    entry_points=r"llamafactory[./]launcher|train_bash\.py$",
    launches_itself=True,
    one_rank="FORCE_TORCHRUN",
    strict=True,
    upcasts=True,
    sixteen_bit_weights="--pure_bf16 true",
    no_checkpointing="disable_gradient_checkpointing",
    keys={
        "model_name_or_path": "model",
        "stage": ("objective", objective),
        "pref_loss": ("reference_free", lambda loss: loss in ("orpo", "simpo")),
        "ref_model": ("reference_model", lambda _: True),
        "finetuning_type": "tuner",
        "additional_target": "modules_to_save",
        "freeze_multi_modal_projector": "freeze_projector",
        "freeze_trainable_layers": "trainable_layers",
        "flash_attn": "attn_implementation",
        "upcast_lmhead_output": ("logits_dtype", when_on("float32", None)),
        **dict.fromkeys(("enable_liger_kernel", "use_unsloth"), ("chunked_loss", when_on(True))),
        **{key: ("requested_optim", when_on(name)) for key, name in _OPTIMIZERS.items()},
        **dict.fromkeys(_MEGATRON_SWITCHES, ("megatron", when_on(True))),
        "tensor_model_parallel_size": "tensor_parallel",
        "pipeline_model_parallel_size": "pipeline_parallel",
        "ray_num_workers": "gpus",
        "cutoff_len": "seq_len",
    },
    defaults={
        "tuner": "lora",
        "lora_target": (),
        **dict.fromkeys(("freeze_vision_tower", "freeze_projector"), True),
        "double_quantization": True,
        "gradient_checkpointing": True,
        "logits_dtype": lambda run: _EARLY if run.sources.program == "train_bash.py" else None,
        "megatron": lambda run: run.arguments.find(lambda _: True, *_MEGATRON_KEYS) or False,
        "expandable_segments": _expandable_segments,
        "seq_len": 2048,
    },
    writes={
        "lora_rank": tuner("finetuning_type", "lora_rank"),
        "lora_target": lambda new: {"lora_target": ",".join(new.lora_target) or "all"},
        "modules_to_save": lambda new: {"additional_target": ",".join(new.modules_to_save) or None},
        "quantization_bit": lambda new: {"quantization_bit": new.quantization_bit or None},
        "double_quantization": "double_quantization",
        "freeze_vision_tower": "freeze_vision_tower",
        "freeze_projector": "freeze_multi_modal_projector",
        "freeze_language_model": "freeze_language_model",
        **dict.fromkeys(("dtype", "trainable_dtype"), _write_dtype),
        "gradient_checkpointing": switches(
            "gradient_checkpointing", disable_gradient_checkpointing=False
        ),
        "attn_implementation": attention("flash_attn", flash="fa2", eager="disabled"),
        "logits_dtype": switches("logits_dtype", upcast_lmhead_output="float32"),
        "chunked_loss": "enable_liger_kernel",
        "requested_optim": _write_optimizer,
        "tensor_parallel": no_key,
        "seq_len": "cutoff_len",
    },
)

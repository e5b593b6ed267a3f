"""The Trainer of transformers, with TRL and widely copied scripts. The others build on it."""

import re
from typing import TYPE_CHECKING

from minimoment.runconfig import values
from minimoment.runconfig.frameworks._base import TrainingFramework
from minimoment.runconfig.origins import Sourced, assumed, default
from minimoment.runconfig.values import when_on

if TYPE_CHECKING:
    from minimoment.runconfig.merge.resolution import Resolution

ARGUMENTS = """
# transformers 4.44 to 5.27
accelerator_config activation_checkpointing? activation_checkpointing_kwargs adafactor? adam_beta1
adam_beta2 adam_epsilon auto_find_batch_size? average_tokens_across_devices? batch_eval_metrics?
bf16? bf16_full_eval? data_seed dataloader_drop_last? dataloader_in_order?
dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers?
dataloader_pin_memory? dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers?
ddp_bucket_cap_mb ddp_find_unused_parameters? ddp_static_graph? ddp_timeout debug deepspeed
disable_tqdm? dispatch_batches? do_eval? do_predict? do_train? enable_jit_checkpoint?
eval_accumulation_steps eval_delay eval_do_concat_batches? eval_on_start? eval_steps eval_strategy
eval_use_gather_object? evaluation_strategy fp16? fp16_backend fp16_full_eval? fp16_opt_level fsdp
fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap full_determinism?
generation_config generation_max_length generation_num_beams gradient_accumulation_steps
gradient_checkpointing? gradient_checkpointing_kwargs greater_is_better? group_by_length?
half_precision_backend hub_always_push? hub_model_id hub_private_repo? hub_revision hub_strategy
hub_token ignore_data_skip? include_for_metrics include_inputs_for_metrics?
include_num_input_tokens_seen include_tokens_per_second? jit_mode_eval? label_names
label_smoothing_factor learning_rate length_column_name liger_kernel_config load_best_model_at_end?
local_rank log_level log_level_replica log_on_each_node? logging_dir logging_first_step?
logging_nan_inf_filter? logging_steps logging_strategy lr_scheduler_kwargs lr_scheduler_type
max_grad_norm max_steps metric_for_best_model mp_parameters neftune_noise_alpha no_cuda?
num_train_epochs optim optim_args optim_target_modules output_dir overwrite_output_dir?
parallelism_config past_index per_device_eval_batch_size per_device_train_batch_size
per_gpu_eval_batch_size per_gpu_train_batch_size predict_with_generate? prediction_loss_only?
project push_to_hub? push_to_hub_model_id push_to_hub_organization push_to_hub_token ray_scope
remove_unused_columns? report_to restore_callback_states_from_checkpoint? resume_from_checkpoint
run_name save_on_each_node? save_only_model? save_safetensors? save_steps save_strategy
save_total_limit seed skip_memory_metrics? sortish_sampler? split_batches? tf32? torch_compile?
torch_compile_backend torch_compile_mode torch_empty_cache_steps torchdynamo tp_size
tpu_metrics_debug? tpu_num_cores trackio_bucket_id trackio_space_id trackio_static_space_id
train_sampling_strategy use_cache? use_cpu? use_ipex? use_legacy_prediction_loop? use_liger_kernel?
use_mps_device? warmup_ratio warmup_steps weight_decay
# TRL
activation_offloading? assistant_only_loss? attn_implementation bnb_4bit_quant_storage
bnb_4bit_quant_type chat_template_path columns completion_only_loss? data_dir data_files
dataset_config dataset_kwargs dataset_name dataset_num_proc dataset_streaming? dataset_test_split
dataset_text_field dataset_train_split datasets dtype eos_token eval_packing? fraction
ignore_bias_buffers? load_in_4bit? load_in_8bit? lora_alpha lora_dropout lora_modules_to_save lora_r
lora_target_modules lora_target_parameters lora_task_type loss_type max_length model_init_kwargs
model_name_or_path model_revision name packing? packing_strategy pad_to_multiple_of pad_token
padding_free? path router_aux_loss_coef shuffle_dataset? split streaming? test_split_size
truncation_mode trust_remote_code? use_bnb_nested_quant? use_dora? use_peft? use_rslora?
# Earlier releases of those, and widely copied training scripts
bits block_size config config_name data_path dataset_config_name deepspeed_config
deepspeed_config_path eval_data_path lazy_preprocess? lora? lora_enable? lora_r max_source_length
max_target_length model_id_or_path model_max_length q_lora? sft_type tokenizer_name train_file
train_type use_flash_attention? use_flash_attn? use_fused_head_and_loss_fn?
use_fused_linear_cross_entropy? use_lora? validation_file
"""
_LORA = when_on("lora", "full")


def _lora_rank(run: "Resolution") -> int:
    """The defaults of Qwen's and LLaVA's scripts, and of TRL."""
    if run.arguments.on("use_lora", "lora_enable"):
        return 64
    return 16 if "use_peft" in run.arguments else 8


def _lora_target(run: "Resolution") -> Sourced | tuple[()]:
    return assumed((), "every linear layer but the output head") if run["lora_rank"] else ()


def _modules_to_save(run: "Resolution") -> Sourced | tuple[()]:
    """The first Qwen's finetune.py trains both embeddings unless the model's path says "chat"."""
    model, switch = (run["model"] or "").lower(), run.arguments.on("use_lora")
    base = re.search(r"qwen-\d", model) and "chat" not in model
    if not (switch and base and run.sources.program == "finetune.py") or run["quantization_bit"]:
        return ()
    return Sourced(("embed_tokens", "lm_head"), switch.origin)


FRAMEWORK = TrainingFramework(
    name="trainer",
    title="the Trainer",
    precedence=3,
    arguments=ARGUMENTS,
    commands={"trl": ("sft", "dpo", "kto", "reward")},
    keys={
        "model_name_or_path": "model",
        **dict.fromkeys(("lora", "use_lora", "use_peft", "lora_enable"), ("tuner", _LORA)),
        "lora_r": "lora_rank",
        "lora_target_modules": "lora_target",
        "lora_modules_to_save": "modules_to_save",
        "bits": "quantization_bit",
        **dict.fromkeys(("load_in_4bit", "q_lora"), ("quantization_bit", when_on(4))),
        "load_in_8bit": ("quantization_bit", when_on(8)),
        "use_bnb_nested_quant": "double_quantization",
        "torch_dtype": "dtype",
        "activation_checkpointing": ("gradient_checkpointing", values.switch),
        "gradient_checkpointing": ("gradient_checkpointing", values.switch),
        "use_flash_attention": ("attn_implementation", when_on("flash", "eager")),
        "use_flash_attn": ("attn_implementation", when_on("flash", "eager")),
        "use_liger_kernel": ("chunked_loss", when_on(True)),
        "loss_type": ("chunked_loss", lambda name: True if name == "chunked_nll" else ...),
        "optim": ("requested_optim", values.word),
        "per_device_train_batch_size": "batch_size",
        **dict.fromkeys(("max_seq_length", "model_max_length", "max_length"), "seq_len"),
        "block_size": "seq_len",
    },
    defaults={
        **dict.fromkeys(("model", "gpu_memory"), default(None, "not given")),
        **dict.fromkeys(("mixed_precision", "grad_dtype", "logits_dtype"), None),
        **dict.fromkeys(("double_quantization", "gradient_checkpointing"), False),
        **dict.fromkeys(("chunked_loss", "step_in_backward"), False),
        **dict.fromkeys(("tensor_parallel", "pipeline_parallel", "gradient_accumulation_steps"), 1),
        "tuner": "full",
        "lora_rank": _lora_rank,
        "lora_target": _lora_target,
        "lora_dropout": 0.0,
        "modules_to_save": _modules_to_save,
        "quantization_bit": 0,
        "dtype": lambda run: assumed(run.model_dtype, "the dtype in the model's config"),
        "attn_implementation": "sdpa",
        "requested_optim": "adamw_torch_fused",
        "optim_args": "",
        "learning_rate": 5e-5,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "adam_epsilon": 1e-8,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "batch_size": 8,
        "seq_len": assumed(2048, "no --seq_len was given"),
    },
)

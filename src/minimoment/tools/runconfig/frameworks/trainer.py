"""The Trainer of transformers, with widely copied scripts. The others build on it."""

import re
from typing import TYPE_CHECKING

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Layer
from minimoment.tools.runconfig.frameworks._base import TrainingFramework, renamed
from minimoment.tools.runconfig.frameworks._writers import switches
from minimoment.tools.runconfig.origins import Sourced, assumed, default
from minimoment.tools.runconfig.values import when_on

if TYPE_CHECKING:
    from minimoment.tools.runconfig.merge.resolution import Resolution

ARGUMENTS = """
# transformers 4.44 to 5.27
accelerator_config activation_checkpointing? adam_beta1 adam_beta2 adam_epsilon
average_tokens_across_devices? batch_eval_metrics? bf16? bf16_full_eval? data_seed
dataloader_drop_last? dataloader_in_order? dataloader_multiprocessing_context dataloader_num_workers
dataloader_persistent_workers? dataloader_pin_memory? dataloader_prefetch_factor ddp_backend
ddp_broadcast_buffers? ddp_bucket_cap_mb ddp_find_unused_parameters? ddp_static_graph? ddp_timeout
debug deepspeed disable_tqdm? dispatch_batches? do_eval? do_predict? do_train?
enable_jit_checkpoint? eval_accumulation_steps eval_delay eval_do_concat_batches? eval_on_start?
eval_steps eval_strategy eval_use_gather_object? evaluation_strategy fp16? fp16_backend
fp16_full_eval? fp16_opt_level fsdp fsdp_config fsdp_min_num_params
fsdp_transformer_layer_cls_to_wrap full_determinism? generation_config generation_max_length
generation_num_beams gradient_accumulation_steps gradient_checkpointing?
gradient_checkpointing_kwargs greater_is_better? group_by_length? half_precision_backend
hub_always_push? hub_model_id hub_private_repo? hub_revision hub_strategy hub_token
ignore_data_skip? include_for_metrics include_inputs_for_metrics? include_num_input_tokens_seen
include_tokens_per_second? jit_mode_eval? label_names learning_rate length_column_name
load_best_model_at_end? local_rank log_level log_level_replica log_on_each_node? logging_dir
logging_first_step? logging_nan_inf_filter? logging_steps logging_strategy lr_scheduler_kwargs
lr_scheduler_type max_grad_norm max_steps metric_for_best_model neftune_noise_alpha no_cuda?
num_train_epochs optim optim_args optim_target_modules output_dir overwrite_output_dir? past_index
per_device_eval_batch_size per_device_train_batch_size per_gpu_eval_batch_size
per_gpu_train_batch_size predict_with_generate? prediction_loss_only? project push_to_hub?
push_to_hub_model_id push_to_hub_organization push_to_hub_token ray_scope remove_unused_columns?
report_to restore_callback_states_from_checkpoint? resume_from_checkpoint run_name
save_on_each_node? save_only_model? save_safetensors? save_steps save_strategy save_total_limit seed
skip_memory_metrics? sortish_sampler? tf32? torch_empty_cache_steps tp_size tpu_metrics_debug?
tpu_num_cores trackio_bucket_id trackio_space_id trackio_static_space_id train_sampling_strategy
use_cache? use_cpu? use_ipex? use_legacy_prediction_loop? use_liger_kernel? use_mps_device?
warmup_ratio warmup_steps weight_decay
parallelism_config.cp_backend parallelism_config.cp_size parallelism_config.dp_shard_size
parallelism_config.sp_backend parallelism_config.sp_size parallelism_config.tp_size
# The environment
ASCEND_RT_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES NNODES NPROC_PER_NODE PYTORCH_ALLOC_CONF
PYTORCH_CUDA_ALLOC_CONF
"""
#: What scripts add to the Trainer's own arguments.
OF_SCRIPTS = """
# What loads the model in most of them, TRL's among them
attn_implementation bnb_4bit_quant_storage bnb_4bit_quant_type dtype load_in_4bit? load_in_8bit?
lora_alpha lora_dropout lora_modules_to_save lora_r lora_target_modules max_length
model_name_or_path model_revision torch_dtype trust_remote_code? use_bnb_nested_quant? use_rslora?
# Earlier releases of those, and widely copied training scripts
bits block_size cache_dir config config_name data_path dataset_config_name dataset_name
deepspeed_config deepspeed_config_path eval_data_path keep_linebreaks? lazy_preprocess? lora?
lora_enable? low_cpu_mem_usage? max_eval_samples max_seq_length max_source_length max_target_length
max_train_samples model_max_length overwrite_cache? preprocessing_num_workers q_lora? token
tokenizer_name train_file use_auth_token? use_fast_tokenizer? use_flash_attention? use_flash_attn?
use_fused_head_and_loss_fn? use_fused_linear_cross_entropy? use_lora? validation_file
validation_split_percentage
"""
UNMODELLED = """
activation_checkpointing_kwargs label_smoothing_factor liger_kernel_config mp_parameters
parallelism_config.dp_replicate_size=1 use_dora?
"""
SAVERS = """
adafactor? auto_find_batch_size? split_batches? torch_compile? torch_compile_backend
torch_compile_mode torchdynamo
"""
_UNDER_THEIR_OWN_NAMES = (
    *("gradient_checkpointing", "gradient_accumulation_steps", "optim_args", "learning_rate"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm"),
)
_LORA = when_on("lora", "full")


def _adapt(written: Layer) -> Layer:
    """Beside a batch for one GPU, a script's batch_size is that of a whole step."""
    if written.keys() & {"per_device_train_batch_size", "micro_batch_size"}:
        return renamed(written, batch_size="step_batch_size")
    return written


def _lora_rank(run: "Resolution") -> int:
    """The defaults of Qwen's and LLaVA's scripts, and PEFT's."""
    return 64 if run.arguments.on("use_lora", "lora_enable") else 8


def _lora_target(run: "Resolution") -> Sourced | tuple[()]:
    return assumed((), "every linear layer but the output head") if run["lora_rank"] else ()


def _modules_to_save(run: "Resolution") -> Sourced | tuple[()]:
    """The first Qwen's finetune.py trains both embeddings unless the model's path says "chat"."""
    model, switch = (run["model"] or "").lower(), run.arguments.on("use_lora")
    base = re.search(r"qwen-\d", model) and "chat" not in model
    if not (switch and base and run.sources.program == "finetune.py") or run["quantization_bit"]:
        return ()
    return Sourced(("embed_tokens", "lm_head"), switch.origin)


def _expands(options: object) -> bool:
    return bool(re.search(r"expandable_segments\s*:\s*True", str(options)))


FRAMEWORK = TrainingFramework(
    name="trainer",
    title="the Trainer",
    precedence=3,
    arguments=ARGUMENTS + OF_SCRIPTS,
    unmodelled=UNMODELLED,
    savers=SAVERS,
    adapt=_adapt,
    objective_by_command=True,
    keys={
        "model_name_or_path": "model",
        **dict.fromkeys(("lora", "use_lora", "lora_enable"), ("tuner", _LORA)),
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
        "optim": ("requested_optim", values.word),
        **dict.fromkeys(("tp_size", "parallelism_config.tp_size"), "tensor_parallel"),
        "parallelism_config.cp_size": ("context_parallel", values.split),
        "parallelism_config.sp_size": ("context_parallel", values.split),
        "parallelism_config.dp_shard_size": "shard_group",
        "PYTORCH_ALLOC_CONF": ("expandable_segments", _expands),
        "PYTORCH_CUDA_ALLOC_CONF": ("expandable_segments", _expands),
        **dict.fromkeys(("per_device_train_batch_size", "per_gpu_train_batch_size"), "batch_size"),
        **dict.fromkeys(("max_seq_length", "model_max_length", "max_length"), "seq_len"),
        "block_size": "seq_len",
    },
    defaults={
        **dict.fromkeys(("model", "gpu_memory", "gpu"), default(None, "not given")),
        **dict.fromkeys(("mixed_precision", "grad_dtype", "logits_dtype"), None),
        **dict.fromkeys(("double_quantization", "gradient_checkpointing"), False),
        **dict.fromkeys(("chunked_loss", "step_in_backward"), False),
        **dict.fromkeys(("tensor_parallel", "pipeline_parallel", "gradient_accumulation_steps"), 1),
        **dict.fromkeys(("freeze_vision_tower", "freeze_projector"), False),
        **dict.fromkeys(("freeze_language_model", "device_map", "expandable_segments"), False),
        "context_parallel": 1,
        "megatron": False,
        "global_batch_size": None,
        "fsdp_version": 2,
        "trainable_dtype": None,
        "trainable_layers": 2,  # Of the "freeze" tuner
        "objective": "sft",
        "num_generations": 8,
        "completion_len": 512,
        "kl_weight": 0.0,
        "vllm_utilization": 0.3,
        "vllm_sleeps": False,
        "tuner": "full",
        "lora_rank": _lora_rank,
        "lora_target": _lora_target,
        "lora_dropout": 0.0,
        "modules_to_save": _modules_to_save,
        "quantization_bit": 0,
        "dtype": lambda run: run.saved_dtype,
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
    writes={
        "model": "model_name_or_path",
        "mixed_precision": switches("mixed_precision", bf16="bfloat16", fp16="float16"),
        "chunked_loss": "use_liger_kernel",
        "requested_optim": "optim",
        "batch_size": "per_device_train_batch_size",
        **{name: name for name in _UNDER_THEIR_OWN_NAMES},
    },
)

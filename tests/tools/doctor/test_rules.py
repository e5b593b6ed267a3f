"""Every rule fires on a set-up that has its fault, and not on one that nearly has it."""

import json
from pathlib import Path

import pytest

from minimoment.tools.doctor import examine
from minimoment.tools.doctor.rules import RULES
from minimoment.tools.runconfig.translate.deepspeed import put
from tests.tools.doctor.test_doctor import MODEL, NEW
from tests.tools.runconfig.reading import read

SOUND = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "stage3_gather_16bit_weights_on_model_save": True},
}
DEEPSPEED = "distributed_type: DEEPSPEED\ndeepspeed_config:\n"
FILES = {
    "config.json": json.dumps(MODEL),
    "wide.json": json.dumps(MODEL | {"hidden_size": 5120}),
    "full.yaml": "finetuning_type: full\n",
    "trainer.json": '{"output_dir": "out"}',
    "fp16.yaml": "distributed_type: MULTI_GPU\nmixed_precision: fp16\n",
    "own.yaml": f"{DEEPSPEED}  zero_stage: 3\n",
    "file.yaml": f"{DEEPSPEED}  deepspeed_config_file: ds.json\n",
    "sharded.json": '{"state_dict_type": "SHARDED_STATE_DICT"}',
    "base.sh": "python finetune.py --use_lora --model_name_or_path Qwen/Qwen-7B",
    "chat.sh": "python finetune.py --use_lora --model_name_or_path Qwen/Qwen-7B-Chat",
    "raw.sh": "deepspeed train.py --deepspeed --deepspeed_config ds.json --bf16",
}
_IN_BACKWARD = "output_dir: out\noptim: adamw_factored\noptim_args: step_in_backward=true"
FILES["small.yaml"] = f"{_IN_BACKWARD},momentum=false,master_bits=20\n"
FILES["layerwise.yaml"] = "output_dir: out\noptim: adamw_mini\noptim_args: layerwise=true\n"
FILES["offload.yaml"] = FILES["layerwise.yaml"].replace("layerwise", "offload")
FILES["clipped.yaml"] = f"{_IN_BACKWARD},max_grad_norm=1\n"
FILES["gptq.json"] = json.dumps(MODEL | {"quantization_config": {"quant_method": "gptq"}})
FILES["mxfp4.json"] = json.dumps(MODEL | {"quantization_config": {"quant_method": "mxfp4"}})
FILES["lora.yaml"] = "finetuning_type: lora\n"
FILES["warm.yaml"] = "output_dir: out\nwarmup_ratio: 0.1\n"
FILES["warm.sh"] = "python train.py --warmup_ratio 0.1"
FILES["trainer.sh"] = "python train.py --save_strategy epoch"
FILES["hf.sh"] = "python train.py --optim adamw_hf"
FILES["ours.sh"] = "python train.py --optim adamw_mini --sortish_sampler"
FILES["ddp.sh"] = "NNODES=1\ntorchrun --nnodes $NNODES --nproc_per_node 3 \\\n  t.py --bf16\n"
FILES["crlf.sh"] = FILES["ddp.sh"].replace("\n", "\r\n")
FILES["spaced.sh"] = FILES["ddp.sh"].replace("\\", "\\ ")
FILES["one_line.sh"] = "python t.py --bf16\r\n"
FILES["pasted.txt"] = FILES["crlf.sh"]
FILES["mini.yaml"] = "finetuning_type: full\nuse_adam_mini: true\noptim_args: offload=true\n"
FILES["fsdp1.json"] = '{"version": 1, "activation_checkpointing": true}'
FILES["spread.sh"] = "CUDA_VISIBLE_DEVICES=0,1 swift sft --max_length 64"
FILES["fsdp2.yaml"] = "base_model: m\nfsdp_version: 2\nfsdp_config:\n  offload_params: false\n"
FILES["twice.yaml"] = FILES["file.yaml"] + "  zero_stage: 2\n"
FILES["mixed.yaml"] = FILES["file.yaml"] + "mixed_precision: bf16\n"
ADAMW = 'optimizer={"type":"AdamW","params":{"lr":"auto"}}'
STEPS = "--gradient_accumulation_steps"
BEST = "--load_best_model_at_end"
PADDLE = "paddle.json --optim adamw --pipeline_parallel_degree 2"
WARMUP = 'scheduler.type="WarmupDecayLR" scheduler.params.warmup_num_steps=50'
UNUSED = "--ddp_find_unused_parameters"
REENTRANT = '--gradient_checkpointing_kwargs {"use_reentrant":%s}'

# For each rule, what the cases share, and the severity that each addition gets (None: no finding).
# In a case, `@0.1.2` is DeepSpeed's release, `@@` transformers', `@torch=2.9` another's, and
# `key=JSON` changes ds.json.
CASES = {
    "card-lacks-feature": (
        "config.json",
        {
            "--gpu T4 --fp16 --attn_implementation flash_attention_2": "error",
            "--gpu V100-32GB --bf16": "warning",
            "--gpu A100-40GB --bf16 --attn_implementation flash_attention_2": None,
            "--gpu V100-32GB lora.yaml --fp16": None,
            "--gpu V100-32GB full.yaml --fp16": None,
        },
    ),
    "framework-refuses": (
        "--gpus 2",
        {
            "spread.sh --use_liger_kernel": "error",
            "spread.sh": None,
            "fsdp2.yaml --optim adamw_bnb_8bit": "error",
            "fsdp2.yaml --optim adamw_torch_8bit": None,
            "fsdp2.yaml --optim paged_adamw_8bit --fsdp_version 1 --offload_param cpu": "error",
            "fsdp2.yaml --lora_rank 8 --quantization_bit 4 --rl dpo": "error",
            "fsdp2.yaml --lora_rank 8 --quantization_bit 4": None,
        },
    ),
    "zero-overlap-comm-race": (
        "ds.json zero.overlap_comm=true",
        {
            "@0.14.2": "error",
            "@0.17.4 zero.stage=1": "error",
            "@0.14.3": "warning",
            "@0.17.5": "warning",
            "@unknown": "warning",
            "@0.19.2 --torch_compile": "warning",
            "@0.19.0": None,
            "@0.19.3 --torch_compile": None,
            "@0.14.2 zero.stage=3": None,
            "@0.14.2 zero.contiguous_gradients=false": None,
            "@0.14.2 zero.overlap_comm=null": None,
        },
    ),
    "zero2-drops-micro-batches": (
        f"ds.json {STEPS} 2",
        {
            "@0.17.6": "error",
            "@0.18.2": "error",
            "@unknown": "warning",
            "@0.17.5": None,
            "@0.18.3": None,
            f"@0.18.0 {STEPS} 1": None,
            "@0.18.0 zero.stage=1": None,
            "@0.18.0 --offload_optimizer cpu": None,
        },
    ),
    "offload-drops-micro-batches": (
        f'ds.json zero.offload_optimizer.device="cpu" {STEPS} 3',
        {
            "@0.15.2": "error",
            "@0.18.9": "error",
            "@0.15.1": None,
            "@0.19.0": None,
            f"@0.18.9 {STEPS} 2": None,
            "@0.18.9 zero.stage=1": None,
            "@0.18.9 zero.stage=3": None,
            '@0.18.9 zero.offload_optimizer.device="none"': None,
        },
    ),
    "zero1-skips-last-reduce": (
        'ds.json zero.stage=1 data_types.grad_accum_dtype="fp32" --bf16',
        {
            "@0.18.3": "error",
            "@0.18.2": None,
            "@0.19.0": None,
            "@0.18.6 --gpus 1": None,
            "@0.18.6 data_types=null": None,
            "@0.18.6 bf16.immediate_grad_update=true": None,
        },
    ),
    "zero0-bf16-gradients": (
        "ds.json zero.stage=0",
        {
            "@0.18.5 --bf16": "error",
            "@0.16.0 --bf16": "warning",
            "@0.18.6 --bf16": None,
            "@0.18.5 --fp16": None,
        },
    ),
    "zero3-skips-weight-init": (
        "ds.json zero.stage=3",
        {
            "@@4.52.1 --train_from_scratch": "error",
            "@@5.2.0 --config_name c": "error",
            "@@5.2.0 --config_name c --model_name_or_path m": None,
            "@@4.51.3 --train_from_scratch": None,
            "@@5.3.0 --train_from_scratch": None,
        },
    ),
    "bf16-overflow-unchecked": (
        "ds.json --bf16",
        {
            "@0.19.2": "warning",
            "@0.17.0 bf16.check_grad_overflow=true": "warning",
            "@0.17.1 bf16.check_grad_overflow=true": None,
            "@0.11.1": None,
            "@0.19.3": None,
        },
    ),
    "pure-bf16-updates": (
        "",
        {
            "full.yaml --pure_bf16": "warning",
            "--dtype bfloat16": "warning",
            "trainer.json config.json --bf16": "note",
            "full.yaml config.json --bf16": None,
            "--dtype bfloat16 --optim adamw_mini": None,
            "--dtype bfloat16 --lora_rank 8": None,
            "ds.json --bf16": None,
        },
    ),
    "json-optimizer-wins": (
        f"ds.json {ADAMW}",
        {"--optim adamw_mini": "error", "--use_adam_mini": "error", "--optim adamw_torch": None},
    ),
    "offload-swaps-optimizer": (
        'ds.json zero.offload_optimizer.device="cpu"',
        {
            "--optim adamw_bnb_8bit": "error",
            "--optim adamw_mini": "note",
            "--optim adafactor zero_force_ds_cpu_optimizer=false": None,
            "--optim adamw_torch": None,
        },
    ),
    "json-scheduler-wins": (
        'ds.json scheduler.type="WarmupDecayLR"',
        {"--lr_scheduler_type cosine": "warning", "--lr_scheduler_type linear": None, "": None},
    ),
    "clipping-key-missing": (
        "ds.json gradient_clipping=null",
        {
            "@0.19.2": "warning",
            "--max_grad_norm 0.3": "warning",
            "": "note",
            "@0.19.2 --max_grad_norm 0": None,
            "@0.19.2 gradient_clipping=0.5": None,
        },
    ),
    "json-optimizer-omits-settings": (
        f"ds.json {ADAMW}",
        {
            "--adam_beta2 0.95": "warning",
            "--adam_beta2 0.999 --weight_decay 0": None,
            '--weight_decay 0.1 optimizer.params.weight_decay="auto"': None,
        },
    ),
    "old-bfloat16-key": (
        "ds.json bf16=null",
        {
            "bfloat16.enabled=true trainer.json": "error",
            "bfloat16.enabled=true": "warning",
            "bfloat16.enabled=false --bf16": "warning",
            "bfloat16.enabled=true --bf16": None,
        },
    ),
    "bf16-section-missing": (
        "ds.json bf16=null",
        {"--bf16": "note", "--bf16 zero.stage=3": "warning", "raw.sh": "warning", "--fp16": None},
    ),
    "unknown-key": (
        "ds.json",
        {
            "gradient_cliping=1": "error",
            'offload_optimizer.device="cpu"': "error",
            "zero.overlap_com=true": "error",
            "zero.gradient_clipping=1": "error",
            'zero.offload_optimizer.devise="cpu"': "error",
            "zero.offload_param.colour=1": "error",
            "zero.offload_param.colour=1 @0.21.0": "warning",
            "fp16.los_scale=0": "error",
            "bf16.hysteresis=2 @0.17.1": "error",
            "bf16.hysteresis=2 @0.17.0": "warning",
            'bf16._comment="why"': "error",
            f"{ADAMW} optimizer.params.weight_dacay=0": "error",
            'scheduler.type="WarmupCosineLR" scheduler.params.warmup_max_lr="auto"': "error",
            "activation_checkpointing.colour=1": "warning",
            'optimizer.type="Lamb" optimizer.params.max_coeff=1 autotuning.fast=true': None,
            "colour=1": "warning",
            '_comment="why" wandb.enabled=false zero.max_live_parameters=1e9': None,
        },
    ),
    "deepspeed-refuses": (
        "ds.json @installed",
        {
            "zero.offload_optimizer.ratio=3": "error",
            "zero.offload_optimizer.ratio=3 @0.16.0": None,
            "zero.reduce_bucket_size=5e8 fp16.loss_scale=0": None,
        },
    ),
    "no-sync-refused": (
        f"ds.json {STEPS} 4",
        {
            "@0.16.0 @@4.47.0": "error",
            "@0.20.3 @@4.44.2 zero.stage=3": "error",
            "@0.16.0 @@installed": "error",
            "@0.16.0 @@unknown": "warning",
            "@unknown @@4.46.3 @accelerate=1.8.1": "warning",
            "@0.16.2 @@installed": None,
            "@0.16.0 @@4.47.1": None,
            "@0.15.4 @@4.47.0": None,
            "@0.16.0 @@4.47.0 @accelerate=1.9.0": None,
            "@0.16.0 @@4.47.0 zero.stage=1": None,
            "@0.16.0 @@4.47.0 --gpus 1": None,
            f"@0.16.0 @@4.47.0 {STEPS} 1": None,
        },
    ),
    "scheduler-loses-group": (
        "ds.json lora.yaml @torch=2.10.0",
        {
            "@@4.57.1": "error",
            "@@5.0.0 zero.stage=3": "error",
            "@@installed": "warning",
            "@@4.57.1 @torch=installed": "warning",
            "@@4.46.3 @torch=installed": None,
            "@installed @@installed @torch=installed": None,
            "@@5.1.0": None,
            "@@4.57.1 @torch=2.9.1": None,
            "@@4.57.1 --finetuning_type full": None,
            "@@4.57.1 --additional_target norm": None,
            f"@@4.57.1 {ADAMW}": None,
            f"@@4.57.1 {WARMUP}": None,
        },
    ),
    "zero3-frees-frozen-weights": (
        "ds.json zero.stage=3 --lora_rank 8 --gradient_checkpointing @0.19.2",
        {
            "@@5.0.0": "error",
            f"@@4.46.3 {REENTRANT % 'false'}": "error",
            "--use_peft @trl=0.27.2": "error",
            "--use_peft": "warning",
            "@@unknown": "warning",
            "lora.yaml --use_reentrant_gc false": "error",
            "lora.yaml": None,
            "--use_peft @trl=0.28.0": None,
            "@@4.57.6": None,
            REENTRANT % "true": None,
            "@0.19.3": None,
            "zero.stage=2": None,
        },
    ),
    "two-checkpointings": (
        "--fsdp --fsdp_config fsdp1.json",
        {
            "--gradient_checkpointing": "error",
            "--gradient_checkpointing --tuner_type lora": None,
            "--gradient_checkpointing --fsdp_config sharded.json": None,
            "full.yaml": None,
        },
    ),
    "fp16-gradients-unscaled": (
        "--fp16 --dtype float16",
        {
            "--tuner_type full": "error",
            "--optim adamw_mini": "error",
            "small.yaml": None,
            "layerwise.yaml": None,
            "full.yaml": None,
            "--lora_rank 8": None,
            "ds.json": None,
            "--fsdp": None,
            "--dtype float32": None,
        },
    ),
    "quantized-needs-adapters": (
        "",
        {
            "full.yaml --quantization_bit 4": "error",
            "full.yaml gptq.json": "error",
            "trainer.json --bits 4": "warning",
            "full.yaml mxfp4.json": None,
            "lora.yaml --quantization_bit 4": None,
            "lora.yaml --quantization_bit 4 --finetuning_type oft": None,
        },
    ),
    "quantized-cannot-be-sharded": (
        "zero.stage=3",
        {
            "ds.json lora.yaml --model gptq.json": "error",
            "lora.yaml --fsdp --quantization_bit 8": "error",
            "ds.json gptq.json --lora_rank 8": "warning",
            "ds.json lora.yaml gptq.json zero.stage=2": None,
            "ds.json lora.yaml mxfp4.json": None,
            "ds.json lora.yaml --quantization_bit 4": None,
        },
    ),
    "fsdp1-integer-weights": (
        "trainer.json --use_peft --fsdp --fsdp_config fsdp1.json",
        {
            "--load_in_8bit": "error",
            "--load_in_4bit --bnb_4bit_quant_storage uint8": "error",
            "--load_in_4bit": "warning",
            "--load_in_4bit --bnb_4bit_quant_storage bfloat16": None,
            "--load_in_8bit --fsdp_version 2": None,
        },
    ),
    "argument-removed": (
        "",
        {
            "warm.sh @@installed": "warning",  # It may have a parser of its own.
            "warm.sh @@installed --save_strategy epoch": "error",
            "trainer.sh @@installed --fsdp_min_num_params 9": "error",
            "trainer.sh @@4.40.0 --fsdp_min_num_params 9": None,
            "hf.sh @@installed": "error",
            "ours.sh @@installed": None,
            "trainer.sh --activation_checkpointing @@5.22.0": "error",
            "trainer.sh --activation_checkpointing @@installed": None,
            "warm.yaml @@5.15.0": "error",
            "warm.yaml @@installed": "warning",
            "--evaluation_strategy no @@4.51.0": "error",
            "--warmup_ratio 0.1 @@5.15.0": "error",
            "--warmup_ratio 0.1 @@unknown": "warning",
            "--evaluation_strategy no @@4.50.3": None,
            "--warmup_ratio 0.1 @@5.14.1": None,
            "--warmup_ratio 0.1 --tuner_type lora": None,
            "paddle.json --evaluation_strategy no": None,
            "full.yaml --overwrite_output_dir": None,
        },
    ),
    "bad-line-end": (
        "",
        dict.fromkeys(("crlf.sh", "spaced.sh", "one_line.sh"), "warning")
        | dict.fromkeys(("ddp.sh", "pasted.txt")),
    ),
    "ddp-marks-ready-twice": (
        "ddp.sh --activation_checkpointing",
        {
            f"{REENTRANT % 'true'} {UNUSED} true": "error",
            f"{REENTRANT.replace('gradient', 'activation') % 'true'} {UNUSED} true": "error",
            f"@@4.57.0 {UNUSED} true": "error",
            f"lora.yaml {UNUSED} true": "error",
            "@@4.57.0 --lora_rank 8": "warning",
            f"@@unknown {UNUSED} true": "warning",
            f"@@4.57.0 --lora_rank 8 {UNUSED} false": None,
            f"@@4.57.0 {UNUSED} true --ddp_static_graph": None,
            f"@@4.57.0 {UNUSED} true ds.json": None,
            f"{UNUSED} true": None,
            "@@4.57.0": None,
            "lora.yaml": None,
        },
    ),
    "generations-do-not-divide": (
        "ddp.sh --per_device_train_batch_size 2 --num_generations 4",
        {
            "": "error",
            f"{STEPS} 2 @trl=0.16.1": "error",
            f"{STEPS} 2 --steps_per_generation 1": "error",
            f"{STEPS} 2": None,
            "--generation_batch_size 12": None,
            "--num_generations 6": None,
            "@trl=0.14.0": None,
        },
    ),
    "json-disagrees-with-arguments": (
        "ds.json",
        {
            "train_batch_size=12 ddp.sh": "error",
            "train_micro_batch_size_per_gpu=4 --per_device_train_batch_size 2": "error",
            "gradient_clipping=0.5 full.yaml": "error",
            "gradient_clipping=0.5 trainer.json": "warning",
            "bf16.enabled=false --bf16": "error",
            f"gradient_accumulation_steps=null {STEPS} 4": "error",
            f"train_batch_size=64 --batch_size 4 {STEPS} 2 --gpus 4": "error",
            f"{WARMUP} --warmup_steps 10": "error",
            f"{WARMUP} --warmup_ratio 0.1 --max_steps 100": "error",
            f"{WARMUP} warm.yaml": "warning",
            f"{WARMUP} full.yaml": "error",
            "scheduler.params.total_num_steps=90 --max_steps 100": "error",
            f"{WARMUP} --warmup_steps 50": None,
            f"{WARMUP} --warmup_steps 0.5 --max_steps 100": None,
            "scheduler.params.warmup_num_steps=0 full.yaml": None,
            WARMUP: None,
            "train_batch_size=9 trainer.json --batch_size 2": "error",
            f"train_batch_size=64 --batch_size 4 {STEPS} 2 --gpus 8": None,
            f"train_batch_size=64 --batch_size 4 {STEPS} 2": None,
            "train_micro_batch_size_per_gpu=4 bf16.enabled=true gradient_clipping=0.5": None,
            "gradient_clipping=1 fp16.enabled=false --bf16 full.yaml": None,
            "gradient_accumulation_steps=null": None,
        },
    ),
    "two-precisions": (
        "",
        {
            "--bf16 --fp16": "error",
            "ds.json fp16.enabled=true --bf16": "error",
            "ds.json bf16.enabled=true fp16.yaml": "error",
            "fp16.yaml --bf16": "warning",
            "ds.json --bf16 --fp16 false": None,
        },
    ),
    "accelerate-duplicates-json": (
        "",
        {
            "twice.yaml": "error",
            "mixed.yaml": "error",
            "own.yaml --deepspeed ds.json": "error",
            "file.yaml": None,
            "own.yaml": None,
            "fp16.yaml ds.json": None,
        },
    ),
    "zero3-incompatible-option": (
        "ds.json zero.stage=3",
        {
            "--device_map auto": "error",
            "--auto_find_batch_size": "error",
            "full.yaml --predict_with_generate": "error",
            "--predict_with_generate": None,
            "full.yaml --pure_bf16 zero.stage=2": None,
        },
    ),
    "optimizer-needs-shapes": (
        "full.yaml",
        {
            "ds.json --use_adam_mini": "error",
            "ds.json zero.stage=0 --use_galore": "error",
            "ds.json --optim adamw_mini": None,
            "--use_adam_mini": None,
        },
    ),
    "fractional-bucket": (
        'ds.json zero.stage=3 zero.stage3_prefetch_bucket_size="auto"',
        {
            "@0.15.0 @@4.44.2": "error",
            "zero.reduce_bucket_size=10.5": "error",
            "@0.14.5 @@4.44.2": None,
            "@@4.45.0 zero.reduce_bucket_size=5e8": None,
            "@@4.44.2 wide.json": None,
        },
    ),
    "paddle-incompatible-option": (
        "",
        {
            "paddle.json --tensor_parallel_degree 2": "error",
            f"{PADDLE} --sharding stage2": "error",
            f"{PADDLE} --pipeline_parallel_config enable_sharding_comm_overlap": "error",
            "paddle.json --sharding stage2 offload": "warning",
            f"{PADDLE} --pipeline_parallel_config enable_dp_comm_overlap --amp_master_grad": None,
            f"{PADDLE} --tensor_parallel_degree 2": None,
        },
    ),
    "zero3-saves-no-weights": (
        "zero.stage=3 zero.stage3_gather_16bit_weights_on_model_save=null",
        {
            "ds.json": "warning",
            "own.yaml": "warning",
            "ds.json --lora_rank 8 @@4.57.1": "warning",
            "ds.json --lora_rank 8": None,
            "ds.json zero.gather_16bit_weights_on_model_save=true": None,
        },
    ),
    "state-cannot-be-saved": (
        "--optim adamw_bnb_8bit",
        {"accelerate.yaml": "warning", "accelerate.yaml --save_only_model": None, "ds.json": None},
    ),
    "saving-options-disagree": (
        "",
        {
            f"ds.json --save_only_model {BEST}": "error",
            "--fsdp --fsdp_config sharded.json --save_only_model": "error",
            f"trainer.json {BEST}": "error",
            f"trainer.json {BEST} --eval_strategy steps --eval_steps 300": "error",
            f"trainer.json {BEST} --eval_strategy steps --eval_steps 250": None,
            f"--save_only_model {BEST}": None,
            "trainer.json --eval_strategy epoch --save_strategy steps": None,
        },
    ),
    "oversized-buckets": (
        "ds.json --bf16 zero.reduce_bucket_size=5e8",
        {
            "--lora_rank 8": "warning",
            "--lora_rank 64 config.json": "warning",
            "--lora_rank 64": None,
            "config.json": None,
            '--lora_rank 8 config.json zero.reduce_bucket_size="auto"': None,
        },
    ),
    "logits-dominate": (
        "--model config.json",
        {
            "--seq_len 8192": "warning",
            "--seq_len 4096 --gpu_memory 16": "warning",
            "--seq_len 64 --upcast_lmhead_output": "warning",
            "--seq_len 8192 --gpu_memory 80": None,
            "--seq_len 8192 --use_liger_kernel": None,
        },
    ),
    "lora-trains-embeddings": (
        "",
        {
            "factory.yaml --additional_target embed_tokens,lm_head": "warning",
            "base.sh": "warning",
            "chat.sh": None,
            "factory.yaml --additional_target embed_tokens --resize_vocab": None,
            "factory.yaml --additional_target norm": None,
        },
    ),
    "layerwise-refused": (
        "layerwise.yaml",
        {
            "ds.json": "error",
            "--fsdp_version 1": "error",
            "--framework paddlenlp": "error",
            "--optim adamw_torch": "error",
            "--step_in_backward": "error",
            "--auto_find_batch_size": "error",
            "mini.yaml": None,
            "offload.yaml --lora_rank 8 --quantization_bit 4": "error",
            "offload.yaml --gpus 2 --device_map auto": "error",
            "offload.yaml --gpus 2 --tensor_parallel 2": "error",
            "offload.yaml --gpus 2": None,
            "--lora_rank 8 --quantization_bit 4": None,
            "": None,
            "--gpus 2": None,
            "--gpus 2 --fsdp_version 2": None,
        },
    ),
    "step-in-backward-refused": (
        "small.yaml",
        {
            "--gpus 2": "error",
            "ds.json": "error",
            "--fsdp_version 1": "error",
            "--framework paddlenlp --gpus 2": "error",
            "clipped.yaml": "error",
            "": None,
            "--gpus 2 --fsdp_version 2": None,
            "--framework paddlenlp --sharding stage1": None,
            "--gpus 2 --optim adamw_torch": None,
        },
    ),
    "fp32-weights-undo-saving": (
        "small.yaml",
        {
            "full.yaml": "warning",
            "--fsdp_version 2 --gpus 2 --bf16": "warning",
            "--dtype float32": "warning",
            "layerwise.yaml --dtype float32": "warning",
            "offload.yaml --fsdp_version 2 --gpus 2 --bf16": None,
            "full.yaml --pure_bf16": None,
            "--fp16 --dtype float16": None,
            "--lora_rank 8": None,
        },
    ),
    "saving-has-no-effect": (
        "",
        {
            "paddle.json": "note",
            'ds.json zero.offload_param.device="cpu"': "warning",
            "paddle.json --lora false": None,
            'ds.json zero.offload_param.device="cpu" zero.stage=3': None,
        },
    ),
}


def without_nulls(config):
    return {
        key: without_nulls(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value is not None
    }


def examined(case, ignore=("deepspeed-refuses",)):  # That rule can start a process.
    config, words = json.loads(json.dumps(SOUND)), []
    versions = dict(pair.split("=") for pair in NEW.split(","))
    for word in case.split():
        if word.startswith("@"):
            library, _, release = word.lstrip("@").rpartition("=")
            versions[library or ("transformers" if "@@" in word else "deepspeed")] = release
        elif "=" in word:
            key, value = word.split("=")
            put(config, key.replace("zero.", "zero_optimization."), json.loads(value))
        else:
            words.append(word)
    for name, text in (FILES | {"ds.json": json.dumps(without_nulls(config))}).items():
        Path(name).write_text(text)
    given = ",".join(f"{name}={text}" for name, text in versions.items() if text != "installed")
    return examine(read(*words), given, ignore)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_fires_and_its_near_misses_do_not(rule):
    shared, expected = CASES[rule]
    assert None in expected.values()
    assert any(expected.values())
    found = {}
    for case in expected:
        findings = examined(f"{shared} {case}", ignore=RULES.keys() - {rule}).findings
        found[case] = next((each.severity for each in findings if each.rule == rule), None)
    assert found == expected
    assert RULES[rule].evidence


def test_axolotls_own_keys_outlive_the_trainers():
    Path("own.yaml").write_text("base_model: m\nwarmup_ratio: 0.1")
    assert "argument-removed" not in [each.rule for each in examine(read("own.yaml")).findings]


def test_the_config_that_the_cases_start_from_is_sound():
    assert examined("ds.json full.yaml config.json --bf16 --batch_size 1").findings == []


@pytest.mark.parametrize("case", ["--bf16", "full.yaml --pure_bf16", "--gpus 2 --fsdp_version 2"])
def test_small_steps_raise_no_false_alarm(case):
    flags = f"--batch_size 1 {STEPS} 8 --max_grad_norm 1 --seq_len 2048 --gpu_memory 24"
    assert examined(f"small.yaml config.json --dtype bfloat16 {flags} {case}").findings == []


@pytest.mark.parametrize(
    ("case", "fix"),
    [
        ("gradient_cliping=1", 'Did you mean "gradient_clipping"?'),
        ('zero.offload_optimizer.devise="cpu"', 'Did you mean "device"?'),
        ("zero.max_in_cpu=1", 'Move it inside "zero_optimization.offload_param".'),
        ("offload_param={}", 'Move it inside "zero_optimization".'),
        ("zero.gradient_cliping=1", 'Move it to the top level, as "gradient_clipping".'),
    ],
)
def test_an_unknown_key_gets_the_nearest_key_or_place(case, fix):
    assert [finding.fix for finding in examined(f"ds.json {case}").findings] == [fix]


def test_a_carriage_return_is_put_down_to_the_commands_line():
    (finding,) = [each for each in examined("crlf.sh").findings if each.rule == "bad-line-end"]
    assert "bash would end the command on line 2" in finding.message
    assert read("crlf.sh").settings == read("ddp.sh").settings

"""The settings that decide a run's memory and arithmetic, under one name in every framework."""

from dataclasses import dataclass
from typing import Literal

EngineName = Literal["single", "ddp", "deepspeed", "fsdp", "paddle_sharding", "megatron"]
Objective = Literal["sft", "dpo", "kto", "orpo", "reward", "grpo"]

#: The objectives whose every example is two sequences.
ON_PAIRS = ("dpo", "orpo", "reward")
#: As the only `lora_target`, it leaves the choice to PEFT, which has one for each architecture.
PEFT_TARGETS = "peft-default"
#: Far beyond any real run, so that a slip such as a batch of 1e9 is refused at once.
LIMITS = dict.fromkeys(("batch_size", "lora_rank", "tensor_parallel", "pipeline_parallel"), 2**16)
LIMITS |= dict.fromkeys(("context_parallel", "num_generations"), 2**16)
LIMITS |= {"gpus": 2**20, "seq_len": 2**24, "completion_len": 2**24}


@dataclass(frozen=True)
class RunSettings:
    """What the run will really do, after every file, flag and default has had its say.

    Dtypes are "float32", "bfloat16" or "float16".
    """

    #: A Hub name, a folder or a config.json. It has no default.
    model: str | None
    #: The weights as they are held in training. None is the dtype in the model's config.
    dtype: str | None
    #: The weights that train. PEFT and LLaMA-Factory lift them to float32. None is `dtype`.
    trainable_dtype: str | None
    #: The 16-bit dtype of the arithmetic (`--bf16`, `--fp16`), if there is one.
    mixed_precision: str | None
    #: Whether the engine keeps a float32 copy beside 16-bit weights (DeepSpeed, Paddle's O2).
    master_weights: bool
    #: The dtype that gradients accumulate in. None is that of their weights.
    grad_dtype: str | None

    #: "sft" is any loss on the next token. "orpo" stands for every loss on pairs that needs no
    #: reference (ORPO, SimPO, CPO), and "grpo" for RLOO too.
    objective: Objective
    #: Whether a frozen copy of the model is held. LoRA switches its adapters off instead.
    reference_model: bool
    #: Under GRPO, the completions of each prompt and the tokens in each. Else 1 and 0.
    num_generations: int
    completion_len: int
    #: The share of each GPU that a colocated vLLM takes, and whether it gives it back to train.
    vllm_share: float
    vllm_sleeps: bool

    #: Parts of a multimodal model that neither train nor get adapters.
    freeze_vision_tower: bool
    freeze_projector: bool
    freeze_language_model: bool
    #: Only the last n decoder layers train, or the first -n, and no embedding or head. 0 is all.
    trainable_layers: int

    #: 0 is full training.
    lora_rank: int
    #: Module names, one regular expression, or `PEFT_TARGETS`. Empty is every linear layer but
    #: the output head.
    lora_target: tuple[str, ...]
    lora_dropout: float
    #: Modules that train whole beside the adapters, such as embed_tokens and lm_head.
    modules_to_save: tuple[str, ...]
    #: 4 or 8 for a quantised base, else 0.
    quantization_bit: int
    double_quantization: bool

    engine: EngineName
    #: What is sharded: 1 the optimizer state, 2 the gradients too, 3 the weights too. FSDP's
    #: FULL_SHARD is 3, SHARD_GRAD_OP (no resharding after the forward pass) 2 and NO_SHARD 0.
    zero_stage: int
    #: 1 or 2 under FSDP, else 0.
    fsdp_version: int
    #: "none", "cpu" or "nvme".
    offload_optimizer: str
    offload_param: str
    overlap_comm: bool
    contiguous_gradients: bool
    #: DeepSpeed's sizes, in elements. None is an "auto" that waits for `Setup.with_model`.
    reduce_bucket_size: int | None
    allgather_bucket_size: int
    prefetch_bucket_size: int | None
    param_persistence_threshold: int | None
    max_live_parameters: int
    max_reuse_distance: int
    sub_group_size: int
    #: Whether a GPU only ever holds its shard while the model loads (zero.Init and the like).
    sharded_loading: bool
    tensor_parallel: int
    pipeline_parallel: int
    #: The ranks that split each sequence, whether it is called context or sequence parallelism.
    context_parallel: int
    #: Whether one process splits the layers over all `gpus`. The engine is "single" then.
    device_map: bool

    gradient_checkpointing: bool
    #: "eager", "sdpa" or "flash".
    attn_implementation: str
    #: "float32" if the model casts its logits up. None leaves them as the model's code does.
    logits_dtype: str | None
    #: Whether the loss is fused with the output head, so that the logits never exist whole.
    chunked_loss: bool

    #: The optimizer that really steps, as `--optim` spells it. Beyond the Trainer's names and
    #: ours: "adam_mini_package", "paddle_adamw", "deepspeed_adam" (a JSON section, fused or on
    #: the CPU), "deepspeed_TYPE" for its other types, "galore_adamw", "apollo_adamw", "badam"
    #: and "muon".
    optim: str
    #: The one that the user asked for, which a DeepSpeed JSON can replace.
    requested_optim: str
    optim_args: str
    #: From `optim_args`, or from our own flag for a script that switches it on by itself.
    step_in_backward: bool
    learning_rate: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    weight_decay: float
    #: As the arguments have it; 0 is no clipping. DeepSpeed's own is in its JSON.
    max_grad_norm: float

    #: Examples on one GPU in one forward pass. A pair is one, and so is each completion of GRPO.
    batch_size: int
    gradient_accumulation_steps: int
    #: Of a whole sequence, before any split over ranks. Under GRPO, of the prompt alone.
    seq_len: int
    #: On all nodes together.
    gpus: int
    #: The bytes of one GPU, if they were given.
    gpu_memory: int | None
    #: The card's name as it was typed, such as "V100-32GB".
    gpu: str | None
    #: Whether torch's allocator runs with `expandable_segments:True`.
    expandable_segments: bool

    @property
    def replicas(self) -> int:
        """How many batches are worked on side by side."""
        together = self.tensor_parallel * self.pipeline_parallel * self.context_parallel
        return 1 if self.device_map else max(self.gpus // together, 1)

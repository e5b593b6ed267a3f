"""`RunSettings`: what decides a run's memory and arithmetic, named alike for every framework."""

from dataclasses import dataclass
from typing import Literal

from minimoment.step.recipes import asks_for_layerwise, asks_for_offload

EngineName = Literal["single", "ddp", "deepspeed", "fsdp", "paddle_sharding", "megatron"]
Objective = Literal["sft", "dpo", "kto", "orpo", "reward", "grpo"]

#: The objectives in which each example is a pair of sequences, a chosen and a rejected one.
PAIRED_OBJECTIVES = ("dpo", "orpo", "reward")
#: A `lora_target` that stands for PEFT's default targets for the model's architecture.
PEFT_TARGETS = "peft-default"
#: The largest value of each size. No real run comes near, but a typo such as 1e9 is refused.
LIMITS = dict.fromkeys(("batch_size", "lora_rank", "tensor_parallel", "pipeline_parallel"), 2**16)
LIMITS |= dict.fromkeys(("context_parallel", "num_generations"), 2**16)
LIMITS |= {"gpus": 2**20, "seq_len": 2**24, "completion_len": 2**24}


@dataclass(frozen=True)
class RunSettings:
    """The settings that the run will use, after all files, flags and defaults are merged.

    Dtypes are "float32", "bfloat16" or "float16".
    """

    #: A Hub name, a folder or a config.json. It has no default.
    model: str | None
    #: The dtype of the weights during training. None means the dtype in the model's config.
    dtype: str | None
    #: The dtype of the trainable weights, which PEFT and LLaMA-Factory cast to float32. None
    #: means the same as `dtype`.
    trainable_dtype: str | None
    #: The 16-bit dtype of the arithmetic (`--bf16`, `--fp16`), if there is one.
    mixed_precision: str | None
    #: Whether the engine keeps a float32 copy beside 16-bit weights (DeepSpeed, Paddle's O2).
    master_weights: bool
    #: The dtype that gradients accumulate in. None means the dtype of their weights.
    grad_dtype: str | None

    #: "sft" is any loss on the next token. "orpo" stands for every loss on pairs that needs no
    #: reference (ORPO, SimPO, CPO), and "grpo" for RLOO too.
    objective: Objective
    #: Whether a frozen copy of the model is in memory. LoRA turns its adapters off instead.
    reference_model: bool
    #: Under GRPO, the completions of each prompt and the tokens in each. Else 1 and 0.
    num_generations: int
    completion_len: int
    #: The share of each GPU that a colocated vLLM takes, and whether vLLM frees it during training.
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
    #: Modules that train in full beside the adapters, such as embed_tokens and lm_head.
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
    #: DeepSpeed's sizes, in elements. None is an "auto" that `Setup.with_model` will fill in.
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
    #: The optimizer that the user asked for, which a DeepSpeed JSON can replace.
    requested_optim: str
    optim_args: str
    #: From `optim_args`, or from our own flag for a script that switches it on by itself.
    step_in_backward: bool
    learning_rate: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    weight_decay: float
    #: The value in the arguments; 0 is no clipping. DeepSpeed uses the one in its JSON instead.
    max_grad_norm: float

    #: Examples on one GPU in one forward pass. A pair is one, and so is each completion of GRPO.
    batch_size: int
    gradient_accumulation_steps: int
    #: Tokens in a sequence, before any split over ranks. Under GRPO, tokens in the prompt.
    seq_len: int
    #: The number of GPUs on all nodes together.
    gpus: int
    #: The bytes of one GPU, if they were given.
    gpu_memory: int | None
    #: The bytes of the host's memory on all nodes together, if they were given.
    host_memory: int | None
    #: The card's name as it was typed, such as "V100-32GB".
    gpu: str | None
    #: Whether torch's allocator runs with `expandable_segments:True`.
    expandable_segments: bool

    @property
    def layerwise(self) -> bool:
        """Whether `optim_args` asks for `layerwise`, even of an optimizer that does not have it."""
        return asks_for_layerwise(self.optim_args)

    @property
    def offload(self) -> bool:
        """Whether `optim_args` asks for our own offload, which implies `layerwise`."""
        return asks_for_offload(self.optim_args)

    @property
    def mode(self) -> str:
        """The option by which the run `keeps_no_gradients`, or else the empty string."""
        modes = ("offload", "layerwise", "step_in_backward")
        return next((name for name in modes if getattr(self, name)), "")

    @property
    def fsdp_upcasts(self) -> bool:
        """Whether Accelerate casts FSDP's weights to float32, which our offload prevents."""
        return self.engine == "fsdp" and bool(self.mixed_precision) and not self.offload

    @property
    def keeps_no_gradients(self) -> bool:
        """Whether the optimizer steps a part of the model as soon as that has its gradients."""
        return self.layerwise or self.step_in_backward

    @property
    def replicas(self) -> int:
        """The degree of data parallelism: how many batches are processed at the same time."""
        ranks_per_batch = self.tensor_parallel * self.pipeline_parallel * self.context_parallel
        return 1 if self.device_map else max(self.gpus // ranks_per_batch, 1)

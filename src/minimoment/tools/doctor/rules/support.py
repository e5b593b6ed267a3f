"""What the card or the framework does not support."""

from minimoment.tools.doctor.evidence import source
from minimoment.tools.doctor.rule import Problem, Problems, RunCase, rule
from minimoment.tools.runconfig.hardware import missing_features


@rule(
    "The card that `--gpu` names is older than Ampere, and the run asks for FlashAttention, which "
    "refuses it, or for bf16, which it can at best emulate.",
    "Use sdpa attention, and fp16 mixed precision.",
    "https://github.com/Dao-AILab/flash-attention/blob/main/README.md",
    source("torch", "cuda/__init__.py"),
)
def card_lacks_feature(case: RunCase) -> Problems:
    for feature, setting in missing_features(case.settings).items():
        assert case.card
        where, has_no = case.origin(setting), f"The {case.card.name} has no {feature}"
        if feature == "bf16":
            message = f"{has_no}. The run will be refused, or torch will emulate it, slowly."
            yield Problem("warning", where, message, "Use fp16 mixed precision.")
        else:
            yield Problem("error", where, f"{has_no}, and the run will stop.", "Use sdpa.")


@rule(
    "ms-swift refuses Liger in a process that has several GPUs. axolotl refuses bitsandbytes' "
    "8-bit AdamW with FSDP2 or tensor parallelism, any 8-bit optimizer with FSDP1's offload, and "
    "a quantised base for DPO, KTO or ORPO under FSDP2.",
    "Drop one of the two, as the finding says.",
    source("swift", "trainers/arguments.py"),
    source("axolotl", "utils/schemas/validation.py"),
)
def framework_refuses(case: RunCase) -> Problems:
    settings, framework = case.settings, case.setup.framework
    liger = case.arguments.on("use_liger_kernel")
    if framework == "swift" and liger and settings.device_map and settings.gpus > 1:
        message = "ms-swift refuses Liger when one process splits the layers over several GPUs."
        yield Problem("error", liger.origin, message, "Drop it, or set NPROC_PER_NODE.")
    if framework != "axolotl":
        return
    optim, fsdp = settings.requested_optim, settings.fsdp_version
    is_bnb_8bit = optim in ("adamw_8bit", "adamw_bnb_8bit")
    refused = {
        "FSDP2": fsdp == 2 and is_bnb_8bit,
        "FSDP1's offload": fsdp == 1 and settings.offload_param != "none" and "8bit" in optim,
        "tensor parallelism": settings.tensor_parallel > 1
        and (is_bnb_8bit or optim == "paged_adamw_8bit"),
    }
    where = case.origin("requested_optim")
    for feature, is_refused in refused.items():
        if is_refused:
            message = f"axolotl refuses {optim} with {feature}."
            yield Problem("error", where, message, "Use adamw_torch_fused.")
    loss = case.arguments["rl"].value if "rl" in case.arguments else None
    if fsdp == 2 and settings.quantization_bit and loss in ("dpo", "ipo", "kto", "orpo"):
        message = f"axolotl refuses a quantised base with rl: {loss} under FSDP2."
        yield Problem("error", case.origin("quantization_bit"), message, "Use DeepSpeed or FSDP1.")

"""What was written, and is neither in the settings nor known to leave memory alone."""

import re
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any

from minimoment.tools.runconfig.arguments import Arguments, Unknown
from minimoment.tools.runconfig.frameworks import (
    KNOWN,
    RATES,
    SPELLINGS,
    TRAINER,
    is_alien,
    look_up,
)
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import NotUnderstood, Origin, Sourced
from minimoment.tools.runconfig.translate.deepspeed import ZERO, DeepSpeedConfig, get
from minimoment.tools.runconfig.translate.deepspeed_keys import COMMENT, dotted, unknown_keys
from minimoment.tools.runconfig.translate.launcher import FSDP, LAUNCHER
from minimoment.tools.runconfig.vocabulary import Name, read_vocabulary

_IN_DEEPSPEED = read_vocabulary(
    "",
    unmodelled=f"""
    amp.enabled compile.deepcompile compression_training data_types.param_dtype expert_parallel
    fp16.fp16_master_weights_and_grads hybrid_engine.enabled pipeline quantization
    quantize_training.enabled sparse_attention torch_autocast.enabled weight_quantization
    {ZERO}.mics_shard_size=-1,0 {ZERO}.offload_optimizer.ratio=1 {ZERO}.reflow
    {ZERO}.offload_optimizer.super_offload {ZERO}.retain_gpu_grad_partition_until_step
    {ZERO}.stage3_module_granularity_threshold {ZERO}.zenflow {ZERO}.zero_hpz_partition_size=0,1
    {ZERO}.zero_quantized_gradients {ZERO}.zero_quantized_nontrainable_weights
    {ZERO}.zero_quantized_weights {ZERO}.leaf_module {ZERO}.memory_efficient_linear=true
    """,
    savers=f"{ZERO}.stage3_model_persistence_threshold",
)
#: Names of a script's own that tell of data, logs or saving, and of no further model.
_CLERICAL = re.compile(
    r"(?!.*(model|teacher|ref|lora|adapter|peft|config|cfg))"
    r"((wandb|swanlab|mlflow|tensorboard|hub|log|logging|save|eval|warmup|lr|dataset)(_.*)?"
    r"|.*_(dir|files?|folder|seed|url|workers|epochs?|lr|data|dataset)|.*data.*_path|epochs)"
)
#: Arguments that name another config, which has its own account.
_FOLLOWED = ("deepspeed", "deepspeed_config", "fsdp_config", "config_file")
_MOST_GUESSES, _MOST_LISTED = 50, 200


def account(run: Resolution) -> Iterator[NotUnderstood]:
    if run["engine"] == "megatron":
        why = "runs Megatron, whose memory and other arguments are not modelled"
        yield NotUnderstood(run.decided["engine"].origin, why)
        return
    for entry in run.ignored.values():
        yield _unlisted(entry, f"an argument of {run.framework.title}", run.framework.vocabulary)
    yield from _entries(run.arguments, lambda name: look_up(run.framework, name), KNOWN)
    yield from _aliens(run)
    yield from _rivals(run)
    # FSDP's options have their own list, and do nothing without it.
    known = LAUNCHER | {name: Name(False) for name in run.launcher if name.startswith("fsdp_")}
    yield from _entries(run.launcher, known.get, LAUNCHER)
    if run.fsdp is not None:
        yield from _entries(run.fsdp, FSDP.get, FSDP)
    if run.deepspeed:
        yield from _deepspeed(run.deepspeed)


def _entries(
    written: Arguments, look_up: Callable[[str], Name | None], known: Mapping[str, Any]
) -> Iterator[NotUnderstood]:
    unlisted = 0
    for name, entry in written.items():
        meant = look_up(name)
        if meant is None:
            unlisted += 1
            if entry.value is not None and not COMMENT.match(name):
                yield _unlisted(
                    entry, "a known argument", known if unlisted < _MOST_GUESSES else {}
                )
            continue
        counts = name in written.consulted or meant.effect != "none"
        if entry.origin.doubtful and (counts or name in (*_FOLLOWED, "fsdp")):
            followed = name in _FOLLOWED or not isinstance(entry.value, Unknown)
            done = "read with its first value" if followed else "left out"
            why = f"hangs on a condition that only a run would decide. It was {done}"
            yield NotUnderstood(entry.origin, why, name not in RATES)
        elif isinstance(entry.value, Unknown):
            if counts:
                why = f"is {entry.value}, which only a run would tell. {_remedy(name)}"
                yield NotUnderstood(entry.origin, why, name not in RATES)
        elif objection := meant.objection(entry):
            yield objection


def _aliens(run: Resolution) -> Iterator[NotUnderstood]:
    for name, entry in run.arguments.items():
        if entry.origin.kind == "file" and entry.origin.key and is_alien(run.framework, name):
            why = f"is not an argument of {run.framework.title}. It was read as others mean it"
            yield NotUnderstood(entry.origin, why, name not in RATES)


def _rivals(run: Resolution) -> Iterator[NotUnderstood]:
    """Only its code tells what a script of the user's own does with two keys for one size."""
    for setting in ("batch_size", "seq_len", "lora_rank") if run.framework is TRAINER else ():
        used = run.decided[setting].origin
        for name in SPELLINGS[setting] if used.kind == "file" and run[setting] else ():
            entry = run.arguments.get(name)
            beside = entry and entry.origin.file == used.file and entry.origin != used
            if entry and beside and str(entry.value) not in (str(run[setting]), "None"):
                why = f"and {used.key} could both give {setting}. {used.key} was used"
                yield NotUnderstood(entry.origin, why)


def _remedy(name: str) -> str:
    counts_gpus = re.search("nodes|nproc|num_processes|gpus|devices|hostfile", name.lower())
    return "The count of GPUs may be wrong: add --gpus" if counts_gpus else "Give it as a flag"


def _unlisted(entry: Sourced, kind: str, known: Mapping[str, Any]) -> NotUnderstood:
    name = entry.origin.key.lstrip("-").replace("-", "_")[:60]
    close = get_close_matches(name, known, n=1, cutoff=0.9)
    why = f"is not {kind}" + (f". It may be a slip for {close[0]}" if close else "")
    return NotUnderstood(entry.origin, why, not _CLERICAL.fullmatch(name))


def _deepspeed(config: DeepSpeedConfig) -> Iterator[NotUnderstood]:
    for section, key, _ in islice(unknown_keys(config.written), _MOST_LISTED):
        if not COMMENT.match(key):
            sizes = section.partition(".")[0] in ("", ZERO, "fp16", "bf16", "data_types")
            origin: Origin = config.origin(dotted(section, key))
            yield NotUnderstood(origin, "is not a known key of DeepSpeed", sizes)
    for key, meant in _IN_DEEPSPEED.items():
        if objection := meant.objection(Sourced(get(config.written, key), config.origin(key))):
            yield objection

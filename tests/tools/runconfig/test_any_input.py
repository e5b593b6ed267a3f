"""Whatever is given is either read or refused with a message."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from minimoment.core.errors import InputError
from minimoment.tools.doctor import examine
from minimoment.tools.runconfig import read_setup, split_words
from tests.tools.runconfig.reading import NAMES, SAMPLES

pytestmark = pytest.mark.slow


def survives(*words):
    """Any input is either read and examined, or refused with a message."""
    with suppress(InputError):
        setup = read_setup(*split_words(words))
        assert setup.settings.gpus >= 1
        if setup.deepspeed:
            json.dumps(setup.deepspeed.filled(hidden_size=64, total_steps=2, gpus=2))
        if setup.origins["model"].key != "--model":  # which would ask the Hub
            examine(setup, "deepspeed=unknown,transformers=unknown")


def survives_as_file(raw):
    Path("fuzzed").write_bytes(raw if isinstance(raw, bytes) else raw.encode(errors="replace"))
    survives("fuzzed")


KEYS = st.sampled_from(
    """zero_optimization stage offload_optimizer offload_param device optimizer scheduler params
    type betas lr fp16 bf16 bfloat16 enabled train_batch_size train_micro_batch_size_per_gpu
    gradient_accumulation_steps gradient_clipping reduce_bucket_size stage3_prefetch_bucket_size
    deepspeed deepspeed_config deepspeed_config_file distributed_type fsdp fsdp_config fsdp_version
    zero_stage mixed_precision finetuning_type lora_rank lora_target model_name_or_path optim
    optim_args sharding dtype load_best_model_at_end save_steps eval_steps eval_strategy config
    gpus gpu_memory num_processes device_map pipeline_parallel_degree modules_to_save""".split()  # noqa: SIM905
)
WORDS = st.sampled_from(
    ["auto", "cpu", "DEEPSPEED", "FSDP", "zero3", "zero2.json", "fuzzed", "{", "{}", "", "steps"]
)
SCALARS = st.none() | st.booleans() | st.integers(-1, 4) | st.integers() | st.floats() | WORDS
DATA = st.recursive(
    SCALARS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
SHELL = st.sampled_from(
    [
        *"'\"`\\\n$#;&|()<>{}= \t",
        *("${", "$(", "$((", "))", "A=", "A=(", "$A", "${A[@]}", "${A:-", "<<E", "\nE\n", "1/0"),
        *("python t.py ", "torchrun ", "swift ", "sft ", "bash -c ", "eval ", "if ", "fi", "\\\n"),
        *("--bf16 ", "--deepspeed ", "--nnodes ", "--config_file ", "zero2.json ", "fuzzed "),
    ]
)
PLENTY = settings(max_examples=100)


@PLENTY
@given(st.binary(max_size=40) | st.text(max_size=40))
def test_no_bytes_crash_the_reader(raw):
    survives_as_file(raw)


@PLENTY
@given(st.dictionaries(KEYS, DATA, max_size=4), st.sampled_from([json.dumps, yaml.safe_dump]))
def test_no_document_crashes_the_reader(data, dump):
    survives_as_file(dump(data))


@PLENTY
@given(st.sampled_from(NAMES), st.integers(0, 900), st.integers(0, 9), SHELL | st.text(max_size=3))
def test_no_edit_crashes_the_reader(name, start, length, inserted):
    text = (SAMPLES / name).read_text(encoding="utf-8")
    start %= len(text)
    survives_as_file(text[:start] + inserted + text[start + length :])


@PLENTY
@given(st.lists(SHELL, max_size=12).map("".join))
def test_no_script_crashes_the_reader(script):
    survives_as_file(script)
    survives_as_file(f"python t.py --bf16 {script}")


@PLENTY
@given(st.lists(st.tuples(KEYS, SCALARS | st.text(max_size=4)), max_size=3), st.sampled_from(NAMES))
def test_no_flags_crash_the_reader(pairs, name):
    survives(name, *(word for key, value in pairs for word in (f"--{key}", str(value))))

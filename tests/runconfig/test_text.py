"""Files as people save them, launch scripts, broken files and files that would do harm."""

import io
import json
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from minimoment.core.errors import InputError
from minimoment.doctor import examine
from minimoment.runconfig import read_setup, split_words
from tests.runconfig.test_setup import SAMPLES, _among_the_samples, assert_settings, read  # noqa: F401

NAMES = sorted(path.name for path in SAMPLES.iterdir())
SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no last line feed": lambda text: text.rstrip().encode(),
}


def reading(text, name="file"):
    Path(name).write_text(text, encoding="utf-8")
    return read(name)


@pytest.mark.parametrize("name", NAMES)
def test_how_a_file_was_saved_or_named_changes_nothing(name):
    clean, text = read(name), Path(name).read_text(encoding="utf-8")
    assert reading(text, "renamed.txt").settings == clean.settings
    for how, save in SAVED.items():
        Path(name).write_bytes(save(text))
        again = read(name)
        assert (again.settings, again.origins) == (clean.settings, clean.origins), how


def test_standard_input(monkeypatch):
    raw = Path("paddle.json").read_text().encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(raw)))
    assert read("-").settings == read("paddle.json").settings


def test_a_launch_script():
    setup = read("pretrain.sh")
    assert_settings(
        setup,
        model="acme/base-13b",
        gpus=16,
        batch_size=4,
        gradient_accumulation_steps=4,
        seq_len=4096,
        learning_rate=3e-4,
        dtype="bfloat16",
        zero_stage=2,
    )
    assert str(setup.origins["seq_len"]) == "pretrain.sh:15 (--max_seq_length)"
    assert setup.notes == ()


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("deepspeed --include a:0,1@b:0,1,2 t.py --bf16", {"gpus": 5}),
        ("deepspeed --num_gpus=4 --num_nodes 2 t.py --bf16", {"gpus": 8}),
        ("CUDA_VISIBLE_DEVICES=0,1,2 deepspeed t.py --bf16", {"gpus": 3}),
        ("CUDA_VISIBLE_DEVICES=0,1,2 python t.py --bf16", {"gpus": 1}),
        ("python -m torch.distributed.run --nproc_per_node 2 -m pkg.train --bf16", {"gpus": 2}),
        ("python -u -m paddle.distributed.launch --gpus 0,1 run.py paddle.json", {"gpus": 2}),
        ("accelerate launch --config_file accelerate.yaml t.py --seed 1", {"engine": "fsdp"}),
        ("accelerate launch --use_deepspeed --zero_stage 1 t.py --bf16", {"zero_stage": 1}),
        ("torchrun --nproc_per_node 2 -m minimoment run t.py --optim adam_mini", {"gpus": 2}),
        ("llamafactory-cli train factory.yaml cutoff_len=99", {"seq_len": 99, "lora_rank": 64}),
        (
            "NPROC_PER_NODE=4 \\\nswift sft --model m --deepspeed zero3 --target_modules a b",
            {"gpus": 4, "zero_stage": 3, "lora_target": ("a", "b"), "lora_rank": 8}
            | {"gradient_accumulation_steps": 4, "mixed_precision": "bfloat16"},
        ),
        (
            "python llm_sft.py --sft_type lora --deepspeed_config_path zero3.json",
            {"sharded_loading": False},
        ),
        ("deepspeed src/train_bash.py --bf16", {"logits_dtype": "float32", "lora_rank": 8}),
        ('A=(--bf16\n  --seq_len 7 # why\n)\nA+=(--gpus 3)\npython t.py "${A[@]}"', {"seq_len": 7}),
        ('A="--seq_len 7\n --bf16"\nA="$A --gpus 3"\npython t.py $A', {"seq_len": 7, "gpus": 3}),
        ('CMD="python t.py --seq_len 7"\nsrun --wait=60 bash -c "$CMD"', {"seq_len": 7}),
        ('N=7\nCMD="python t.py --seq_len $N"\necho $CMD\neval $CMD', {"seq_len": 7}),
        ("N=7\ncase $1 in\n -n) N=$2 ;;\nesac\npython t.py --seq_len $N", {"seq_len": 7}),
        ("N=${N:-7}\nnohup python t.py --seq_len $N >log 2>&1 &", {"seq_len": 7}),
        ("cat >x <<EOF\nit's --seq_len 1\nEOF\npython t.py --seq_len 7", {"seq_len": 7}),
        ("python t.py --bf16 `# why` \\\n --seq_len 7", {"seq_len": 7}),
        ("python t.py ^\n --seq_len 7 ^\n --bf16", {"seq_len": 7, "mixed_precision": "bfloat16"}),
        ("```bash\n$ python t.py\u00a0--seq_len 7\n```", {"seq_len": 7}),
        ("python t.py --deepspeed $(dirname $0)/zero3.json", {"zero_stage": 3}),
        ("""python t.py --deepspeed '{"zero_optimization": {"stage": 1}}'""", {"zero_stage": 1}),
        (
            "swift sft --model a --max_length 7\nswift infer --model b --max_length 9",
            {"seq_len": 7},
        ),
    ],
)
def test_scripts(script, expected):
    assert_settings(reading(script), **expected)


def test_a_command_line_or_files_and_flags_in_quotes():
    assert_settings(read("torchrun --nproc_per_node 2 t.py --deepspeed zero2.json"), gpus=2)
    assert read("zero2.json --bf16").settings == read("zero2.json", "--bf16").settings


@pytest.mark.parametrize(
    ("script", "note"),
    [
        ("python t.py --bf16 --max_length $LEN", "file:1 (--max_length) is $LEN, which only a run"),
        ("torchrun --nproc_per_node $(nproc) t.py --bf16", "is $(nproc), which only a run"),
        ('N=$(a -b c)\nA="--nproc_per_node $N"\ntorchrun $A t.py --bf16', "is $(a...), which"),
        ("python t.py --bf16 $EXTRA", "does not set $EXTRA"),
        ("N=1\nif x; then\nN=2\nfi\npython t.py --seq_len $N", "changes $N under a condition"),
        ("#!/bin/sh\npython t.py \\\n# --fp16 \\\n --bf16", "line 4: a shell would not pass this"),
        ("python t.py --bf16 --learning_rte 1", "Did you mean learning_rate?"),
        ("python t.py gone.yaml --bf16", "'gone.yaml', which was not found"),
        ("bf16: true\nbf16: false", "on line 1 and again on line 2"),
    ],
)
def test_what_cannot_be_followed_is_said(script, note):
    assert note in "\n".join(reading(script).notes)


def test_nothing_is_run():
    reading(
        "touch a\nM=$(touch b)\npython t.py --bf16 --model `touch c` --seed $((1 + $(touch d)))"
    )
    with pytest.raises(InputError, match=r"line 2: the tag .* asks for code"):
        reading("bf16: true\nmodel: !!python/object/apply:os.system ['touch e']")
    assert not [name for name in "abcde" if Path(name).exists()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n\n}', "line 2: this is a trailing comma"),
        ('{\n"a": [1,\n2,]}', "line 3: this is a trailing comma"),
        ('{\n"a": 1, // 注释\n"b": 2}', "line 2: this is a comment"),
        ('# about\n{"a": 1}', "line 1: this is a comment"),
        ('{\n"a": True}', "line 2: JSON spells True as true"),
        ("{\n'a': 1}", "line 2: JSON needs straight double quotes"),
        ('{\n"a": 1，\n"b": 2}', r"line 2: '，' \(U\+FF0C\)"),
        ('{\n"a": {\n"b": 1}\n', "line 3: the file ends"),
        ('{\n"zero_optimization": {\n"stage": 5}}', "line 3: zero_optimization.stage must be"),
        ('{\n"zero_optimization": [3]}', "line 2: zero_optimization must be a section"),
        ("bf16: true\n\tseed: 1", "line 2: .* spaces, not tabs"),
        ("bf16: true\nseed：1\nfp16: false", "line 2: .* ASCII colon"),
        ("bf16: true\ncutoff_len: long", "line 2: cutoff_len must be a whole number"),
        ("python t.py \\\n --model 'm", "line 2: this ' is never closed"),
        ("fsdp_config:\n\u00a0\u00a0version: 2", r"line 2: U\+00A0 only looks like a space"),
        ('{"zero_optimization":\n{"stage": null}}', "line 2: .* not null"),
        ('{"a": 1}\n```', "line 2: this is a Markdown fence"),
        ("# nothing\n", "empty"),
        ("colour: red", "has no key of"),
        ("Dear reader", "no line of it is a training command"),
    ],
)
def test_a_broken_file_gets_its_line(text, message):
    with pytest.raises(InputError, match=message):
        reading(text)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("bf16: true\n" + "#" * 2**20, "over 1 MB", id="size"),
        pytest.param('{"a":' * 100_000, "32 nested levels", id="JSON depth"),
        pytest.param("a: " + "[" * 100_000, "32 nested levels", id="YAML depth"),
        pytest.param(LAUGHS, "100,000 values", id="expansion"),
        pytest.param("a: &a 1\nb: [" + "*a, " * 101 + "]", "100 aliases", id="aliases"),
        pytest.param("a: &a [*a]", "contains itself", id="cycle"),
        pytest.param("A=xx\n" + "A=$A$A\n" * 60, "limit of 4 MB", id="variables"),
        pytest.param("A=" + "${B:-" * 500 + "}" * 500, "32 nested levels", id="shell depth"),
    ],
)
def test_limits(text, message):
    with pytest.raises(InputError, match=message):
        reading(text)


def test_aliases_within_the_limit_are_merged():
    setup = reading("base: &b {cutoff_len: 7, bf16: true}\n<<: *b\ncutoff_len: 9")
    assert_settings(setup, seq_len=9, mixed_precision="bfloat16")


def test_control_characters_are_spelt_out():
    with pytest.raises(InputError, match=r"\\x1b\[2J"):
        read("--\x1b[2J")
    (note,) = reading('deepspeed: "\\e[2Jzero3.json"').notes
    assert "\x1b" not in note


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

"""Launch scripts and command lines."""

from pathlib import Path

import pytest

from minimoment.core.errors import InputError
from tests.tools.runconfig.reading import assert_settings, read, reading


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
    assert [entry.origin.key for entry in setup.not_understood] == ["--my_own_option"]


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
        ("accelerate launch --config_file deepspeed_z.yaml t.py --bf16", {"zero_stage": 1}),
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
    Path("deepspeed_z.yaml").write_text("distributed_type: DEEPSPEED\nzero_stage: 1")
    assert_settings(reading(script), **expected)


def test_a_command_line_or_files_and_flags_in_quotes():
    assert_settings(read("torchrun --nproc_per_node 2 t.py --deepspeed zero2.json"), gpus=2)
    assert_settings(read("NPROC_PER_NODE=3 llamafactory-cli train factory.yaml"), gpus=3)
    assert_settings(read("accelerate launch t.py trl.yaml"), batch_size=4)
    assert read("zero2.json --bf16").settings == read("zero2.json", "--bf16").settings


@pytest.mark.parametrize(
    ("script", "note"),
    [
        ("python t.py --bf16 --max_length $LEN", "file:1 (--max_length) is $LEN, which only a run"),
        ("torchrun --nproc_per_node $(nproc) t.py --bf16", "is $(nproc), which only a run"),
        ('N=$(a -b c)\nA="--nproc_per_node $N"\ntorchrun $A t.py --bf16', "is $(a...), which"),
        ("python t.py --bf16 $EXTRA", "$EXTRA, which the script does not set"),
        ("N=1\nif x; then\nN=2\nfi\npython t.py --seq_len $N", "depends on a condition"),
        ("#!/bin/sh\npython t.py \\\n# --fp16 \\\n --bf16", "file:4 (--bf16) and the flags after"),
        ("python t.py --bf16 --learning_rte 1", "a typo for learning_rate"),
        ("accelerate launch t.py --bf16", "what `accelerate config` saved"),
        ('trl sft --use_peft --lora_target_modules "q", "v"', "has 'q,', which names no module"),
        ("python t.py gone.yaml --bf16", "'gone.yaml', which was not found"),
        ("bf16: true\nbf16: false", "on line 1 and again on line 2"),
    ],
)
def test_what_cannot_be_followed_is_said(script, note):
    setup = reading(script)
    assert note in "\n".join(map(str, (*setup.notes, *setup.not_understood)))


def test_nothing_is_run():
    reading(
        "touch a\nM=$(touch b)\npython t.py --bf16 --model `touch c` --seed $((1 + $(touch d)))"
    )
    with pytest.raises(InputError, match=r"line 2: the tag .* asks for code"):
        reading("bf16: true\nmodel: !!python/object/apply:os.system ['touch e']")
    assert not [name for name in "abcde" if Path(name).exists()]


@pytest.mark.parametrize(
    ("words", "model"),
    [
        ("--model $A$B/c-$B.x", "ab/c-b.x"),
        ('--model "模型 $A"/${C:-${B}2}', "模型 a/b2"),
        ("--model one\\\ntwo", "onetwo"),
        ("--run_name <name> \\\n --model m", "m"),
        (">log 2>&1 --model m | tee log", "m"),
        ("--run_name 'a # b' \\\n --bf16 \\ # why\n --model m", "m"),
        ("--run_name `date` --output_dir `pwd` --model m$((2 * (1 + 3)))", "m8"),
    ],
)
def test_words_that_the_grammar_alone_would_misread(words, model):
    assert_settings(reading(f"A=a B=b\npython t.py {words}"), model=model)

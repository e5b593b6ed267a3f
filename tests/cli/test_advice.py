"""Pasting the change that `plan` advises gives the plan that it promises."""

import json
from pathlib import Path

import pytest

from minimoment.tools.doctor import blocking_errors
from minimoment.tools.plan.job import build_job
from minimoment.tools.plan.planner import make_plan
from minimoment.tools.runconfig import Edit, read_setup
from tests.tools.plan.cases import MODELS, write_model
from tests.tools.plan.host import large_host  # noqa: F401
from tests.tools.runconfig.pasting import paste

pytestmark = pytest.mark.slow

#: Wide enough for its state to outweigh the steps in which the allocator takes memory.
WIDE = MODELS["llama"] | {"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 1}
BATCH = "per_device_train_batch_size: 2\n"
FACTORY = f"finetuning_type: full\n{BATCH}cutoff_len: 256\nbf16: true\ndeepspeed: ds.json\n"
DEEPSPEED = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": "auto"}
DEEPSPEED |= {"gradient_clipping": "auto", "bf16": {"enabled": True}}
DEEPSPEED |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
DEEPSPEED |= {"zero_optimization": {"stage": 2, "reduce_bucket_size": 1e7}}
# A file, flags for `plan`, and a part of the advice.
RUNS = {
    "llamafactory": ("a.yaml", FACTORY, "", 'Remove the "optimizer" section.'),
    "llamafactory_v1": (
        "a.yaml",
        "model: m\nmicro_batch_size: 1\ncutoff_len: 256\ntrain_dataset: d.yaml\nbf16: true\n"
        "optim_config:\n  name: adamw_factored\n  moments: fp8\n",
        *("--framework llamafactory_v1", "FORCE_TORCHRUN=1"),
    ),
    "swift": (
        "a.sh",
        "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n"
        "swift sft --tuner_type full --torch_dtype bfloat16 \\\n  --max_length 256",
        *("--gpu T4", "--torch_dtype float16"),
    ),
    "axolotl": ("a.yaml", "base_model: m\nsequence_len: 256\n", "", "optimizer: adamw_factored"),
    "trl": (
        "a.sh",
        "trl sft --max_length 256 --per_device_train_batch_size 1",
        *("", "--optim adamw_factored"),
    ),
    "trainer": (
        "a.sh",
        "torchrun --nproc_per_node 4 t.py --bf16 --block_size 256 --per_device_train_batch_size 1",
        *("", "Save as ds_config.json:"),
    ),
    "paddlenlp": (
        "a.json",
        '{"fp16_opt_level": "O2", "bf16": true, "recompute": true, "max_length": 256,\n'
        '"per_device_train_batch_size": 1}',
        *("", '"optim": "adamw_factored"'),
    ),
}


@pytest.mark.parametrize(
    ("framework", "layerwise"),
    [*((name, False) for name in RUNS), ("llamafactory", True), ("trl", True), ("trainer", True)],
)
def test_the_mildest_change_gives_the_promised_plan(run, folder, framework, layerwise, monkeypatch):
    name, content, flags, part = RUNS[framework]
    if layerwise:
        part = "layerwise=true"
    else:  # They would come first, and hide the other kinds of edit.
        for mode in ("layerwise", "offload"):
            monkeypatch.setattr(f"minimoment.tools.plan.changes.{mode}_candidates", lambda job: [])
    for table in ("ranked", "full_training") if "--gpu" not in flags else ():  # They are slow.
        monkeypatch.setattr(f"minimoment.tools.plan.changes.ChangeSearch.{table}", lambda _: [])
    Path(name).write_text(content)
    Path("ds.json").write_text(json.dumps(DEEPSPEED, indent=2))
    model = write_model(folder, "wide", **WIDE, dtype="bfloat16").name
    flags = ["--model", model, *flags.split()]
    first = make_plan(build_job(read_setup([name], flags)))
    assert first.job.framework == framework
    flags += ["--gpu_memory", f"{(first.needed - first.peak // 4) >> 20}MiB"]

    text, report = run("plan", name, *flags), run("plan", name, *flags, "--json")
    change = report["mildest_change"]
    if "--gpu" in flags:
        assert not any(
            "bfloat16" in str(other) for other in report["changes"] + report["full_training"]
        )
    advice = text[: text.index("\nwide: ")]
    assert "It does not fit" in advice.split("\n\n")[0]
    assert part in advice
    assert max(map(len, text.split("\n"))) <= 80
    edits = [Edit(**edit) for edit in change["edits"]]
    for edit in edits:
        assert all(line in advice for line in edit.text.split("\n"))

    paste(edit for edit in edits if edit.file)
    command = " ".join(edit.text for edit in edits if not edit.file)
    if command:  # A variable to set before the command
        Path("run.sh").write_text(f"{command} llamafactory-cli train {name}")
        name = "run.sh"
    setup = read_setup([name], flags)
    after = make_plan(build_job(setup))
    assert (after.needed, after.fits) == (change["needed"], True)
    assert (blocking_errors(setup), after.not_understood) == ([], ())

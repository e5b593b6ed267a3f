import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import minimoment as mm
from minimoment.cli import app
from minimoment.core.errors import InputError
from minimoment.tools.convert import block_search
from minimoment.tools.convert.folder import convert_checkpoint
from tests.models import tiny_causal_lm, tiny_qwen2
from tests.released import FOLDER
from tests.torch.checkpoints.test_damage import trained
from tests.trainers import common
from tests.zoo import CLASSES, Zoo, raw, train


def saved(folder, model=None, cls=mm.AdamFactored, **options):
    model = model or Zoo(torch.bfloat16)
    optimizer = cls(model, moments="fp8", **options)
    train(model, optimizer, 2)
    folder.mkdir()
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return optimizer


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_converts_to_the_export(folder, optimizer):
    before = contents(folder)
    convert_checkpoint(folder, folder.with_name("out"))
    found = torch.load(folder.with_name("out") / "optimizer.pt", weights_only=True)
    assert raw(found) == raw(optimizer.export_state_dict())
    assert contents(folder) == before


@pytest.mark.parametrize("cls", CLASSES)
def test_every_geometry_is_found_from_its_shape(cls, tmp_path):
    model = Zoo(torch.bfloat16)
    model.grouped, model.experts = (
        nn.ConvTranspose1d(6, 4, 3, groups=2),
        nn.Parameter(torch.ones(3, 4, 40)),
    )
    optimizer = saved(tmp_path / "in", model, cls)
    optimizer.state[model.gain]["own"] = [torch.arange(9)[2:5], "kept"]
    torch.save(optimizer.state_dict(), tmp_path / "in/optimizer.pt")
    assert_converts_to_the_export(tmp_path / "in", optimizer)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(("momentum", "bits"), [(False, 20), (False, 16), (True, 20)])
def test_small_steps_convert_with_or_without_a_tensor_of_the_weights_shape(
    cls, momentum, bits, tmp_path
):
    _, optimizer = trained(cls, passes=3, momentum=momentum, master_bits=bits)
    (tmp_path / "in").mkdir()
    torch.save(optimizer.state_dict(), tmp_path / "in/optimizer.pt")
    assert_converts_to_the_export(tmp_path / "in", optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "gpt2", "gpt_neox", "mixtral"])
@pytest.mark.parametrize("lora", [False, True])
def test_real_models_and_their_adapters_need_no_config(family, lora, tmp_path):
    import peft

    model = tiny_causal_lm(family, num_hidden_layers=1)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules="all-linear"))
    assert_converts_to_the_export(tmp_path / "in", saved(tmp_path / "in", model, mm.AdamMini))


@pytest.mark.slow
def test_the_config_is_read_where_shapes_do_not_tell(tmp_path, monkeypatch):
    monkeypatch.setattr(block_search, "candidates_from_shape", lambda *_: ())
    model = tiny_qwen2(num_hidden_layers=1)
    optimizer = saved(tmp_path / "in", model, mm.AdamMini)
    with pytest.raises(InputError, match="follow neither from its shape"):
        convert_checkpoint(tmp_path / "in", tmp_path / "out")
    model.config.save_pretrained(tmp_path / "in")
    assert_converts_to_the_export(tmp_path / "in", optimizer)


def changed(change):
    def damage(folder):
        state = torch.load(folder / "optimizer.pt")
        change(state)
        torch.save(state, folder / "optimizer.pt")

    return damage


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


REFUSED = {
    "sharded FSDP": lambda f: (f / "optimizer_0").mkdir(),
    "of Paddle": lambda f: (f / "optimizer.pdopt").touch(),
    "a run's folder": lambda f: (f / "checkpoint-5").mkdir(),
    "ZeRO stage 1, 2 or 3": lambda f: (f / "global_step5").mkdir(),
    "save_only_model": lambda f: (f / "optimizer.pt").unlink(),
    "damaged": lambda f: os.truncate(f / "optimizer.pt", 999),
    "not a Trainer's arguments": lambda f: (f / "training_args.bin").write_text("x"),
    "could run code": lambda f: torch.save(MakesAFolder(f / "ran"), f / "optimizer.pt"),
    "never overwritten": lambda f: f.with_name("out").mkdir(),
    "could not be converted": lambda f: (f / "link").symlink_to(f / "nothing"),
    "needs no converting": changed(
        lambda s: [g.pop("minimoment_version") for g in s["param_groups"]]
    ),
    "neither an exp_avg nor a shape": changed(lambda s: s["state"][1].pop("exp_avg")),
    "follow neither": changed(lambda s: s["state"][1].update(blocks=5)),
    "has been cast": changed(
        lambda s: s["state"][1].update(exp_avg=s["state"][1]["exp_avg"].float())
    ),
    "not as minimoment saves it": changed(lambda s: s["state"][1].update(shared_sq=None)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause_and_leaves_nothing(message, tmp_path):
    saved(tmp_path / "in")
    REFUSED[message](tmp_path / "in")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        convert_checkpoint(tmp_path / "in", tmp_path / "out")
    assert contents(tmp_path) == before


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="no way to reserve a file's blocks")
def test_a_disk_with_room_for_the_tensors_alone_gives_a_message(tmp_path, monkeypatch):
    saved(tmp_path / "in")
    convert_checkpoint(tmp_path / "in", tmp_path / "fits")
    before, asked = contents(tmp_path), []

    def full(descriptor, start, size):
        asked.append(size)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(InputError, match="No space left"):
        convert_checkpoint(tmp_path / "in", tmp_path / "out")
    assert asked == [(tmp_path / "fits/optimizer.pt").stat().st_size]
    assert contents(tmp_path) == before


def test_the_fused_target_steps_fused(tmp_path):
    model = Zoo()
    groups = [{"params": group["params"]} for group in saved(tmp_path / "in", model).param_groups]
    assert not convert_checkpoint(tmp_path / "in", tmp_path / "out", "adamw_torch_fused")
    stock = torch.optim.AdamW(groups, fused=True)
    stock.load_state_dict(torch.load(tmp_path / "out/optimizer.pt"))
    train(model, stock, 1, 2)
    assert all(group["fused"] for group in stock.param_groups)
    assert stock.state[model.gain]["step"] == 3


def test_the_output_cannot_lie_in_the_input(tmp_path):
    with pytest.raises(InputError, match="only read"):
        convert_checkpoint(tmp_path, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_the_zero_shards_of_a_release_convert_and_a_missing_one_is_refused(stage, tmp_path):
    folder = shutil.copytree(FOLDER / f"zero{stage}-0.1.0", tmp_path / "in")
    convert_checkpoint(folder, tmp_path / "out")
    files = sorted((tmp_path / "out").glob("*/*optim_states.pt"))
    assert len(files) == 2
    for file in files:
        pair = (
            torch.load(each, weights_only=False)["optimizer_state_dict"]
            for each in (folder / file.relative_to(tmp_path / "out"), file)
        )
        old, new = pair
        key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
        assert raw(old[key]) == raw(new[key])
        state = new["optimizer_state_dict" if stage == 3 else "base_optimizer_state"]["state"]
        for values in state.values():
            assert values["step"] == 3
            assert 0 < (values["exp_avg"].abs() / (values["exp_avg_sq"].sqrt() + 1e-9)).max() < 30
    next(folder.glob("*/*rank_1_*optim_states.pt")).unlink()
    with pytest.raises(InputError, match="A rank's file is missing"):
        convert_checkpoint(folder, tmp_path / "again")


STOCK = """
import json, pickle, sys
sys.modules["minimoment"] = None
import torch, transformers
args = torch.load("converted/training_args.bin", weights_only=False)
assert (args.optim, args.optim_args) == ("adamw_torch", None)
model = transformers.AutoModelForCausalLM.from_pretrained("converted")
args.output_dir = "stock"
data = pickle.load(open("data", "rb"))
trainer = transformers.Trainer(model=model, args=args, train_dataset=data)
trainer.train(resume_from_checkpoint="converted")
assert type(trainer.optimizer.optimizer) is torch.optim.AdamW
json.dump(trainer.state.log_history, open("log.json", "w"))
"""


@pytest.mark.slow
def test_a_stock_trainer_resumes_without_minimoment_and_without_a_jump(tmp_path):
    mm.register()
    options = {"optim": "adamw_factored", "optim_args": "moments=fp8", "save_strategy": "steps"}
    trainer = common.trainer_for(common.arguments(tmp_path, max_steps=24, save_steps=12, **options))
    trainer.train()
    words = ["convert", str(tmp_path / "checkpoint-12"), "--to", "adamw_torch", "--output"]
    result = CliRunner().invoke(app, [*words, str(tmp_path / "converted")], catch_exceptions=False)
    assert "--optim adamw_torch" in result.output
    with zipfile.ZipFile(tmp_path / "converted/training_args.bin") as archive:
        assert not any(b"minimoment" in archive.read(name) for name in archive.namelist())
    (tmp_path / "data").write_bytes(pickle.dumps(trainer.train_dataset))
    done = subprocess.run(
        [sys.executable, "-c", STOCK], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    logs = trainer.state.log_history, json.loads((tmp_path / "log.json").read_text())
    ours, stock = ([float(line["loss"]) for line in log if "loss" in line] for log in logs)
    gap = max(abs(a - b) for a, b in zip(ours, stock, strict=True))
    print(f"the loss goes from {ours[12]:.3f} to {ours[-1]:.3f}, and the runs part by {gap:.4f}")
    assert gap < 0.05 * (ours[12] - ours[-1])

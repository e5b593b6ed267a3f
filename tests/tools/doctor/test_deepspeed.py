"""The doctor's knowledge of DeepSpeed's config, against the installed DeepSpeed."""

import json
from pathlib import Path
from typing import get_args

import pytest

from minimoment.tools.doctor import examine
from minimoment.tools.doctor.rules import keys
from minimoment.tools.doctor.validation import ask_deepspeed, keys_to_validate
from minimoment.tools.runconfig.translate.deepspeed_keys import keys_of
from tests.tools.runconfig.reading import read


def test_no_key_of_its_config_classes_is_called_unknown():
    from deepspeed.runtime.config import DeepSpeedConfig

    def check(section, model):
        for name, field in model.model_fields.items():
            assert {name, field.alias or name} <= set(keys_of(section)), section
            for inner in (field.annotation, *get_args(field.annotation)):
                if hasattr(inner, "model_fields") and keys_of(f"{section}.{name}"):
                    check(f"{section}.{name}", inner)

    config = DeepSpeedConfig({"train_batch_size": 1})
    check("zero_optimization", type(config.zero_config))
    check("fp16", type(config.float16_config))
    check("bf16", type(config.bfloat16_config))
    for name in ("tensorboard", "wandb", "csv_monitor"):
        check(name, type(getattr(config.monitor_config, name)))


def test_it_takes_what_it_is_not_asked_about():
    zero = {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto", "sub_group_size": 1e9}
    zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    fp16 = {"enabled": True, "loss_scale": 0, "loss_scale_window": 1, "hysteresis": 2}
    usual = {"zero_optimization": zero, "fp16": fp16, "steps_per_print": 10}
    assert (keys_to_validate(usual), list(ask_deepspeed(usual))) == ({}, [])


def test_each_refusal_is_put_down_to_its_key():
    config = {
        "zero_optimization": {"reduce_scatter": "perhaps", "offload_optimizer": {"ratio": 3}},
        "fp16": {"enabled": True, "loss_scale_window": 0},
        "communication_data_type": "int3",
        "elasticity": {},
        "steps_per_print": 10,
    }
    assert {refusal.key for refusal in ask_deepspeed(keys_to_validate(config))} == {
        *("zero_optimization.reduce_scatter", "zero_optimization.offload_optimizer.ratio"),
        *("fp16", "communication_data_type", "elasticity"),
    }


@pytest.mark.parametrize("versions", ["", "deepspeed=0.14.0"])
def test_it_is_skipped_if_that_release_cannot_be_asked(versions, monkeypatch, tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise RuntimeError('no compiler')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"reduce_scatter": "perhaps"}}))
    needs = examine(read("ds.json"), versions).skipped["deepspeed-refuses"]
    assert ("0.14.0 installed" if versions else "no compiler") in needs


def test_a_fraction_is_refused_in_every_section_and_reported_once(monkeypatch):
    monkeypatch.setattr(keys, "find_refusals", lambda config: list(ask_deepspeed(config)))
    zero = {"stage": 3, "reduce_bucket_size": 2.5, "offload_param": {"buffer_count": 1.5}}
    config = {"fp16": {"enabled": True, "hysteresis": 0.5}, "zero_optimization": zero}
    Path("ds.json").write_text(json.dumps(config))
    errors = [each for each in examine(read("ds.json")).findings if each.severity == "error"]
    assert sorted((each.where.rpartition(".")[2], each.rule) for each in errors) == [
        ("buffer_count)", "deepspeed-refuses"),
        ("hysteresis)", "deepspeed-refuses"),
        ("reduce_bucket_size)", "fractional-bucket"),
    ]

"""A DeepSpeed config, completed as the real libraries complete it."""

import json
from pathlib import Path

import pytest

from tests.tools.runconfig.reading import read


@pytest.mark.slow
@pytest.mark.parametrize("file", ["zero2.json", "zero3.json"])
def test_auto_is_resolved_as_the_real_trainer_and_accelerate_do(file, monkeypatch):
    from types import SimpleNamespace

    from accelerate.utils import DeepSpeedPlugin
    from transformers.integrations import deepspeed as integration

    monkeypatch.setattr(integration, "_hf_deepspeed_config_weak_ref", None)
    given = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "bf16": True}
    given |= {"learning_rate": 2e-4, "adam_beta2": 0.95, "weight_decay": 0.1, "max_grad_norm": 0.5}
    off = dict.fromkeys(("fp16", "fp16_full_eval", "bf16_full_eval", "save_on_each_node"), False)
    arguments = SimpleNamespace(
        **given,
        **off,
        world_size=4,
        adam_beta1=0.9,
        adam_epsilon=1e-8,
        get_warmup_steps=lambda _: 0,
    )
    real = integration.HfTrainerDeepSpeedConfig(file)
    real.trainer_config_process(arguments)
    DeepSpeedPlugin(hf_ds_config=real).set_mixed_precision("bf16")
    model = SimpleNamespace(config=SimpleNamespace(hidden_size=96))
    real.trainer_config_finalize(arguments, model, 50)
    del real.config["steps_per_print"]

    setup = read(file, *(f"--{name}={value}" for name, value in given.items()))
    ours = setup.deepspeed.filled(hidden_size=96, total_steps=50, gpus=4)
    assert ours.pop("zero_allow_untested_optimizer", False) == ("optimizer" not in ours)
    assert ours == real.config
    assert setup.deepspeed.written == json.loads(Path(file).read_text())

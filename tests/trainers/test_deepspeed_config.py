"""DeepSpeed configs that would replace our optimizer are refused with the training arguments."""

import json
import os
from unittest import mock

import pytest
from accelerate.state import AcceleratorState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import minimoment as mm
from minimoment.core.errors import InputError
from tests.trainers.common import arguments, zero

SECTION = {**zero(2), "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
OFFLOAD = zero(2, offload_optimizer={"device": "cpu"})


@pytest.fixture(autouse=True)
def registered_and_tidy():
    mm.register()
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        yield
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (SECTION, r'"optimizer" section of .*ds\.json would replace .*Delete that section'),
        ({**OFFLOAD, "zero_force_ds_cpu_optimizer": True}, "DeepSpeedCPUAdam. Delete it"),
        (zero(3, offload_optimizer={"device": "nvme", "nvme_path": "."}), 'NVMe.*"cpu"'),
        (zero(3, offload_optimizer={"device": "cpu", "super_offload": True}), "super_offload"),
        (zero(2, offload_optimizer={"device": "cpu"}, zenflow={}), "zenflow"),
    ],
)
def test_a_config_that_would_replace_us_names_the_fix(tmp_path, config, message):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        arguments(tmp_path, deepspeed=str(tmp_path / "ds.json"))


def test_so_does_one_that_accelerate_launch_brings(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(SECTION))
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = str(tmp_path / "ds.json")
    with pytest.raises(InputError, match='"optimizer" section'):
        arguments(tmp_path)


def test_clipping_is_left_to_deepspeed(tmp_path):
    with pytest.raises(InputError, match="--max_grad_norm"):
        arguments(tmp_path, deepspeed=zero(2), optim_args="max_grad_norm=1")


@pytest.mark.parametrize("config", [SECTION, OFFLOAD])
def test_other_optimizers_configs_are_left_alone(tmp_path, config):
    args = arguments(tmp_path, optim="adamw_torch", deepspeed=config)
    assert args.deepspeed_plugin.deepspeed_config.keys() & {
        "optimizer",
        "zero_force_ds_cpu_optimizer",
    } == config.keys() & {"optimizer"}

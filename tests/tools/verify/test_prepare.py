"""What verify makes of a set-up before any rank starts."""

import json

import pytest

from minimoment.core.errors import InputError
from minimoment.tools.runconfig import read_setup
from minimoment.tools.verify.job import WEIGHT_DECAY
from minimoment.tools.verify.prepare import prepare


@pytest.fixture
def job(tmp_path):
    def make(config, flags=""):
        path = tmp_path / "ds.json"
        path.write_text(json.dumps({"zero_optimization": {"stage": 2}} | config))
        return prepare(read_setup([str(path)], flags.split()))

    return make


def test_no_path_or_service_of_the_user_reaches_the_ranks(job):
    nvme = {"device": "nvme", "nvme_path": "/theirs/nvme"}
    prepared = job(
        {
            "zero_optimization": {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme},
            "tensorboard": {"enabled": True, "output_path": "/theirs/board"},
            "wandb": {"enabled": True, "team": "theirs"},
            "flops_profiler": {"enabled": True, "output_file": "/theirs/flops"},
            "a_future_monitor": {"folder": "/theirs/new"},
        }
    )
    assert "theirs" not in json.dumps(prepared.config)
    assert prepared.config["zero_optimization"]["offload_param"] == {"device": "cpu"}
    said = " ".join(prepared.not_exercised)
    assert all(word in said for word in ("NVMe", "tensorboard", "wandb", "a_future_monitor"))


def test_sizes_shrink_and_switches_stay(job):
    zero = {"stage": 3, "reduce_bucket_size": 5e8, "prefetch_bucket_size": 0, "overlap_comm": False}
    prepared = job({"zero_optimization": zero, "prescale_gradients": True})
    zero = prepared.config["zero_optimization"]
    assert (zero["reduce_bucket_size"], zero["sub_group_size"]) == (6000, 4000)
    assert (zero["stage3_prefetch_bucket_size"], zero["overlap_comm"]) == (0, False)
    assert "prefetch_bucket_size" not in zero
    assert prepared.config["prescale_gradients"] is True
    assert any("scaled down" in line for line in prepared.adapted)


@pytest.mark.parametrize(
    ("config", "flags", "accumulation"),
    [
        ({}, "--gradient_accumulation_steps 4", 4),
        ({"gradient_accumulation_steps": "auto"}, "--gradient_accumulation_steps 4", 4),
        ({"gradient_accumulation_steps": 3, "train_batch_size": 192}, "", 3),
        ({"gradient_accumulation_steps": 512}, "", 8),
    ],
)
def test_accumulation_follows_the_set_up(job, config, flags, accumulation):
    prepared = job(config, flags)
    assert prepared.accumulation == accumulation
    assert "train_batch_size" not in prepared.config


@pytest.mark.parametrize(
    ("config", "flags", "clip"),
    [
        ({"gradient_clipping": "auto"}, "", 1.0),
        ({"gradient_clipping": 5}, "", 5),
        ({}, "--max_grad_norm 0.3", 0.3),
        ({}, "", None),
    ],
)
def test_the_limit_is_the_one_that_the_user_wrote(job, config, flags, clip):
    assert job(config, flags).clip == clip


@pytest.mark.parametrize(
    ("section", "flags", "algorithm", "overruled"),
    [
        ({"type": "AdamW"}, "", "adamw", False),
        ({"type": "Adam"}, "--optim adamw_torch", "adamw", False),
        ({"type": "Adam", "params": {"adam_w_mode": False}}, "", "adam", False),
        ({"type": "AdamW"}, "--optim adamw_mini", "adamw_mini", True),
        ({"type": "AdamW"}, "--optim adafactor", None, True),
        ({"type": "Lamb"}, "", None, False),
    ],
)
def test_an_optimizer_section_is_a_fault_only_if_another_was_asked_for(
    job, section, flags, algorithm, overruled
):
    prepared = job({"optimizer": section}, flags)
    assert (prepared.algorithm, prepared.overruled) == (algorithm, overruled)


def test_decay_is_raised_only_if_there_is_any(job):
    assert job({}, "--weight_decay 0.01").options["weight_decay"] == WEIGHT_DECAY
    assert job({}).options["weight_decay"] == 0


def test_an_optimizer_without_a_reference_is_said_to_go_unchecked(job):
    prepared = job({}, "--optim adafactor")
    assert prepared.algorithm is None
    assert any("adafactor" in line for line in prepared.not_exercised)


def test_a_set_up_without_deepspeed_is_refused():
    with pytest.raises(InputError, match="--zero_stage"):
        prepare(read_setup([], ["--bf16"]))


@pytest.mark.parametrize("section", [{}, {"type": "AdamW", "params": {"weight_decay": "high"}}])
def test_a_broken_optimizer_section_is_refused(job, section):
    with pytest.raises(InputError, match="optimizer"):
        job({"optimizer": section})


@pytest.mark.parametrize("mode", ["layerwise", "offload", "step_in_backward"])
def test_a_mode_without_gradients_is_refused_by_name(job, mode):
    flags = f"--optim adamw_factored --optim_args momentum=false,{mode}="
    with pytest.raises(InputError, match=f"{mode}.*FSDP2"):
        job({}, f"{flags}true")
    options = job({}, f"{flags}false").options
    assert (options["momentum"], mode in options) == (False, False)

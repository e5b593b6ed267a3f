"""Where `plan` stops, and points to the dry run."""

import json

import pytest
import transformers
from typer.testing import CliRunner

from minimoment.cli import app
from minimoment.core.errors import InputError
from minimoment.tools.plan.job import build_job
from minimoment.tools.plan.planner import make_plan
from minimoment.tools.runconfig import read_setup
from tests.models import TINY
from tests.tools.plan.host import large_host  # noqa: F401

pytestmark = pytest.mark.slow


def plan(*words):
    return CliRunner().invoke(app, ["plan", *map(str, words)], catch_exceptions=False).stdout


@pytest.mark.parametrize("model_type", ["whisper", "vit", "wav2vec2"])
def test_a_model_that_takes_no_text_is_refused_by_name(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"is a {model_type} model.*run --dry-run"):
        plan("--model", tmp_path)


def test_a_python_file():
    with pytest.raises(InputError, match=r"minimoment run --dry-run train\.py"):
        plan("train.py", "--gpu", "RTX4090")


@pytest.fixture
def launch(tmp_path):
    """Plans a launch script whose model has a vision tower."""
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config={**TINY, "head_dim": 16}, vision_config=vision)
    config.save_pretrained(tmp_path / "model")

    def launch(flags, *more):
        command = f"python train.py --model_name_or_path {tmp_path}/model --max_length 64 {flags}"
        (tmp_path / "train.sh").write_text(command)
        return plan(tmp_path / "train.sh", *more)

    return launch


def test_a_run_on_text_leaves_the_tower_idle(launch):
    report = json.loads(launch("", "--gpu", "RTX4090", "--json"))
    assert report["fits"] is True
    assert any("the tower is taken to be idle" in note for note in report["notes"])


def test_a_tower_that_trains_leaves_only_a_no(launch, tmp_path):
    text = " ".join(launch("--image_folder pictures", "--gpu", "RTX4090").split())
    assert text.startswith("No verdict")
    assert "minimoment run --dry-run" in text
    setup = read_setup([tmp_path / "train.sh"], ["--gpu_memory", "0.5"])
    assert make_plan(build_job(setup)).fits is False

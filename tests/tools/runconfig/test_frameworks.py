"""The frameworks' keys and defaults."""

import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from minimoment.tools.doctor.installed_trainer import installed_names
from minimoment.tools.runconfig import frameworks
from minimoment.tools.runconfig.vocabulary import NAMES_FOLDER, read_names_files
from tests.tools.runconfig.reading import read


@pytest.mark.slow
def test_every_argument_of_the_installed_trainer_is_accepted():
    from transformers import Seq2SeqTrainingArguments
    from transformers.training_args import OptimizerNames

    names = {field.name for field in fields(Seq2SeqTrainingArguments) if field.init}
    assert names <= frameworks.ALL_ARGUMENTS.keys() | frameworks.SECTIONS
    assert names <= installed_names().arguments
    assert "adamw_torch" in installed_names().optimizers <= {each.value for each in OptimizerNames}
    for optimizer in OptimizerNames:
        assert read("--optim", optimizer.value).settings.optim == optimizer.value


def test_every_key_that_states_a_setting_is_accepted_as_a_flag():
    keys = {key for spellings in frameworks.KEYS_OF_SETTING.values() for key in spellings}
    assert keys - frameworks.ALL_ARGUMENTS.keys() == set()


TOY = """
from minimoment.tools.runconfig.frameworks._base import TrainingFramework
from minimoment.tools.runconfig.vocabulary import ArgumentInfo
FRAMEWORK = TrainingFramework(
    name="toy",
    title="Toy",
    vocabulary={"toy_length": ArgumentInfo(switch=False)},
    keys={"toy_length": "seq_len"},
    defaults={"batch_size": 3},
    commands={"toy": ("fit",)},
)
"""
READ = """
from minimoment.tools.runconfig import read_setup

setup = read_setup(["toy fit --toy_length 7"])
print(setup.framework, setup.settings.seq_len, setup.origins["batch_size"])
"""


def test_a_new_framework_is_one_new_file():
    source = Path(frameworks.__file__).parents[3]
    shutil.copytree(source, "minimoment", ignore=shutil.ignore_patterns("*.nb?"))
    Path("minimoment/tools/runconfig/frameworks/toy.py").write_text(TOY)
    assert (
        subprocess.check_output([sys.executable, "-c", READ], text=True) == "toy 7 Toy's default\n"
    )


@pytest.mark.parametrize("file", sorted((NAMES_FOLDER / "curated").iterdir()), ids=lambda f: f.stem)
def test_a_curated_file_has_only_keys_that_are_read(file):
    generated, curated = read_names_files(file.stem)
    if file.stem == "deepspeed":
        assert curated.keys() == {"sections", "params", "unchecked_sections"}
        return
    assert curated.keys() <= {"options", "switches", "excluded", "not_modelled", "saves_memory"}
    generated_names = {*generated.get("options", ()), *generated.get("switches", ())}
    assert set(curated.get("excluded", ())) <= generated_names
